//! A few prompts, continued by the dense and by the pruned model, for the report.

use super::{Completion, Continuer, Journal, Sampling};
use crate::device::{Arena, Engine};
use crate::model::{Model, Network};
use crate::types::{Error, Result};

/// Fixed, because a report gets shared and the calibration text may be private.
const PROMPTS: [&str; 3] = ["Once upon a time", "The capital of France is", "The best way to learn a language is"];
const TOKENS: u64 = 24;
const LONGEST_PROMPT: u64 = 40;

/// The plan for that.
pub struct Showcase(Continuer);

impl Showcase {
    /// None unless the whole model fits in the memory that the job takes anyway.
    pub fn new(arena: &Arena, model: &Model) -> Option<Self> {
        let (mut own, spec) = (Arena::default(), &model.spec);
        let network = Network::new(&mut own, spec, LONGEST_PROMPT);
        let continuer = Continuer::new(&mut own, spec, network, [LONGEST_PROMPT, LONGEST_PROMPT + TOKENS]);
        (own.peak() <= arena.peak() && LONGEST_PROMPT + TOKENS <= spec.context).then_some(Self(continuer))
    }

    /// It takes the whole arena.
    pub fn run(&self, engine: &Engine, models: [&Model; 2], journal: &mut Journal) -> Result<()> {
        let (tokenizer, mut texts) = (models[0].tokenizer()?, [Vec::new(), Vec::new()]);
        let encoded = PROMPTS.into_iter().filter_map(|prompt| Some((prompt, tokenizer.encode(prompt, true).ok()?)));
        let prompts: Vec<_> = encoded.filter(|(_, ids)| (1..=LONGEST_PROMPT as usize).contains(&ids.len())).collect();
        for (model, texts) in models.into_iter().zip(&mut texts) {
            self.0.load(engine, model)?;
            for (_, prompt) in &prompts {
                let mut ids = prompt.clone();
                let outcome = self.0.run(engine, &model.spec, (prompt, TOKENS), Sampling::GREEDY, |token| {
                    let goes_on = !model.spec.stop_tokens.contains(&token);
                    ids.extend(goes_on.then_some(token));
                    journal.observer.stop_if_cancelled().map(|()| goes_on)
                });
                // A model that overflows just ends there; the guard has reported it.
                outcome.or_else(|error| if matches!(error, Error::Numerical(_)) { Ok(()) } else { Err(error) })?;
                let (before, all) = (tokenizer.decode(prompt)?, tokenizer.decode(&ids)?);
                texts.push(all.strip_prefix(&before).unwrap_or(&all).to_owned());
            }
        }
        let [dense, pruned] = texts;
        let both = prompts.into_iter().zip(dense.into_iter().zip(pruned));
        journal.found.completions =
            both.map(|((prompt, _), (dense, pruned))| Completion { prompt: prompt.into(), dense, pruned }).collect();
        journal.lap("score");
        Ok(())
    }
}
