//! The main job: plan, prune, verify, score, and only then give the result its name.

use std::ops::ControlFlow::{self, Break, Continue};

use serde_json::{Map, Value, json};

use super::drafts::Workshop;
use super::recipe::{self, Recipe};
use super::stages::Stages;
use super::text::Text;
use super::{Job, devices, in_pool, mock, output};
use crate::device::Arena;
use crate::formats::{Checkpoint, Source, Tensor, local_text_files};
use crate::pipeline::{self, Author, Bookmark, Guard, Journal, Selection, Showcase, Tuner};
use crate::report::{Report, Sizes};
use crate::types::{Effort, Error, Event, Format, Level, Method, Observer, Plan, Result, TuningSettings, require};

/// Prunes a model. On any failure there is no output, and an earlier one is untouched.
///
/// A job that is cancelled, or whose disk or device fails, leaves its work in a hidden folder for [`Job::resume`].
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
    if let Some(count) = job.mock_size {
        return mock::run(job, count, observer, only_plan);
    }
    let mut journal = Journal::new(observer);
    // What is quick to refuse comes before any download.
    recipe::check(job)?;
    require(&[(job.text_field.is_none() || !job.calibration.is_empty(), "--text-field needs --calibration")])?;
    local_text_files(&job.calibration)?;
    let fishers = job.fisher.as_deref().map(Checkpoint::open).transpose()?;
    let source = job.model.as_ref().map_or_else(Source::built_in, |name| Source::find(name, observer))?;
    let checkpoint = Checkpoint::open(&source.path)?;
    let (output, destination) = output::choose(job, recipe::format(job, &source), &source, &checkpoint)?;
    let mut engine = devices::open(job.device, observer)?;
    engine.limit(job.max_memory.unwrap_or(u64::MAX));
    let recipe = Recipe::new(job, &source, &checkpoint, engine.info().is_gpu, &mut journal)?;
    let selection = Selection::new(&checkpoint, job.sparsity, [&job.include, &job.exclude], &mut journal)?;
    journal.lap("open");

    let mut arena = Arena::default();
    let text = Text::plan(job, &source, &recipe, &engine, &mut arena, &mut journal)?;
    let (own_text, [calibration, held_out]) = (matches!(text, Text::Own { .. }), text.spans());
    let writing_model = recipe.model.as_ref().filter(|_| own_text || recipe.effort == Effort::Max);
    let author = writing_model.map(|model| Author::new(model, job.seed, &mut journal)).transpose()?;
    let stages = Stages::plan(&mut arena, &engine, (job, &recipe), &selection, text.spans(), fishers.as_ref())?;
    let showcase = recipe.model.as_ref().filter(|_| held_out.tokens > 0).and_then(|model| Showcase::new(&arena, model));
    journal.lap("text");
    let is_scored = matches!(recipe.method, Method::Ehap | Method::Magnitude);
    let plan = Plan {
        model: source.label.clone(),
        output: output.display().to_string(),
        format: recipe.format,
        device: engine.info().id.clone(),
        device_name: engine.info().name.clone(),
        sparsity: job.sparsity,
        method: recipe.method,
        ehap: is_scored.then_some(recipe.goal.ehap),
        coring: (is_scored || recipe.method == Method::Wanda).then_some(recipe.goal.coring),
        reorders_channels: recipe.reorders,
        effort: recipe.effort,
        tuning: recipe.model.as_ref().filter(|_| recipe.effort > Effort::Fast).map(|model| TuningSettings {
            epochs: job.tuning.epochs.or(Some(Tuner::usual_epochs(&model.spec))),
            ..job.tuning
        }),
        seed: job.seed,
        parameters: checkpoint.tensors().iter().map(Tensor::count).sum(),
        parameters_to_prune: selection.chosen.iter().map(|tensor| tensor.count()).sum(),
        layers_to_prune: selection.chosen.len() as u64,
        layers_left_dense: selection.left_dense.clone(),
        own_text,
        seq_len: held_out.window,
        calibration_tokens: if recipe.calibrates || recipe.effort > Effort::Fast { calibration.tokens } else { 0 },
        held_out_tokens: held_out.tokens,
        peak_device_bytes: arena.peak(),
    };
    observer.notify(Event::Planned(&plan));
    engine.check_fits(&arena)?;
    if only_plan {
        return Ok(Break(plan));
    }

    let mut staged = if job.resume { destination.stage_as_it_is() } else { destination.stage() }?;
    let identity = identity(
        &plan,
        json!({ "model": checkpoint.digest(), "text": text.digest(), "fisher": fishers.as_ref().map(Checkpoint::digest),
 "layers": selection.chosen.iter().map(|tensor| &tensor.name).collect::<Vec<_>>(), "device": engine.info().arithmetic }),
    );
    let mut bookmark = Bookmark::open(&staged, identity, &mut journal)?;
    let work = || {
        pipeline::require_finite(&checkpoint)?;
        engine.reserve(&arena)?;
        journal.lap("open");
        let windows = text.obtain(&engine, writing_model.zip(author.as_ref()), &mut bookmark, &mut journal)?;
        let mut shop = Workshop { engine: &engine, selection: &selection, bookmark, journal: &mut journal };
        let draft = stages.run(&mut shop, &checkpoint, &windows, author.as_ref())?.checkpoint;
        if let Some((showcase, dense)) = showcase.as_ref().zip(recipe.model.as_ref()) {
            showcase.run(&engine, [dense, &dense.with(&draft)], &mut journal)?;
        }
        let mut folder = draft.folder.clone();
        if recipe.format != Format::Hf || job.storage.dtype.is_some() {
            folder = staged.new_folder()?;
            let pattern_of = |tensor: &Tensor| job.sparsity.pattern().filter(|_| selection.contains(&tensor.name));
            job.storage.export(recipe.format, &draft, pattern_of, &folder, &mut journal)?;
        }
        let mut report = Report::new(plan, Guard::conclude(&mut journal), journal);
        report.hub_model = source.hub_name.clone();
        report.command = Some(job.command(&report.plan, report.distilled_tokens));
        report.sizes =
            Some(Sizes::new(Sizes::stored(&checkpoint), &Checkpoint::open(&folder)?, job.sparsity, &report.layers));
        report.save(&folder)?;
        observer.stop_if_cancelled()?;
        staged.commit(&folder).map(|()| Continue(report))
    };
    work().inspect_err(|error| match error {
        // The same job would fail in the same way.
        Error::Numerical(_) if !job.resume && job.storage.dtype.is_none() => drop(staged.empty()),
        _ if staged.is_resumable() => observer.say(
            Level::Warn,
            format!("the work so far is kept in {}; add --resume to go on", staged.workplace().display()),
        ),
        _ => {}
    })
}

/// All that decides the pruned weights: the inputs, and the plan's settings.
fn identity(plan: &Plan, inputs: Value) -> Map<String, Value> {
    let settings = json!(plan);
    let keys = [
        "sparsity",
        "method",
        "ehap",
        "coring",
        "reorders_channels",
        "effort",
        "tuning",
        "seed",
        "seq_len",
        "calibration_tokens",
        "held_out_tokens",
    ];
    inputs
        .as_object()
        .cloned()
        .into_iter()
        .flatten()
        .chain(keys.map(|key| (key.into(), settings[key].clone())))
        .collect()
}
