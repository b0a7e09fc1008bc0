//! From config.json, as transformers 4 or 5 writes it, to a [`Spec`]. What changes the arithmetic and is not
//! implemented is refused by name.

use serde_json::{Map, Value, json};
use tb_kernels::Activation;
use tb_kernels::ops::Attention;

use super::family::{FAMILIES, Family};
use super::fields::{Fields, Parsed, unsupported};
use super::rope::Rotary;
use super::spec::{Experts, Spec};
use crate::formats::Checkpoint;

const MOST_BLOCKS: u64 = 4096;
const MOST_EXPERTS: u64 = 4096;

/// The family that a config names, and the part of it that describes the language model.
fn text_model(config: &Map<String, Value>) -> Parsed<(&'static Family, Map<String, Value>)> {
    let mut config = config.clone();
    if config.get("model_type").is_some_and(|name| name == "gemma3") {
        config.extend(config.get("text_config").and_then(Value::as_object).cloned().unwrap_or_default());
        config.insert("model_type".into(), "gemma3_text".into());
    }
    // transformers 4 and 5 differ on this one.
    for [key, other] in [["num_experts", "num_local_experts"], ["num_local_experts", "num_experts"]] {
        config.extend(config.get(other).filter(|_| !config.contains_key(key)).map(|count| (key.into(), count.clone())));
    }
    let name = config.get("model_type").ok_or("model_type is missing; restore the model's own config")?;
    let known = || format!("these are: {}", FAMILIES.each_ref().map(|family| family.model_type).join(", "));
    let family = FAMILIES
        .iter()
        .find(|family| name == family.model_type)
        .ok_or_else(|| unsupported("model_type", name, &known()))?;
    Ok((family, config))
}

/// The checkpoint tells which of a family's spellings its names have.
pub fn parse(config: &Map<String, Value>, checkpoint: &Checkpoint) -> Parsed<Spec> {
    let (family, config) = text_model(config)?;
    let fields = &Fields::new(config, family)?;
    let (width, heads) = (fields.size("hidden_size", None)?, fields.size_up_to("num_attention_heads", None, 1 << 16)?);
    refuse_the_unimplemented(fields, width)?;
    let key_heads = if family.centers { heads } else { fields.size("num_key_value_heads", Some(heads))? };
    if !heads.is_multiple_of(key_heads) {
        return Err(format!("num_key_value_heads ({key_heads}) must divide num_attention_heads ({heads})"));
    }
    let head_dim = fields.size("head_dim", Some(width / heads))?;
    if !head_dim.is_multiple_of(2) || !(2..=Attention::MAX_HEAD_DIM.into()).contains(&head_dim) {
        return Err(unsupported(
            "head_dim",
            &head_dim.into(),
            &format!("only even widths up to {} are", Attention::MAX_HEAD_DIM),
        ));
    }
    let (blocks, vocabulary) =
        (fields.size_up_to("num_hidden_layers", None, MOST_BLOCKS)?, fields.size("vocab_size", None)?);
    let context = fields.size_up_to("max_position_embeddings", Some(2048), u64::MAX)?.min(1 << 30);

    let has = |name: &str| checkpoint.get(name).is_some();
    let prefix = first_or_usual(family.prefixes, |prefix| has(&format!("{prefix}{}.weight", family.final_norm)));
    let head = format!("{}.weight", first_or_usual(family.heads, |head| has(&format!("{head}.weight"))));
    let (embedding, head) = tables(
        checkpoint,
        format!("{prefix}{}.weight", family.embedding),
        head,
        fields.flag("tie_word_embeddings", false)?,
    );

    let tokens = |key| -> Vec<u32> {
        let ids = fields.get(key).map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        ids.into_iter().flatten().filter_map(Value::as_u64).filter(|&id| id < vocabulary).map(|id| id as u32).collect()
    };
    let own_number =
        |key| if fields.knows(key) { fields.number(key, Some(0.0)).map(|number| number as f32) } else { Ok(0.0) };
    let is_unscaled = fields.knows("scale_attn_weights") && !fields.flag("scale_attn_weights", true)?;
    let score_divisor =
        if family.is_gemma { fields.number("query_pre_attn_scalar", None)? as f32 } else { head_dim as f32 };
    let slides = fields.has(family.slides)? && fields.get("sliding_window").is_some();
    let [a, b, c, d] = family.biases.map(|rule| fields.has(rule));
    Ok(Spec {
        blocks,
        width,
        mlp_width: fields.size("intermediate_size", fields.knows("n_inner").then_some(4 * width))?,
        heads,
        key_heads,
        head_dim,
        vocabulary,
        context,
        start_token: tokens("bos_token_id").first().copied(),
        end_token: tokens("eos_token_id").first().copied(),
        stop_tokens: tokens("eos_token_id"),
        embedding,
        head,
        is_parallel: fields.has(family.is_parallel)?,
        family,
        prefix,
        norm_epsilon: fields.number("rms_norm_eps", Some(1e-6))? as f32,
        activation: activation(fields)?,
        biases: [a?, b?, c?, d?],
        experts: experts(fields, family, &format!("{prefix}{}.0", family.blocks), has)?,
        score_scale: if is_unscaled { 1.0 } else { score_divisor.sqrt().recip() },
        scales_by_depth: fields.knows("scale_attn_by_inverse_layer_idx")
            && fields.flag("scale_attn_by_inverse_layer_idx", false)?,
        score_cap: own_number("attn_logit_softcapping")?,
        logit_cap: own_number("final_logit_softcapping")?,
        sliding_window: if slides {
            fields.size_up_to("sliding_window", None, u64::MAX)?.min(u32::MAX.into()) as u32
        } else {
            u32::MAX
        },
        is_local: if slides { local_blocks(fields, blocks)? } else { vec![false; blocks as usize] },
        rotaries: if family.places.is_some() { Vec::new() } else { Rotary::parse(fields, head_dim, context)? },
    })
}

fn first_or_usual(names: &[&'static str], is_there: impl Fn(&str) -> bool) -> &'static str {
    names.iter().find(|name| is_there(name)).unwrap_or(&names[0])
}

/// The names of the embedding table and of the output matrix. Tied ones may be stored under either name, or both.
fn tables(checkpoint: &Checkpoint, embedding: String, head: String, is_tied: bool) -> (String, String) {
    match [&embedding, &head].map(|name| checkpoint.get(name).map(|tensor| checkpoint.bytes(tensor))) {
        [None, Some(_)] if is_tied => (head.clone(), head),
        [first, second] if is_tied && (second.is_none() || first == second) => (embedding.clone(), embedding),
        _ => (embedding, head),
    }
}

fn refuse_the_unimplemented(fields: &Fields, width: u64) -> Parsed<()> {
    let usual = json!({
        "rope_interleaved": false, "alibi": false, "use_bidirectional_attention": false, "add_cross_attention": false,
        "do_layer_norm_before": true, "_remove_final_layer_norm": false, "layer_norm_elementwise_affine": true,
        "word_embed_proj_dim": width, "decoder_sparse_step": 1, "mlp_only_layers": [], "clip_qkv": null,
        "dual_chunk_attention_config": null, "is_causal": true,
    });
    usual.as_object().into_iter().flatten().try_for_each(|(key, usual)| fields.only(key, usual.clone()))?;
    ["attn_logit_softcapping", "final_logit_softcapping"]
        .into_iter()
        .filter(|key| !fields.knows(key))
        .try_for_each(|key| fields.only(key, Value::Null))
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

fn experts(fields: &Fields, family: &Family, first_block: &str, has: impl Fn(&str) -> bool) -> Parsed<Option<Experts>> {
    let Some(mixture) = &family.mixture else { return Ok(None) };
    let count = fields.size_up_to("num_experts", None, MOST_EXPERTS)?;
    let module = first_or_usual(&[mixture.module, "mlp"], |module| has(&format!("{first_block}.{module}.gate.weight")));
    Ok(Some(Experts {
        count,
        chosen: fields.size_up_to("num_experts_per_tok", None, count)?,
        normalizes: fields.has(mixture.normalizes)?,
        module,
        layers: (!has(&format!("{first_block}.{module}.experts.gate_up_proj"))).then_some(mixture.layers),
    }))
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
