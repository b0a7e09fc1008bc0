//! The spec of a block's mixture of experts.

use tb_kernels::Activation;

use super::family::{MoeFamily, SharedExpert};
use super::fields::{Fields, Parsed, first_or_usual};
use crate::formats::{Checkpoint, EXPERT_STACKS};
use crate::model::spec::{LayerNames, MlpSpec, MoeSpec, ProjectionKind, ProjectionSpec, SharedSpec, SigmoidSpec};

const MOST_EXPERTS: u64 = 4096;

/// The settings that all mixtures of a model share.
pub struct MoeParser<'a> {
    pub fields: &'a Fields,
    pub family: &'a MoeFamily,
    pub checkpoint: &'a Checkpoint,
    pub hidden_size: u64,
    pub activation: Activation,
}

impl MoeParser<'_> {
    pub fn parse(&self, block: &str) -> Parsed<MoeSpec> {
        let Self { fields, family, .. } = *self;
        let (experts, inner) =
            (fields.size_up_to("num_experts", None, MOST_EXPERTS)?, fields.size(family.size_key, None)?);
        // transformers 5 may call the module `mlp`, and may stack each projection's experts in one tensor.
        let has = |name: String| self.checkpoint.get(&name).is_some();
        let module = first_or_usual(&[family.module, "mlp"], |module| has(format!("{block}.{module}.gate.weight")));
        let module = if module.is_empty() { block.into() } else { format!("{block}.{module}") };
        let router = first_or_usual(family.routers, |router| has(format!("{module}.{router}.weight")));
        let stacks = EXPERT_STACKS.into_iter().find(|[gate_up, _]| has(format!("{module}.{gate_up}")));
        let stacks = stacks.or(family.down.is_empty().then_some(EXPERT_STACKS[1]));
        let names = |part: usize, outputs: u64| match stacks {
            Some(stacks) => LayerNames::Listed(vec![(format!("{module}.{}", stacks[part]), experts * outputs)]),
            None => LayerNames::PerExpert {
                module: format!("{module}.experts"),
                layers: [family.gate_up, family.down][part],
            },
        };
        let top_k = fields.size_up_to("num_experts_per_tok", None, experts)?;
        let sigmoid = family.selection_bias.map(|bias| self.sigmoid(format!("{module}.{bias}"), experts, top_k));
        Ok(MoeSpec {
            router: format!("{module}.{router}.weight"),
            experts: self.mlp([ProjectionKind::GateUp, ProjectionKind::Down], experts, inner, names),
            top_k,
            normalizes_top_k: fields.has(family.normalizes_top_k)?,
            sigmoid: sigmoid.transpose()?,
            shared: family.shared.map(|kind| self.shared(&module, kind, inner)).transpose()?,
            expert_scales: None,
            beside: None,
        })
    }

    /// Gated MLPs without biases. `names` gets the index of a projection, and its outputs.
    fn mlp(
        &self,
        kinds: [ProjectionKind; 2],
        experts: u64,
        inner: u64,
        names: impl Fn(usize, u64) -> LayerNames,
    ) -> MlpSpec {
        let projection = |part: usize, outputs, inputs| ProjectionSpec {
            kind: kinds[part],
            experts,
            outputs,
            inputs,
            has_bias: false,
            names: names(part, outputs),
        };
        MlpSpec {
            gate_up: projection(0, 2 * inner, self.hidden_size),
            down: projection(1, self.hidden_size, inner),
            activation: self.activation,
        }
    }

    fn shared(&self, module: &str, kind: SharedExpert, expert_size: u64) -> Parsed<Box<SharedSpec>> {
        let (name, inner, gate) = match kind {
            SharedExpert::Gated => {
                let inner = self.fields.size("shared_expert_intermediate_size", None)?;
                ("shared_expert", inner, Some(format!("{module}.shared_expert_gate.weight")))
            }
            SharedExpert::Plain => {
                let count = self.fields.size_up_to("n_shared_experts", Some(1), 64)?;
                ("shared_experts", count * expert_size, None)
            }
        };
        let names = |part: usize, outputs: u64| {
            let layers = [self.family.gate_up, self.family.down][part];
            let layer = |layer| (format!("{module}.{name}.{layer}.weight"), outputs / layers.len() as u64);
            LayerNames::Listed(layers.iter().map(layer).collect())
        };
        let mlp = self.mlp([ProjectionKind::SharedGateUp, ProjectionKind::SharedDown], 1, inner, names);
        Ok(Box::new(SharedSpec { mlp, gate }))
    }

    fn sigmoid(&self, selection_bias: String, experts: u64, top_k: u64) -> Parsed<SigmoidSpec> {
        let groups = self.fields.size("n_group", Some(1))?;
        let top_groups = self.fields.size_up_to("topk_group", Some(1), groups)?;
        let group_size = experts / groups;
        if !experts.is_multiple_of(groups) || group_size < 2 || top_groups * group_size < top_k {
            return Err(format!(
                "n_group ({groups}) must cut the {experts} experts into equal groups of two or more, and topk_group \
                 ({top_groups}) of them must hold num_experts_per_tok ({top_k})"
            )
            .into());
        }
        let scale = self.fields.number("routed_scaling_factor", Some(1.0))? as f32;
        Ok(SigmoidSpec { selection_bias, groups, top_groups, scale })
    }
}
