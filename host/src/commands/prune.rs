//! The main job: plan, prune, repair, verify, score, and only then give the result its name.

use super::devices;
use super::pool::in_pool;
use crate::device::Engine;
use crate::job::{Inputs, Job, MockJob, PlannedJob, Recipe};
use crate::journal::Journal;
use crate::report::Report;
use crate::types::{Event, Method, Observer, Plan, Result, Sparsity};

/// Prunes a model, and quantizes it if [`Job::weights`] is set. On any failure there is no output, and an earlier one is untouched.
///
/// A job that is cancelled, or whose disk or device fails, leaves its work in a hidden folder for [`Job::resume`].
pub fn prune(job: &Job, observer: &dyn Observer) -> Result<Report> {
    in_pool(|| match job.mock_size {
        Some(count) => MockJob::plan(job, count, observer)?.execute(),
        None => with_plan(job, false, observer, |planned, engine, journal| planned.execute(engine, journal)),
    })
}

/// Quantizes a model as [`prune`] would prune it. It removes no weight, whatever [`Job::sparsity`] says, and keeps the
/// zeros of an N:M model. To [`plan`] it, set that sparsity to [`Sparsity::Dense`].
pub fn quantize(job: &Job, observer: &dyn Observer) -> Result<Report> {
    prune(&Job { sparsity: Sparsity::Dense, ..job.clone() }, observer)
}

/// Goes on training a pruned or quantized model from its [`Job::teacher`], on the files of [`Job::calibration`] or else on
/// the teacher's own text. It keeps the model's pattern and types. To [`plan`] it, set the method to [`Method::Recover`].
pub fn recover(job: &Job, observer: &dyn Observer) -> Result<Report> {
    prune(&Job { method: Some(Method::Recover), ..job.clone() }, observer)
}

/// Checks a job's inputs and gives its plan, with an estimate of its time and disk. It writes nothing.
pub fn plan(job: &Job, observer: &dyn Observer) -> Result<Plan> {
    in_pool(|| match job.mock_size {
        Some(count) => Ok(MockJob::plan(job, count, observer)?.plan),
        None => with_plan(job, true, observer, |planned, engine, _| planned.estimated(engine)),
    })
}

/// Plans a job, which borrows the inputs that are opened here, and hands it to `then`.
fn with_plan<T>(
    job: &Job,
    is_dry_run: bool,
    observer: &dyn Observer,
    then: impl FnOnce(PlannedJob, &mut Engine, Journal) -> Result<T>,
) -> Result<T> {
    let mut journal = Journal::new(observer);
    let inputs = Inputs::open(job, is_dry_run, observer)?;
    let (mut engine, machine) = devices::open_for_job(job, observer)?;
    let mut recipe = Recipe::new(job, &inputs, machine, &mut journal)?;
    recipe.fit_size((!is_dry_run).then_some(&mut engine), &mut journal)?;
    let planned = PlannedJob::new(&recipe, &mut journal)?;
    planned.check_output()?;
    observer.notify(Event::Planned(&planned.plan));
    planned.check_memory(&engine)?;
    then(planned, &mut engine, journal)
}
