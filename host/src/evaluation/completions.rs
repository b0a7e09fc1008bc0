//! A model's answers to a few prompts, and how fast it writes.

use std::time::Instant;

use serde_json::json;

use crate::device::{Arena, DeviceInfo, Engine};
use crate::formats::Checkpoint;
use crate::inference::{DecoderShape, Detokenizer, Generator, Prompts, Request};
use crate::model::{DecodingFormats, Model, Spec};
use crate::types::{Error, Observer, Result};

/// Prompts for a model without a chat template, and for one with. They are fixed, because a report gets shared and the
/// calibration text may be private.
const PROMPTS: [[&str; 3]; 2] = [
    ["Once upon a time", "The capital of France is", "The best way to learn a language is"],
    ["Tell me a very short story.", "What is the capital of France?", "What is the best way to learn a language?"],
];
const TOKENS_OF_FIXED_PROMPTS: u64 = 32;
const TOKENS_OF_OWN_PROMPTS: u64 = 128;
/// The tokens that are timed, after as many that are not.
const TIMED_TOKENS: u64 = 32;

/// Prompts as a model's tokens, in its chat template if it has one.
pub struct Questions {
    /// Each as it was given, and its tokens.
    pub prompts: Vec<(String, Vec<u32>)>,
    words: Prompts,
    is_chat: bool,
    /// The most tokens in an answer.
    tokens: u64,
}

/// What one model makes of them.
pub struct Answers {
    pub texts: Vec<String>,
    /// The speed of decoding one sequence, unless the model overflows.
    pub tokens_per_second: Option<f64>,
}

impl Questions {
    /// The fixed prompts, as far as they fit in the model's context.
    pub fn fixed(model: &Model) -> Result<Self> {
        let mut own = Self::new(model, TOKENS_OF_FIXED_PROMPTS)?;
        for prompt in PROMPTS[usize::from(own.is_chat)] {
            own.prompts.extend(own.encode(prompt, &model.spec).ok());
        }
        Ok(own)
    }

    /// A user's prompts.
    pub fn given(model: &Model, prompts: &[String]) -> Result<Self> {
        let own = Self::new(model, TOKENS_OF_OWN_PROMPTS)?;
        Ok(Self { prompts: prompts.iter().map(|text| own.encode(text, &model.spec)).collect::<Result<_>>()?, ..own })
    }

    fn new(model: &Model, tokens: u64) -> Result<Self> {
        let words = Prompts::of(model)?;
        let is_chat = Self::in_template(&words, "Hello").is_some();
        Ok(Self { prompts: Vec::new(), words, is_chat, tokens: tokens.min(model.spec.context_length / 2).max(1) })
    }

    fn in_template(words: &Prompts, text: &str) -> Option<String> {
        words.template.as_ref()?.prompt(&[json!({ "role": "user", "content": text })]).ok()
    }

    fn encode(&self, text: &str, spec: &Spec) -> Result<(String, Vec<u32>)> {
        let framed = Self::in_template(&self.words, text);
        let ids = self.words.encode(framed.as_deref().unwrap_or(text), framed.is_some())?;
        match (ids.len() as u64, spec.context_length - self.tokens) {
            (count, most) if (1..=most).contains(&count) => Ok((text.into(), ids)),
            (count, most) => Err(Error::Text(format!(
                "the prompt \"{text:.40}\" has {count} tokens, but this model takes 1 to {most}; shorten it"
            ))),
        }
    }

    /// Plans for a model in the formats that `generate` runs it in.
    pub fn plan(&self, arena: &mut Arena, device: &DeviceInfo, spec: &Spec, checkpoint: &Checkpoint) -> Generator {
        let longest = self.prompts.iter().map(|(_, ids)| ids.len() as u64).fold(1, u64::max);
        let shape = DecoderShape::new(1, longest + self.tokens, longest.min(512));
        Generator::new(arena, spec, &DecodingFormats::smallest(spec, checkpoint, device), shape)
    }

    /// Loads a model, which answers greedily and is then timed.
    pub fn ask(
        &self,
        engine: &Engine,
        generator: &Generator,
        checkpoint: &Checkpoint,
        observer: &dyn Observer,
    ) -> Result<Answers> {
        generator.load(engine, checkpoint)?;
        let (mut runner, mut texts) = (generator.start(engine)?, Vec::new());
        for (_, prompt) in &self.prompts {
            let (mut text, mut detokenizer) = (String::new(), Detokenizer::after(prompt));
            let stop_tokens = self.words.stop_tokens(self.is_chat);
            runner.submit(Request { stop_tokens, ..Request::new(prompt.clone(), self.tokens as usize) }, ())?;
            runner.finish(|(), token| {
                // A model that overflows just ends there; its score reports that.
                if let Ok(token) = token {
                    text += &detokenizer.push(&self.words.tokenizer, token.id, token.finish)?;
                }
                observer.stop_if_cancelled()
            })?;
            texts.push(text);
        }
        let (wanted, mut tokens_per_second) = (TIMED_TOKENS.min(self.tokens), None);
        // The first round records a GPU's graph, and warms the caches.
        for _ in 0..2 {
            let (start, mut written) = (Instant::now(), 0);
            runner.submit(Request::new(vec![0], wanted as usize), ())?;
            runner.finish(|(), token| {
                written += u64::from(token.is_ok());
                observer.stop_if_cancelled()
            })?;
            tokens_per_second = (written == wanted).then(|| wanted as f64 / start.elapsed().as_secs_f64());
        }
        Ok(Answers { texts, tokens_per_second })
    }
}
