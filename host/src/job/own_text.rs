//! A job's own text: its copy for a resumed job, and `--save-calibration`.

use std::io::Write;

use super::resume::ResumeState;
use crate::calibration::{OwnTextPlan, Split, TextSampler, Windows};
use crate::device::Engine;
use crate::formats::{Checkpoint, Destination, cannot_write, replace_file};
use crate::journal::Journal;
use crate::stages::ResumePoints;
use crate::types::Result;

/// The text's token ids, in the job's hidden folder.
const SAMPLED_IDS: &str = "text.u32";

/// Samples the text, unless an earlier job left it.
pub fn obtain(
    plan: &OwnTextPlan,
    engine: &Engine,
    source: &Checkpoint,
    sampler: &TextSampler,
    resume: &mut ResumeState,
    journal: &mut Journal,
) -> Result<Split<Windows>> {
    let (size, path) = (plan.budget.whole(), resume.folder().join(SAMPLED_IDS));
    let earlier = std::fs::read(&path).unwrap_or_default();
    let tokens = earlier.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id)).collect();
    let mut all = Windows { tokens, seq_len: size.seq_len };
    if engine.gather(&[all.size().tokens])?.iter().any(|&tokens| tokens != size.tokens) {
        all = plan.sample(engine, source, sampler, journal)?;
        if engine.rank().index == 0 {
            replace_file(&path, |file| {
                all.tokens.iter().try_for_each(|id| file.write_all(&id.to_le_bytes())).map_err(cannot_write(&path))
            })?;
            journal.lap("sample");
            resume.save(journal)?;
        }
    }
    Ok(all.split(plan.budget.calibration))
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
