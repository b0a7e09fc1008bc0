//! Questions about a model that leave it as it is.

use std::path::Path;

use super::{EvalJob, devices, in_pool};
use crate::device::Arena;
use crate::formats::{Checkpoint, Corpus, Source, local_text_files};
use crate::model::Model;
use crate::pipeline::{self, Evaluation, Evaluator, Inspection, Verification, Windows, is_block_linear};
use crate::report::Report;
use crate::types::{Error, Observer, Result, Sparsity, require};

fn open(model: &Path, observer: &dyn Observer) -> Result<Checkpoint> {
    Checkpoint::open(&Source::find(model, observer)?.path)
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
        let checkpoint = open(&job.model, observer)?;
        let model = Model::new(&checkpoint)?;
        let reference = job.reference.as_ref().map(|name| open(name, observer)).transpose()?;
        let reference = reference.as_ref().map(Model::new).transpose()?;
        if reference.as_ref().is_some_and(|reference| !reference.spec.has_shape_of(&model.spec)) {
            return Err(Error::Model(
                "the --reference model has another shape; name the model that this one was pruned from".into(),
            ));
        }
        let models: Vec<&Model> = [&model].into_iter().chain(&reference).collect();
        models.iter().try_for_each(|model| pipeline::require_finite(model.checkpoint))?;
        let length = Windows::choose_length(&model.spec, job.seq_len)?;
        let corpus = Corpus::open(&job.text, job.text_field.as_deref(), &checkpoint.folder, observer)?;
        let windows = Windows::for_scoring(&model, corpus, length, job.windows, observer)?;
        let (mut engine, mut arena) = (devices::open(job.device, observer)?, Arena::default());
        let evaluator = Evaluator::new(&mut arena, engine.info(), &model.spec, windows.span(), reference.is_some());
        engine.reserve(&arena)?;
        evaluator.score(&engine, &models, &windows, observer)?.finite()
    })
}

/// Checks that a model is whole, finite and N:M. A model that cannot be read at all is an error.
///
/// Where there is a report beside it, that gives the default pattern and the layers that were left dense on purpose.
pub fn verify(model: &Path, sparsity: Option<Sparsity>, observer: &dyn Observer) -> Result<Verification> {
    let checkpoint = open(model, observer)?;
    let report = Report::load(&checkpoint.folder).ok().filter(|_| checkpoint.tensors().len() > 1);
    // One file may be only a part of its model, and tensorbit-core's indexes misdescribe theirs.
    if !model.is_file() && !checkpoint.is_tensorbit() && checkpoint.config.as_ref().is_some_and(Model::knows_family) {
        Model::new(&checkpoint)?;
    }
    for layer in report.iter().flat_map(|report| &report.layers) {
        checkpoint.require(&layer.name)?;
    }
    let claimed = || Some(checkpoint.tensors().iter().find_map(|tensor| tensor.pattern)?.into());
    let sparsity = sparsity
        .map(Sparsity::checked)
        .transpose()?
        .or(report.as_ref().map(|report| report.plan.sparsity))
        .or_else(claimed)
        .unwrap_or_default();
    let verification = pipeline::verify(&checkpoint, sparsity, |tensor| match &report {
        Some(report) if report.plan.layers_left_dense.contains(&tensor.name) => false,
        Some(report) => is_block_linear(tensor) || report.layers.iter().any(|layer| layer.name == tensor.name),
        None => is_block_linear(tensor) || tensor.pattern.is_some(),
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
