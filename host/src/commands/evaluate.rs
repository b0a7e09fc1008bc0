//! A model's perplexity on a text, alone or beside a reference.

use std::path::PathBuf;

use super::devices;
use super::pool::in_pool;
use crate::calibration::Windows;
use crate::device::Arena;
use crate::evaluation::{Evaluation, Evaluator, require_finite};
use crate::formats::{Checkpoint, Corpus, Source, local_text_files};
use crate::model::Model;
use crate::types::{DeviceChoice, Error, Level, Observer, Result, require};

/// A model to score, and the text.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EvalJob {
    /// As for [`Job::model`](crate::Job::model).
    pub model: PathBuf,
    /// As for [`Job::calibration`](crate::Job::calibration), but at least one.
    pub text: Vec<PathBuf>,
    /// As for [`Job::text_field`](crate::Job::text_field).
    pub text_field: Option<String>,
    /// A model of the same shape, usually the dense one, to compare predictions with.
    pub reference: Option<PathBuf>,
    /// As for [`Job::seq_len`](crate::Job::seq_len).
    pub seq_len: Option<u64>,
    /// Score only the first so many windows.
    pub windows: Option<u64>,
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
            device: DeviceChoice::Auto,
        }
    }
}

/// A model's perplexity on a text.
pub fn evaluate(job: &EvalJob, observer: &dyn Observer) -> Result<Evaluation> {
    require(&[
        (job.windows != Some(0), "--windows must be at least 1"),
        (!job.text.is_empty(), "--text needs a file"),
    ])?;
    in_pool(|| {
        // What is quick to refuse comes before any download.
        local_text_files(&job.text)?;
        let open = |name: &PathBuf| Checkpoint::open(&Source::find(name, observer)?.path);
        let checkpoint = open(&job.model)?;
        let model = Model::new(&checkpoint)?;
        if let Some(message) = checkpoint.ignored_adapter() {
            observer.say(Level::Warn, message);
        }
        let reference = job.reference.as_ref().map(open).transpose()?;
        let reference = reference.as_ref().map(Model::new).transpose()?;
        if reference.as_ref().is_some_and(|reference| !reference.spec.has_shape_of(&model.spec)) {
            return Err(Error::Model(
                "the --reference model has another shape; name the model that this one was pruned from".into(),
            ));
        }
        let checkpoints: Vec<_> = [&model].into_iter().chain(&reference).map(|model| model.checkpoint).collect();
        checkpoints.iter().copied().try_for_each(require_finite)?;
        let length = Windows::choose_length(&model.spec, job.seq_len)?;
        let corpus = Corpus::open(&job.text, job.text_field.as_deref(), &checkpoint.folder, observer)?;
        let windows = Windows::for_scoring(&model, corpus, length, job.windows, observer)?;
        let (mut engine, mut arena) = (devices::open(job.device, observer)?, Arena::default());
        let reference_spec = reference.as_ref().map(|reference| &reference.spec);
        let evaluator = Evaluator::new(&mut arena, engine.info(), &model.spec, reference_spec, windows.size());
        engine.reserve(&arena)?;
        evaluator.score(&engine, &checkpoints, &windows, observer)?.finite()
    })
}
