//! Text from a dense, pruned or quantized model.

use std::path::PathBuf;
use std::time::Instant;

use serde::Serialize;
use serde_json::{Value, json};

use super::loading::{self, Loader};
use super::pool::in_pool;
use crate::inference::{DecoderShape, Detokenizer, Finish, Prompts, Request, Runner, Sampling};
use crate::model::{Block, Model, WeightFormat};
use crate::types::{DeviceChoice, Error, Event, Level, Observer, Result, require};

/// The most tokens that a conversation keeps.
const CHAT_TOKENS: u64 = 16384;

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
    /// A system message to go before the user's turn. It implies `chat`.
    pub system: Option<String>,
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
        let (model, prompt, Sampling { temperature, top_p, seed, .. }) =
            (model.into(), prompt.into(), Sampling::GREEDY);
        Self {
            model,
            prompt,
            chat: false,
            system: None,
            max_tokens: 128,
            temperature,
            top_p,
            seed,
            dense: false,
            device: DeviceChoice::Auto,
        }
    }

    fn check(&self) -> Result<()> {
        require(&[
            (self.max_tokens > 0, "--max-tokens must be at least 1"),
            ((0.0..1e6).contains(&self.temperature), "--temperature must be a number from 0 up"),
            (self.top_p > 0.0 && self.top_p <= 1.0, "--top-p must be above 0, and at most 1"),
        ])
    }

    /// The messages before the user's first turn.
    fn opening(&self) -> Vec<Value> {
        self.system.iter().map(|text| message("system", text)).collect()
    }

    fn request(&self, prompt: Vec<u32>, max_tokens: u64, stop_tokens: Vec<u32>) -> Request {
        let sampling =
            Sampling { temperature: self.temperature, top_p: self.top_p, seed: self.seed, ..Sampling::GREEDY };
        Request { sampling, stop_tokens, ..Request::new(prompt, max_tokens as usize) }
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
    job.check()?;
    in_pool(|| {
        let checkpoint = loading::open(&job.model, observer)?;
        let (model, is_chat) = (Model::new(&checkpoint)?, job.chat || job.system.is_some());
        let (context, prompts) = (model.spec.context_length, Prompts::of(&model)?);
        let prompt = match is_chat {
            true => chat_prompt(&model, &prompts, &[job.opening(), vec![message("user", &job.prompt)]].concat())?,
            false => prompts.encode(&job.prompt, false)?,
        };
        let prompt_tokens = prompt.len() as u64;
        let too_long = format!("--prompt has {prompt_tokens} tokens, but the model's context is {context}; shorten it");
        require(&[
            (prompt_tokens > 0, "--prompt is empty, and the model has no start token; give it a word"),
            (prompt_tokens < context, &too_long),
        ])?;
        let most = job.max_tokens.min(context - prompt_tokens);
        if most < job.max_tokens {
            observer.say(Level::Warn, format!("the model's context leaves room for only {most} tokens"));
        }
        let loader = Loader::new(&model, job.device, job.dense, observer)?;
        let shape = DecoderShape::new(1, prompt_tokens + most, prompt_tokens.min(loader.usual_chunk_tokens()));
        let (engine, generator) = loader.load(shape, "lower --max-tokens, or try another --device")?;
        let request = job.request(prompt, most, prompts.stop_tokens(is_chat));
        let Written { text, token_ids, times, ended } =
            write(&mut generator.start(&engine)?, &prompts, request, observer)?;
        let timed = &times[usize::from(times.len() > 2)..];
        let layers_in = |is_counted: fn(WeightFormat) -> bool| {
            let projections = generator.network.blocks.iter().flat_map(Block::projections);
            projections.filter(|own| is_counted(own.weight().format())).map(|own| own.spec.layers().len() as u64).sum()
        };
        Ok(Generation {
            text,
            tokens_per_second: (timed.len() - 1) as f64 / (timed[timed.len() - 1] - timed[0]).as_secs_f64(),
            ended,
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

/// Holds a conversation, in which `turns` gives the user's words, and the observer gets each answer as [`Event::Text`].
///
/// The job's `prompt` and `chat` are not used, and its `max_tokens` holds for each answer. When the context fills up,
/// the oldest turns are dropped.
pub fn chat(job: &GenerateJob, turns: impl Iterator<Item = String> + Send, observer: &dyn Observer) -> Result<()> {
    job.check()?;
    in_pool(|| {
        let checkpoint = loading::open(&job.model, observer)?;
        let model = Model::new(&checkpoint)?;
        let (prompts, opening, mut earlier) = (Prompts::of(&model)?, job.opening(), Vec::new());
        // A template that fails is found before the model is loaded.
        chat_prompt(&model, &prompts, &[&opening[..], &[message("user", "Hello")]].concat())?;
        let loader = Loader::new(&model, job.device, job.dense, observer)?;
        let wanted = model.spec.usual_context().min(CHAT_TOKENS);
        let shape = loader.fit(DecoderShape::new(1, wanted, wanted.min(loader.usual_chunk_tokens())));
        let (engine, generator) = loader.load(shape, "quantize it, or try another --device")?;
        let (mut runner, context) = (generator.start(&engine)?, shape.seq_len);
        for turn in turns.map(|text| [message("user", &text)]) {
            let prompt_with = |earlier: &[Value]| chat_prompt(&model, &prompts, &[&opening, earlier, &turn].concat());
            if prompt_with(&[])?.len() as u64 >= context {
                observer.say(Level::Warn, format!("that does not fit in the context of {context} tokens; shorten it"));
                continue;
            }
            let mut prompt = prompt_with(&earlier)?;
            while !earlier.is_empty() && prompt.len() as u64 + job.max_tokens.min(context / 2) > context {
                observer.say(Level::Warn, "the context is full, so the model no longer sees the oldest turn");
                earlier.drain(..2);
                prompt = prompt_with(&earlier)?;
            }
            let most = job.max_tokens.min(context - prompt.len() as u64);
            let answer = write(&mut runner, &prompts, job.request(prompt, most, prompts.stop_tokens(true)), observer)?;
            earlier.extend(turn.into_iter().chain([message("assistant", &answer.text)]));
        }
        observer.stop_if_cancelled()
    })
}

struct Written {
    text: String,
    token_ids: Vec<u32>,
    /// The start, and then that of each token.
    times: Vec<Instant>,
    ended: bool,
}

fn write(runner: &mut Runner<()>, prompts: &Prompts, request: Request, observer: &dyn Observer) -> Result<Written> {
    let mut detokenizer = Detokenizer::after(&request.prompt);
    let mut all = Written { text: String::new(), token_ids: Vec::new(), times: vec![Instant::now()], ended: false };
    runner.submit(request, ())?;
    while runner.is_busy() {
        runner.step(|(), token| {
            let token = token?;
            all.token_ids.push(token.id);
            all.times.push(Instant::now());
            all.ended = token.finish == Some(Finish::Stop);
            let piece = detokenizer.push(&prompts.tokenizer, token.id, token.finish)?;
            if !piece.is_empty() {
                observer.notify(Event::Text(&piece));
                all.text += &piece;
            }
            Ok(())
        })?;
        observer.stop_if_cancelled()?;
    }
    Ok(all)
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn chat_prompt(model: &Model, prompts: &Prompts, messages: &[Value]) -> Result<Vec<u32>> {
    let (folder, flag) =
        (model.checkpoint.folder.display(), if messages[0]["role"] == "system" { "--system" } else { "--chat" });
    let missing = || Error::Model(format!("the model in {folder} has no chat template; leave out {flag}"));
    let failed = |why| Error::Model(format!("the chat template in {folder} fails ({why}); leave out {flag}"));
    prompts.encode(&prompts.template.as_ref().ok_or_else(missing)?.prompt(messages).map_err(failed)?, true)
}
