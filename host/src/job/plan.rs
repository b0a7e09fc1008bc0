//! A job that is ready to run, and its way from the first stage to the committed result.

use std::path::{Path, PathBuf};

use super::appraisal::{self, Appraisal};
use super::estimate::estimate;
use super::guard::Guard;
use super::layout::Layout;
use super::own_text;
use super::recipe::Recipe;
use super::resume::{Identity, ResumeState};
use super::runner::Runner;
use super::team::Team;
use super::text::Text;
use crate::calibration::{Split, TextSampler, Windows};
use crate::device::Engine;
use crate::evaluation::{Gate, Tasks, accuracies, require_finite};
use crate::formats::{Checkpoint, Staged, Tensor};
use crate::journal::Journal;
use crate::report::{Report, Sizes};
use crate::stages::TextNeed;
use crate::types::{Error, Format, Level, Observer, Plan, Result, human_bytes};

/// A job whose text is read or decided on, and whose memory is laid out.
pub struct PlannedJob<'a> {
    /// What the user is told of it.
    pub plan: Plan,
    recipe: &'a Recipe<'a>,
    text: Text,
    tasks: Tasks,
    text_sampler: Option<TextSampler>,
    layout: Layout<'a>,
}

impl<'a> PlannedJob<'a> {
    pub fn new(recipe: &'a Recipe<'a>, journal: &mut Journal) -> Result<Self> {
        let text = Text::open(recipe, journal)?;
        let sampled_model = recipe.model.as_ref().filter(|_| text.is_own() || recipe.text_need() == TextNeed::Sampled);
        let text_sampler = sampled_model.map(|model| TextSampler::new(model, recipe.job.seed, journal)).transpose()?;
        let read_tasks = |model| Tasks::read(&recipe.job.tasks, model, journal.observer);
        let tasks = recipe.model.as_ref().map(read_tasks).transpose()?.unwrap_or_default();
        let layout = Layout::new(recipe, &text, &tasks, recipe.machine.room)?;
        if layout.own_text.as_ref().is_some_and(|plan| plan.is_streamed) && layout.arena.peak() <= recipe.machine.room {
            let why = "the model does not fit on the device, so it writes its text a block at a time, which is slow";
            journal.observer.say(Level::Warn, format!("{why}; text from --calibration spares that"));
        }
        journal.lap("text");
        Ok(Self { plan: describe(recipe, &text, layout.arena.peak()), recipe, text, tasks, text_sampler, layout })
    }

    /// Fails if the device or the host has too little memory for the job.
    pub fn check_memory(&self, engine: &Engine) -> Result<()> {
        self.layout.check_device(engine).and_then(|()| self.layout.check_host(self.recipe, &self.text))
    }

    /// The plan, with an estimate of its time and disk.
    pub fn estimated(self, engine: &mut Engine) -> Result<Plan> {
        Ok(Plan { estimate: Some(estimate(self.recipe, &self.plan, engine)?), ..self.plan })
    }

    /// Fails if the output is taken by more than may be replaced, unless that is this job's own finished result.
    pub fn check_output(&self) -> Result<()> {
        let is_free = self.recipe.inputs.output.destination.check_free();
        is_free.or_else(|error| self.finished_result(&self.identity()).map(drop).ok_or(error))
    }

    /// Runs the stages in the output's hidden folder, and gives the result its name only when it is whole.
    pub fn execute(self, engine: &mut Engine, mut journal: Journal) -> Result<Report> {
        let (job, observer, identity) = (self.recipe.job, journal.observer, self.identity());
        if job.rank.index > 0 {
            return self.finished_result(&identity).map_or_else(|| self.follow(engine, &identity, journal), Ok);
        }
        let destination = &self.recipe.inputs.output.destination;
        let mut staged = if job.resume { destination.clone().stage_as_it_is() } else { destination.clone().stage() }?;
        if let Some(report) = self.finished_result(&identity) {
            observer.say(Level::Info, format!("{} is this job's finished result", self.plan.output));
            // A kill just after the result got its name has left this job's state behind.
            if !ResumeState::is_of_another_job(&staged, &identity) {
                staged.empty()?;
            }
            return Ok(report);
        }
        destination.check_free()?;
        let (job_hash, resume) = (self.job_hash(&identity), ResumeState::open(&staged, identity, &mut journal)?);
        let finished = self.in_team(engine, staged.workplace(), job_hash.clone(), observer, |this, engine| {
            engine.gather(&[resume.position()])?;
            let (report, result) = this.run(engine, &staged, resume, job_hash, journal)?;
            engine.first_ranks(serde_json::json!(report).to_string().as_bytes()).map(|_| (report, result))
        });
        let commit =
            |(report, result): (Report, PathBuf)| report.commit(&mut staged, &result, None, observer).map(|()| report);
        finished.and_then(commit).inspect_err(|error| match error {
            // The same job would fail in the same way, so there is nothing to resume.
            Error::Numerical(_) if !job.resume && job.storage.dtype.is_none() => drop(staged.empty()),
            _ if staged.is_resumable() => observer.say(
                Level::Warn,
                format!("the work so far is kept in {}; add --resume to go on", staged.workplace().display()),
            ),
            _ => {}
        })
    }

    /// Takes part in the stages as any rank but the first, and gives that rank's report.
    fn follow(self, engine: &mut Engine, identity: &Identity, mut journal: Journal) -> Result<Report> {
        let (workplace, job_hash) = (self.recipe.inputs.output.destination.workplace(), self.job_hash(identity));
        self.in_team(engine, &workplace, job_hash, journal.observer, |mut this, engine| {
            let resume = ResumeState::at(workplace.clone(), engine.gather(&[[0; 3]])?[0]);
            this.run_stages(engine, resume, &mut journal)?;
            serde_json::from_slice(&engine.first_ranks(&[])?).map_err(|error| Error::Internal(error.to_string()))
        })
    }

    /// Does some work with the other ranks, if there are any. A failure of one ends that of all.
    fn in_team<T>(
        self,
        engine: &mut Engine,
        workplace: &Path,
        job_hash: String,
        observer: &dyn Observer,
        work: impl FnOnce(Self, &mut Engine) -> Result<T>,
    ) -> Result<T> {
        let machine = &self.recipe.machine;
        let Some(transport) = machine.transport.as_deref() else { return work(self, engine) };
        let team = Team::join(engine, (machine.rank, transport), workplace, job_hash, observer)?;
        work(self, engine).map_err(|error| team.fail(error, observer))
    }

    fn identity(&self) -> Identity {
        let Recipe { job, inputs, machine, selection, stages, .. } = self.recipe;
        Identity {
            model: inputs.checkpoint.digest() + &inputs.teacher.as_ref().map_or(String::new(), |(_, own)| own.digest()),
            text: self.text.digest(),
            fisher: inputs.fishers.as_ref().map(Checkpoint::digest),
            layers: selection.chosen.iter().map(|tensor| tensor.name.clone()).collect(),
            device: machine.device.arithmetic.clone(),
            gpus: (!job.rank.is_alone()).then_some(job.rank.count),
            sparsity: selection.sparsity,
            seed: job.seed,
            seq_len: self.plan.seq_len,
            calibration_tokens: self.plan.calibration_tokens,
            held_out_tokens: self.plan.held_out_tokens,
            stages: stages.iter().map(|stage| (stage.info().name.into(), stage.to_json())).collect(),
        }
    }

    /// A hash of all that decides what a job leaves behind: its drafts, how the result is stored, and the saved text.
    fn job_hash(&self, identity: &Identity) -> String {
        let Recipe { job, inputs, .. } = self.recipe;
        let all = (serde_json::json!(identity).to_string(), inputs.output.format, &job.storage, &job.save_calibration);
        let tasks = self.tasks.digest().map_or(String::new(), |digest| digest.to_string());
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64(format!("{all:?}{tasks}").as_bytes()))
    }

    /// With `--resume`, the report at the output if this very job has finished there.
    fn finished_result(&self, identity: &Identity) -> Option<Report> {
        let path = Some(&self.recipe.inputs.output.path).filter(|_| self.recipe.job.resume)?;
        let report = Report::load(path).ok().filter(|report| report.job_hash == Some(self.job_hash(identity)))?;
        let gate = Gate::judge(self.recipe.job.max_kl, report.kl);
        Checkpoint::open(path).is_ok().then_some(Report { gate, ..report })
    }

    /// Gives the best draft, and the text that it was made with.
    fn run_stages(
        &mut self,
        engine: &mut Engine,
        mut resume: ResumeState,
        journal: &mut Journal,
    ) -> Result<(Checkpoint, Split<Windows>)> {
        self.allocate(engine, journal)?;
        journal.lap("open");
        let text = self.take_windows(engine, &mut resume, journal)?;
        let runner = Runner {
            engine,
            source: &self.recipe.inputs.checkpoint,
            selection: &self.recipe.selection,
            text: &text,
            text_sampler: self.text_sampler.as_ref(),
            guard: self.layout.guard.as_ref(),
            resume,
            journal,
        };
        Ok((runner.run(&mut self.layout.stages)?, text))
    }

    /// Gives the report, and the result's place in the hidden folder.
    fn run(
        mut self,
        engine: &mut Engine,
        staged: &Staged,
        resume: ResumeState,
        job_hash: String,
        mut journal: Journal,
    ) -> Result<(Report, PathBuf)> {
        let Recipe { job, inputs, machine, model, selection, .. } = self.recipe;
        require_finite(&inputs.checkpoint)?;
        inputs.teacher.iter().try_for_each(|(_, teacher)| require_finite(teacher))?;
        let (best, text) = self.run_stages(engine, resume, &mut journal)?;
        let (mut task_scores, mut speeds) = (Vec::new(), None);
        if let Some(dense) = model {
            let appraisal = Appraisal { engine, layout: &self.layout, dense, result: &best };
            task_scores = appraisal.task_scores(&self.tasks, &mut journal)?;
            if self.layout.guard.is_some() {
                speeds = appraisal.complete(&mut journal)?;
            }
        }

        // A draft of floats is a Hugging Face folder in the source's types, so it often is the result as it stands.
        let (mut result, pattern_of) = (best.folder.clone(), |tensor: &Tensor| selection.pattern_of(&tensor.name));
        if inputs.output.format != Format::Hf || job.storage.dtype.is_some() || best.is_quantized() {
            result =
                job.storage.export(inputs.output.format, &best, pattern_of, &staged.new_folder()?, &mut journal)?;
        }
        let observer = journal.observer;
        Guard::report_collapse(&mut journal);
        let mut report = Report::new(self.plan, journal.results);
        report.hub_model = inputs.teacher.as_ref().map_or(&inputs.source, |(teacher, _)| teacher).hub_name.clone();
        report.text_hash = (!text.held_out.tokens.is_empty()).then(|| text.hash());
        (report.tasks, report.task_scores) = (accuracies(&task_scores), task_scores);
        (report.tokens_per_second, report.job_hash) = (speeds, Some(job_hash));
        appraisal::judge(&mut report, self.recipe);
        report.command = Some(job.command(&report.plan, machine.tier, report.distilled_tokens));
        report.measure(Sizes::stored(inputs.dense()), &Checkpoint::open(&result)?, pattern_of);
        observer.stop_if_cancelled().map(|()| (report, result))
    }

    /// A card that also drives a display, or that another program shares, may give less than it called free. The job is
    /// then laid out again in less memory, which changes its time and not its result.
    fn allocate(&mut self, engine: &mut Engine, journal: &mut Journal) -> Result<()> {
        while let Err(error) = engine.reserve(&self.layout.arena) {
            let refused = self.layout.arena.peak();
            self.layout = Layout::new(self.recipe, &self.text, &self.tasks, refused / 8 * 7)?;
            self.plan.peak_device_bytes = self.layout.arena.peak();
            if self.plan.peak_device_bytes >= refused || self.layout.check_host(self.recipe, &self.text).is_err() {
                return Err(error);
            }
            let [refused, next] = [refused, self.plan.peak_device_bytes].map(human_bytes);
            journal.fall_back("memory", format!("the device would not give {refused}, so the job tries {next}"));
        }
        Ok(())
    }

    /// The windows that were read, or else those that the model samples now.
    fn take_windows(
        &mut self,
        engine: &Engine,
        resume: &mut ResumeState,
        journal: &mut Journal,
    ) -> Result<Split<Windows>> {
        match (
            std::mem::replace(&mut self.text, Text::None),
            self.layout.own_text.as_ref().zip(self.text_sampler.as_ref()),
        ) {
            (Text::Own { saved, .. }, Some((plan, sampler))) => {
                let windows = own_text::obtain(plan, engine, self.recipe.inputs.dense(), sampler, resume, journal)?;
                let saved = saved.filter(|_| engine.rank().index == 0);
                saved.map_or(Ok(()), |destination| own_text::save(&windows, sampler, destination)).map(|()| windows)
            }
            (Text::Read { windows, .. }, _) => Ok(windows),
            _ => Ok(Split::default()),
        }
    }
}

/// The plan as `--dry-run` prints it and the report holds it.
fn describe(recipe: &Recipe, text: &Text, peak_device_bytes: u64) -> Plan {
    let (Recipe { job, inputs, machine, selection, prune, .. }, sizes) = (recipe, text.sizes());
    // Such a result stands for its teacher, whose adapters do not fit it either.
    let was_reordered =
        || inputs.teacher.is_some() && inputs.earlier_report().is_some_and(|own| own.plan.reorders_channels);
    Plan {
        model: inputs.source.label.clone(),
        teacher: inputs.teacher.as_ref().map(|(teacher, _)| teacher.label.clone()),
        output: inputs.output.path.display().to_string(),
        format: inputs.output.format,
        device: machine.device.id.clone(),
        device_name: machine.device.name.clone(),
        ranks: job.rank.count,
        sparsity: selection.sparsity,
        quantization: recipe.quantization,
        method: recipe.method,
        ehap: prune.and_then(|own| own.ehap),
        coring: prune.and_then(|own| own.coring),
        reorders_channels: prune.map_or_else(was_reordered, |own| own.reorders_channels),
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
        peak_device_bytes,
        estimate: None,
    }
}
