//! `verify` and `inspect`, which read a model's files and need no device.

use std::path::Path;

use crate::evaluation::{self, Inspection, Verification};
use crate::formats::{Checkpoint, Source};
use crate::model::Model;
use crate::report::Report;
use crate::types::{Error, Observer, Result, Sparsity};

/// Checks that a model is whole, finite and N:M. A model that cannot be read at all is an error.
///
/// Where there is a report beside it, that gives the default pattern and the layers that were left dense on purpose.
pub fn verify(model: &Path, sparsity: Option<Sparsity>, observer: &dyn Observer) -> Result<Verification> {
    let checkpoint = Checkpoint::open(&Source::find(model, observer)?.path)?;
    let report = Report::load(checkpoint.location()).ok().filter(|_| checkpoint.tensors().len() > 1);
    // One file may be only a part of its model, and tensorbit-core's indexes misdescribe theirs.
    if !model.is_file() && !checkpoint.is_tensorbit() && Model::is_supported(&checkpoint) {
        Model::new(&checkpoint)?;
    }
    for layer in report.iter().flat_map(|report| &report.layers) {
        checkpoint.require(&layer.name)?;
    }
    let claimed = || Some(checkpoint.tensors().iter().find_map(|tensor| tensor.pattern)?.into());
    let sparsity = sparsity
        .map(|own| if own == Sparsity::Dense { Ok(own) } else { own.checked() })
        .transpose()?
        .or(report.as_ref().map(|report| report.plan.sparsity))
        .or_else(claimed)
        .or(checkpoint.is_quantized().then_some(Sparsity::Dense))
        .unwrap_or_default();
    let verification = evaluation::verify(&checkpoint, sparsity, |tensor| match &report {
        Some(report) if report.plan.layers_left_dense.contains(&tensor.name) => false,
        Some(report) => tensor.is_block_linear() || report.layers.iter().any(|layer| layer.name == tensor.name),
        None => (tensor.is_block_linear() && !checkpoint.is_unused(tensor)) || tensor.pattern.is_some(),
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
    Ok(evaluation::inspect(&Checkpoint::open(&Source::find(model, observer)?.path)?))
}
