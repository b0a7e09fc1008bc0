//! From one format to another, with no change to the weights but their type.

use std::collections::HashSet;
use std::path::PathBuf;

use serde::Serialize;

use crate::evaluation::pattern_in;
use crate::formats::{BUNDLE, Checkpoint, Destination, Replace, Source, Tensor, has_extension};
use crate::journal::{Fallback, Journal};
use crate::report::Report;
use crate::stages::{Storage, format_of_output, note_losses};
use crate::types::{Format, Observer, Result};

/// A model to store in another format.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConvertJob {
    /// As for [`Job::model`](crate::Job::model), or a `.tb`, `.tbm` or `.gguf` file.
    pub input: PathBuf,
    /// A folder, a `.gguf` file, or for the `tb` format a `.tbm` file.
    pub output: PathBuf,
    /// By default the one that the output is named for, or else `hf`, or for an `hf` model of floats `tb`.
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
    let (named, mut journal) = (format_of_output(&job.output, job.format)?, Journal::new(observer));
    let source = Checkpoint::open(&Source::find(&job.input, observer)?.path)?;
    let is_bundle = has_extension(&job.output, "tbm") && job.format.is_none_or(|format| format == Format::Tb);
    let is_encoded = source.is_quantized() || source.is_scaled_fp8();
    let is_plain = !(source.is_tensorbit() || source.is_packed() || source.is_gguf() || is_encoded);
    let format = named.unwrap_or(if is_plain || is_bundle { Format::Tb } else { Format::Hf });
    job.storage.check(format, &source, Tensor::grid)?;
    let mut staged = Destination::check(&job.output, Replace::model_if(job.force), &source.files())?.stage()?;
    note_losses(&source, format, &mut journal);
    let pattern_of =
        |tensor: &Tensor| tensor.pattern.or_else(|| tensor.is_weight_matrix().then(|| pattern_in(&source, tensor))?);
    let storage = Storage { tbm_only: job.storage.tbm_only || is_bundle, ..job.storage.clone() };
    let result = storage.export(format, &source, pattern_of, &staged.new_folder()?, &mut journal)?;
    // The report tells `verify` what was left dense.
    let report = Report::load(source.location()).ok();
    match report.filter(|report| report.layers.iter().all(|layer| source.get(&layer.name).is_some())) {
        _ if is_bundle => staged.commit(&result.join(BUNDLE))?,
        None => staged.commit(&result)?,
        Some(mut report) => {
            let edited_card = report.edited_card(&source.folder);
            // The copy is not what the job wrote, so `--resume` must not take it for that job's result.
            (report.plan.format, report.job_hash) = (format, None);
            if let Some(old) = report.sizes {
                let changed = HashSet::<_>::from_iter(report.layers.iter().map(|layer| layer.name.clone()));
                let pattern = report.plan.sparsity.pattern();
                let pattern_of = |own: &Tensor| pattern.filter(|_| changed.contains(&own.name)).or(own.pattern);
                report.measure(old.source_bytes, &Checkpoint::open(&result)?, pattern_of);
            }
            report.commit(&mut staged, &result, edited_card, observer)?;
        }
    }
    Ok(Conversion { output: job.output.display().to_string(), format, fallbacks: journal.results.fallbacks })
}
