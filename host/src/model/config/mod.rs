//! From config.json, as transformers 4 or 5 writes it, to a [`Spec`]. A key that changes the arithmetic in a way that
//! is not implemented is refused by name.

mod block_kinds;
mod blocks;
mod experts;
mod families;
mod family;
mod fields;
mod gemma4;
mod mixers;
mod rope;

use serde_json::{Map, Value, json};

use self::blocks::BlockParser;
use self::families::FAMILIES;
use self::family::Family;
use self::fields::{Fields, Parsed, first_or_usual, unsupported};
use self::gemma4::Gemma4;
use super::spec::{EmbeddingSpec, HeadSpec, LearnedPositions, Multipliers, NormSpec, RopeSpec, Spec, TableProjection};
use crate::formats::Checkpoint;

/// What `torch.compile` puts before the name of every tensor.
const COMPILED_PREFIX: &str = "_orig_mod.";

/// The family that a config names, and the part of it that describes the language model.
fn text_model(config: &Map<String, Value>) -> Parsed<(&'static Family, Map<String, Value>)> {
    let mut config = config.clone();
    let text = config.get("text_config").and_then(Value::as_object).cloned().unwrap_or_default();
    match config.get("model_type").and_then(Value::as_str) {
        Some(outer @ ("gemma3" | "gemma4")) => {
            let kind = ("model_type".into(), format!("{outer}_text").into());
            config.extend(text.into_iter().chain([kind]));
        }
        Some("mistral3") => {
            // The outer config decides on the LM head.
            let is_tied = config.get("tie_word_embeddings").cloned().unwrap_or(true.into());
            config.insert("model_type".into(), "mistral".into());
            config.extend(text.into_iter().chain([("tie_word_embeddings".into(), is_tied)]));
        }
        Some(outer @ ("qwen3_5" | "qwen3_5_moe")) => {
            let kind = ("model_type".into(), format!("{outer}_text").into());
            let is_tied = config.get_key_value("tie_word_embeddings").map(|(key, value)| (key.clone(), value.clone()));
            config.extend(text.into_iter().chain([kind]).chain(is_tied));
        }
        // transformers takes it so, since the first Ministral was published under the older type.
        Some("mistral") if config.contains_key("layer_types") => config["model_type"] = "ministral".into(),
        _ => {}
    }
    // transformers 4 and 5 spell this key differently.
    for [key, other] in [["num_experts", "num_local_experts"], ["num_local_experts", "num_experts"]] {
        config.extend(config.get(other).filter(|_| !config.contains_key(key)).map(|count| (key.into(), count.clone())));
    }
    let name = config.get("model_type").ok_or("model_type is missing; restore the model's own config")?;
    let types = FAMILIES.iter().map(|family| family.model_type).chain([
        "gemma3",
        "gemma4",
        "mistral3",
        "qwen3_5",
        "qwen3_5_moe",
    ]);
    let known = || format!("these are: {}", Vec::from_iter(types).join(", "));
    let family = FAMILIES
        .iter()
        .find(|family| name == family.model_type)
        .ok_or_else(|| unsupported("model_type", name, &known()))?;
    Ok((family, config))
}

/// Reads a config. The checkpoint tells which of its family's spellings the tensors' names have.
pub fn parse(config: &Map<String, Value>, checkpoint: &Checkpoint) -> Parsed<Spec> {
    let (family, config) = text_model(config)?;
    let fields = &Fields::new(config, family)?;
    let is_compiled = checkpoint.tensors().iter().all(|tensor| tensor.name.starts_with(COMPILED_PREFIX));
    let outer = if is_compiled { COMPILED_PREFIX } else { "" };
    let has = |module: &str| checkpoint.get(&format!("{outer}{module}.weight")).is_some();
    let prefix = first_or_usual(family.prefixes, |prefix| {
        [family.final_norm, family.embedding].iter().any(|name| has(&format!("{prefix}{name}")))
    });
    let prefix = &format!("{outer}{prefix}");
    let hidden_size = fields.size("hidden_size", None)?;
    refuse_the_unimplemented(fields, hidden_size)?;
    let parser = BlockParser::new(fields, family, checkpoint, prefix, hidden_size)?;
    let vocab_size = fields.size("vocab_size", None)?;
    let context_length = fields.size_up_to("max_position_embeddings", Some(2048), u64::MAX)?.min(1 << 30);
    let ropes_for = |head_dims| match family.positions {
        Some(_) => Ok(Vec::new()),
        None => RopeSpec::parse(fields, head_dims, context_length),
    };
    let mut ropes = ropes_for([parser.head_dim; 2])?;

    let head = first_or_usual(family.lm_heads, has);
    let (embedding, head) = tables(
        checkpoint,
        format!("{prefix}{}.weight", family.embedding),
        format!("{outer}{head}.weight"),
        fields.flag("tie_word_embeddings", false)?,
    );
    // A reward model or a classifier has another head. In a model that says it generates, a shard must be missing.
    let generates =
        |class: &Value| ["CausalLM", "LMHead", "Generation"].iter().any(|own| class.to_string().contains(own));
    if let Some(class) = fields.get("architectures").and_then(|classes| classes.get(0))
        && !generates(class)
        && checkpoint.get(&head).is_none()
    {
        return Err(unsupported("architectures", class, "only models with an LM head are"));
    }
    let tokens = |key| -> Vec<u32> {
        let ids = fields.get(key).map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        ids.into_iter().flatten().filter_map(Value::as_u64).filter(|&id| id < vocab_size).map(|id| id as u32).collect()
    };
    let multipliers = Multipliers {
        embedding: match family.scales_embedding {
            true => (hidden_size as f32).sqrt(),
            false => fields.multiplier("embedding_multiplier")?,
        },
        residual: fields.multiplier("residual_multiplier")?,
        logit_divisor: fields.multiplier("logits_scaling")?,
    };
    let mut blocks = parser.blocks(ropes.len())?;
    let (mut stream_width, mut per_layer) = (hidden_size, None);
    if family.is_gemma4 {
        let gemma4 = Gemma4::new(parser, &blocks)?;
        (ropes, per_layer) = (ropes_for(gemma4.parsers.map(|own| own.head_dim))?, gemma4.embedding()?);
        stream_width += gemma4.adapt(&mut blocks)?;
    }
    // Blocks that norm their sums are followed by no norm, so the last of theirs serves as the head's.
    let last_norm = blocks.last_mut().filter(|block| block.ffn.norms_sum).and_then(|block| block.ffn.post_norm.take());
    let last_norm = last_norm.unwrap_or_else(|| parser.norm(format!("{prefix}{}", family.final_norm), hidden_size));
    let table_width = fields.size("word_embed_proj_dim", Some(hidden_size))?;
    let projection = |name: &str, widens| {
        (table_width != hidden_size).then(|| TableProjection {
            name: format!("{prefix}{name}.weight"),
            width: table_width,
            widens,
        })
    };
    Ok(Spec {
        family: family.model_type,
        hidden_size,
        stream_width,
        vocab_size,
        context_length,
        start_token: tokens("bos_token_id").first().copied(),
        window_opener: tokens("bos_token_id").first().copied().filter(|_| family.needs_start_token),
        end_token: tokens("eos_token_id").first().copied(),
        stop_tokens: tokens("eos_token_id"),
        embedding: EmbeddingSpec {
            name: embedding,
            scale: multipliers.embedding / multipliers.residual,
            positions: family.positions.map(|table| LearnedPositions {
                name: format!("{prefix}{}.weight", table.name),
                rows: table.offset + context_length,
                offset: table.offset,
            }),
            per_layer,
            projection: projection("project_in", true),
        },
        blocks,
        head: HeadSpec {
            name: head,
            norm: NormSpec { factor: multipliers.logit_divisor.recip(), ..last_norm },
            projection: projection("project_out", false),
            soft_cap: fields.soft_cap("final_logit_softcapping")?,
        },
        ropes,
        multipliers,
    })
}

/// The names of the embedding table and of the LM head. Tied ones may be stored under either name, or both.
fn tables(checkpoint: &Checkpoint, embedding: String, head: String, is_tied: bool) -> (String, String) {
    match [&embedding, &head].map(|name| checkpoint.get(name)) {
        [None, Some(_)] if is_tied => (head.clone(), head),
        [_, None] if is_tied => (embedding.clone(), embedding),
        [Some(first), Some(second)] if is_tied && checkpoint.are_copies(first, second) => {
            (embedding.clone(), embedding)
        }
        _ => (embedding, head),
    }
}

fn refuse_the_unimplemented(fields: &Fields, hidden_size: u64) -> Parsed<()> {
    let usual = json!({
        "rope_interleaved": false, "alibi": false, "use_bidirectional_attention": false, "add_cross_attention": false,
        "do_layer_norm_before": true, "_remove_final_layer_norm": false, "layer_norm_elementwise_affine": true,
        "word_embed_proj_dim": hidden_size, "decoder_sparse_step": 1, "mlp_only_layers": [], "clip_qkv": null,
        "is_causal": true, "attn_logit_softcapping": null,
        "final_logit_softcapping": null,
    });
    let mut unread = usual.as_object().into_iter().flatten().filter(|(key, _)| !fields.knows(key));
    unread.try_for_each(|(key, usual)| fields.only(key, usual.clone()))
}
