//! Lays out a whole job's memory before any of it exists, and then carries the job out.

use super::guard::Guard;
use super::recipe::Recipe;
use super::resume::{Identity, ResumeState};
use super::runner::{PlannedStage, Runner};
use super::text::Text;
use crate::calibration::TextSampler;
use crate::device::{Arena, Engine};
use crate::evaluation::{Completions, require_finite};
use crate::formats::{Checkpoint, Staged, Tensor};
use crate::journal::Journal;
use crate::report::{Report, Sizes};
use crate::stages::{StageInputs, TextNeed};
use crate::types::{Error, Format, Level, Plan, Result};

/// A job whose text is read or planned, and whose stages have their memory laid out.
pub struct PlannedJob<'a> {
    /// What the user is told of it.
    pub plan: Plan,
    pub arena: Arena,
    recipe: &'a Recipe<'a>,
    text: Text,
    text_sampler: Option<TextSampler>,
    stages: Vec<PlannedStage<'a>>,
    guard: Option<Guard<'a>>,
    completions: Option<Completions>,
}

impl<'a> PlannedJob<'a> {
    pub fn new(recipe: &'a Recipe<'a>, journal: &mut Journal) -> Result<Self> {
        let (model, mut arena) = (recipe.model.as_ref(), Arena::default());
        let text = Text::plan(recipe, &mut arena, journal)?;
        let sampled_model = model.filter(|_| text.is_own() || recipe.text_need() == TextNeed::Sampled);
        let text_sampler = sampled_model.map(|model| TextSampler::new(model, recipe.job.seed, journal)).transpose()?;

        let inputs = StageInputs {
            device: &recipe.device,
            room: recipe.room,
            model,
            selection: &recipe.selection,
            fishers: recipe.inputs.fishers.as_ref(),
            text: text.sizes(),
            seed: recipe.job.seed,
        };
        let mut stages = Vec::new();
        for stage in &recipe.stages {
            stages.push(PlannedStage { info: stage.info(), plan: arena.phase(|arena| stage.plan(arena, inputs))? });
        }
        let (held_out, has_repairs) = (inputs.text.held_out, stages.iter().any(|stage| stage.info.is_repair));
        let scored_model = model.filter(|_| held_out.tokens > 0);
        let guard = scored_model.map(|model| Guard::new(&mut arena, &recipe.device, model, held_out, has_repairs));
        let completions = scored_model.and_then(|model| Completions::new(&arena, &model.spec));
        journal.lap("text");
        Ok(Self {
            plan: describe(recipe, &text, &arena),
            arena,
            recipe,
            text,
            text_sampler,
            stages,
            guard,
            completions,
        })
    }

    /// Runs the stages in the output's hidden folder, and gives the result its name only when it is whole.
    pub fn execute(self, engine: &mut Engine, mut journal: Journal) -> Result<Report> {
        let (job, observer) = (self.recipe.job, journal.observer);
        let destination = self.recipe.inputs.output.destination.clone();
        let mut staged = if job.resume { destination.stage_as_it_is() } else { destination.stage() }?;
        let resume = ResumeState::open(&staged, self.identity(), &mut journal)?;
        self.run(engine, &mut staged, resume, journal).inspect_err(|error| match error {
            // The same job would fail in the same way, so there is nothing to resume.
            Error::Numerical(_) if !job.resume && job.storage.dtype.is_none() => drop(staged.empty()),
            _ if staged.is_resumable() => observer.say(
                Level::Warn,
                format!("the work so far is kept in {}; add --resume to go on", staged.workplace().display()),
            ),
            _ => {}
        })
    }

    fn identity(&self) -> Identity {
        let Recipe { job, inputs, device, selection, stages, .. } = self.recipe;
        Identity {
            model: inputs.checkpoint.digest(),
            text: self.text.digest(),
            fisher: inputs.fishers.as_ref().map(Checkpoint::digest),
            layers: selection.chosen.iter().map(|tensor| tensor.name.clone()).collect(),
            device: device.arithmetic.clone(),
            sparsity: selection.sparsity,
            seed: job.seed,
            seq_len: self.plan.seq_len,
            calibration_tokens: self.plan.calibration_tokens,
            held_out_tokens: self.plan.held_out_tokens,
            stages: stages.iter().map(|stage| (stage.info().name.into(), stage.to_json())).collect(),
        }
    }

    fn run(
        mut self,
        engine: &mut Engine,
        staged: &mut Staged,
        mut resume: ResumeState,
        mut journal: Journal,
    ) -> Result<Report> {
        let Recipe { job, inputs, model, selection, .. } = self.recipe;
        require_finite(&inputs.checkpoint)?;
        engine.reserve(&self.arena)?;
        journal.lap("open");
        let text_sampler = self.text_sampler.as_ref();
        let text = self.text.obtain(engine, &inputs.checkpoint, text_sampler, &mut resume, &mut journal)?;
        let runner = Runner {
            engine,
            source: &inputs.checkpoint,
            selection,
            text: &text,
            text_sampler,
            guard: self.guard.as_ref(),
            resume,
            journal: &mut journal,
        };
        let best = runner.run(&mut self.stages)?;
        if let Some((completions, model)) = self.completions.as_ref().zip(model.as_ref()) {
            completions.run(engine, model, &best, &mut journal)?;
        }

        // A draft is a Hugging Face folder in the source's types, so it often is the result as it stands.
        let mut folder = best.folder.clone();
        if inputs.output.format != Format::Hf || job.storage.dtype.is_some() {
            folder = staged.new_folder()?;
            let pattern_of = |tensor: &Tensor| job.sparsity.pattern().filter(|_| selection.contains(&tensor.name));
            job.storage.export(inputs.output.format, &best, pattern_of, &folder, &mut journal)?;
        }
        let observer = journal.observer;
        Guard::report_collapse(&mut journal);
        let mut report = Report::new(self.plan, journal.results);
        report.hub_model = inputs.source.hub_name.clone();
        report.command = Some(job.command(&report.plan, report.distilled_tokens));
        let source_bytes = Sizes::stored(&inputs.checkpoint);
        report.sizes = Some(Sizes::new(source_bytes, &Checkpoint::open(&folder)?, job.sparsity, &report.layers));
        report.save(&folder)?;
        observer.stop_if_cancelled()?;
        staged.commit(&folder).map(|()| report)
    }
}

/// The plan as `--dry-run` prints it and the report holds it.
fn describe(recipe: &Recipe, text: &Text, arena: &Arena) -> Plan {
    let (Recipe { job, inputs, device, selection, prune, .. }, sizes) = (recipe, text.sizes());
    Plan {
        model: inputs.source.label.clone(),
        output: inputs.output.path.display().to_string(),
        format: inputs.output.format,
        device: device.id.clone(),
        device_name: device.name.clone(),
        sparsity: job.sparsity,
        method: prune.method,
        ehap: prune.ehap,
        coring: prune.coring,
        reorders_channels: prune.reorders_channels,
        effort: recipe.effort,
        tuning: recipe.tuning,
        seed: job.seed,
        parameters: inputs.checkpoint.tensors().iter().map(Tensor::count).sum(),
        parameters_to_prune: selection.chosen.iter().map(|tensor| tensor.count()).sum(),
        layers_to_prune: selection.chosen.len() as u64,
        layers_left_dense: selection.left_dense.clone(),
        own_text: text.is_own(),
        seq_len: sizes.held_out.seq_len,
        calibration_tokens: if recipe.text_need() > TextNeed::None { sizes.calibration.tokens } else { 0 },
        held_out_tokens: sizes.held_out.tokens,
        peak_device_bytes: arena.peak(),
    }
}
