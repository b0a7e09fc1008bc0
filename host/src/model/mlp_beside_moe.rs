//! A dense MLP beside a mixture of experts, forward and backward. Each has norms of its own, and so has the router.

use tb_kernels::ops::{Convert, Fill};

use super::mlp::{Mlp, MlpBuffers, MlpTape};
use super::moe::{Moe, MoeBuffers, MoeScratch};
use super::norm::{Norm, NormGradients, NormStats};
use super::parameter::{Parameter, Placer};
use super::pass::{BatchShape, Gradients, Pass};
use super::projection::Inputs;
use super::spec::{BesideSpec, Half, MoeSpec, ProjectionKind};
use crate::device::Arena;
use crate::types::{DType, Matrix, Result};

/// Places in the arrays of norms and of their inputs.
const DENSE: usize = 0;
const EXPERTS: usize = 1;
const ROUTER: usize = 2;

#[derive(Clone)]
pub(super) struct MlpBesideMoe {
    specs: (MoeSpec, BesideSpec),
    pub mlp: Mlp,
    pub moe: Moe,
    input_norms: [Norm; 3],
    output_norms: [Norm; 2],
}

/// The activations of one batch, beside those of the mixture.
pub(super) struct BesideBuffers {
    inputs: [(Matrix, NormStats); 3],
    mlp: MlpBuffers,
    outputs: [(Matrix, NormStats); 2],
    sum: Matrix,
}

/// The gradients of those activations.
pub(super) struct BesideScratch {
    d_inputs: [Matrix; 3],
    mlp: MlpBuffers,
    d_output: Matrix,
}

impl BesideBuffers {
    pub fn new(
        arena: &mut Arena,
        moe: &MoeSpec,
        spec: &BesideSpec,
        BatchShape { tokens, for_backward }: BatchShape,
    ) -> Self {
        // The mixture looks for its own at the start.
        MoeBuffers::new(arena, moe, tokens);
        let (width, mlp) = (spec.mlp.down.outputs, MlpBuffers::new(arena, &spec.mlp, tokens));
        let sum = arena.matrix(DType::F32, tokens, width);
        let mut with_stats =
            |norm| (arena.matrix(DType::Bf16, tokens, width), NormStats::new(arena, for_backward, norm, tokens, width));
        Self {
            inputs: spec.input_norms.each_ref().map(&mut with_stats),
            mlp,
            outputs: spec.output_norms.each_ref().map(with_stats),
            sum,
        }
    }
}

impl BesideScratch {
    pub fn new(arena: &mut Arena, moe: &MoeSpec, spec: &BesideSpec, tokens: u64) -> Self {
        MoeScratch::new(arena, moe, tokens);
        let [d_output, d_inputs @ ..] = [(); 4].map(|()| arena.matrix(DType::Bf16, tokens, spec.mlp.down.outputs));
        Self { d_inputs, mlp: MlpBuffers::new(arena, &spec.mlp, tokens), d_output }
    }
}

impl MlpBesideMoe {
    pub fn new(placer: &mut Placer, moe: &MoeSpec, spec: &BesideSpec) -> Self {
        Self {
            specs: (moe.clone(), spec.clone()),
            mlp: Mlp::new(placer, &spec.mlp),
            moe: Moe::new(placer, moe),
            input_norms: spec.input_norms.each_ref().map(|norm| Norm::new(placer, norm)),
            output_norms: spec.output_norms.each_ref().map(|norm| Norm::new(placer, norm)),
        }
    }

    /// All its tensors but the projections' weights, by their names.
    pub fn small_tensors(&self) -> impl Iterator<Item = (String, Parameter)> {
        self.input_norms.iter().chain(&self.output_norms).flat_map(Norm::tensors).chain(self.moe.router_tensors())
    }

    fn buffers(&self, pass: &Pass, tokens: u64) -> BesideBuffers {
        let (moe, spec) = &self.specs;
        pass.activations.of_operator(Half::Ffn, tokens, |arena, shape| BesideBuffers::new(arena, moe, spec, shape))
    }

    /// Runs the forward pass as far as the input of one of its projections.
    pub fn input_of(&self, pass: &Pass, kind: ProjectionKind, hidden: Matrix) -> Result<Inputs> {
        let buffers = self.buffers(pass, hidden.rows);
        let normed = |part: usize| {
            let (out, stats) = buffers.inputs[part];
            self.input_norms[part].forward(pass.engine, hidden, out, stats).map(|()| out)
        };
        let activate_dense = || self.mlp.activate(pass, normed(DENSE)?.into(), buffers.mlp);
        match kind {
            ProjectionKind::SharedGateUp => normed(DENSE).map(Into::into),
            ProjectionKind::SharedDown => activate_dense(),
            ProjectionKind::GateUp => self.moe.dispatch(pass, [normed(EXPERTS)?, normed(ROUTER)?]),
            _ => activate_dense().and_then(|_| self.moe.activate(pass, [normed(EXPERTS)?, normed(ROUTER)?])),
        }
    }

    /// Ends the forward pass, given the input of the experts' down projection. The result replaces `out`.
    pub fn finish(&self, pass: &Pass, hidden: &Inputs, out: Matrix) -> Result<()> {
        let (engine, BesideBuffers { mlp, outputs, sum, .. }) = (pass.engine, self.buffers(pass, out.rows));
        self.mlp.down.forward(pass, &mlp.hidden.into(), outputs[DENSE].0)?;
        self.moe.combine(pass, hidden, outputs[EXPERTS].0)?;
        engine.run(Fill { out: sum, value: 0.0 })?;
        self.output_norms
            .iter()
            .zip(outputs)
            .try_for_each(|(norm, (own, stats))| norm.forward(engine, own, sum, stats))?;
        engine.run(Convert { source: sum, out, reverse: false })
    }

    /// From the gradient of its output, computes those of all weights, and adds that of its input to the f32 `d_input`.
    pub fn backward(&self, pass: &Pass, gradients: &Gradients, d_out: Matrix, d_input: Matrix) -> Result<()> {
        let (engine, buffers, (moe, spec)) = (pass.engine, self.buffers(pass, d_out.rows), &self.specs);
        let BesideScratch { d_inputs, mlp: scratch, d_output } =
            gradients.scratch.lay_out(|arena| BesideScratch::new(arena, moe, spec, d_out.rows));
        let through_output_norm = |part: usize| {
            let around = NormGradients { d_out, d_input: Matrix::ABSENT, rounded: d_output };
            self.output_norms[part].backward(engine, gradients, buffers.outputs[part].1, around).map(|()| d_output)
        };
        let ([input, inputs @ ..], [d_dense, d_routed @ ..]) = (buffers.inputs.map(|own| own.0), d_inputs);
        let tape = MlpTape { input, buffers: buffers.mlp, scratch };
        self.mlp.backward(pass, gradients, tape, through_output_norm(DENSE)?.into(), d_dense)?;
        self.moe.backward(pass, gradients, inputs, through_output_norm(EXPERTS)?, d_routed)?;
        for ((norm, (_, stats)), d_out) in self.input_norms.iter().zip(buffers.inputs).zip(d_inputs) {
            norm.backward(engine, gradients, stats, NormGradients { d_out, d_input, rounded: Matrix::ABSENT })?;
        }
        Ok(())
    }
}
