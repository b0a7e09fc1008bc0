//! Where a job's text comes from: files, or the model itself.

use super::recipe::Recipe;
use super::resume::ResumeState;
use crate::calibration::{OwnTextPlan, Split, TextBudget, TextSampler, TextSize, Windows};
use crate::device::Arena;
use crate::evaluation::Evaluator;
use crate::formats::{BUILT_IN_TEXT, Corpus, Destination, Replace, Tensor};
use crate::journal::Journal;
use crate::model::ExpertRoom;
use crate::model::Model;
use crate::stages::TextNeed;
use crate::types::{Result, Silent, require};

/// A CPU writes text for a larger model only if the job needs it, since that would take far longer than the job.
const MOST_WEIGHTS_TO_SCORE_ON_A_CPU: u64 = 500_000_000;
const NO_TEXT: &str = "none";
const OWN_TEXT: &str = "own";

/// The calibration and the held-out windows, or how many of each to sample.
pub enum Text {
    None,
    Read {
        windows: Split<Windows>,
        /// The tokens of the files that come before the held-out ones.
        held_out_start: u64,
    },
    Own {
        budget: TextBudget,
        /// Where `--save-calibration` puts the text.
        saved: Option<Destination>,
    },
}

impl Text {
    /// Reads the job's text files, or else decides on own text if a stage needs any or it is cheap to score on.
    pub fn open(recipe: &Recipe, journal: &mut Journal) -> Result<Self> {
        let (job, source, is_needed) = (recipe.job, &recipe.inputs.source, recipe.text_need() > TextNeed::None);
        require(&[(is_needed || job.save_calibration.is_none(), "--save-calibration needs a job that calibrates")])?;
        let has_goal = job.max_kl.is_some() || !job.tasks.is_empty();
        require(&[(recipe.model.is_some() || !has_goal, "--max-kl and --tasks need a model that tb-prune can run")])?;
        let Some(model) = &recipe.model else { return Ok(Self::None) };
        let seq_len = Windows::choose_length(&model.spec, job.seq_len)?;
        let usual = TextBudget::usual(recipe.machine.device.is_gpu || source.is_built_in(), seq_len);
        let ranks = job.rank.count.into();
        let calibration =
            job.samples.unwrap_or(usual.calibration * u64::from(recipe.text_growth)).next_multiple_of(ranks);
        let mut budget = TextBudget { calibration, ranks, ..usual };
        let begun = job
            .resume
            .then(|| ResumeState::input_in::<String>(&recipe.inputs.output.destination.workplace(), "text"))
            .flatten();
        let takes_stories = source.is_built_in() && job.calibration.is_empty() && job.save_calibration.is_none();
        let names = if takes_stories { &[source.path.join(BUILT_IN_TEXT)] } else { &job.calibration[..] };
        if !names.is_empty() {
            let read = |budget, journal: &mut Journal| {
                let corpus =
                    Corpus::open(names, job.text_field.as_deref(), &model.checkpoint.folder, journal.observer)?;
                let (windows, held_out_start) = Windows::for_calibration(model, corpus, budget, journal)?;
                Ok(Self::Read { windows, held_out_start })
            };
            let text = read(budget, journal)?;
            // A job that version 0.3 began holds out the windows that follow its own.
            let earlier = TextBudget { before_held_out: calibration, ..budget };
            let earlier = begun.is_some().then(|| read(earlier, &mut Journal::new(&Silent)).ok()).flatten();
            return Ok(earlier.filter(|own| Some(own.digest()) == begun).unwrap_or(text));
        }
        if !is_needed {
            budget.calibration = ranks;
            // A resumed job decides as it did at first, whatever memory is free now.
            let is_scored = match begun.as_deref() {
                Some(digest @ (NO_TEXT | OWN_TEXT)) => digest == OWN_TEXT,
                _ => is_cheap_to_score(recipe, model, budget),
            };
            if !is_scored && job.max_kl.is_none() {
                return Ok(Self::None);
            }
        }
        let replace = if job.force { Replace::File } else { Replace::Nothing };
        // A job that is resumed may have saved this very text, which is known only once it has the text again.
        let check = if job.resume { Destination::check_path } else { Destination::check };
        let saved = job.save_calibration.as_ref().map(|path| check(path, replace, &model.checkpoint.files()));
        Ok(Self::Own { budget, saved: saved.transpose()? })
    }

    pub fn held_out_start(&self) -> u64 {
        if let Self::Read { held_out_start, .. } = self { *held_out_start } else { 0 }
    }

    pub fn is_own(&self) -> bool {
        matches!(self, Self::Own { .. })
    }

    pub fn sizes(&self) -> Split<TextSize> {
        match self {
            Self::None => Split::default(),
            Self::Read { windows: text, .. } => {
                Split { calibration: text.calibration.size(), held_out: text.held_out.size() }
            }
            Self::Own { budget, .. } => budget.sizes(),
        }
    }

    /// What tells it from another text, before any is sampled.
    pub fn digest(&self) -> String {
        match self {
            Self::None => NO_TEXT.into(),
            Self::Own { .. } => OWN_TEXT.into(),
            Self::Read { windows, .. } => windows.hash(),
        }
    }
}

/// Whether a job that needs no text can soon write some and be scored on it, in the memory that it has.
fn is_cheap_to_score(Recipe { machine, .. }: &Recipe, model: &Model, budget: TextBudget) -> bool {
    let weights: u64 = model.checkpoint.tensors().iter().map(Tensor::count).sum();
    // The other half is for what the job's plan adds.
    let (mut arena, spec, room) = (Arena::default(), &model.spec, machine.room / 2);
    let is_streamed = arena.phase(|arena| OwnTextPlan::new(arena, room, spec, budget, machine.rank)).is_streamed;
    Evaluator::new(&mut arena, &machine.device, spec, Some(spec), budget.sizes().held_out, ExpertRoom::Whole);
    (machine.device.is_gpu || weights <= MOST_WEIGHTS_TO_SCORE_ON_A_CPU)
        && !is_streamed
        && arena.peak() <= room
        && TextSampler::new(model, 0, &mut Journal::new(&Silent)).is_ok()
}
