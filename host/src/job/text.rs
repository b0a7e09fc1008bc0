//! Where a job's text comes from: files, or the model itself.

use std::io::Write;

use super::recipe::Recipe;
use super::resume::ResumeState;
use crate::calibration::{OwnText, Split, TextBudget, TextSampler, TextSize, Windows};
use crate::device::{Arena, Engine};
use crate::formats::{BUILT_IN_TEXT, Checkpoint, Corpus, Destination, cannot_write, replace_file};
use crate::inference::BatchSampler;
use crate::journal::Journal;
use crate::model::{BlockLayout, Network, Transfer};
use crate::stages::{ResumePoints, TextNeed};
use crate::types::{Error, Level, Progress, Result, human_bytes, require};

/// The own text's token ids, in the job's hidden folder.
const SAMPLED_IDS: &str = "text.u32";

/// The calibration and the held-out windows, or the plan to sample them.
#[expect(clippy::large_enum_variant, reason = "a job has one")]
pub enum Text {
    None,
    Read(Split<Windows>),
    Own(OwnTextPlan),
}

/// The memory for the model to sample a job's text.
pub struct OwnTextPlan {
    budget: TextBudget,
    transfer: Transfer,
    network: Network,
    sampler: BatchSampler,
    /// Where `--save-calibration` puts the text.
    saved: Option<Destination>,
}

impl Text {
    /// Reads the job's text files, or else plans its own text if a stage needs any.
    pub fn plan(recipe: &Recipe, arena: &mut Arena, journal: &mut Journal) -> Result<Self> {
        let (job, source, is_needed) = (recipe.job, &recipe.inputs.source, recipe.text_need() > TextNeed::None);
        require(&[(is_needed || job.save_calibration.is_none(), "--save-calibration needs a job that calibrates")])?;
        let Some(model) = &recipe.model else { return Ok(Self::None) };
        let (calibration, held_out) = if recipe.device.is_gpu || source.is_built_in() { (128, 16) } else { (16, 4) };
        let seq_len = Windows::choose_length(&model.spec, job.seq_len)?;
        let budget = TextBudget { seq_len, calibration: job.samples.unwrap_or(calibration), held_out };
        let takes_stories = source.is_built_in() && job.calibration.is_empty() && job.save_calibration.is_none();
        let names = if takes_stories { &[source.path.join(BUILT_IN_TEXT)] } else { &job.calibration[..] };
        if !names.is_empty() {
            let corpus = Corpus::open(names, job.text_field.as_deref(), &model.checkpoint.folder, journal.observer)?;
            return Windows::for_calibration(model, corpus, budget, journal).map(Self::Read);
        }
        if !is_needed {
            return Ok(Self::None);
        }
        let saved = job
            .save_calibration
            .as_ref()
            // The job that is resumed has saved it.
            .filter(|path| job.force || !job.resume || !path.exists())
            .map(|path| Destination::check(path, job.force && !path.is_dir(), &model.checkpoint.files()))
            .transpose()?;
        let plan = arena.phase(|arena| OwnTextPlan {
            budget,
            transfer: Transfer::new(arena),
            network: Network::new(arena, &model.spec, 1, BlockLayout::DENSE),
            sampler: TextSampler::plan(arena, recipe.room, &model.spec, budget.whole()),
            saved,
        });
        if arena.peak() > recipe.room {
            let [needed, room] = [arena.peak(), recipe.room].map(human_bytes);
            let why = format!(
                "the model needs {needed} on {} to write its own text, but may take only {room}",
                recipe.device.id
            );
            return Err(Error::Device(format!(
                "{why}; give it text with --calibration, which needs one block at a time"
            )));
        }
        Ok(Self::Own(plan))
    }

    pub fn is_own(&self) -> bool {
        matches!(self, Self::Own(_))
    }

    pub fn sizes(&self) -> Split<TextSize> {
        match self {
            Self::None => Split::default(),
            Self::Read(text) => Split { calibration: text.calibration.size(), held_out: text.held_out.size() },
            Self::Own(plan) => plan.budget.sizes(),
        }
    }

    /// What tells it from another text.
    pub fn digest(&self) -> String {
        match self {
            Self::None => "none".into(),
            Self::Own(_) => "own".into(),
            Self::Read(Split { calibration, held_out }) => {
                let tokens = [&calibration.tokens[..], &held_out.tokens].concat();
                format!("{:016x}", xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(&tokens)))
            }
        }
    }

    /// Gives the windows. Own text is sampled now, unless an earlier job left it.
    pub fn obtain(
        self,
        engine: &Engine,
        source: &Checkpoint,
        sampler: Option<&TextSampler>,
        resume: &mut ResumeState,
        journal: &mut Journal,
    ) -> Result<Split<Windows>> {
        match (self, sampler) {
            (Self::Own(plan), Some(sampler)) => plan.obtain(engine, source, sampler, resume, journal),
            (Self::Read(windows), _) => Ok(windows),
            _ => Ok(Split::default()),
        }
    }
}

impl OwnTextPlan {
    fn obtain(
        self,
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
        if all.size().tokens != size.tokens {
            all = self.sample(engine, source, sampler, journal)?;
            replace_file(&path, |file| {
                all.tokens.iter().try_for_each(|id| file.write_all(&id.to_le_bytes())).map_err(cannot_write(&path))
            })?;
            journal.lap("sample");
            resume.save(journal)?;
        }
        if let Some(destination) = self.saved {
            let mut staged = destination.stage()?;
            let path = staged.new_folder()?.join("text.jsonl");
            std::fs::write(&path, sampler.to_rows(&all)?).map_err(cannot_write(&path))?;
            staged.commit(&path)?;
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
        self.network.load(engine, self.transfer, source)?;
        let OwnText { windows, looping_share } =
            sampler.sample(engine, &self.network, &self.sampler, 0, size, &mut progress)?;
        let message = format!("{:.0}% of the documents were dropped as loops", 100.0 * looping_share);
        match looping_share > 0.5 {
            true => journal.fall_back("own text", format!("{message}; real text from --calibration may do better")),
            false => journal.observer.say(Level::Debug, message),
        }
        Ok(windows)
    }
}
