//! The memory for a model to sample all of a job's text.

use super::own_text::{OwnText, TextSampler};
use super::packing::Round;
use super::windows::{TextBudget, Windows};
use crate::device::{Arena, Engine};
use crate::formats::Checkpoint;
use crate::inference::{BatchSampler, Weights};
use crate::journal::Journal;
use crate::model::{BlockLayout, Network, Spec, Transfer};
use crate::types::{Level, Progress, Rank, Result};

/// The memory for the model to sample a job's text.
pub struct OwnTextPlan {
    pub budget: TextBudget,
    transfer: Transfer,
    network: Network,
    /// Whether the model does not fit, so that every decode step loads each block again.
    pub is_streamed: bool,
    sampler: BatchSampler,
}

impl OwnTextPlan {
    pub fn new(arena: &mut Arena, room: u64, spec: &Spec, budget: TextBudget, rank: Rank) -> Self {
        arena.first_fit(room, [false, true], |arena, is_streamed| Self {
            budget,
            transfer: Transfer::new(arena),
            network: match is_streamed {
                true => Network::streamed(arena, spec, 1, BlockLayout::DENSE),
                false => Network::new(arena, spec, 1, BlockLayout::DENSE),
            },
            is_streamed,
            sampler: TextSampler::plan(arena, room, spec, budget.whole(), Round::First, rank),
        })
    }

    /// Gives the windows to calibrate on, and then those to hold out. The latter are sampled first, so they do not depend
    /// on how many others there are.
    pub fn sample(
        &self,
        engine: &Engine,
        source: &Checkpoint,
        sampler: &TextSampler,
        journal: &mut Journal,
    ) -> Result<Windows> {
        let size = self.budget.whole();
        let mut progress = Progress::start(journal.observer, "writing text", size.tokens);
        let weights = Weights::load(engine, &self.network, self.is_streamed, self.transfer, source)?;
        let OwnText { mut windows, looping_share } =
            sampler.sample(engine, weights, &self.sampler, 0, size, &mut progress)?;
        let message = format!("{:.0}% of the documents were dropped as loops", 100.0 * looping_share);
        match looping_share > 0.5 {
            true => journal.fall_back("own text", format!("{message}; real text from --calibration may do better")),
            false => journal.observer.say(Level::Debug, message),
        }
        windows.tokens.rotate_left(self.budget.sizes().held_out.tokens as usize);
        Ok(windows)
    }
}
