//! The spec of each block, from a config and its family's names.

use tb_kernels::Activation;
use tb_kernels::ops::Attention;

use super::block_kinds::{BlockKind, block_kinds};
use super::experts::MoeParser;
use super::family::{Family, Has, OtherMixer};
use super::fields::{Fields, Parsed, unsupported};
use super::mixers::MixerParser;
use crate::formats::Checkpoint;
use crate::model::spec::{
    AttentionSpec, BlockSpec, KvSource, LayerNames, MlpSpec, NormSpec, OperatorSpec, ProjectionKind, ProjectionSpec,
    SublayerSpec,
};

const MOST_BLOCKS: u64 = 4096;

/// The settings that all blocks of a model share.
#[derive(Clone, Copy)]
pub struct BlockParser<'a> {
    pub fields: &'a Fields,
    family: &'a Family,
    checkpoint: &'a Checkpoint,
    pub prefix: &'a str,
    pub hidden_size: u64,
    heads: u64,
    pub kv_heads: u64,
    pub head_dim: u64,
    norm_epsilon: f32,
    pub activation: Activation,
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
        let (norm_epsilon, activation) = (fields.number("rms_norm_eps", Some(1e-6))? as f32, activation(fields)?);
        // A norm of a stream that is kept divided by a multiplier gives the same result with this epsilon.
        let norm_epsilon = norm_epsilon / fields.multiplier("residual_multiplier")?.powi(2);
        let (kv_heads, head_dim) = (heads, hidden_size / heads);
        Self { fields, family, checkpoint, prefix, hidden_size, heads, kv_heads, head_dim, norm_epsilon, activation }
            .with_heads(fields, ["num_key_value_heads", "head_dim"])
    }

    /// The same with the number of KV heads and their width that some fields give under these keys.
    pub fn with_heads(self, fields: &Fields, [count_key, width_key]: [&str; 2]) -> Parsed<Self> {
        let heads = self.heads;
        let kv_heads = if self.family.has_gqa { fields.size(count_key, Some(self.kv_heads))? } else { heads };
        if !heads.is_multiple_of(kv_heads) {
            return Err(format!("{count_key} ({kv_heads}) must divide num_attention_heads ({heads})").into());
        }
        let head_dim = fields.size(width_key, Some(self.head_dim))?;
        if !head_dim.is_multiple_of(2) || !(2..=Attention::MAX_HEAD_DIM.into()).contains(&head_dim) {
            let supported = format!("only even widths up to {} are", Attention::MAX_HEAD_DIM);
            return Err(unsupported(width_key, &head_dim.into(), &supported));
        }
        Ok(Self { kv_heads, head_dim, ..self })
    }

    /// A norm of the family's kind, given the name of its module.
    pub fn norm(&self, module: String, size: u64) -> NormSpec {
        NormSpec {
            name: module + ".weight",
            kind: self.family.norm_kind,
            size,
            epsilon: self.norm_epsilon,
            factor: 1.0,
        }
    }

    /// All blocks, of a model that has so many RoPE variants.
    pub fn blocks(&self, ropes: usize) -> Parsed<Vec<BlockSpec>> {
        let Self { fields, family, checkpoint, hidden_size, activation, .. } = *self;
        let count = fields.size_up_to("num_hidden_layers", None, MOST_BLOCKS)?;
        let norms_sum = !fields.flag("do_layer_norm_before", true)?;
        let block = |(index, BlockKind { has_rope, sliding_window, has_experts, is_recurrent })| {
            let name = format!("{}{}.{index}", self.prefix, family.blocks);
            let sublayer = |norm: Option<&str>, operator, post_norm: Option<&str>| {
                let in_block = |module: &str| self.norm(format!("{name}.{module}"), hidden_size);
                let [norm, post_norm] =
                    if norms_sum { [None, norm] } else { [norm, post_norm] }.map(|own| own.map(in_block));
                SublayerSpec { norm, operator, post_norm, norms_sum, tail: None }
            };
            // The last variant is that of sliding windows, if they have their own.
            let rope = ropes.checked_sub(1).map(|last| if sliding_window.is_some() { last } else { 0 });
            let other = |module: &str| MixerParser { fields, module: format!("{name}.{module}"), hidden_size };
            let mixer = match family.other_mixer {
                Some(OtherMixer::Latent) => OperatorSpec::Latent(other("self_attn").latent(self.heads)?),
                Some(OtherMixer::DeltaNet { interleaves_heads }) if is_recurrent => {
                    OperatorSpec::DeltaNet(other("linear_attn").delta_net(interleaves_heads, self.norm_epsilon)?)
                }
                _ => OperatorSpec::Attention(AttentionSpec {
                    rope: rope.filter(|_| has_rope),
                    sliding_window,
                    ..self.attention(&name, index)?
                }),
            };
            let ffn = match &family.moe {
                Some(family) if has_experts => {
                    OperatorSpec::Moe(MoeParser { fields, family, checkpoint, hidden_size, activation }.parse(&name)?)
                }
                _ => OperatorSpec::Mlp(self.mlp(&name, 1)?),
            };
            Ok(BlockSpec {
                mixer: sublayer(family.attention_norm, mixer, family.attention_post_norm),
                ffn: sublayer(family.mlp_norm, ffn, family.mlp_post_norm),
                is_parallel: fields.has(family.is_parallel)?,
                name,
            })
        };
        (0..).zip(block_kinds(fields, family, count)?).map(block).collect()
    }

    /// A block's attention, without RoPE or a sliding window.
    pub fn attention(&self, block: &str, index: u64) -> Parsed<AttentionSpec> {
        let Self { fields, family, hidden_size, heads, kv_heads, head_dim, .. } = *self;
        let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
        let with_gates = queries << u32::from(family.gates_attention);
        let qkv_rows: &[u64] = if family.qkv.len() == 3 { &[with_gates, keys, keys] } else { &[queries + 2 * keys] };
        let is_set = |key, usual| if fields.knows(key) { fields.flag(key, usual) } else { Ok(usual) };
        let mut scale = match fields.knows("query_pre_attn_scalar") {
            _ if !is_set("scale_attn_weights", true)? => 1.0,
            _ if fields.knows("attention_multiplier") => fields.multiplier("attention_multiplier")?,
            true => (fields.number("query_pre_attn_scalar", None)? as f32).sqrt().recip(),
            false => (head_dim as f32).sqrt().recip(),
        };
        if is_set("scale_attn_by_inverse_layer_idx", false)? {
            scale /= index as f32 + 1.0;
        }
        let out = listed(block, &[family.attention_out], &[hidden_size]);
        let qk_norm = |(name, all_heads)| {
            self.norm(format!("{block}.self_attn.{name}"), if family.norms_all_heads { all_heads } else { head_dim })
        };
        Ok(AttentionSpec {
            qkv: self.dense(ProjectionKind::Qkv, listed(block, family.qkv, qkv_rows), hidden_size, family.qkv_bias)?,
            out: self.dense(ProjectionKind::AttentionOut, out, queries, family.attention_out_bias)?,
            norms: match fields.has(family.has_qk_norms)? {
                true => [("q_norm", queries), ("k_norm", keys)].map(qk_norm).into(),
                false => Vec::new(),
            },
            kv_source: KvSource::Layers,
            lends_kv: None,
            heads,
            kv_heads,
            head_dim,
            interleaves_heads: family.interleaves_heads,
            is_gated: family.gates_attention,
            rope: None,
            interleaves_rope: family.interleaves_rope,
            scale,
            soft_cap: fields.soft_cap("attn_logit_softcapping")?,
            sliding_window: None,
        })
    }

    /// A dense MLP that is so many times as wide as the config says.
    pub fn mlp(&self, block: &str, times: u64) -> Parsed<MlpSpec> {
        let Self { fields, family, hidden_size, activation, .. } = *self;
        let inner = times * fields.size("intermediate_size", fields.knows("n_inner").then_some(4 * hidden_size))?;
        let is_fused = family.is_gated && family.gate_up.len() == 1;
        let gate_up = listed(block, family.gate_up, &[if is_fused { 2 * inner } else { inner }; 2]);
        let down = listed(block, &[family.down], &[hidden_size]);
        Ok(MlpSpec {
            gate_up: self.dense(ProjectionKind::GateUp, gate_up, hidden_size, family.mlp_bias)?,
            down: self.dense(ProjectionKind::Down, down, inner, family.mlp_bias)?,
            activation,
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
