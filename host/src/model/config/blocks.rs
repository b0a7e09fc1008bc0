//! The spec of each block, from a config and its family's names.

use std::collections::HashSet;

use serde_json::Value;
use tb_kernels::Activation;
use tb_kernels::ops::Attention;

use super::family::{Family, Has, MoeFamily};
use super::fields::{Fields, Parsed, first_or_usual, unsupported};
use crate::formats::Checkpoint;
use crate::model::spec::{
    AttentionSpec, BlockSpec, LayerNames, MlpSpec, MoeSpec, NormSpec, OperatorSpec, ProjectionKind, ProjectionSpec,
    SublayerSpec,
};

const MOST_BLOCKS: u64 = 4096;
const MOST_EXPERTS: u64 = 4096;

/// The settings that all blocks of a model share.
pub struct BlockParser<'a> {
    fields: &'a Fields,
    family: &'a Family,
    checkpoint: &'a Checkpoint,
    prefix: &'a str,
    hidden_size: u64,
    heads: u64,
    kv_heads: u64,
    head_dim: u64,
    norm_epsilon: f32,
    activation: Activation,
}

impl<'a> BlockParser<'a> {
    pub fn new(
        fields: &'a Fields,
        family: &'a Family,
        checkpoint: &'a Checkpoint,
        prefix: &'a str,
        hidden_size: u64,
    ) -> Parsed<Self> {
        let heads = fields.size_up_to("num_attention_heads", None, 1 << 16)?;
        let kv_heads = if family.has_gqa { fields.size("num_key_value_heads", Some(heads))? } else { heads };
        if !heads.is_multiple_of(kv_heads) {
            return Err(format!("num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})").into());
        }
        let head_dim = fields.size("head_dim", Some(hidden_size / heads))?;
        if !head_dim.is_multiple_of(2) || !(2..=Attention::MAX_HEAD_DIM.into()).contains(&head_dim) {
            let supported = format!("only even widths up to {} are", Attention::MAX_HEAD_DIM);
            return Err(unsupported("head_dim", &head_dim.into(), &supported));
        }
        let (norm_epsilon, activation) = (fields.number("rms_norm_eps", Some(1e-6))? as f32, activation(fields)?);
        Ok(Self {
            fields,
            family,
            checkpoint,
            prefix,
            hidden_size,
            heads,
            kv_heads,
            head_dim,
            norm_epsilon,
            activation,
        })
    }

    pub fn head_dim(&self) -> u64 {
        self.head_dim
    }

    /// A norm of the family's kind, given the name of its module.
    pub fn norm(&self, module: String, size: u64) -> NormSpec {
        NormSpec { name: module + ".weight", kind: self.family.norm_kind, size, epsilon: self.norm_epsilon }
    }

    /// All blocks, of a model that has so many RoPE variants.
    pub fn blocks(&self, ropes: usize) -> Parsed<Vec<BlockSpec>> {
        let (fields, family) = (self.fields, self.family);
        let count = fields.size_up_to("num_hidden_layers", None, MOST_BLOCKS)?;
        let (windows, has_experts) = (sliding_windows(fields, family, count)?, expert_blocks(fields, count)?);
        let block = |index: u64| {
            let sliding_window = windows[index as usize];
            let name = format!("{}{}.{index}", self.prefix, family.blocks);
            let sublayer = |norm: &str, operator, post_norm: Option<&str>| {
                let in_block = |module: &str| self.norm(format!("{name}.{module}"), self.hidden_size);
                SublayerSpec { norm: in_block(norm), operator, post_norm: post_norm.map(in_block) }
            };
            // The last variant is that of sliding windows, if they have their own.
            let rope = ropes.checked_sub(1).map(|last| if sliding_window.is_some() { last } else { 0 });
            let attention = AttentionSpec { rope, sliding_window, ..self.attention(&name, index)? };
            let ffn = match &family.moe {
                Some(moe) if has_experts[index as usize] => OperatorSpec::Moe(self.moe(&name, moe)?),
                _ => OperatorSpec::Mlp(self.mlp(&name)?),
            };
            Ok(BlockSpec {
                mixer: sublayer(family.attention_norm, OperatorSpec::Attention(attention), family.attention_post_norm),
                ffn: sublayer(family.mlp_norm, ffn, family.mlp_post_norm),
                is_parallel: fields.has(family.is_parallel)?,
                name,
            })
        };
        (0..count).map(block).collect()
    }

    /// A block's attention, without RoPE or a sliding window.
    fn attention(&self, block: &str, index: u64) -> Parsed<AttentionSpec> {
        let Self { fields, family, hidden_size, heads, kv_heads, head_dim, .. } = *self;
        let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
        let qkv_rows: &[u64] = if family.qkv.len() == 3 { &[queries, keys, keys] } else { &[queries + 2 * keys] };
        let is_set = |key, usual| if fields.knows(key) { fields.flag(key, usual) } else { Ok(usual) };
        let mut scale = match fields.knows("query_pre_attn_scalar") {
            _ if !is_set("scale_attn_weights", true)? => 1.0,
            true => (fields.number("query_pre_attn_scalar", None)? as f32).sqrt().recip(),
            false => (head_dim as f32).sqrt().recip(),
        };
        if is_set("scale_attn_by_inverse_layer_idx", false)? {
            scale /= index as f32 + 1.0;
        }
        let out = listed(block, &[family.attention_out], &[hidden_size]);
        Ok(AttentionSpec {
            qkv: self.dense(ProjectionKind::Qkv, listed(block, family.qkv, qkv_rows), hidden_size, family.qkv_bias)?,
            out: self.dense(ProjectionKind::AttentionOut, out, queries, family.attention_out_bias)?,
            qk_norms: family.qk_norms.map(|names| names.map(|name| self.norm(format!("{block}.{name}"), head_dim))),
            heads,
            kv_heads,
            head_dim,
            interleaves_heads: family.interleaves_heads,
            rope: None,
            scale,
            soft_cap: fields.soft_cap("attn_logit_softcapping")?,
            sliding_window: None,
        })
    }

    fn mlp(&self, block: &str) -> Parsed<MlpSpec> {
        let Self { fields, family, hidden_size, activation, .. } = *self;
        let inner = fields.size("intermediate_size", fields.knows("n_inner").then_some(4 * hidden_size))?;
        let is_fused = family.is_gated && family.gate_up.len() == 1;
        let gate_up = listed(block, family.gate_up, &[if is_fused { 2 * inner } else { inner }; 2]);
        let down = listed(block, &[family.down], &[hidden_size]);
        Ok(MlpSpec {
            gate_up: self.dense(ProjectionKind::GateUp, gate_up, hidden_size, family.mlp_bias)?,
            down: self.dense(ProjectionKind::Down, down, inner, family.mlp_bias)?,
            activation,
        })
    }

    fn moe(&self, block: &str, moe: &MoeFamily) -> Parsed<MoeSpec> {
        let Self { fields, hidden_size, activation, .. } = *self;
        let (experts, inner) =
            (fields.size_up_to("num_experts", None, MOST_EXPERTS)?, fields.size(moe.size_key, None)?);
        // transformers 5 may call the module `mlp`, and may stack each projection's experts in one tensor.
        let has = |name: String| self.checkpoint.get(&name).is_some();
        let module = first_or_usual(&[moe.module, "mlp"], |module| has(format!("{block}.{module}.gate.weight")));
        let all_experts = format!("{block}.{module}.experts");
        let is_stacked = has(format!("{all_experts}.gate_up_proj"));
        let projection = |kind, layers, stack: &str, outputs: u64, inputs| {
            let names = match is_stacked {
                true => LayerNames::Listed(vec![(format!("{all_experts}.{stack}"), experts * outputs)]),
                false => LayerNames::PerExpert { module: all_experts.clone(), layers },
            };
            ProjectionSpec { kind, experts, outputs, inputs, has_bias: false, names }
        };
        Ok(MoeSpec {
            router: format!("{block}.{module}.gate.weight"),
            experts: MlpSpec {
                gate_up: projection(ProjectionKind::GateUp, moe.gate_up, "gate_up_proj", 2 * inner, hidden_size),
                down: projection(ProjectionKind::Down, moe.down, "down_proj", hidden_size, inner),
                activation,
            },
            top_k: fields.size_up_to("num_experts_per_tok", None, experts)?,
            normalizes_top_k: fields.has(moe.normalizes_top_k)?,
        })
    }

    /// A projection that every token goes through.
    fn dense(
        &self,
        kind: ProjectionKind,
        layers: Vec<(String, u64)>,
        inputs: u64,
        bias: Has,
    ) -> Parsed<ProjectionSpec> {
        let (outputs, has_bias) = (layers.iter().map(|(_, rows)| rows).sum(), self.fields.has(bias)?);
        Ok(ProjectionSpec { kind, experts: 1, outputs, inputs, has_bias, names: LayerNames::Listed(layers) })
    }
}

/// The full names of some layers of a block, each with its rows.
fn listed(block: &str, layers: &[&str], rows: &[u64]) -> Vec<(String, u64)> {
    layers.iter().zip(rows).map(|(layer, &rows)| (format!("{block}.{layer}.weight"), rows)).collect()
}

fn activation(fields: &Fields) -> Parsed<Activation> {
    let Some(name) = fields.get("hidden_act") else { return Ok(Activation::Silu) };
    match name.as_str() {
        Some("silu" | "swish") => Ok(Activation::Silu),
        Some("gelu_new" | "gelu_fast" | "gelu_pytorch_tanh") => Ok(Activation::GeluTanh),
        Some("gelu") => Ok(Activation::Gelu),
        Some("relu") => Ok(Activation::Relu),
        _ => Err(unsupported(fields.name("hidden_act"), name, "silu, relu, gelu and its tanh forms are")),
    }
}

/// For each block of a mixture of experts, whether it has experts and not one dense MLP.
fn expert_blocks(fields: &Fields, blocks: u64) -> Parsed<Vec<bool>> {
    let step = fields.size("decoder_sparse_step", Some(1))?;
    let dense = fields.typed("mlp_only_layers", Some(HashSet::new()), "a list of blocks", |list| {
        list.as_array()?.iter().map(Value::as_u64).collect()
    })?;
    Ok((0..blocks).map(|index| !dense.contains(&index) && (index + 1).is_multiple_of(step)).collect())
}

/// For each block, the tokens that a query sees if its attention has a sliding window.
fn sliding_windows(fields: &Fields, family: &Family, blocks: u64) -> Parsed<Vec<Option<u32>>> {
    if !fields.has(family.has_sliding_window)? || fields.get("sliding_window").is_none() {
        return Ok(vec![None; blocks as usize]);
    }
    let window = fields.size_up_to("sliding_window", None, u64::MAX)?.min(u32::MAX.into()) as u32;
    Ok(local_blocks(fields, blocks)?.into_iter().map(|is_local| is_local.then_some(window)).collect())
}

/// Which blocks have the sliding window, of a model that has one.
fn local_blocks(fields: &Fields, blocks: u64) -> Parsed<Vec<bool>> {
    let usual: Vec<bool> = if fields.knows("sliding_window_pattern") {
        let period = fields.size("sliding_window_pattern", None)?;
        (1..=blocks).map(|number| number % period != 0).collect()
    } else if fields.knows("max_window_layers") {
        let first = fields.typed("max_window_layers", None, "a whole number", Value::as_u64)?;
        (0..blocks).map(|index| index >= first).collect()
    } else {
        let all = vec![true; blocks as usize];
        return fields.only("layer_types", vec!["sliding_attention"; all.len()]).map(|()| all);
    };
    fields.typed("layer_types", Some(usual), "full_attention or sliding_attention for each block", |types| {
        let is_local = |name: &Value| {
            ["full_attention", "sliding_attention"].iter().position(|kind| name == kind).map(|kind| kind == 1)
        };
        types.as_array().filter(|types| types.len() as u64 == blocks)?.iter().map(is_local).collect()
    })
}
