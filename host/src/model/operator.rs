//! The kinds of sublayer behind one interface. A new mixer or feed-forward network gets an arm in each `match` here.

use super::attention::{Attention, AttentionBuffers, AttentionScratch};
use super::delta_net::{DeltaBuffers, DeltaNet, DeltaScratch};
use super::latent_attention::{LatentAttention, LatentBuffers, LatentTensors};
use super::mlp::{Mlp, MlpBuffers};
use super::mlp_beside_moe::{BesideBuffers, BesideScratch, MlpBesideMoe};
use super::moe::{Moe, MoeBuffers, MoeScratch};
use super::norm::Norm;
use super::parameter::{Parameter, Placer};
use super::pass::{BatchShape, Gradients, Pass};
use super::projection::{Inputs, Projection};
use super::spec::{MoeSpec, OperatorSpec, ProjectionKind};
use crate::device::Arena;
use crate::types::{Matrix, Result};

/// The weights of an [`OperatorSpec`] on the device.
#[derive(Clone)]
pub(super) enum Operator {
    Attention(Attention),
    Latent(Box<LatentAttention>),
    DeltaNet(Box<DeltaNet>),
    Mlp(Mlp),
    Moe(Box<Moe>),
    Both(Box<MlpBesideMoe>),
}

impl Operator {
    pub fn new(placer: &mut Placer, spec: &OperatorSpec) -> Self {
        match spec {
            OperatorSpec::Attention(spec) => Self::Attention(Attention::new(placer, spec)),
            OperatorSpec::Latent(spec) => Self::Latent(LatentAttention::new(placer, spec).into()),
            OperatorSpec::DeltaNet(spec) => Self::DeltaNet(DeltaNet::new(placer, spec).into()),
            OperatorSpec::Mlp(spec) => Self::Mlp(Mlp::new(placer, spec)),
            OperatorSpec::Moe(moe @ MoeSpec { beside: Some(spec), .. }) => {
                Self::Both(MlpBesideMoe::new(placer, moe, spec).into())
            }
            OperatorSpec::Moe(spec) => Self::Moe(Moe::new(placer, spec).into()),
        }
    }

    /// Lays out the activations of a forward pass, to size their workspace.
    pub fn plan_buffers(arena: &mut Arena, spec: &OperatorSpec, shape: BatchShape) {
        match spec {
            OperatorSpec::Attention(spec) => _ = AttentionBuffers::new(arena, spec, shape),
            OperatorSpec::Latent(spec) => _ = LatentBuffers::new(arena, spec, shape),
            OperatorSpec::DeltaNet(spec) => _ = DeltaBuffers::new(arena, spec, shape),
            OperatorSpec::Mlp(spec) => _ = MlpBuffers::new(arena, spec, shape.tokens),
            OperatorSpec::Moe(moe @ MoeSpec { beside: Some(spec), .. }) => {
                _ = BesideBuffers::new(arena, moe, spec, shape)
            }
            OperatorSpec::Moe(spec) => _ = MoeBuffers::new(arena, spec, shape.tokens),
        }
    }

    /// Lays out the scratch memory of a backward pass, to size its workspace.
    pub fn plan_scratch(arena: &mut Arena, spec: &OperatorSpec, tokens: u64) {
        match spec {
            OperatorSpec::Attention(spec) => _ = AttentionScratch::new(arena, spec, tokens),
            OperatorSpec::Latent(spec) => _ = LatentTensors::new(arena, spec, tokens),
            OperatorSpec::DeltaNet(spec) => _ = DeltaScratch::new(arena, spec, tokens),
            OperatorSpec::Mlp(spec) => _ = MlpBuffers::new(arena, spec, tokens),
            OperatorSpec::Moe(moe @ MoeSpec { beside: Some(spec), .. }) => {
                _ = BesideScratch::new(arena, moe, spec, tokens)
            }
            OperatorSpec::Moe(spec) => _ = MoeScratch::new(arena, spec, tokens),
        }
    }

    /// Its projections, in the order that data reaches them.
    pub fn projections(&self) -> Vec<&Projection> {
        match self {
            Self::Attention(attention) => vec![&attention.qkv, &attention.out],
            Self::Latent(latent) => latent.projections(),
            Self::DeltaNet(delta) => vec![&delta.input, &delta.out],
            Self::Mlp(mlp) => vec![&mlp.gate_up, &mlp.down],
            Self::Moe(moe) => moe.mlps().flat_map(|mlp| [&mlp.gate_up, &mlp.down]).collect(),
            Self::Both(own) => [&own.mlp, &own.moe.experts].map(|mlp| [&mlp.gate_up, &mlp.down]).concat(),
        }
    }

    /// The projection that computes its output.
    pub fn last_projection(&self) -> &Projection {
        match self {
            Self::Attention(attention) => &attention.out,
            Self::Latent(latent) => &latent.out,
            Self::DeltaNet(delta) => &delta.out,
            Self::Mlp(mlp) => &mlp.down,
            Self::Moe(moe) => &moe.experts.down,
            Self::Both(own) => &own.moe.experts.down,
        }
    }

    /// All its tensors but the projections' weights, by their names.
    pub fn small_tensors(&self) -> Vec<(String, Parameter)> {
        let biases = self.projections().into_iter().flat_map(Projection::bias_tensors);
        match self {
            Self::Attention(attention) => attention.norms.iter().flat_map(Norm::tensors).chain(biases).collect(),
            Self::Latent(latent) => latent.norm_tensors().collect(),
            Self::DeltaNet(delta) => delta.small_tensors().collect(),
            Self::Mlp(_) => biases.collect(),
            Self::Moe(moe) => biases.chain(moe.router_tensors()).collect(),
            Self::Both(own) => own.small_tensors().collect(),
        }
    }

    /// Runs the forward pass as far as the input of one of its projections.
    pub fn input_of(&self, pass: &Pass, kind: ProjectionKind, normed: Matrix) -> Result<Inputs> {
        // These mixers compute a shared token once for each of its sequences.
        let in_windows = |mix: &dyn Fn(Matrix) -> Result<Matrix>| {
            pass.prefixes.map_or_else(|| mix(normed), |prefixes| prefixes.mix(pass.engine, normed, mix)).map(Into::into)
        };
        match (self, kind) {
            (Self::Attention(attention), ProjectionKind::AttentionOut) => {
                attention.attend(pass, normed).map(Into::into)
            }
            (Self::Latent(latent), _) if kind != ProjectionKind::Qkv => {
                in_windows(&|rows| latent.input_of(pass, kind, rows))
            }
            (Self::DeltaNet(delta), ProjectionKind::AttentionOut) => in_windows(&|rows| delta.mix(pass, rows)),
            (Self::Mlp(mlp), ProjectionKind::Down) => mlp.activate(pass, normed.into(), mlp.buffers(pass, normed.rows)),
            (Self::Moe(moe), ProjectionKind::Down) => moe.activate(pass, [normed; 2]),
            (Self::Moe(moe), ProjectionKind::GateUp) => moe.dispatch(pass, [normed; 2]),
            (Self::Moe(moe), ProjectionKind::SharedDown) => moe.activate_shared(pass, normed),
            (Self::Both(own), _) => own.input_of(pass, kind, normed),
            _ => Ok(normed.into()),
        }
    }

    /// Ends the forward pass, given the last projection's input. The result replaces a bf16 `out`, and is added to an
    /// f32 one.
    pub fn finish(&self, pass: &Pass, inputs: &Inputs, out: Matrix) -> Result<()> {
        match self {
            Self::Moe(moe) => moe.combine(pass, inputs, out),
            Self::Both(own) => own.finish(pass, inputs, out),
            Self::Attention(own) => own.out.forward(pass, inputs, out).and_then(|()| own.lend_kv(pass)),
            _ => self.last_projection().forward(pass, inputs, out),
        }
    }

    /// Whether the backward pass reads what [`Self::finish`] computes.
    pub fn backward_needs_output(&self) -> bool {
        matches!(self, Self::Moe(_) | Self::Both(_))
    }

    /// From the gradient of its output, computes that of its input and those of its weights.
    pub fn backward(
        &self,
        pass: &Pass,
        gradients: &Gradients,
        normed: Matrix,
        d_out: Matrix,
        d_normed: Matrix,
    ) -> Result<()> {
        match self {
            Self::Attention(attention) => attention.backward(pass, gradients, normed, d_out, d_normed),
            Self::Latent(latent) => latent.backward(pass, gradients, normed, d_out, d_normed),
            Self::DeltaNet(delta) => delta.backward(pass, gradients, normed, d_out, d_normed),
            Self::Mlp(mlp) => mlp.backward(pass, gradients, mlp.tape(pass, gradients, normed), d_out.into(), d_normed),
            Self::Moe(moe) => moe.backward(pass, gradients, [normed; 2], d_out, [d_normed; 2]),
            Self::Both(own) => own.backward(pass, gradients, d_out, d_normed),
        }
    }
}
