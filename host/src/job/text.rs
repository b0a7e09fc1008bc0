//! Where a job's text comes from: files, or the model itself.

use super::recipe::Recipe;
use crate::calibration::{Split, TextBudget, TextSize, Windows};
use crate::formats::{BUILT_IN_TEXT, Corpus, Destination, Replace};
use crate::journal::Journal;
use crate::stages::TextNeed;
use crate::types::{Result, require};

/// The calibration and the held-out windows, or how many of each to sample.
pub enum Text {
    None,
    Read(Split<Windows>),
    Own {
        budget: TextBudget,
        /// Where `--save-calibration` puts the text.
        saved: Option<Destination>,
    },
}

impl Text {
    /// Reads the job's text files, or else decides on own text if a stage needs any.
    pub fn open(recipe: &Recipe, journal: &mut Journal) -> Result<Self> {
        let (job, source, is_needed) = (recipe.job, &recipe.inputs.source, recipe.text_need() > TextNeed::None);
        require(&[(is_needed || job.save_calibration.is_none(), "--save-calibration needs a job that calibrates")])?;
        let Some(model) = &recipe.model else { return Ok(Self::None) };
        let (calibration, held_out) =
            if recipe.machine.device.is_gpu || source.is_built_in() { (128, 16) } else { (16, 4) };
        let seq_len = Windows::choose_length(&model.spec, job.seq_len)?;
        let ranks = job.rank.count.into();
        let calibration = job.samples.unwrap_or(calibration).next_multiple_of(ranks);
        let budget = TextBudget { seq_len, calibration, held_out, ranks };
        let takes_stories = source.is_built_in() && job.calibration.is_empty() && job.save_calibration.is_none();
        let names = if takes_stories { &[source.path.join(BUILT_IN_TEXT)] } else { &job.calibration[..] };
        if !names.is_empty() {
            let corpus = Corpus::open(names, job.text_field.as_deref(), &model.checkpoint.folder, journal.observer)?;
            return Windows::for_calibration(model, corpus, budget, journal).map(Self::Read);
        }
        if !is_needed {
            return Ok(Self::None);
        }
        let replace = if job.force { Replace::File } else { Replace::Nothing };
        // A job that is resumed may have saved this very text, which is known only once it has the text again.
        let check = if job.resume { Destination::check_path } else { Destination::check };
        let saved = job.save_calibration.as_ref().map(|path| check(path, replace, &model.checkpoint.files()));
        Ok(Self::Own { budget, saved: saved.transpose()? })
    }

    pub fn is_own(&self) -> bool {
        matches!(self, Self::Own { .. })
    }

    pub fn sizes(&self) -> Split<TextSize> {
        match self {
            Self::None => Split::default(),
            Self::Read(text) => Split { calibration: text.calibration.size(), held_out: text.held_out.size() },
            Self::Own { budget, .. } => budget.sizes(),
        }
    }

    /// What tells it from another text, before any is sampled.
    pub fn digest(&self) -> String {
        match self {
            Self::None => "none".into(),
            Self::Own { .. } => "own".into(),
            Self::Read(windows) => windows.hash(),
        }
    }
}
