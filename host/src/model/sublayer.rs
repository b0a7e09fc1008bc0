//! One half of a block, forward and backward: `residual += post_norm(operator(norm(residual)))`.

use tb_kernels::ops::{Convert, Fill};

use super::norm::{Norm, NormGradients, NormStats};
use super::operator::Operator;
use super::parameter::{Parameter, Placer};
use super::pass::{BatchShape, Gradients, Pass};
use super::projection::{Inputs, Projection};
use super::spec::{ProjectionKind, SublayerSpec};
use super::tail::{Tail, TailBuffers};
use super::transfer::Transfer;
use crate::device::{Arena, Engine, View};
use crate::formats::Checkpoint;
use crate::types::{DType, Matrix, Result};

/// The weights of a [`SublayerSpec`] on the device.
#[derive(Clone)]
pub struct Sublayer {
    /// Its shape and the names of its tensors.
    pub spec: SublayerSpec,
    norm: Option<Norm>,
    operator: Operator,
    post_norm: Option<Norm>,
    tail: Option<Box<Tail>>,
}

/// The activations around the operator.
pub(super) struct NormBuffers {
    normed: Matrix,
    stats: NormStats,
    /// Optional: the operator's output, before the post norm, or the result of a norm of the sum.
    unnormed: Matrix,
    post_stats: NormStats,
    tail: Option<TailBuffers>,
}

/// How far a sublayer's backward pass goes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    /// To the operator's weights, and not to its input or the norm before it.
    Operator,
    /// It adds the gradient of its input to [`Gradients::residual`].
    Input,
    /// That sum also replaces [`Gradients::rounded`].
    RoundedInput,
}

impl NormBuffers {
    pub fn new(
        arena: &mut Arena,
        spec: &SublayerSpec,
        shape @ BatchShape { tokens, for_backward }: BatchShape,
    ) -> Self {
        let (has_post_norm, width) = (spec.post_norm.is_some(), spec.operator.hidden_size());
        let stats = |arena: &mut Arena, norm: &Option<_>| {
            norm.as_ref().map_or(NormStats::NONE, |norm| NormStats::new(arena, for_backward, norm, tokens, width))
        };
        Self {
            normed: arena.matrix(DType::Bf16, tokens, width),
            stats: stats(arena, &spec.norm),
            unnormed: arena.optional(has_post_norm, DType::Bf16, tokens, width),
            post_stats: stats(arena, &spec.post_norm),
            tail: spec.tail.as_ref().and_then(|tail| TailBuffers::new(arena, tail, shape)),
        }
    }
}

impl Sublayer {
    pub(super) fn new(placer: &mut Placer, spec: &SublayerSpec) -> Self {
        Self {
            spec: spec.clone(),
            norm: spec.norm.as_ref().map(|norm| Norm::new(placer, norm)),
            operator: Operator::new(placer, &spec.operator),
            post_norm: spec.post_norm.as_ref().map(|norm| Norm::new(placer, norm)),
            tail: spec.tail.as_ref().map(|tail| Box::new(Tail::new(placer, tail))),
        }
    }

    /// Its projections, in the order that data reaches them.
    pub fn projections(&self) -> Vec<&Projection> {
        self.operator.projections()
    }

    /// The kind of the projection that computes its output.
    pub fn last_kind(&self) -> ProjectionKind {
        self.operator.last_projection().spec.kind
    }

    /// All its tensors but the projections' weights, by their names.
    pub(super) fn small_tensors(&self) -> impl Iterator<Item = (String, Parameter)> {
        let norms = self.norm.iter().chain(&self.post_norm).flat_map(Norm::tensors);
        norms.chain(self.operator.small_tensors()).chain(self.tail.iter().flat_map(|tail| tail.tensors()))
    }

    /// Whether this is a tensor of the norm before its operator.
    pub fn has_in_norm(&self, name: &str) -> bool {
        self.norm.iter().flat_map(Norm::tensors).any(|(own, _)| own == name)
    }

    /// Loads all its tensors.
    pub fn load(&self, engine: &Engine, transfer: Transfer, checkpoint: &Checkpoint) -> Result<()> {
        self.projections().iter().try_for_each(|projection| projection.load(engine, transfer, checkpoint))?;
        self.small_tensors().try_for_each(|(name, own)| transfer.in_order().load(engine, checkpoint, &name, own.value))
    }

    fn buffers(&self, pass: &Pass, tokens: u64) -> NormBuffers {
        let (workspace, shape) = (pass.activations.norms.of(self.spec.operator.half()), pass.activations.shape(tokens));
        workspace.lay_out(|arena| NormBuffers::new(arena, &self.spec, shape))
    }

    /// A pass that has the residual stream's carried columns, and the hidden state before them.
    fn split<'a>(&self, pass: &Pass<'a>, residual: Matrix) -> (Pass<'a>, Matrix) {
        let width = self.spec.operator.hidden_size();
        (Pass { carried: residual.cols_in(width..residual.cols), ..*pass }, residual.cols_in(0..width))
    }

    /// Takes a batch of the residual stream through the sublayer, in place.
    pub fn forward(&self, pass: &Pass, residual: Matrix) -> Result<()> {
        self.finish(pass, &self.input_of(pass, self.last_kind(), residual)?, residual)
    }

    /// Runs the forward pass as far as the input of one of its projections, and leaves the residual stream as it is.
    pub fn input_of(&self, pass: &Pass, kind: ProjectionKind, residual: Matrix) -> Result<Inputs> {
        let (ref pass, residual) = self.split(pass, residual);
        let NormBuffers { normed, stats, .. } = self.buffers(pass, residual.rows);
        match &self.norm {
            Some(norm) => norm.forward(pass.engine, residual, normed, stats)?,
            None => pass.engine.run(Convert { source: residual, out: normed, reverse: false })?,
        }
        self.operator.input_of(pass, kind, normed)
    }

    /// Ends the forward pass, given the last projection's input.
    pub fn finish(&self, pass: &Pass, inputs: &Inputs, residual: Matrix) -> Result<()> {
        let (ref pass, hidden) = self.split(pass, residual);
        self.add_output(pass, inputs, hidden)?;
        self.tail.as_ref().map_or(Ok(()), |tail| tail.forward(pass, self.buffers(pass, hidden.rows).tail, hidden))
    }

    fn add_output(&self, pass: &Pass, inputs: &Inputs, residual: Matrix) -> Result<()> {
        let Some(post_norm) = &self.post_norm else { return self.operator.finish(pass, inputs, residual) };
        let NormBuffers { unnormed, post_stats, .. } = self.buffers(pass, residual.rows);
        if self.spec.norms_sum {
            self.operator.finish(pass, inputs, residual)?;
            post_norm.forward(pass.engine, residual, unnormed, post_stats)?;
            return pass.engine.run(Convert { source: unnormed, out: residual, reverse: false });
        }
        self.operator.finish(pass, inputs, unnormed)?;
        post_norm.forward(pass.engine, unnormed, residual, post_stats)
    }

    /// Whether the backward pass reads what [`Self::finish`] computes.
    pub(super) fn backward_needs_output(&self) -> bool {
        self.post_norm.is_some() || self.tail.is_some() || self.operator.backward_needs_output()
    }

    /// Goes back from the gradient of its output, which is in [`Gradients::rounded`].
    pub(super) fn backward(&self, pass: &Pass, gradients: &Gradients, tokens: u64, reach: Reach) -> Result<()> {
        let (engine, buffers) = (pass.engine, self.buffers(pass, tokens));
        let ([residual, rounded], d_normed) = (gradients.of_hidden(tokens), gradients.normed.top(tokens));
        if let Some(tail) = &self.tail {
            tail.backward(pass, gradients, buffers.tail, tokens)?;
        }
        let mut d_out = rounded;
        if let Some(post_norm) = &self.post_norm {
            d_out = gradients.unnormed.top(tokens);
            let mut around = NormGradients { d_out: rounded, d_input: Matrix::ABSENT, rounded: d_out };
            if self.spec.norms_sum {
                engine.run(Fill { out: residual, value: 0.0 })?;
                around.d_input = residual;
            }
            post_norm.backward(engine, gradients, buffers.post_stats, around)?;
        }
        if reach == Reach::Operator {
            return self.operator.backward(pass, gradients, buffers.normed, d_out, Matrix::ABSENT);
        }
        let rounded = if reach == Reach::RoundedInput { rounded } else { Matrix::ABSENT };
        let Some(norm) = &self.norm else {
            self.operator.backward(pass, gradients, buffers.normed, d_out, residual)?;
            let round = Convert { source: residual, out: rounded, reverse: false };
            return if rounded.is_present() { engine.run(round) } else { Ok(()) };
        };
        self.operator.backward(pass, gradients, buffers.normed, d_out, d_normed)?;
        norm.backward(engine, gradients, buffers.stats, NormGradients { d_out: d_normed, d_input: residual, rounded })
    }
}
