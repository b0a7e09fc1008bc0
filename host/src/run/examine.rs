//! Questions about a model that leave it as it is.

use std::path::Path;

use super::job::require_positive;
use super::{EvalJob, devices, in_pool};
use crate::device::Arena;
use crate::formats::{Checkpoint, Corpus, Source};
use crate::model::Model;
use crate::pipeline::{self, Evaluation, Evaluator, Inspection, Verification, Windows, is_block_linear};
use crate::report::Report;
use crate::types::{Error, Observer, Pattern, Result};

fn open(model: &Path, observer: &dyn Observer) -> Result<Checkpoint> {
    Checkpoint::open(&Source::find(model, observer)?.path)
}

/// A model's perplexity on a text.
pub fn evaluate(job: &EvalJob, observer: &dyn Observer) -> Result<Evaluation> {
    require_positive("--windows", job.windows)?;
    in_pool(|| {
        let corpus = Corpus::open(&job.text)?;
        let checkpoint = open(&job.model, observer)?;
        let model = Model::new(&checkpoint)?;
        pipeline::require_finite(&checkpoint)?;
        let length = Windows::choose_length(&model.spec, job.seq_len)?;
        let windows = Windows::for_scoring(&model, corpus, length, job.windows, observer)?;
        let (mut engine, mut arena) = (devices::open(job.device, observer)?, Arena::default());
        let evaluator = Evaluator::new(&mut arena, engine.info(), &model.spec, &windows);
        engine.reserve(&arena)?;
        evaluator.score(&engine, &model, "scoring", observer)
    })
}

/// Checks that a model is whole, finite and N:M. A model that cannot be read at all is an error.
///
/// Where there is a report beside it, that gives the default pattern and the layers that were left dense on purpose.
pub fn verify(model: &Path, sparsity: Option<Pattern>, observer: &dyn Observer) -> Result<Verification> {
    let checkpoint = open(model, observer)?;
    let report = Report::load(&checkpoint.folder).ok();
    if checkpoint.config.as_ref().is_some_and(Model::knows_family) {
        Model::new(&checkpoint)?;
    }
    for layer in report.iter().flat_map(|report| &report.layers) {
        checkpoint.require(&layer.name)?;
    }
    let pattern = sparsity.or(report.as_ref().map(|report| report.plan.sparsity)).unwrap_or_default();
    let verification = pipeline::verify(&checkpoint, pattern, |tensor| match &report {
        Some(report) if report.plan.layers_left_dense.contains(&tensor.name) => false,
        Some(report) => is_block_linear(tensor) || report.layers.iter().any(|layer| layer.name == tensor.name),
        None => is_block_linear(tensor),
    });
    if verification.layers == 0 {
        return Err(Error::Model(format!(
            "{} has no linear layers in blocks to check; `tb-prune inspect` shows its tensors",
            model.display()
        )));
    }
    Ok(verification)
}

/// A model's tensors, their patterns, and their stored and packed sizes.
pub fn inspect(model: &Path, observer: &dyn Observer) -> Result<Inspection> {
    Ok(pipeline::inspect(&open(model, observer)?))
}
