//! RMSNorm and LayerNorm, forward and backward.

use tb_kernels::ops::{self, Fill, ScaleColumns};

use super::parameter::{Parameter, Placer};
use super::pass::Gradients;
use super::spec::{NormKind, NormSpec, bias_name};
use crate::device::{Arena, Engine, View};
use crate::types::{DType, Matrix, Result};

/// A norm's weights on the device.
#[derive(Clone)]
pub struct Norm {
    spec: NormSpec,
    /// One row.
    pub gain: Parameter,
    /// Optional: one row.
    bias: Parameter,
    scaling: Option<Scaling>,
}

/// A constant factor of an RMSNorm's output. It is folded into a copy of the gain at each pass, since training changes that.
#[derive(Clone, Copy)]
struct Scaling {
    /// One row of the factor.
    factors: Matrix,
    gain: Parameter,
}

/// Optional: what a norm's forward pass keeps for its backward pass.
#[derive(Clone, Copy)]
pub(super) struct NormStats {
    /// The result before the gain.
    normalized: Matrix,
    /// The reciprocal standard deviation of each run of channels.
    rstd: Matrix,
}

/// The gradients around a norm, as [`ops::NormBackward`] takes them.
pub(super) struct NormGradients {
    /// Optional: that of the output. Without it, the gradient is read from `rounded`.
    pub d_out: Matrix,
    /// Optional: an f32 gradient to which that of the input is added.
    pub d_input: Matrix,
    /// Optional: receives the result in bf16.
    pub rounded: Matrix,
}

impl NormStats {
    pub const NONE: Self = Self { normalized: Matrix::ABSENT, rstd: Matrix::ABSENT };

    /// Plans for tokens of this width, which is whole runs of the norm's size, if the statistics are wanted.
    pub fn new(arena: &mut Arena, is_wanted: bool, spec: &NormSpec, tokens: u64, width: u64) -> Self {
        Self {
            normalized: arena.optional(is_wanted, DType::Bf16, tokens, width),
            rstd: arena.optional(is_wanted, DType::F32, tokens, width / spec.size),
        }
    }

    pub fn top(self, tokens: u64) -> Self {
        Self { normalized: self.normalized.top(tokens), rstd: self.rstd.top(tokens) }
    }
}

impl Norm {
    pub(super) fn new(placer: &mut Placer, spec: &NormSpec) -> Self {
        let gain = match spec.kind {
            NormKind::RmsWithoutGain => placer.constant(DType::F32, 1, spec.size),
            _ => placer.vector(true, spec.size),
        };
        let (bias, factor) = (placer.vector(spec.kind == NormKind::Layer, spec.size), spec.factor);
        let factors = placer.values.optional(factor != 1.0, DType::F32, 1, spec.size);
        let scaling = factors.is_present().then(|| Scaling { factors, gain: placer.vector(true, spec.size) });
        Self { spec: spec.clone(), gain, bias, scaling }
    }

    /// Plans a norm outside the blocks, whose gradients have places of their own.
    pub(super) fn with_gradients(arena: &mut Arena, spec: &NormSpec) -> Self {
        let factors = arena.optional(spec.factor != 1.0, DType::F32, 1, spec.size);
        let mut vector = |is_there| {
            let [value, gradient] = [(); 2].map(|()| arena.optional(is_there, DType::F32, 1, spec.size));
            Parameter { value, gradient }
        };
        let scaling = factors.is_present().then(|| Scaling { factors, gain: vector(true) });
        Self { spec: spec.clone(), gain: vector(true), bias: vector(spec.kind == NormKind::Layer), scaling }
    }

    /// Its tensors, by their names.
    pub(super) fn tensors(&self) -> impl Iterator<Item = (String, Parameter)> {
        let all = [(self.spec.name.clone(), self.gain), (bias_name(&self.spec.name), self.bias)];
        all.into_iter().filter(|(_, own)| own.value.is_present() && self.spec.kind != NormKind::RmsWithoutGain)
    }

    /// The gain that the kernels work with.
    fn applied_gain(&self) -> Parameter {
        self.scaling.map_or(self.gain, |scaling| scaling.gain)
    }

    fn offset(&self) -> f32 {
        (self.spec.kind == NormKind::RmsZeroCentered).into()
    }

    /// The result replaces a bf16 `out`, and is added to an f32 one. With no `input`, `out` is normed in place.
    pub(super) fn forward(&self, engine: &Engine, input: Matrix, out: Matrix, stats: NormStats) -> Result<()> {
        if self.spec.kind == NormKind::RmsWithoutGain {
            engine.run(Fill { out: self.gain.value, value: 1.0 })?;
        }
        if let Some(Scaling { factors, gain }) = self.scaling {
            engine.run(Fill { out: factors, value: self.spec.factor })?;
            engine.run(ScaleColumns {
                source: self.gain.value,
                minus: Matrix::ABSENT,
                scales: factors,
                out: gain.value,
            })?;
        }
        engine.run(ops::Norm {
            input,
            gain: self.applied_gain().value,
            bias: self.bias.value,
            out,
            normalized: stats.normalized,
            scales: stats.rstd,
            epsilon: self.spec.epsilon,
            offset: self.offset(),
            centers: self.spec.kind == NormKind::Layer,
        })
    }

    /// Computes the gradients of the gain, the bias and the input.
    pub(super) fn backward(
        &self,
        engine: &Engine,
        gradients: &Gradients,
        stats: NormStats,
        NormGradients { d_out, d_input, rounded }: NormGradients,
    ) -> Result<()> {
        let (incoming, runs, sums) =
            (if d_out.is_present() { d_out } else { rounded }, stats.rstd.cols, gradients.sums);
        let d_gain = self.applied_gain().gradient;
        if d_gain.is_present() && runs == 1 {
            sums.sum(engine, incoming, stats.normalized, d_gain)?;
        } else if d_gain.is_present() {
            sums.sum(engine, incoming, stats.normalized, gradients.by_head.cols_in(0..incoming.cols))?;
            let by_head = gradients.by_head.reused(DType::F32, runs, self.spec.size);
            sums.sum(engine, by_head, Matrix::ABSENT, d_gain)?;
        }
        if let Some(Scaling { factors, .. }) = self.scaling {
            engine.run(ScaleColumns {
                source: d_gain,
                minus: Matrix::ABSENT,
                scales: factors,
                out: self.gain.gradient,
            })?;
        }
        if self.bias.gradient.is_present() {
            sums.sum(engine, incoming, Matrix::ABSENT, self.bias.gradient)?;
        }
        engine.run(ops::NormBackward {
            normalized: stats.normalized,
            scales: stats.rstd,
            gain: self.applied_gain().value,
            d_out,
            d_input,
            rounded,
            offset: self.offset(),
            centers: self.spec.kind == NormKind::Layer,
        })
    }
}
