//! Text from a dense, pruned or quantized model.

use std::path::PathBuf;
use std::time::Instant;

use serde::Serialize;
use serde_json::Value;

use super::devices;
use super::pool::in_pool;
use crate::device::Arena;
use crate::evaluation::require_finite;
use crate::formats::{Checkpoint, Source, Tokenizer, chat_prompt, read_json};
use crate::inference::{Detokenizer, Generator, Sampling};
use crate::model::{Block, DecodingFormats, Model, WeightFormat};
use crate::types::{DeviceChoice, Error, Event, Level, Observer, Result, human_bytes, require};

/// A prompt to continue.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GenerateJob {
    /// As for [`Job::model`](crate::Job::model), in any format.
    pub model: PathBuf,
    /// The text to continue.
    pub prompt: String,
    /// Whether the prompt is a user's turn, which the model's chat template frames.
    pub chat: bool,
    /// The most tokens to write.
    pub max_tokens: u64,
    /// 0 always takes the likeliest token.
    pub temperature: f64,
    /// Tokens are drawn from the likeliest ones that have this share together.
    pub top_p: f64,
    /// Decides the draws.
    pub seed: u64,
    /// Uses the dense kernels even for 2:4 and quantized layers.
    pub dense: bool,
    /// Where the arithmetic runs.
    pub device: DeviceChoice,
}

impl GenerateJob {
    /// Up to 128 of the likeliest tokens, on the best device.
    pub fn new(model: impl Into<PathBuf>, prompt: impl Into<String>) -> Self {
        let (model, prompt, Sampling { temperature, top_p, seed }) = (model.into(), prompt.into(), Sampling::GREEDY);
        Self {
            model,
            prompt,
            chat: false,
            max_tokens: 128,
            temperature,
            top_p,
            seed,
            dense: false,
            device: DeviceChoice::Auto,
        }
    }
}

/// What a model wrote.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Generation {
    /// Without the prompt and the end token.
    pub text: String,
    /// Without the prompt, but with any end token.
    pub token_ids: Vec<u32>,
    /// From the first token to the last; with only one, from the start of the prompt.
    pub tokens_per_second: f64,
    /// The prompt's length.
    pub prompt_tokens: u64,
    /// Whether the model ended the text itself.
    pub ended: bool,
    /// Layers that ran as packed 2:4 weights.
    pub sparse_layers: u64,
    /// Layers whose weights stayed quantized on the device.
    pub quantized_layers: u64,
    /// `cpu` or `cuda:N`.
    pub device: String,
}

/// Continues a prompt. The observer gets the text piece by piece, as [`Event::Text`].
pub fn generate(job: &GenerateJob, observer: &dyn Observer) -> Result<Generation> {
    require(&[
        (job.max_tokens > 0, "--max-tokens must be at least 1"),
        ((0.0..1e6).contains(&job.temperature), "--temperature must be a number from 0 up"),
        (job.top_p > 0.0 && job.top_p <= 1.0, "--top-p must be above 0, and at most 1"),
    ])?;
    in_pool(|| {
        let checkpoint = Checkpoint::open(&Source::find(&job.model, observer)?.path)?;
        let model = Model::new(&checkpoint)?;
        if let Some(message) = checkpoint.ignored_adapter() {
            observer.say(Level::Warn, message);
        }
        let (spec, tokenizer) = (&model.spec, model.tokenizer()?);
        let prompt = prompt_ids(job, &model, &tokenizer)?;
        let (prompt_tokens, stops) =
            (prompt.len() as u64, stop_tokens(&model, tokenizer.end_token().filter(|_| job.chat)));
        let most = job.max_tokens.min(spec.context_length - prompt_tokens);
        if most < job.max_tokens {
            observer.say(Level::Warn, format!("the model's context leaves room for only {most} tokens"));
        }
        require_finite(&checkpoint)?;

        let (mut engine, mut arena) = (devices::open(job.device, observer)?, Arena::default());
        let formats = match job.dense {
            true => DecodingFormats::chosen(spec, |_| WeightFormat::Dense),
            false => DecodingFormats::smallest(spec, &checkpoint, engine.info()),
        };
        let generator = Generator::new(&mut arena, spec, &formats, prompt_tokens, prompt_tokens + most);
        if arena.peak() > engine.room() {
            let [needed, room] = [arena.peak(), engine.room()].map(human_bytes);
            return Err(Error::Device(format!(
                "the model and its KV cache need {needed}, but {room} is free; lower --max-tokens, or try another --device"
            )));
        }
        engine.reserve(&arena)?;
        generator.load(&engine, &checkpoint)?;

        let (mut detokenizer, mut text) = (Detokenizer::after(&tokenizer, &prompt), String::new());
        let (mut token_ids, mut times) = (Vec::new(), vec![Instant::now()]);
        let sampling = Sampling { temperature: job.temperature, top_p: job.top_p, seed: job.seed };
        generator.run(&engine, &prompt, most, sampling, |token| {
            token_ids.push(token);
            times.push(Instant::now());
            let goes_on = !stops.contains(&token);
            if goes_on {
                detokenizer.push(token);
            }
            if let Some(piece) = detokenizer.take_text(!goes_on || token_ids.len() as u64 == most)? {
                observer.notify(Event::Text(&piece));
                text += &piece;
            }
            observer.stop_if_cancelled().map(|()| goes_on)
        })?;
        let timed = &times[usize::from(times.len() > 2)..];
        let layers_in = |is_counted: fn(WeightFormat) -> bool| {
            let projections = generator.network.blocks.iter().flat_map(Block::projections);
            projections.filter(|own| is_counted(own.weight().format())).map(|own| own.spec.layers().len() as u64).sum()
        };
        Ok(Generation {
            text,
            tokens_per_second: (timed.len() - 1) as f64 / (timed[timed.len() - 1] - timed[0]).as_secs_f64(),
            ended: token_ids.last().is_some_and(|token| stops.contains(token)),
            token_ids,
            prompt_tokens,
            sparse_layers: layers_in(|format| format == WeightFormat::Sparse24),
            quantized_layers: layers_in(|format| {
                matches!(format, WeightFormat::Quantized(_) | WeightFormat::SparseQuantized(_))
            }),
            device: engine.info().id.clone(),
        })
    })
}

fn prompt_ids(job: &GenerateJob, model: &Model, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let text = if job.chat { chat_prompt(&model.checkpoint.folder, &job.prompt)? } else { job.prompt.clone() };
    // A template has the start token in it, if the model takes one.
    let mut ids = tokenizer.encode(&text, !job.chat)?;
    ids.extend(model.spec.start_token.or(model.spec.end_token).filter(|_| ids.is_empty()));
    match ids.len() as u64 {
        0 => Err(Error::Usage("--prompt is empty, and the model has no start token; give it a word".into())),
        count if count >= model.spec.context_length => Err(Error::Usage(format!(
            "--prompt has {count} tokens, but the model's context is {}; shorten it",
            model.spec.context_length
        ))),
        _ => Ok(ids),
    }
}

/// A chat model may name the end of a turn only in its generation_config.json, or as its tokenizer's end token.
fn stop_tokens(model: &Model, end_of_turn: Option<u32>) -> Vec<u32> {
    let config: Value = read_json(&model.checkpoint.folder.join("generation_config.json")).unwrap_or_default();
    let ids = &config["eos_token_id"];
    let more = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice).iter().filter_map(Value::as_u64);
    more.map(|id| id as u32).chain(model.spec.stop_tokens.iter().copied()).chain(end_of_turn).collect()
}
