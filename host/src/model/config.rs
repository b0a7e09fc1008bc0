//! From config.json, as transformers 4 or 5 writes it, to a [`Spec`]. What changes the arithmetic and is not
//! implemented is refused by name.

use serde_json::{Map, Value};
use tb_kernels::ops::Attention;

use super::Spec;
use super::rope::{Rotary, Scaling};

pub const FAMILY: &str = "llama";

type Parsed<T> = Result<T, String>;

/// A JSON object in which `null` means absent.
#[derive(Clone, Copy)]
struct Fields<'a>(&'a Map<String, Value>);

impl<'a> Fields<'a> {
    fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    fn typed<T>(self, key: &str, default: Option<T>, kind: &str, convert: impl Fn(&Value) -> Option<T>) -> Parsed<T> {
        match self.get(key) {
            None => default.ok_or_else(|| format!("{key} is missing; restore the model's own config")),
            Some(value) => convert(value).ok_or_else(|| format!("{key} is {value}, but must be {kind}")),
        }
    }

    fn size(self, key: &str, default: Option<u64>) -> Parsed<u64> {
        self.typed(key, default, "a positive whole number", |value| {
            value.as_u64().filter(|size| (1..1 << 30).contains(size))
        })
    }

    fn number(self, key: &str, default: Option<f64>) -> Parsed<f64> {
        self.typed(key, default, "a positive number", |value| value.as_f64().filter(|&number| number > 0.0))
    }

    /// Refuses any value but the usual ones.
    fn only(self, key: &str, usual: &[Value]) -> Parsed<()> {
        match self.get(key).filter(|value| !usual.contains(value)) {
            Some(value) => Err(format!("{key} is {value}, which is not supported; only {} is", usual[0])),
            None => Ok(()),
        }
    }
}

/// `has_tensor` tells how tied weights are stored.
pub fn parse(config: &Map<String, Value>, has_tensor: impl Fn(&str) -> bool) -> Parsed<Spec> {
    let fields = Fields(config);
    fields.get("model_type").ok_or("model_type is missing; restore the model's own config")?;
    fields.only("model_type", &[FAMILY.into()])?;
    if fields.get("quantization_config").is_some() {
        return Err("quantization_config marks a quantized model; prune its 16-bit original, then quantize".into());
    }
    fields.only("hidden_act", &["silu".into(), "swish".into()])?;
    for key in ["attention_bias", "mlp_bias", "rope_interleaved"] {
        fields.only(key, &[false.into()])?;
    }

    let (width, heads) = (fields.size("hidden_size", None)?, fields.size("num_attention_heads", None)?);
    let key_heads = fields.size("num_key_value_heads", Some(heads))?;
    if !heads.is_multiple_of(key_heads) {
        return Err(format!("num_key_value_heads ({key_heads}) must divide num_attention_heads ({heads})"));
    }
    let head_width = fields.size("head_dim", Some(width / heads))?;
    if !head_width.is_multiple_of(2) || !(2..=Attention::MAX_HEAD_WIDTH.into()).contains(&head_width) {
        return Err(format!(
            "head_dim is {head_width}; only even widths up to {} are supported",
            Attention::MAX_HEAD_WIDTH
        ));
    }

    let vocabulary = fields.size("vocab_size", None)?;
    let (embedding, head) = ("model.embed_tokens.weight", "lm_head.weight");
    let tied = fields.typed("tie_word_embeddings", Some(false), "true or false", Value::as_bool)?;
    let embedding = if tied && !has_tensor(embedding) && has_tensor(head) { head } else { embedding };
    let token = |key| {
        fields
            .get(key)
            .and_then(|ids| ids.get(0).unwrap_or(ids).as_u64())
            .filter(|&id| id < vocabulary)
            .map(|id| id as u32)
    };
    Ok(Spec {
        blocks: fields.size("num_hidden_layers", None)?,
        width,
        mlp_width: fields.size("intermediate_size", None)?,
        heads,
        key_heads,
        head_width,
        vocabulary,
        context: fields.size("max_position_embeddings", Some(2048))?,
        norm_epsilon: fields.number("rms_norm_eps", Some(1e-6))? as f32,
        start_token: token("bos_token_id"),
        end_token: token("eos_token_id"),
        rotary: rotary(fields)?,
        embedding,
        head: if tied { embedding } else { head },
    })
}

fn rotary(config: Fields) -> Parsed<Rotary> {
    let (key, empty) =
        (if config.get("rope_scaling").is_some() { "rope_scaling" } else { "rope_parameters" }, Map::new());
    let rope =
        Fields(config.get(key).map_or(Some(&empty), Value::as_object).ok_or(format!("{key} must be an object"))?);
    for fields in [config, rope] {
        fields.only("partial_rotary_factor", &[1.0.into(), 1.into()])?;
    }
    let scaling = match rope.get("rope_type").or(rope.get("type")).map_or(Some("default"), Value::as_str) {
        Some("default") => Scaling::None,
        Some("linear") => Scaling::Linear { factor: rope.number("factor", None)? },
        Some("llama3") => {
            let context = rope.number("original_max_position_embeddings", None)?;
            Scaling::Llama3 {
                factor: rope.number("factor", None)?,
                low: rope.number("low_freq_factor", None)? / context,
                high: rope.number("high_freq_factor", None)? / context,
            }
        }
        other => {
            return Err(format!(
                "{key} has the type {}; only default, linear and llama3 are supported",
                other.unwrap_or("?")
            ));
        }
    };
    Ok(Rotary { base: rope.number("rope_theta", Some(config.number("rope_theta", Some(1e4))?))?, scaling })
}
