//! tensorbit's `.tbm` file: `.tb` entries, then a JSON index, then the index's length.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::tensor::Encoding;
use super::{Checkpoint, Tensor, tb};
use crate::types::{IndexOverrides, Pattern, Precision};

/// The size limit of the index, well above that of any real model.
const MAX_INDEX_BYTES: usize = 64 << 20;

#[derive(Serialize, Deserialize)]
pub struct Index {
    #[serde(default)]
    pub architecture: String,
    #[serde(default)]
    pub config: Map<String, Value>,
    pub tensors: Vec<Listing>,
}

#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub name: String,
    pub offset: u64,
    pub shape: Vec<u64>,
    pub nm_n: u32,
    pub nm_m: u32,
    pub dtype: String,
    pub num_weights: u64,
    pub num_mask_bytes: u64,
    /// An extension of tb-prune's: the whole shape, where `shape` cannot express it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub full_shape: Option<Vec<u64>>,
    /// An extension of tb-prune's: the pattern of the zeros in an entry that is labelled 4:4.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pattern: Option<Pattern>,
    /// An extension of tb-prune's: whether `shape` and the weights are the transpose of the tensor's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub transposed: bool,
}

pub fn dtype_name(precision: Precision) -> String {
    if precision == Precision::Bf16 { precision.to_string() } else { precision.to_string().replace('f', "fp") }
}

/// The tensor shape that a listed shape stands for. A listed `[n, 1]` is a vector.
pub fn implied_shape(listed: &[u64]) -> &[u64] {
    if let [_, 1] = listed { &listed[..1] } else { listed }
}

/// The index's keys, the names that transformers has for them, and the values that tensorbit-core assumed.
const SIZES: [(&str, &str, u64); 7] = [
    ("num_layers", "num_hidden_layers", 1),
    ("hidden_size", "hidden_size", 4096),
    ("num_heads", "num_attention_heads", 32),
    ("num_kv_heads", "num_key_value_heads", 8),
    ("intermediate_size", "intermediate_size", 14_336),
    ("vocab_size", "vocab_size", 32_000),
    ("max_seq_len", "max_position_embeddings", 2048),
];
const REALS: [(&str, &str, f64); 2] = [("norm_eps", "rms_norm_eps", 1e-5), ("rope_theta", "rope_theta", 1e4)];

/// Infers one of [`SIZES`] from the tensors' names and shapes.
fn infer_size(tensors: &[Tensor], key: &str) -> Option<u64> {
    let side = |suffix: &str, axis: usize| {
        tensors.iter().find(|tensor| tensor.name.ends_with(suffix))?.shape.get(axis).copied()
    };
    let block = |tensor: &Tensor| tensor.name.split('.').find_map(|word| word.parse::<u32>().ok());
    match key {
        "num_layers" => {
            Some(tensors.iter().filter_map(block).collect::<BTreeSet<_>>().len() as u64).filter(|&count| count > 0)
        }
        "hidden_size" => side("q_proj.weight", 1),
        "intermediate_size" => side("up_proj.weight", 0),
        "vocab_size" => side("embed_tokens.weight", 0),
        _ => None,
    }
}

/// An index with no tensors yet, and the keys whose values had to be assumed.
pub fn describe(source: &Checkpoint, given: &IndexOverrides) -> (Index, Vec<&'static str>) {
    let own = Value::Object(source.config.clone().unwrap_or_default());
    let (mut config, mut assumed) = (Map::new(), Vec::new());
    let IndexOverrides {
        num_layers,
        hidden_size,
        num_heads,
        num_kv_heads,
        intermediate_size,
        vocab_size,
        max_seq_len,
        ..
    } = *given;
    for ((key, name, usual), given) in SIZES.into_iter().zip([
        num_layers,
        hidden_size,
        num_heads,
        num_kv_heads,
        intermediate_size,
        vocab_size,
        max_seq_len,
    ]) {
        let shared_heads = own["num_attention_heads"].as_u64().filter(|_| key == "num_kv_heads");
        let known = given.or(own[name].as_u64()).or(shared_heads).or(infer_size(source.tensors(), key));
        assumed.extend(known.is_none().then_some(key));
        config.insert(key.into(), known.unwrap_or(usual).into());
    }
    for ((key, name, usual), given) in REALS.into_iter().zip([given.norm_eps, given.rope_theta]) {
        let known = given.or(own["rope_parameters"][name].as_f64()).or(own[name].as_f64());
        assumed.extend(known.is_none().then_some(key));
        config.insert(key.into(), known.unwrap_or(usual).into());
    }
    let architecture = given.architecture.as_deref().or(own["model_type"].as_str()).unwrap_or("llama").into();
    (Index { architecture, config, tensors: Vec::new() }, assumed)
}

/// The config.json that an index amounts to. tensorbit-core's own numbers may be wrong, so the tensors' come first.
fn config_of(index: &Index, tensors: &[Tensor]) -> Option<Map<String, Value>> {
    let mut config = json!({
        "model_type": index.architecture,
        "tie_word_embeddings": !tensors.iter().any(|tensor| tensor.name == "lm_head.weight"),
    });
    if index.architecture == "llama" {
        config["architectures"] = json!(["LlamaForCausalLM"]);
    }
    for (key, name) in
        SIZES.map(|(key, name, _)| (key, name)).into_iter().chain(REALS.map(|(key, name, _)| (key, name)))
    {
        config[name] = infer_size(tensors, key).map(Value::from).or(index.config.get(key).cloned())?;
    }
    config.as_object().cloned()
}

/// The tensors of a whole file, and its config if it has one.
#[expect(clippy::type_complexity, reason = "one caller takes it apart")]
pub fn parse(bytes: &[u8]) -> Result<(Vec<Tensor>, Option<Map<String, Value>>), String> {
    let (rest, length) = bytes.split_last_chunk().ok_or("it has no index")?;
    let length = u32::from_le_bytes(*length) as usize;
    let start =
        rest.len().checked_sub(length).filter(|_| length <= MAX_INDEX_BYTES).ok_or("it does not end with its index")?;
    let index: Index =
        serde_json::from_slice(&rest[start..]).map_err(|error| format!("its index is unreadable ({error})"))?;
    let mut listings: Vec<&Listing> = index.tensors.iter().collect();
    listings.sort_by_key(|listing| listing.offset);
    let (mut tensors, mut free_from) = (Vec::new(), 0);
    for listing in listings {
        let fault = |why: &str| format!("{}: {why}", listing.name);
        let offset = usize::try_from(listing.offset).ok().filter(|offset| (free_from..=start).contains(offset));
        let offset = offset.ok_or_else(|| fault("its offset lies outside the file, or in another tensor"))?;
        let entry = tb::parse(&rest[offset..start]).map_err(|why| fault(&why))?;
        if listing.dtype != dtype_name(entry.precision) {
            return Err(fault(&format!("its type is {:?}, but its header says {}", listing.dtype, entry.precision)));
        }
        let shape = listing.full_shape.clone().unwrap_or_else(|| implied_shape(&listing.shape).into());
        let count = shape.iter().try_fold(1, |count: u64, &length| count.checked_mul(length));
        if count != Some(entry.count)
            || listing.num_weights != entry.count
            || [listing.nm_n, listing.nm_m] != entry.label
        {
            return Err(fault("its shape or pattern disagrees with its header"));
        }
        let tensor = entry.to_tensor(listing.name.clone(), shape, offset);
        let is_transposed = listing.transposed && tensor.shape.len() >= 2;
        let encoding = if is_transposed { Encoding::Rows } else { Encoding::Plain };
        tensors.push(Tensor { pattern: tensor.pattern.or(listing.pattern), is_transposed, encoding, ..tensor });
        free_from = offset + entry.end();
    }
    let config = config_of(&index, &tensors);
    Ok((tensors, config))
}

/// For tests and fuzzing: reads bytes as a `.tb` and as a `.tbm`, and tells whether they are either.
///
/// # Panics
///
/// If what a reader accepts does not fit together.
pub fn exercise_readers(bytes: &[u8]) -> bool {
    let file = tb::TbFile::from_bytes(bytes).ok();
    assert!(file.iter().all(|file| tb::TbFile::from_bytes(&file.to_bytes()).is_ok_and(|again| again == *file)));
    let bundle = parse(bytes).ok();
    for tensor in bundle.iter().flat_map(|(tensors, _)| tensors) {
        let weights = &bytes[tensor.range.clone()];
        assert_eq!(weights.len() as u64, tensor.count() * tensor.stored.bitsize() as u64 / 8);
        if let Some((mask, pattern)) = tensor.mask.clone().zip(tensor.pattern) {
            super::values::first_unmasked(tensor.stored, weights, &bytes[mask], pattern.group());
        }
    }
    file.is_some() || bundle.is_some()
}
