//! The specs of gated DeltaNet and of latent attention.

use tb_kernels::MAX_STATE_SIDE;
use tb_kernels::ops::{Attention, AttentionDecode, CausalConv, DeltaHeads};

use super::fields::{Fields, Parsed, unsupported};
use crate::model::spec::{DeltaNetSpec, LatentSpec, LayerNames, NormKind, NormSpec, ProjectionKind, ProjectionSpec};

/// transformers gives the norms of latents this, whatever the config has.
const LATENT_EPSILON: f32 = 1e-6;

/// Reads one block's mixer, whose tensors are all in one module and have no biases.
pub struct MixerParser<'a> {
    pub fields: &'a Fields,
    pub module: String,
    pub hidden_size: u64,
}

impl MixerParser<'_> {
    fn weight(&self, layer: &str) -> String {
        format!("{}.{layer}.weight", self.module)
    }

    fn projection(&self, kind: ProjectionKind, layers: &[(&str, u64)], inputs: u64) -> ProjectionSpec {
        let names = LayerNames::Listed(layers.iter().map(|&(layer, rows)| (self.weight(layer), rows)).collect());
        ProjectionSpec {
            kind,
            experts: 1,
            outputs: layers.iter().map(|own| own.1).sum(),
            inputs,
            has_bias: false,
            names,
        }
    }

    fn norm(&self, name: &str, size: u64, epsilon: f32) -> NormSpec {
        NormSpec { name: self.weight(name), kind: NormKind::Rms, size, epsilon, factor: 1.0 }
    }

    /// A width that kernels take in whole chunks.
    fn width(&self, key: &str, default: Option<u64>, most: u64) -> Parsed<u64> {
        match self.fields.size(key, default)? {
            width if width.is_multiple_of(8) && width <= most => Ok(width),
            width => Err(unsupported(key, &width.into(), &format!("only multiples of 8 up to {most} are"))),
        }
    }

    pub fn delta_net(&self, interleaves_heads: bool, epsilon: f32) -> Parsed<DeltaNetSpec> {
        let Self { fields, hidden_size, ref module } = *self;
        fields.only("linear_conv_kernel_dim", CausalConv::TAPS)?;
        fields.only("hidden_act", "silu")?;
        let side = |key| self.width(key, Some(128), MAX_STATE_SIDE.into()).map(|width| width as u32);
        let heads = DeltaHeads {
            key_heads: fields.size_up_to("linear_num_key_heads", Some(16), 1 << 16)? as u32,
            value_heads: fields.size_up_to("linear_num_value_heads", Some(32), 1 << 16)? as u32,
            key_dim: side("linear_key_head_dim")?,
            value_dim: side("linear_value_head_dim")?,
        };
        if !heads.value_heads.is_multiple_of(heads.key_heads) {
            let DeltaHeads { key_heads, value_heads, .. } = heads;
            return Err(format!(
                "linear_num_key_heads ({key_heads}) must divide linear_num_value_heads ({value_heads})"
            )
            .into());
        }
        let (channels, values) = (2 * heads.key_width() + heads.value_width(), heads.value_width());
        let (input, gates): (&[_], &[_]) = match interleaves_heads {
            true => (&[("in_proj_qkvz", channels + values)], &["in_proj_ba"]),
            false => (&[("in_proj_qkv", channels), ("in_proj_z", values)], &["in_proj_b", "in_proj_a"]),
        };
        Ok(DeltaNetSpec {
            input: self.projection(ProjectionKind::DeltaIn, input, hidden_size),
            out: self.projection(ProjectionKind::AttentionOut, &[("out_proj", hidden_size)], values),
            gates: gates.iter().map(|layer| self.weight(layer)).collect(),
            convolution: self.weight("conv1d"),
            log_rates: format!("{module}.A_log"),
            rate_bias: format!("{module}.dt_bias"),
            norm: self.norm("norm", heads.value_dim.into(), epsilon),
            heads,
            interleaves_heads,
        })
    }

    pub fn latent(&self, heads: u64) -> Parsed<LatentSpec> {
        let Self { fields, hidden_size, .. } = *self;
        fields.only("attention_bias", false)?;
        fields.only("num_key_value_heads", heads)?;
        let rope_dim = self.width("qk_rope_head_dim", None, Attention::MAX_HEAD_DIM.into())?;
        let plain_dim = self.width("qk_nope_head_dim", None, u64::from(Attention::MAX_HEAD_DIM) - rope_dim)?;
        let rank = self.width("kv_lora_rank", None, u64::from(AttentionDecode::MAX_HEAD_DIM) - rope_dim)?;
        let (value_dim, queries) =
            (self.width("v_head_dim", None, plain_dim + rope_dim)?, heads * (plain_dim + rope_dim));
        let query_rank = fields.get("q_lora_rank").map(|_| self.width("q_lora_rank", None, 1 << 24)).transpose()?;
        let first = query_rank.map_or(("q_proj", queries), |rank| ("q_a_proj", rank));
        let query_up = |rank| {
            let up = self.projection(ProjectionKind::QueryUp, &[("q_b_proj", queries)], rank);
            Box::new((self.norm("q_a_layernorm", rank, LATENT_EPSILON), up))
        };
        Ok(LatentSpec {
            down: self.projection(ProjectionKind::Qkv, &[first, ("kv_a_proj_with_mqa", rank + rope_dim)], hidden_size),
            query_up: query_rank.map(query_up),
            kv_norm: self.norm("kv_a_layernorm", rank, LATENT_EPSILON),
            kv_up: self.projection(ProjectionKind::KvUp, &[("kv_b_proj", heads * (plain_dim + value_dim))], rank),
            out: self.projection(ProjectionKind::AttentionOut, &[("o_proj", hidden_size)], heads * value_dim),
            heads,
            plain_dim,
            rope_dim,
            value_dim,
            interleaves_rope: fields.flag("rope_interleave", false)?,
            scale: (self.score_growth()? / ((plain_dim + rope_dim) as f64).sqrt()) as f32,
        })
    }

    /// DeepSeek multiplies whole scores by the square of YaRN's magnitude, and not only their part that RoPE turns.
    fn score_growth(&self) -> Parsed<f64> {
        let rope = self.fields.inner(if self.fields.get("rope_scaling").is_some() {
            "rope_scaling"
        } else {
            "rope_parameters"
        })?;
        let is_scaled = rope.get("rope_type").or(rope.get("type")).is_some_and(|kind| kind != "default");
        let share = if is_scaled { rope.number_or_zero("mscale_all_dim")? } else { 0.0 };
        Ok((1.0 + 0.1 * share * rope.number("factor", Some(1.0))?.max(1.0).ln()).powi(2))
    }
}
