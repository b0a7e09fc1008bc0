//! A mixture of experts (MoE), forward and backward. All experts of a projection are one grouped GEMM, but for
//! their backward passes.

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
    /// [`MoeSpec::router_rows`] x hidden size.
    router: Parameter,
    /// Optional: one row. It only chooses experts, so it has no gradient.
    selection_bias: Matrix,
    /// Optional: one row.
    expert_scales: Matrix,
    pub experts: Mlp,
    shared: Option<Box<Mlp>>,
}

/// What the experts read and what the router reads, or the gradients of those. In most models they are one matrix.
pub(super) type MoeInputs = [Matrix; 2];

/// The activations of one batch. A slot is one token in one of its experts, and those of a shared expert come last.
pub(super) struct MoeBuffers {
    routing: Routing,
    /// The input for each slot of the routed experts.
    dispatched: Matrix,
    experts: MlpBuffers,
    shared: Option<MlpBuffers>,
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
    shared: Option<MlpBuffers>,
}

impl MoeBuffers {
    pub fn new(arena: &mut Arena, spec: &MoeSpec, tokens: u64) -> Self {
        let (per_token, width) = (spec.slots_per_token(), spec.experts.down.outputs);
        Self {
            routing: Routing::new(arena, spec, tokens),
            dispatched: arena.matrix(DType::Bf16, tokens * spec.top_k, width),
            experts: MlpBuffers::new(arena, &spec.experts, tokens * spec.top_k),
            shared: spec.shared.as_ref().map(|shared| MlpBuffers::new(arena, &shared.mlp, tokens)),
            outputs: arena.matrix(DType::Bf16, tokens * per_token, width),
        }
    }

    /// The rows of the routed experts' slots, and those of the shared one's.
    fn split(&self, slots: Matrix) -> [Matrix; 2] {
        [slots.top(self.dispatched.rows), slots.rows_in(self.dispatched.rows..slots.rows)]
    }
}

impl MoeScratch {
    pub fn new(arena: &mut Arena, spec: &MoeSpec, tokens: u64) -> Self {
        let slots = tokens * spec.slots_per_token();
        Self {
            d_logits: arena.matrix(DType::Bf16, tokens, spec.router_rows()),
            by_slot: arena.matrix(DType::F32, slots, 1),
            d_slots: arena.matrix(DType::Bf16, slots, spec.experts.down.outputs),
            experts: MlpBuffers::new(arena, &spec.experts, tokens * spec.top_k),
            shared: spec.shared.as_ref().map(|shared| MlpBuffers::new(arena, &shared.mlp, tokens)),
        }
    }
}

impl Moe {
    pub fn new(placer: &mut Placer, spec: &MoeSpec) -> Self {
        let down = &spec.experts.down;
        Self {
            spec: spec.clone(),
            router: placer.matrix(spec.router_rows(), down.outputs),
            selection_bias: placer.values.optional(spec.sigmoid.is_some(), DType::F32, 1, down.experts),
            expert_scales: placer.values.optional(spec.expert_scales.is_some(), DType::F32, 1, down.experts),
            experts: Mlp::new(placer, &spec.experts),
            shared: spec.shared.as_ref().map(|shared| Box::new(Mlp::new(placer, &shared.mlp))),
        }
    }

    /// Any shared expert, and then the routed ones.
    pub fn mlps(&self) -> impl Iterator<Item = &Mlp> {
        self.shared.as_deref().into_iter().chain([&self.experts])
    }

    /// The tensors that choose and weight the experts, by their names.
    pub fn router_tensors(&self) -> impl Iterator<Item = (String, Parameter)> {
        let (spec, experts) = (&self.spec, self.spec.experts.down.experts);
        let gate = spec.shared_gate().map(|name| (name.clone(), self.router.rows_in(experts..experts + 1)));
        let constant = |name: &String, value| (name.clone(), Parameter { value, gradient: Matrix::ABSENT });
        let bias = spec.sigmoid.as_ref().map(|sigmoid| constant(&sigmoid.selection_bias, self.selection_bias));
        let scales = spec.expert_scales.as_ref().map(|name| constant(name, self.expert_scales));
        [(spec.router.clone(), self.router.rows_in(0..experts))].into_iter().chain(gate).chain(bias).chain(scales)
    }

    fn buffers(&self, pass: &Pass, tokens: u64) -> MoeBuffers {
        pass.activations.of_operator(Half::Ffn, tokens, |arena, _| MoeBuffers::new(arena, &self.spec, tokens))
    }

    /// Routes the tokens, and gathers those of each expert.
    pub fn dispatch(&self, pass: &Pass, [normed, for_router]: MoeInputs) -> Result<Inputs> {
        let (engine, buffers) = (pass.engine, self.buffers(pass, normed.rows));
        let Routing { logits, sorted, .. } = buffers.routing;
        Weight::Dense(self.router.value).apply(engine, pass.policy, for_router, logits, false, Matrix::ABSENT)?;
        buffers.routing.forward(engine, self.selection_bias, self.expert_scales)?;
        engine.run(gather(normed, buffers.split(sorted.tokens)[0], buffers.dispatched))?;
        Ok(Inputs { all: buffers.dispatched, runs: sorted.runs })
    }

    /// Computes the input of the shared expert's down projection, which is absent without such an expert.
    pub fn activate_shared(&self, pass: &Pass, normed: Matrix) -> Result<Inputs> {
        let shared = self.shared.as_ref().zip(self.buffers(pass, normed.rows).shared);
        shared.map_or(Ok(Matrix::ABSENT.into()), |(mlp, buffers)| mlp.activate(pass, normed.into(), buffers))
    }

    /// Computes the inputs of all down projections, and gives those of the routed experts.
    pub fn activate(&self, pass: &Pass, inputs @ [normed, _]: MoeInputs) -> Result<Inputs> {
        let dispatched = self.dispatch(pass, inputs)?;
        self.activate_shared(pass, normed)?;
        self.experts.activate(pass, dispatched, self.buffers(pass, normed.rows).experts)
    }

    /// Computes the down projections and each token's weighted sum of them, which replaces a bf16 `out` and is added to
    /// an f32 one.
    pub fn combine(&self, pass: &Pass, hidden: &Inputs, out: Matrix) -> Result<()> {
        let buffers = self.buffers(pass, out.rows);
        let [routed_outputs, shared_outputs] = buffers.split(buffers.outputs);
        self.experts.down.forward(pass, hidden, routed_outputs)?;
        if let Some((mlp, own)) = self.shared.as_ref().zip(buffers.shared) {
            mlp.down.forward(pass, &own.hidden.into(), shared_outputs)?;
        }
        pass.engine.run(GatherRows {
            weights: buffers.routing.sorted.weights,
            accumulate: out.dtype == DType::F32,
            ..gather(buffers.outputs, buffers.routing.sorted.slots, out)
        })
    }

    /// From the gradient of the combined output, computes those of the inputs and of all weights.
    pub fn backward(
        &self,
        pass: &Pass,
        gradients: &Gradients,
        [normed, for_router]: MoeInputs,
        d_out: Matrix,
        [d_normed, d_for_router]: MoeInputs,
    ) -> Result<()> {
        let (engine, buffers) = (pass.engine, self.buffers(pass, normed.rows));
        let scratch = gradients.scratch.lay_out(|arena| MoeScratch::new(arena, &self.spec, normed.rows));
        combine_backward(engine, &buffers, &scratch, d_out)?;

        let tape = MlpTape { input: buffers.dispatched, buffers: buffers.experts, scratch: scratch.experts };
        let [d_routed, d_shared] = buffers.split(scratch.d_slots);
        let d_outputs = Inputs { all: d_routed, runs: buffers.routing.sorted.runs };
        self.experts.backward(pass, gradients, tape, d_outputs, d_routed)?;
        if let (Some(mlp), Some(buffers), Some(scratch)) = (&self.shared, buffers.shared, scratch.shared) {
            mlp.backward(pass, gradients, MlpTape { input: normed, buffers, scratch }, d_shared.into(), d_shared)?;
        }

        engine.run(gemm(self.router.gradient, Epilogue::Assign, scratch.d_logits.transposed(), for_router))?;
        engine.run(gemm(d_for_router, Epilogue::Assign, scratch.d_logits, self.router.value))?;
        let accumulate = d_normed.address == d_for_router.address;
        engine.run(GatherRows { accumulate, ..gather(scratch.d_slots, buffers.routing.sorted.slots, d_normed) })
    }
}

/// Computes the gradients of the experts' outputs and of the router's logits.
fn combine_backward(engine: &Engine, buffers: &MoeBuffers, scratch: &MoeScratch, d_out: Matrix) -> Result<()> {
    let sorted = buffers.routing.sorted;
    engine.run(GatherRows { weights: sorted.sorted_weights, ..gather(d_out, sorted.tokens, scratch.d_slots) })?;
    // This is each routing weight times its own gradient, which is all that the router's backward pass needs.
    engine.run(RowDot { a: scratch.d_slots, b: buffers.outputs, out: scratch.by_slot })?;
    buffers.routing.backward(engine, scratch.by_slot, scratch.d_logits)
}

/// Makes each row of `out` the sum of the table's rows that its row of `picks` names.
fn gather(table: Matrix, picks: Matrix, out: Matrix) -> GatherRows {
    GatherRows { table, picks, weights: Matrix::ABSENT, out, scale: 1.0, accumulate: false }
}
