//! A few prompts, continued by the dense and by the pruned model, for the report.

use crate::device::{Arena, Engine};
use crate::formats::Checkpoint;
use crate::inference::{DecoderShape, Detokenizer, Generator, Request};
use crate::journal::{Completion, Journal};
use crate::model::{DecodingFormats, Model, Spec, WeightFormat};
use crate::types::Result;

/// The prompts are fixed, because a report gets shared and the calibration text may be private.
const PROMPTS: [&str; 3] = ["Once upon a time", "The capital of France is", "The best way to learn a language is"];
const TOKENS: u64 = 24;
const LONGEST_PROMPT: u64 = 40;

/// The memory to continue the prompts.
pub struct Completions(Generator);

impl Completions {
    /// Gives none unless the whole model fits in `own` within `peak`, the memory that the job takes anyway.
    pub fn new(mut own: Arena, peak: u64, spec: &Spec) -> Option<Self> {
        let seq_len = LONGEST_PROMPT + TOKENS;
        let formats = DecodingFormats::chosen(spec, |_| WeightFormat::Dense);
        let generator = Generator::new(&mut own, spec, &formats, DecoderShape::new(1, seq_len, LONGEST_PROMPT));
        (own.peak() <= peak && seq_len <= spec.context_length).then_some(Self(generator))
    }

    /// Records both models' completions. It overwrites the whole arena.
    pub fn run(&self, engine: &Engine, model: &Model, pruned: &Checkpoint, journal: &mut Journal) -> Result<()> {
        let (tokenizer, mut texts) = (model.tokenizer()?, [Vec::new(), Vec::new()]);
        let encoded = PROMPTS.into_iter().filter_map(|prompt| Some((prompt, tokenizer.encode(prompt, true).ok()?)));
        let prompts: Vec<_> = encoded.filter(|(_, ids)| (1..=LONGEST_PROMPT as usize).contains(&ids.len())).collect();
        for (checkpoint, texts) in [model.checkpoint, pruned].into_iter().zip(&mut texts) {
            self.0.load(engine, checkpoint)?;
            for (_, prompt) in &prompts {
                let (mut text, mut detokenizer, mut runner) =
                    (String::new(), Detokenizer::after(prompt), self.0.start(engine)?);
                let stop_tokens = model.spec.stop_tokens.clone();
                runner.submit(Request { stop_tokens, ..Request::new(prompt.clone(), TOKENS as usize) }, ())?;
                runner.finish(|(), token| {
                    // A model that overflows just ends there; the guard has reported it.
                    if let Ok(token) = token {
                        text += &detokenizer.push(&tokenizer, token.id, token.finish)?;
                    }
                    journal.observer.stop_if_cancelled()
                })?;
                texts.push(text);
            }
        }
        let [dense, pruned] = texts;
        let both = prompts.into_iter().zip(dense.into_iter().zip(pruned));
        journal.results.completions =
            both.map(|((prompt, _), (dense, pruned))| Completion { prompt: prompt.into(), dense, pruned }).collect();
        journal.lap("score");
        Ok(())
    }
}
