//! The end of a Gemma 4 block, forward and backward: its part of the per-layer embedding, and its scalar.
//!
//! The two layers are small, and stay as they are in every job.

use tb_kernels::ops::{Activate, ActivateBackward, Convert, Epilogue, ScaleAndAdd};

use super::norm::{Norm, NormGradients, NormStats};
use super::parameter::{Parameter, Placer};
use super::pass::{BatchShape, Gradients, Pass};
use super::spec::{PerLayerInput, TailSpec};
use super::weight::Weight;
use crate::device::{Arena, View, gemm};
use crate::types::{DType, Matrix, Result};

#[derive(Clone)]
pub(super) struct Tail {
    spec: TailSpec,
    input: Option<InputLayers>,
    scalar: Parameter,
}

#[derive(Clone)]
struct InputLayers {
    spec: PerLayerInput,
    gate: Parameter,
    down: Parameter,
    norm: Norm,
}

/// The activations of one batch.
pub(super) struct TailBuffers {
    /// The hidden state in bf16, and later the output of the second layer.
    wide: Matrix,
    /// The output of the first layer, the block's part of the embedding, and their product.
    narrow: [Matrix; 3],
    stats: NormStats,
}

/// The gradients of the narrow ones.
pub(super) struct TailScratch([Matrix; 3]);

fn narrow(arena: &mut Arena, spec: &PerLayerInput, tokens: u64) -> [Matrix; 3] {
    [(); 3].map(|()| arena.matrix(DType::Bf16, tokens, spec.cols.end - spec.cols.start))
}

impl TailBuffers {
    pub fn new(arena: &mut Arena, spec: &TailSpec, BatchShape { tokens, for_backward }: BatchShape) -> Option<Self> {
        spec.input.as_ref().map(|spec| Self {
            wide: arena.matrix(DType::Bf16, tokens, spec.norm.size),
            narrow: narrow(arena, spec, tokens),
            stats: NormStats::new(arena, for_backward, &spec.norm, tokens, spec.norm.size),
        })
    }
}

impl TailScratch {
    pub fn new(arena: &mut Arena, spec: &TailSpec, tokens: u64) -> Self {
        Self(spec.input.as_ref().map_or([Matrix::ABSENT; 3], |spec| narrow(arena, spec, tokens)))
    }
}

impl Tail {
    pub fn new(placer: &mut Placer, spec: &TailSpec) -> Self {
        let input = spec.input.as_ref().map(|spec| {
            let (part, width) = (spec.cols.end - spec.cols.start, spec.norm.size);
            let [gate, down] =
                [(part, width), (width, part)].map(|(rows, cols)| placer.constant(DType::Bf16, rows, cols));
            InputLayers { spec: spec.clone(), gate, down, norm: Norm::new(placer, &spec.norm) }
        });
        Self { spec: spec.clone(), input, scalar: placer.constant(DType::F32, 1, 1) }
    }

    /// Its tensors, by their names.
    pub fn tensors(&self) -> impl Iterator<Item = (String, Parameter)> {
        let layers = self.input.iter().flat_map(|own| {
            [(own.spec.gate.clone(), own.gate), (own.spec.down.clone(), own.down)].into_iter().chain(own.norm.tensors())
        });
        layers.chain([(self.spec.scalar.clone(), self.scalar)])
    }

    /// Changes a batch of the hidden state in place.
    pub fn forward(&self, pass: &Pass, buffers: Option<TailBuffers>, hidden: Matrix) -> Result<()> {
        let engine = pass.engine;
        if let Some((own, TailBuffers { wide, narrow: [gate, up, product], stats })) = self.input.as_ref().zip(buffers)
        {
            let apply = |layer: Parameter, input, out| {
                Weight::Dense(layer.value).apply(engine, pass.policy, input, out, false, Matrix::ABSENT)
            };
            engine.run(Convert { source: pass.carried.cols_in(own.spec.cols.clone()), out: up, reverse: false })?;
            engine.run(Convert { source: hidden, out: wide, reverse: false })?;
            apply(own.gate, wide, gate)?;
            engine.run(Activate { gate, up, out: product, function: own.spec.activation, is_last_reader: false })?;
            apply(own.down, product, wide)?;
            own.norm.forward(engine, wide, hidden, stats)?;
        }
        engine.run(ScaleAndAdd { factor: self.scalar.value, addend: Matrix::ABSENT, out: hidden })
    }

    /// Takes the gradient of the hidden state back through it, in f32 and rounded.
    pub fn backward(
        &self,
        pass: &Pass,
        gradients: &Gradients,
        buffers: Option<TailBuffers>,
        tokens: u64,
    ) -> Result<()> {
        let (engine, [d_hidden, rounded]) = (pass.engine, gradients.of_hidden(tokens));
        let round = || engine.run(Convert { source: d_hidden, out: rounded, reverse: false });
        engine.run(ScaleAndAdd { factor: self.scalar.value, addend: Matrix::ABSENT, out: d_hidden })?;
        round()?;
        let Some((own, TailBuffers { narrow: [gate, up, _], stats, .. })) = self.input.as_ref().zip(buffers) else {
            return Ok(());
        };
        let TailScratch([d_gate, d_up, d_out]) =
            gradients.scratch.lay_out(|arena| TailScratch::new(arena, &self.spec, tokens));
        own.norm.backward(
            engine,
            gradients,
            stats,
            NormGradients { d_out: Matrix::ABSENT, d_input: Matrix::ABSENT, rounded },
        )?;
        engine.run(gemm(d_out, Epilogue::Assign, rounded, own.down.value))?;
        engine.run(ActivateBackward { gate, up, d_out, d_gate, d_up, function: own.spec.activation })?;
        engine.run(gemm(d_hidden, Epilogue::Add, d_gate, own.gate.value))?;
        round()
    }
}
