//! A mixture of experts (MoE), forward and backward. The host routes the tokens, and each expert is then one GEMM.

use half::bf16;
use tb_kernels::ops::{Epilogue, GatherRows, RowDot};

use super::mlp::{Mlp, MlpBuffers, MlpTape};
use super::parameter::{Parameter, Placer};
use super::pass::{Gradients, Pass};
use super::projection::Inputs;
use super::router::Routing;
use super::spec::{Half, MoeSpec};
use super::weight::Weight;
use crate::device::{Arena, Engine, View, gemm};
use crate::types::{DType, Matrix, Result};

#[derive(Clone)]
pub(super) struct Moe {
    spec: MoeSpec,
    /// experts x hidden size.
    router: Parameter,
    pub experts: Mlp,
}

/// The activations of one batch. A slot is one token in one of its experts.
pub(super) struct MoeBuffers {
    logits: Matrix,
    tokens_by_slot: Matrix,
    slots_by_token: Matrix,
    weights_by_token: Matrix,
    /// The experts' input for each slot.
    dispatched: Matrix,
    experts: MlpBuffers,
    /// The experts' output for each slot.
    outputs: Matrix,
}

/// The gradients of those activations.
pub(super) struct MoeScratch {
    d_logits: Matrix,
    /// One f32 for each slot.
    by_slot: Matrix,
    /// The gradient of the experts' outputs, and later that of their inputs.
    d_slots: Matrix,
    experts: MlpBuffers,
}

impl MoeBuffers {
    pub fn new(arena: &mut Arena, spec: &MoeSpec, tokens: u64) -> Self {
        let (slots, down) = (tokens * spec.top_k, &spec.experts.down);
        Self {
            logits: arena.matrix(DType::F32, tokens, down.experts),
            tokens_by_slot: arena.matrix(DType::U32, slots, 1),
            slots_by_token: arena.matrix(DType::U32, tokens, spec.top_k),
            weights_by_token: arena.matrix(DType::F32, tokens, spec.top_k),
            dispatched: arena.matrix(DType::Bf16, slots, down.outputs),
            experts: MlpBuffers::new(arena, &spec.experts, slots),
            outputs: arena.matrix(DType::Bf16, slots, down.outputs),
        }
    }
}

impl MoeScratch {
    pub fn new(arena: &mut Arena, spec: &MoeSpec, tokens: u64) -> Self {
        let (slots, down) = (tokens * spec.top_k, &spec.experts.down);
        Self {
            d_logits: arena.matrix(DType::Bf16, tokens, down.experts),
            by_slot: arena.matrix(DType::F32, slots, 1),
            d_slots: arena.matrix(DType::Bf16, slots, down.outputs),
            experts: MlpBuffers::new(arena, &spec.experts, slots),
        }
    }
}

impl Moe {
    pub fn new(placer: &mut Placer, spec: &MoeSpec) -> Self {
        let down = &spec.experts.down;
        Self {
            spec: spec.clone(),
            router: placer.matrix(down.experts, down.outputs),
            experts: Mlp::new(placer, &spec.experts),
        }
    }

    /// The router's weight, with its name.
    pub fn router_tensor(&self) -> (String, Parameter) {
        (self.spec.router.clone(), self.router)
    }

    fn buffers(&self, pass: &Pass, tokens: u64) -> MoeBuffers {
        pass.activations.of_operator(Half::Ffn, tokens, |arena, _| MoeBuffers::new(arena, &self.spec, tokens))
    }

    /// Routes the tokens, and gathers those of each expert.
    pub fn dispatch(&self, pass: &Pass, normed: Matrix) -> Result<Inputs> {
        let (engine, buffers) = (pass.engine, self.buffers(pass, normed.rows));
        Weight::Dense(self.router.value).apply(engine, pass.policy, normed, buffers.logits, false, Matrix::ABSENT)?;
        let routing = Routing::new(&self.spec, engine.fetch(buffers.logits)?);
        engine.upload(buffers.tokens_by_slot, &routing.tokens_by_slot())?;
        engine.upload(buffers.slots_by_token, &routing.slots_by_token())?;
        engine.upload(buffers.weights_by_token, &routing.weights_by_token())?;
        engine.run(gather(normed, buffers.tokens_by_slot, buffers.dispatched))?;
        Ok(Inputs { all: buffers.dispatched, expert_ends: routing.expert_ends })
    }

    /// Computes the input of the experts' down projections.
    pub fn activate(&self, pass: &Pass, normed: Matrix) -> Result<Inputs> {
        self.experts.activate(pass, self.dispatch(pass, normed)?, self.buffers(pass, normed.rows).experts)
    }

    /// Computes the down projections and each token's weighted sum of them, which replaces a bf16 `out` and is added to
    /// an f32 one.
    pub fn combine(&self, pass: &Pass, hidden: &Inputs, out: Matrix) -> Result<()> {
        let buffers = self.buffers(pass, out.rows);
        self.experts.down.forward(pass, hidden, buffers.outputs)?;
        pass.engine.run(GatherRows {
            weights: buffers.weights_by_token,
            accumulate: out.dtype == DType::F32,
            ..gather(buffers.outputs, buffers.slots_by_token, out)
        })
    }

    /// From the gradient of the combined output, computes that of `normed` and those of all weights.
    pub fn backward(
        &self,
        pass: &Pass,
        gradients: &Gradients,
        normed: Matrix,
        d_out: Matrix,
        d_normed: Matrix,
    ) -> Result<()> {
        let (engine, buffers) = (pass.engine, self.buffers(pass, normed.rows));
        let scratch = gradients.scratch.lay_out(|arena| MoeScratch::new(arena, &self.spec, normed.rows));
        let routing = Routing::new(&self.spec, engine.fetch(buffers.logits)?);
        combine_backward(engine, &routing, &buffers, &scratch, d_out)?;

        let tape = MlpTape { input: buffers.dispatched, buffers: buffers.experts, scratch: scratch.experts };
        let d_outputs = Inputs { all: scratch.d_slots, expert_ends: routing.expert_ends };
        self.experts.backward(pass, gradients, tape, d_outputs, scratch.d_slots)?;

        engine.run(gemm(self.router.gradient, Epilogue::Assign, scratch.d_logits.transposed(), normed))?;
        engine.run(gemm(d_normed, Epilogue::Assign, scratch.d_logits, self.router.value))?;
        engine.run(GatherRows { accumulate: true, ..gather(scratch.d_slots, buffers.slots_by_token, d_normed) })
    }
}

/// Computes the gradients of the experts' outputs and of the router's logits.
fn combine_backward(
    engine: &Engine,
    routing: &Routing,
    buffers: &MoeBuffers,
    scratch: &MoeScratch,
    d_out: Matrix,
) -> Result<()> {
    engine.upload(scratch.by_slot, &routing.weights_by_slot())?;
    engine.run(GatherRows { weights: scratch.by_slot, ..gather(d_out, buffers.tokens_by_slot, scratch.d_slots) })?;
    // This is each routing weight times its own gradient, which is all that a softmax's backward pass needs.
    engine.run(RowDot { a: scratch.d_slots, b: buffers.outputs, out: scratch.by_slot })?;
    let d_logits = routing.backward(&engine.fetch(scratch.by_slot)?);
    engine.upload(scratch.d_logits, &Vec::from_iter(d_logits.into_iter().map(|own| bf16::from_f32(own).to_bits())))
}

/// Makes each row of `out` the sum of the table's rows that its row of `picks` names.
fn gather(table: Matrix, picks: Matrix, out: Matrix) -> GatherRows {
    GatherRows { table, picks, weights: Matrix::ABSENT, out, scale: 1.0, accumulate: false }
}
