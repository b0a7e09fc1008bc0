//! What Gemma 4 adds to the blocks of Gemma 3: wider heads in full attention, keys that are values or that come from an
//! earlier block, an MLP beside the experts, and an embedding for each block.

use serde_json::Value;

use super::blocks::BlockParser;
use super::fields::{Parsed, unsupported};
use crate::model::spec::{
    AttentionSpec, BesideSpec, BlockSpec, KvSource, LayerNames, NormKind, NormSpec, OperatorSpec, PerLayerEmbedding,
    PerLayerInput, ProjectionKind, TailSpec,
};

/// The parsers of both kinds of block, and which blocks share.
pub struct Gemma4<'a> {
    /// That of full attention, and that of sliding windows.
    pub parsers: [BlockParser<'a>; 2],
    is_full: Vec<bool>,
    /// The first block that has no keys and values of its own.
    first_sharing: usize,
    /// The width of a block's part of the per-layer embedding, or 0.
    part: u64,
}

impl<'a> Gemma4<'a> {
    pub fn new(sliding: BlockParser<'a>, blocks: &[BlockSpec]) -> Parsed<Self> {
        let fields = sliding.fields;
        fields.count("sliding_window")?;
        // It does not matter to text that images see themselves whole.
        if let Some(value) = fields.get("use_bidirectional_attention").filter(|&own| own != "vision") {
            return Err(unsupported("use_bidirectional_attention", value, "only null and \"vision\" are"));
        }
        let has_window = |block: &BlockSpec| matches!(&block.mixer.operator, OperatorSpec::Attention(own) if own.sliding_window.is_some());
        // transformers gives the last block full attention, whatever the config says.
        let is_full = Vec::from_iter((1..).zip(blocks).map(|(number, own)| number == blocks.len() || !has_window(own)));
        let count = |key, most: u64| {
            fields.typed(key, Some(0), &format!("from 0 to {most}"), |own| own.as_u64().filter(|&own| own <= most))
        };
        let first_sharing = blocks.len() - count("num_kv_shared_layers", blocks.len() as u64 - 1)? as usize;
        let (parsers, part) =
            ([full_parser(sliding, &is_full)?, sliding], count("hidden_size_per_layer_input", 1 << 16)?);
        Ok(Self { parsers, is_full, first_sharing, part })
    }

    pub fn embedding(&self) -> Parsed<Option<PerLayerEmbedding>> {
        let parser @ BlockParser { fields, prefix, hidden_size, .. } = self.parsers[0];
        let (norm, rows) = (
            parser.norm(format!("{prefix}per_layer_projection_norm"), self.part),
            fields.size("vocab_size_per_layer_input", None)?,
        );
        Ok((self.part > 0).then(|| PerLayerEmbedding {
            table: (format!("{prefix}embed_tokens_per_layer.weight"), rows),
            projection: format!("{prefix}per_layer_model_projection.weight"),
            // The norm's input is not divided by the root of the hidden size, so its epsilon grows instead.
            norm: NormSpec { epsilon: norm.epsilon * hidden_size as f32, ..norm },
        }))
    }

    /// Turns blocks that were read as Gemma 3's into Gemma 4's, and gives the number of columns that they hand on.
    pub fn adapt(&self, blocks: &mut [BlockSpec]) -> Parsed<u64> {
        let (mut carried, mut lent) = (self.part * blocks.len() as u64, [None, None]);
        for (index, block) in blocks.iter_mut().enumerate() {
            let kind = usize::from(!self.is_full[index]);
            let mut attention = self.attention(block, index)?;
            let is_alike = |other: &usize| self.is_full[*other] == self.is_full[index];
            if index >= self.first_sharing {
                attention.kv_source =
                    lent[kind].clone().ok_or("num_kv_shared_layers leaves a kind of block without keys")?;
                attention.norms.truncate(1);
                keep_layers(&mut attention, 1);
            } else if (index + 1..self.is_full.len()).find(is_alike).is_some_and(|next| next >= self.first_sharing) {
                let cols = carried..carried + 2 * attention.kv_width();
                (carried, attention.lends_kv) = (cols.end, Some(cols.clone()));
                lent[kind] = Some(KvSource::Block { index, cols });
            }
            block.mixer.operator = OperatorSpec::Attention(attention);
            self.adapt_ffn(block, index)?;
        }
        Ok(carried)
    }

    /// A block's attention, as if it had keys and values of its own.
    fn attention(&self, block: &BlockSpec, index: usize) -> Parsed<AttentionSpec> {
        let (is_full, kind) = (self.is_full[index], usize::from(!self.is_full[index]));
        let parser = self.parsers[kind];
        let window = parser.fields.count("sliding_window")?.min(u32::MAX.into()) as u32;
        let sliding_window = (!is_full).then_some(window);
        let mut attention = AttentionSpec { rope: Some(kind), sliding_window, ..parser.attention(&block.name, 0)? };
        let of_values = parser.norm(format!("{}.self_attn.v_norm", block.name), parser.head_dim);
        attention.norms.push(NormSpec { kind: NormKind::RmsWithoutGain, ..of_values });
        if is_full && parser.fields.flag("attention_k_eq_v", false)? {
            attention.kv_source = KvSource::KeyLayer;
            keep_layers(&mut attention, 2);
        }
        Ok(attention)
    }

    fn adapt_ffn(&self, BlockSpec { name, ffn, .. }: &mut BlockSpec, index: usize) -> Parsed<()> {
        let parser @ BlockParser { fields, hidden_size, activation, .. } = self.parsers[0];
        let is_doubled = index >= self.first_sharing && fields.flag("use_double_wide_mlp", false)?;
        let mut mlp = parser.mlp(name, 1 + u64::from(is_doubled))?;
        let norm = |module: &str| parser.norm(format!("{name}.{module}"), hidden_size);
        if let OperatorSpec::Moe(moe) = &mut ffn.operator {
            (mlp.gate_up.kind, mlp.down.kind) = (ProjectionKind::SharedGateUp, ProjectionKind::SharedDown);
            let factor = (hidden_size as f32).sqrt().recip();
            let of_router = NormSpec { name: format!("{name}.router.scale"), factor, ..norm("router") };
            let input_norms = [norm("pre_feedforward_layernorm"), norm("pre_feedforward_layernorm_2"), of_router];
            let output_norms = ["post_feedforward_layernorm_1", "post_feedforward_layernorm_2"].map(norm);
            moe.beside = Some(Box::new(BesideSpec { mlp, input_norms, output_norms }));
            moe.expert_scales = Some(format!("{name}.router.per_expert_scale"));
            ffn.norm = None;
        } else {
            ffn.operator = OperatorSpec::Mlp(mlp);
        }
        let (first, last_norm) = (index as u64 * self.part, norm("post_per_layer_input_norm"));
        let input = (self.part > 0).then(|| PerLayerInput {
            cols: first..first + self.part,
            gate: format!("{name}.per_layer_input_gate.weight"),
            down: format!("{name}.per_layer_projection.weight"),
            activation,
            // The two terms of the embedding are not divided by the root of 2, so this epsilon grows instead.
            norm: NormSpec { epsilon: 2.0 * last_norm.epsilon, ..last_norm },
        });
        ffn.tail = Some(Box::new(TailSpec { input, scalar: format!("{name}.layer_scalar") }));
        Ok(())
    }
}

/// The parser of full attention. The published configs have two keys for it, and transformers 5 saves a list of blocks.
fn full_parser<'a>(sliding: BlockParser<'a>, is_full: &[bool]) -> Parsed<BlockParser<'a>> {
    const KEYS: [&str; 2] = ["num_key_value_heads", "head_dim"];
    let fields = sliding.fields;
    let Some(listed) = fields.get("per_layer_config") else {
        let has_own_count = fields.flag("attention_k_eq_v", false)?;
        return sliding.with_heads(
            fields,
            [if has_own_count { "num_global_key_value_heads" } else { KEYS[0] }, "global_head_dim"],
        );
    };
    let entries = Vec::from_iter(listed.as_object().into_iter().flatten());
    let Some(&(first_key, first)) = entries.first() else { return Ok(sliding) };
    let is_usual = |(key, own): &(&String, &Value)| {
        key.parse().ok().and_then(|at: usize| is_full.get(at)) == Some(&true) && *own == first
    };
    let has_known_keys = first.as_object().is_some_and(|own| own.keys().all(|key| KEYS.contains(&&key[..])));
    if !entries.iter().all(is_usual) || entries.len() != is_full.iter().filter(|&&own| own).count() || !has_known_keys {
        return Err(unsupported("per_layer_config", listed, "only one shape of heads for all full attention is"));
    }
    sliding.with_heads(&fields.inner("per_layer_config")?.inner(first_key)?, KEYS)
}

/// Leaves only the first of the layers of queries, keys and values.
fn keep_layers(attention: &mut AttentionSpec, count: usize) {
    if let LayerNames::Listed(layers) = &mut attention.qkv.names {
        layers.truncate(count);
        attention.qkv.outputs = layers.iter().map(|(_, rows)| rows).sum();
    }
}
