//! A model's perplexity on a text and its accuracy on tasks, alone or beside a reference.

use std::path::PathBuf;

use super::examiner::{Exam, require_same_shape};
use super::pool::in_pool;
use super::{devices, loading};
use crate::evaluation::{Evaluation, Gate, require_finite};
use crate::model::Model;
use crate::types::{DeviceChoice, Observer, Result, require};

/// A model to score, and the text.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EvalJob {
    /// As for [`Job::model`](crate::Job::model).
    pub model: PathBuf,
    /// As for [`Job::calibration`](crate::Job::calibration). With none, a reference writes the text that a job
    /// would hold out, and without one only the tasks are scored.
    pub text: Vec<PathBuf>,
    /// As for [`Job::text_field`](crate::Job::text_field).
    pub text_field: Option<String>,
    /// A model of the same shape, usually the dense one, to compare predictions with.
    pub reference: Option<PathBuf>,
    /// As for [`Job::seq_len`](crate::Job::seq_len).
    pub seq_len: Option<u64>,
    /// Score only the first so many windows.
    pub windows: Option<u64>,
    /// As for [`Job::tasks`](crate::Job::tasks).
    pub tasks: Vec<PathBuf>,
    /// The most KL divergence from the reference that passes, as [`Evaluation::gate`] tells.
    pub max_kl: Option<f64>,
    /// Decides the reference's own text.
    pub seed: u64,
    /// Where the arithmetic runs.
    pub device: DeviceChoice,
}

impl EvalJob {
    /// All of some texts, on the best device.
    pub fn new(model: impl Into<PathBuf>, text: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self {
            model: model.into(),
            text: text.into_iter().map(Into::into).collect(),
            text_field: None,
            reference: None,
            seq_len: None,
            windows: None,
            tasks: Vec::new(),
            max_kl: None,
            seed: 0,
            device: DeviceChoice::Auto,
        }
    }
}

/// A model's perplexity on a text, and its accuracy on tasks.
pub fn evaluate(job: &EvalJob, observer: &dyn Observer) -> Result<Evaluation> {
    let (text, tasks, has_reference) = (&job.text[..], &job.tasks[..], job.reference.is_some());
    require(&[
        (
            !text.is_empty() || !tasks.is_empty() || has_reference,
            "--text needs a file, unless --tasks or --reference is given",
        ),
        (job.max_kl.is_none() || has_reference, "--max-kl needs --reference, the dense model"),
    ])?;
    Gate::check(job.max_kl)?;
    let (seq_len, windows, seed) = (job.seq_len, job.windows, job.seed);
    let exam = Exam { text, text_field: job.text_field.as_deref(), tasks, seq_len, windows, seed };
    in_pool(|| {
        exam.check()?;
        let checkpoint = loading::open(&job.model, observer)?;
        let model = Model::new(&checkpoint)?;
        let reference = job.reference.as_ref().map(|name| loading::open(name, observer)).transpose()?;
        let reference = reference.as_ref().map(Model::new).transpose()?;
        reference.iter().try_for_each(|dense| require_same_shape((&job.model, &model), dense, "--reference"))?;
        [&model].into_iter().chain(&reference).try_for_each(|own| require_finite(own.checkpoint))?;
        let (mut examiner, mut engine) = (exam.read(&model, observer)?, devices::open(job.device, observer)?);
        if let Some(reference) = job.reference.as_deref().zip(reference.as_ref()) {
            examiner.set_reference(&mut engine, &exam, reference)?;
        }
        let score = examiner.score(&mut engine, (&job.model, &model))?;
        Ok(Evaluation { gate: Gate::judge(job.max_kl, score.kl_divergence), ..score })
    })
}
