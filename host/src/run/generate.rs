//! Text from a dense or a pruned model.

use std::path::PathBuf;
use std::time::Instant;

use serde::Serialize;
use serde_json::Value;

use super::{devices, in_pool};
use crate::device::Arena;
use crate::formats::{Checkpoint, Source, Tokenizer, chat_prompt, read_json};
use crate::model::{Block, Model, Network, Site};
use crate::pipeline::{self, Continuer, Sampling};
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
    /// Uses the dense products even for 2:4 layers.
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
    /// Layers that ran packed.
    pub sparse_layers: u64,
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
        let (spec, tokenizer) = (&model.spec, model.tokenizer()?);
        let prompt = prompt_ids(job, &model, &tokenizer)?;
        let (prompt_tokens, stops) = (prompt.len() as u64, stop_tokens(&model));
        let most = job.max_tokens.min(spec.context - prompt_tokens);
        if most < job.max_tokens {
            observer.say(Level::Warn, format!("the model's context leaves room for only {most} tokens"));
        }
        pipeline::require_finite(&checkpoint)?;

        let (mut engine, mut arena) = (devices::open(job.device, observer)?, Arena::default());
        let sites = (0..spec.blocks).flat_map(|block| Site::ALL.map(|site| (block, site)));
        let packed: Vec<_> = sites
            .filter(|&(block, site)| !job.dense && Block::can_pack(spec, site) && model.is_two_of_four(block, site))
            .collect();
        let network = Network::packed(&mut arena, spec, prompt_tokens, |block, site| packed.contains(&(block, site)));
        let continuer = Continuer::new(&mut arena, spec, network, [prompt_tokens, prompt_tokens + most]);
        if arena.peak() > engine.room() {
            let [needed, room] = [arena.peak(), engine.room()].map(human_bytes);
            return Err(Error::Device(format!(
                "the model and its cache need {needed}, but {room} is free; lower --max-tokens, or try another --device"
            )));
        }
        engine.reserve(&arena)?;
        continuer.load(&engine, &model)?;

        let (mut transcript, mut token_ids, mut times) =
            (Transcript::after(&tokenizer, &prompt), Vec::new(), vec![Instant::now()]);
        let sampling = Sampling { temperature: job.temperature, top_p: job.top_p, seed: job.seed };
        continuer.run(&engine, spec, (&prompt, most), sampling, |token| {
            token_ids.push(token);
            times.push(Instant::now());
            let goes_on = !stops.contains(&token);
            transcript.ids.extend(goes_on.then_some(token));
            transcript.show(observer, !goes_on || token_ids.len() as u64 == most)?;
            observer.stop_if_cancelled().map(|()| goes_on)
        })?;
        let timed = &times[usize::from(times.len() > 2)..];
        Ok(Generation {
            text: transcript.text,
            tokens_per_second: (timed.len() - 1) as f64 / (timed[timed.len() - 1] - timed[0]).as_secs_f64(),
            ended: token_ids.last().is_some_and(|token| stops.contains(token)),
            token_ids,
            prompt_tokens,
            sparse_layers: packed.iter().map(|&(block, site)| spec.layers(block, site).len() as u64).sum(),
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
        count if count >= model.spec.context => Err(Error::Usage(format!(
            "--prompt has {count} tokens, but the model's context is {}; shorten it",
            model.spec.context
        ))),
        _ => Ok(ids),
    }
}

/// A chat model may name the end of a turn only in its generation_config.json.
fn stop_tokens(model: &Model) -> Vec<u32> {
    let config: Value = read_json(&model.checkpoint.folder.join("generation_config.json")).unwrap_or_default();
    let ids = &config["eos_token_id"];
    let more = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice).iter().filter_map(Value::as_u64);
    more.map(|id| id as u32).chain(model.spec.stop_tokens.iter().copied()).collect()
}

/// Turns tokens into text as they come. A token's text depends on those before it, and may end in half a character.
struct Transcript<'a> {
    tokenizer: &'a Tokenizer,
    /// A few that have been shown, and then those that have not.
    ids: Vec<u32>,
    shown: usize,
    text: String,
}

impl<'a> Transcript<'a> {
    fn after(tokenizer: &'a Tokenizer, prompt: &[u32]) -> Self {
        Self { tokenizer, ids: prompt.into(), shown: prompt.len(), text: String::new() }
    }

    fn show(&mut self, observer: &dyn Observer, is_last: bool) -> Result<()> {
        let (before, all) = (self.tokenizer.decode(&self.ids[..self.shown])?, self.tokenizer.decode(&self.ids)?);
        let piece = all
            .strip_prefix(&before)
            .map_or_else(|| self.tokenizer.decode(&self.ids[self.shown..]), |piece| Ok(piece.into()))?;
        if !piece.is_empty() && (is_last || !piece.ends_with(char::REPLACEMENT_CHARACTER)) {
            observer.notify(Event::Text(&piece));
            self.text += &piece;
            self.ids.drain(..self.shown);
            self.shown = self.ids.len();
        }
        Ok(())
    }
}
