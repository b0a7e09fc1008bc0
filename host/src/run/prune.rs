//! The main job: plan, prune, verify, score, and only then give the result its name.

use std::ops::ControlFlow::{self, Break, Continue};

use super::job::require_positive;
use super::{Job, devices, in_pool, output};
use crate::device::{Arena, DeviceInfo};
use crate::formats::{BUILT_IN_TEXT, Checkpoint, Corpus, HfWriter, Source, Tensor};
use crate::model::Model;
use crate::pipeline::{self, Budget, Evaluator, Journal, Layerwise, Magnitude, Selection, Windows};
use crate::report::Report;
use crate::types::{Effort, Error, Event, Method, Observer, Plan, Result};

/// Prunes a model. On any failure there is no output, and an earlier one is untouched.
pub fn prune(job: &Job, observer: &dyn Observer) -> Result<Report> {
    in_pool(|| run(job, observer, false))?
        .continue_value()
        .ok_or_else(|| Error::Internal("a job stopped at its plan".into()))
}

/// Checks a job's inputs and gives its plan, but computes and writes nothing.
pub fn plan(job: &Job, observer: &dyn Observer) -> Result<Plan> {
    Ok(match in_pool(|| run(job, observer, true))? {
        Break(plan) => plan,
        Continue(report) => report.plan,
    })
}

fn run(job: &Job, observer: &dyn Observer, only_plan: bool) -> Result<ControlFlow<Plan, Report>> {
    let mut journal = Journal::new(observer);
    let method = job.method.unwrap_or(Method::Admm);
    require_positive("--samples", job.samples)?;
    let corpus = job.calibration.as_deref().map(Corpus::open).transpose()?;
    let source = job.model.as_ref().map_or_else(Source::built_in, |name| Source::find(name, observer))?;
    let checkpoint = Checkpoint::open(&source.path)?;
    let model = Model::new(&checkpoint)?;
    let (output, destination) = output::choose(job, &source, &checkpoint)?;
    let selection = Selection::new(&checkpoint, job.sparsity, [&job.include, &job.exclude], &mut journal)?;
    let mut engine = devices::open(job.device, observer)?;
    journal.lap("open");

    let budget = budget(job, &model, engine.info().is_gpu || source.is_built_in())?;
    let [calibration, held_out] = match corpus {
        Some(corpus) => Windows::for_calibration(&model, corpus, budget, &mut journal)?,
        None if source.is_built_in() => {
            Windows::for_calibration(&model, Corpus::open(&source.path.join(BUILT_IN_TEXT))?, budget, &mut journal)?
        }
        None if method == Method::Magnitude => Default::default(),
        None => {
            return Err(Error::Usage(format!(
                "--method {method} needs text: name a .txt or .jsonl file with --calibration"
            )));
        }
    };
    journal.lap("text");

    let (mut arena, device) = (Arena::default(), engine.info());
    let layerwise = (method != Method::Magnitude)
        .then(|| arena.phase(|arena| Layerwise::new(arena, device, &model, &calibration, method, job.sparsity)));
    let magnitude = arena.phase(|arena| Magnitude::new(arena, job.sparsity));
    let evaluator =
        (held_out.total() > 0).then(|| arena.phase(|arena| Evaluator::new(arena, device, &model.spec, &held_out)));
    let DeviceInfo { id, name, .. } = device.clone();
    let plan = Plan {
        model: source.label.clone(),
        output: output.display().to_string(),
        device: id,
        device_name: name,
        sparsity: job.sparsity,
        method,
        effort: job.effort.unwrap_or(Effort::Fast),
        seed: job.seed,
        parameters: checkpoint.tensors().iter().map(Tensor::count).sum(),
        parameters_to_prune: selection.chosen.iter().map(|tensor| tensor.count()).sum(),
        layers_to_prune: selection.chosen.len() as u64,
        layers_left_dense: selection.left_dense.clone(),
        seq_len: held_out.length,
        calibration_tokens: if layerwise.is_some() { calibration.total() } else { 0 },
        held_out_tokens: held_out.total(),
        peak_device_bytes: arena.peak(),
    };
    observer.notify(Event::Planned(&plan));
    engine.check_fits(&arena)?;
    if only_plan {
        return Ok(Break(plan));
    }

    let staged = destination.stage()?;
    pipeline::require_finite(&checkpoint)?;
    engine.reserve(&arena)?;
    let mut writer = HfWriter::create(&checkpoint, &staged.folder())?;
    let mut by_magnitude = selection.chosen.clone();
    if let Some(layerwise) = &layerwise {
        layerwise.run(&engine, &selection, &mut writer, &mut journal)?;
        by_magnitude.retain(|tensor| !layerwise.covers(&tensor.name));
        for tensor in &by_magnitude {
            journal.fall_back(&tensor.name, "pruned by magnitude: only the blocks' layers are calibrated");
        }
    }
    if !by_magnitude.is_empty() {
        magnitude.run(&engine, &checkpoint, &by_magnitude, &mut writer, &mut journal)?;
    }
    writer.finish()?;
    journal.lap("write");

    let written = Checkpoint::open(&staged.folder())?;
    if let Some(problem) =
        pipeline::verify(&written, job.sparsity, |tensor| selection.contains(&tensor.name)).problems.first()
    {
        return Err(Error::Numerical(format!("the pruned {} {}; try --method wanda", problem.tensor, problem.message)));
    }
    journal.lap("verify");
    let score = |evaluator: &Evaluator| {
        let dense = evaluator.score(&engine, &model, "scoring dense", observer)?;
        let pruned = evaluator.score(&engine, &Model::new(&written)?, "scoring pruned", observer)?;
        Ok([dense.perplexity, pruned.perplexity])
    };
    let perplexities = evaluator.as_ref().map(score).transpose()?;
    journal.lap("score");

    let report = Report::new(plan, perplexities, journal);
    report.save(&staged.folder())?;
    observer.stop_if_cancelled()?;
    staged.commit()?;
    Ok(Continue(report))
}

fn budget(job: &Job, model: &Model, is_quick: bool) -> Result<Budget> {
    let (calibration, held_out) = if is_quick { (128, 16) } else { (16, 4) };
    let length = Windows::choose_length(&model.spec, job.seq_len)?;
    Ok(Budget { length, calibration: job.samples.unwrap_or(calibration), held_out })
}
