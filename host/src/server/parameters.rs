//! From the body of a request to the sequences that answer it.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use crate::inference::{Prompts, Request, Sampling};

/// Longer texts are refused before they are tokenized, which is slow.
const MOST_BYTES_FOR_A_TOKEN: usize = 32;
const MOST_STOPS: usize = 16;
const MOST_STOP_BYTES: usize = 256;
const MOST_TOP_LOGPROBS: usize = 20;
/// What OpenAI's completions have by default. A chat has the rest of the context.
const USUAL_COMPLETION_TOKENS: usize = 16;

/// The model behind the server.
pub struct Served {
    pub name: String,
    pub prompts: Prompts,
    pub vocabulary: u32,
    /// The most tokens in a prompt and its answer together.
    pub context: usize,
    /// Those of the KV cache.
    pub pages: u64,
}

impl Served {
    pub fn require_name(&self, name: &str) -> ApiResult<()> {
        let missing = || format!("this server has the model {:?}, and not {name:?}", self.name);
        (name == self.name)
            .then_some(())
            .ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, "model_not_found", missing()))
    }
}

/// A request that has been checked.
pub struct Completion {
    pub is_chat: bool,
    /// One for each choice: all of the first prompt's, then all of the next one's.
    pub sequences: Vec<Request>,
    /// Those of all prompts, each counted once.
    pub prompt_tokens: usize,
    /// For each choice, its prompt's text if that is to be echoed.
    pub echoes: Vec<Option<String>>,
    /// With `max_tokens` 0, each sequence has one token that is dropped.
    pub writes: bool,
    pub stops: Vec<String>,
    pub streams: bool,
    pub streams_usage: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    fn all(self) -> Vec<T> {
        match self {
            Self::One(one) => vec![one],
            Self::Many(many) => many,
        }
    }
}

impl Completion {
    /// Reads a request of at most so many choices.
    pub fn parse(served: &Served, body: &[u8], is_chat: bool, most_choices: usize) -> ApiResult<Self> {
        let not_json = |why| {
            ApiError::new(
                StatusCode::BAD_REQUEST,
                "invalid_json",
                format!("the body must be a JSON object in UTF-8: {why}"),
            )
        };
        // A body that comes from a file may start with a byte order mark.
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let mut fields = Fields::new(String::new(), serde_json::from_slice(body).map_err(not_json)?);
        fields.take::<String>("model", "a string")?.map_or(Ok(()), |name| served.require_name(&name))?;
        let (sampling, stops) = (sampling(&mut fields, served.vocabulary)?, stops(&mut fields)?);
        let choices = fields.whole_number("n", 1..=most_choices)?.unwrap_or(1);
        let (streams, streams_usage) = (fields.flag("stream")?, streams_usage(&mut fields)?);
        let stop_tokens = if fields.flag("ignore_eos")? { Vec::new() } else { served.prompts.stop_tokens(is_chat) };
        let (max_tokens, logprobs) = (max_tokens(&mut fields)?, logprobs(&mut fields, is_chat)?);
        let (name, echo) = if is_chat { ("messages", false) } else { ("prompt", fields.flag("echo")?) };
        let prompts = match is_chat {
            true => vec![Prompt::Text(chat_text(&mut fields, served)?)],
            false => fields.require::<OneOrMany<_>>(name, "a text, a list of token ids, or a list of those")?.all(),
        };
        allow_what_asks_for_nothing(&mut fields, choices);
        fields.finish()?;
        if prompts.len() * choices > most_choices {
            return Err(ApiError::invalid(
                name,
                format_args!("times n must be at most {most_choices}; split the request"),
            ));
        }

        let (sequences, echoes, writes) = (Vec::new(), Vec::new(), max_tokens != Some(0));
        let mut all = Self { is_chat, sequences, prompt_tokens: 0, echoes, writes, stops, streams, streams_usage };
        for prompt in prompts {
            let ids = tokens(served, name, &prompt, is_chat)?;
            let text = match prompt {
                _ if !echo => None,
                Prompt::Text(text) => Some(text),
                Prompt::Tokens(ids) => Some(served.prompts.tokenizer.decode(&ids)?),
            };
            let usual = if is_chat { usize::MAX } else { USUAL_COMPLETION_TOKENS };
            let most = max_tokens.unwrap_or(usual.min(served.context.saturating_sub(ids.len())).max(1));
            if ids.len().saturating_add(most) > served.context {
                let (count, context) = (ids.len(), served.context);
                let why = format!(
                    "has {count} tokens, and {most} more exceed the context of {context}; shorten it, or lower max_tokens"
                );
                return Err(ApiError::invalid(name, why).with_code("context_length_exceeded"));
            }
            all.prompt_tokens += ids.len();
            for choice in 0..choices as u64 {
                let seed =
                    if choice == 0 { sampling.seed } else { xxh3_64_with_seed(&choice.to_le_bytes(), sampling.seed) };
                all.echoes.push(text.clone());
                all.sequences.push(Request {
                    prompt: ids.clone(),
                    max_tokens: most.max(1),
                    sampling: Sampling { seed, ..sampling.clone() },
                    stop_tokens: stop_tokens.clone(),
                    logprobs,
                    scores_prompt: echo && logprobs.is_some(),
                });
            }
        }
        Ok(all)
    }
}

fn sampling(fields: &mut Fields, vocabulary: u32) -> ApiResult<Sampling> {
    let wanted = format!("an object from token ids below {vocabulary} to numbers from -100 to 100");
    let biases: BTreeMap<u32, f32> = fields.take("logit_bias", &wanted)?.unwrap_or_default();
    if biases.iter().any(|(&token, bias)| token >= vocabulary || bias.abs() > 100.0) {
        return Err(fields.invalid("logit_bias", format_args!("must be {wanted}")));
    }
    let seed = fields.whole_number("seed", i128::from(i64::MIN)..=u64::MAX.into())?;
    Ok(Sampling {
        temperature: fields.number("temperature", 0.0..=100.0)?.unwrap_or(1.0),
        top_p: fields.number("top_p", 0.0..=1.0)?.unwrap_or(1.0),
        // Other servers take both -1 and 0 for no limit.
        top_k: fields.whole_number("top_k", -1..=i32::MAX)?.filter(|&count| count > 0).map(|count| count as usize),
        presence_penalty: fields.number("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0) as f32,
        frequency_penalty: fields.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0) as f32,
        repetition_penalty: fields.number("repetition_penalty", 0.01..=100.0)?.unwrap_or(1.0) as f32,
        logit_bias: biases.into_iter().collect(),
        seed: seed.map_or_else(|| fastrand::u64(..), |seed| seed as u64),
    })
}

fn stops(fields: &mut Fields) -> ApiResult<Vec<String>> {
    let wanted = format!("a string of 1 to {MOST_STOP_BYTES} bytes, or a list of up to {MOST_STOPS} of them");
    let stops = fields.take::<OneOrMany<String>>("stop", &wanted)?.map(OneOrMany::all).unwrap_or_default();
    match stops.len() <= MOST_STOPS && stops.iter().all(|stop| (1..=MOST_STOP_BYTES).contains(&stop.len())) {
        true => Ok(stops),
        false => Err(fields.invalid("stop", format_args!("must be {wanted}"))),
    }
}

fn streams_usage(fields: &mut Fields) -> ApiResult<bool> {
    let mut options =
        Fields::new("stream_options.".into(), fields.take("stream_options", "an object")?.unwrap_or_default());
    let streams_usage = options.flag("include_usage")?;
    options.allow("include_obfuscation", &[json!(false)]);
    options.finish().map(|()| streams_usage)
}

fn max_tokens(fields: &mut Fields) -> ApiResult<Option<usize>> {
    let range = || 0..=u32::MAX as usize;
    match (fields.whole_number("max_tokens", range())?, fields.whole_number("max_completion_tokens", range())?) {
        (Some(old), Some(new)) if old != new => {
            Err(fields.invalid("max_tokens", "contradicts max_completion_tokens; give one"))
        }
        (old, new) => Ok(old.or(new)),
    }
}

/// How many of the likeliest tokens are wanted, if log-probabilities are.
fn logprobs(fields: &mut Fields, is_chat: bool) -> ApiResult<Option<usize>> {
    if !is_chat {
        fields.allow("logprobs", &[json!(false)]);
        return fields.whole_number("logprobs", 0..=MOST_TOP_LOGPROBS);
    }
    match (fields.flag("logprobs")?, fields.whole_number("top_logprobs", 0..=MOST_TOP_LOGPROBS)?.unwrap_or(0)) {
        (false, 1..) => Err(fields.invalid("top_logprobs", "needs logprobs to be true")),
        (is_wanted, top) => Ok(is_wanted.then_some(top)),
    }
}

/// Many clients spell out OpenAI's defaults.
fn allow_what_asks_for_nothing(fields: &mut Fields, choices: usize) {
    for name in ["user", "metadata", "safety_identifier", "prompt_cache_key", "parallel_tool_calls"] {
        fields.ignore(name);
    }
    fields.allow("best_of", &[json!(choices)]);
    fields.allow("suffix", &[json!("")]);
    fields.allow("tools", &[json!([])]);
    fields.allow("tool_choice", &[json!("none"), json!("auto")]);
    fields.allow("response_format", &[json!({"type": "text"})]);
    fields.allow("modalities", &[json!(["text"])]);
    fields.allow("service_tier", &[json!("auto"), json!("default")]);
    fields.allow("store", &[json!(false)]);
}

/// The messages, through the model's template.
fn chat_text(fields: &mut Fields, served: &Served) -> ApiResult<String> {
    let given: Vec<Map<String, Value>> = fields.require("messages", "a list of objects")?;
    let messages =
        given.into_iter().enumerate().map(|(index, own)| message(Fields::new(format!("messages[{index}]."), own)));
    let (messages, refuse) = (messages.collect::<ApiResult<Vec<_>>>()?, |why: &str| fields.invalid("messages", why));
    match &served.prompts.template {
        _ if messages.is_empty() => Err(refuse("must not be empty")),
        None => Err(refuse("need a chat template, and this model has none; use /v1/completions")),
        Some(template) => {
            template.prompt(&messages).map_err(|why| refuse(&format!("fail in the model's chat template: {why}")))
        }
    }
}

fn message(mut fields: Fields) -> ApiResult<Value> {
    #[derive(Deserialize)]
    #[serde(tag = "type", rename_all = "lowercase")]
    enum Part {
        Text { text: String },
    }
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Content {
        Text(String),
        Parts(Vec<Part>),
    }
    const ROLES: &str = "system, developer, user or assistant";
    let role = match fields.require::<String>("role", ROLES)? {
        role if role == "developer" => "system".into(),
        role if ["system", "user", "assistant"].contains(&&role[..]) => role,
        _ => return Err(fields.invalid("role", format_args!("must be {ROLES}"))),
    };
    let content = match fields.require("content", "a string, or a list of parts of the type text")? {
        Content::Text(text) => text,
        Content::Parts(parts) => Vec::from_iter(parts.into_iter().map(|Part::Text { text }| text)).join("\n"),
    };
    let mut message = json!({"role": role, "content": content});
    if let Some(name) = fields.take::<String>("name", "a string")? {
        message["name"] = name.into();
    }
    fields.allow("tool_calls", &[json!([])]);
    fields.allow("annotations", &[json!([])]);
    fields.finish().map(|()| message)
}

fn tokens(served: &Served, name: &str, prompt: &Prompt, is_chat: bool) -> ApiResult<Vec<u32>> {
    let most_bytes = MOST_BYTES_FOR_A_TOKEN * served.context;
    let ids = match prompt {
        Prompt::Text(text) if text.len() > most_bytes => {
            let why = format!(
                "has over {most_bytes} bytes, too many for the context of {} tokens; shorten it",
                served.context
            );
            return Err(ApiError::invalid(name, why).with_code("context_length_exceeded"));
        }
        Prompt::Text(text) => served
            .prompts
            .encode(text, is_chat)
            .map_err(|why| ApiError::invalid(name, format_args!("cannot be tokenized: {why}")))?,
        Prompt::Tokens(ids) => ids.clone(),
    };
    match ids.iter().max() {
        None => Err(ApiError::invalid(name, "must have at least one token")),
        Some(&id) if id >= served.vocabulary => Err(ApiError::invalid(
            name,
            format_args!("has the token {id}, but the model has only {}", served.vocabulary),
        )),
        _ => Ok(ids),
    }
}
