//! A job's own text: the memory to sample it, its copy for a resumed job, and `--save-calibration`.

use std::io::Write;

use super::resume::ResumeState;
use crate::calibration::{OwnText, Split, TextBudget, TextSampler, Windows};
use crate::device::{Arena, Engine};
use crate::formats::{Checkpoint, Destination, cannot_write, replace_file};
use crate::inference::{BatchSampler, Weights};
use crate::journal::Journal;
use crate::model::{BlockLayout, Network, Spec, Transfer};
use crate::stages::ResumePoints;
use crate::types::{Level, Progress, Rank, Result};

/// The text's token ids, in the job's hidden folder.
const SAMPLED_IDS: &str = "text.u32";

/// The memory for the model to sample a job's text.
pub struct OwnTextPlan {
    budget: TextBudget,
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
            sampler: TextSampler::plan(arena, room, spec, budget.whole(), rank),
        })
    }

    /// Samples the text, unless an earlier job left it.
    pub fn obtain(
        &self,
        engine: &Engine,
        source: &Checkpoint,
        sampler: &TextSampler,
        resume: &mut ResumeState,
        journal: &mut Journal,
    ) -> Result<Split<Windows>> {
        let (size, path) = (self.budget.whole(), resume.folder().join(SAMPLED_IDS));
        let earlier = std::fs::read(&path).unwrap_or_default();
        let tokens = earlier.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id)).collect();
        let mut all = Windows { tokens, seq_len: size.seq_len };
        if engine.gather(&[all.size().tokens])?.iter().any(|&tokens| tokens != size.tokens) {
            all = self.sample(engine, source, sampler, journal)?;
            if engine.rank().index == 0 {
                replace_file(&path, |file| {
                    all.tokens.iter().try_for_each(|id| file.write_all(&id.to_le_bytes())).map_err(cannot_write(&path))
                })?;
                journal.lap("sample");
                resume.save(journal)?;
            }
        }
        Ok(all.split(self.budget.calibration))
    }

    fn sample(
        &self,
        engine: &Engine,
        source: &Checkpoint,
        sampler: &TextSampler,
        journal: &mut Journal,
    ) -> Result<Windows> {
        let size = self.budget.whole();
        let mut progress = Progress::start(journal.observer, "writing text", size.tokens);
        let weights = Weights::load(engine, &self.network, self.is_streamed, self.transfer, source)?;
        let OwnText { windows, looping_share } =
            sampler.sample(engine, weights, &self.sampler, 0, size, &mut progress)?;
        let message = format!("{:.0}% of the documents were dropped as loops", 100.0 * looping_share);
        match looping_share > 0.5 {
            true => journal.fall_back("own text", format!("{message}; real text from --calibration may do better")),
            false => journal.observer.say(Level::Debug, message),
        }
        Ok(windows)
    }
}

/// Writes the text as JSON Lines, unless the file holds exactly this text already.
pub fn save(text: &Split<Windows>, sampler: &TextSampler, destination: Destination) -> Result<()> {
    let rows = sampler.to_rows(&text.calibration)? + &sampler.to_rows(&text.held_out)?;
    if std::fs::read(destination.path()).is_ok_and(|saved| saved == rows.as_bytes()) {
        return Ok(());
    }
    destination.check_free()?;
    let mut staged = destination.stage()?;
    let path = staged.new_folder()?.join("text.jsonl");
    std::fs::write(&path, rows).map_err(cannot_write(&path))?;
    staged.commit(&path)
}
