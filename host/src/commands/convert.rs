//! From one format to another, with no change to the weights but their type.

use std::path::PathBuf;

use serde::Serialize;

use crate::evaluation::pattern_in;
use crate::formats::{BUNDLE, Checkpoint, Destination, Replace, Source, Tensor, cannot_write, has_extension};
use crate::journal::{Fallback, Journal};
use crate::report::{Report, Sizes};
use crate::stages::{Storage, check_output_name, note_losses};
use crate::types::{Format, Observer, Result};

/// A model to store in another format.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConvertJob {
    /// As for [`Job::model`](crate::Job::model), or a `.tb` or `.tbm` file.
    pub input: PathBuf,
    /// A folder, or for the `tb` format a `.tbm` file.
    pub output: PathBuf,
    /// By default the one that the input is not in.
    pub format: Option<Format>,
    /// How it is stored in that format.
    pub storage: Storage,
    /// Whether an existing output may be replaced.
    pub force: bool,
}

impl ConvertJob {
    /// From either format to the other.
    pub fn new(input: impl Into<PathBuf>, output: impl Into<PathBuf>) -> Self {
        Self { input: input.into(), output: output.into(), format: None, storage: Storage::default(), force: false }
    }
}

/// What a conversion wrote.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Conversion {
    /// The path of the result.
    pub output: String,
    /// Its format.
    pub format: Format,
    /// What the format could not hold.
    pub fallbacks: Vec<Fallback>,
}

/// Stores a model in another format. The output is read back and compared before it takes its name.
pub fn convert(job: &ConvertJob, observer: &dyn Observer) -> Result<Conversion> {
    check_output_name(&job.output)?;
    let mut journal = Journal::new(observer);
    let source = Checkpoint::open(&Source::find(&job.input, observer)?.path)?;
    let is_one_file = has_extension(&job.output, "tbm") && job.format.is_none_or(|format| format == Format::Tb);
    let format = job.format.unwrap_or(if (source.is_tensorbit() || source.is_packed()) && !is_one_file {
        Format::Hf
    } else {
        Format::Tb
    });
    let mut staged = Destination::check(&job.output, Replace::model_if(job.force), &source.files())?.stage()?;
    let folder = staged.new_folder()?;
    note_losses(&source, format, &mut journal);
    let pattern_of =
        |tensor: &Tensor| tensor.pattern.or_else(|| tensor.is_weight_matrix().then(|| pattern_in(&source, tensor))?);
    Storage { tbm_only: job.storage.tbm_only || is_one_file, ..job.storage.clone() }.export(
        format,
        &source,
        pattern_of,
        &folder,
        &mut journal,
    )?;
    // The report tells `verify` what was left dense.
    if let Some(mut report) = Report::load(&source.folder)
        .ok()
        .filter(|report| report.layers.iter().all(|layer| source.get(&layer.name).is_some()))
    {
        let (edited_card, output) = (report.edited_card(&source.folder), Checkpoint::open(&folder)?);
        // The copy is not what the job wrote, so `--resume` must not take it for that job's result.
        (report.plan.format, report.job_hash) = (format, None);
        report.sizes =
            report.sizes.map(|old| Sizes::new(old.source_bytes, &output, report.plan.sparsity, &report.layers));
        report.save(&folder)?;
        if let Some(text) = edited_card {
            std::fs::write(folder.join(Report::CARD), text).map_err(cannot_write(&folder))?;
        }
    }
    staged.commit(&if is_one_file { folder.join(BUNDLE) } else { folder })?;
    Ok(Conversion { output: job.output.display().to_string(), format, fallbacks: journal.results.fallbacks })
}
