//! Opens the files that a job names, and checks where its result will go.

use std::path::Path;

use super::output::Output;
use super::settings::Job;
use super::validate::validate;
use crate::formats::{Checkpoint, Source, has_extension, local_text_files};
use crate::stages::format_of_output;
use crate::types::{Format, Observer, Result, require};

/// A job's model and Fisher diagonals, and its output.
pub struct Inputs {
    pub source: Source,
    pub checkpoint: Checkpoint,
    pub fishers: Option<Checkpoint>,
    pub output: Output,
}

impl Inputs {
    /// A dry run downloads only the headers of the weights.
    pub fn open(job: &Job, is_dry_run: bool, observer: &dyn Observer) -> Result<Self> {
        // What is quick to refuse comes before any download.
        validate(job)?;
        require(&[(job.text_field.is_none() || !job.calibration.is_empty(), "--text-field needs --calibration")])?;
        let named = job.output.as_deref().map_or(Ok(job.format), |path| format_of_output(path, job.format));
        // What is wrong with a path that exists, such as being an input, says more than its name does.
        let named = match named {
            Err(error) if !job.output.as_deref().is_some_and(Path::exists) => return Err(error),
            named => named.unwrap_or(job.format),
        };
        local_text_files(&job.calibration)?;
        let fishers = job.fisher.as_deref().map(Checkpoint::open).transpose()?;

        let find = if is_dry_run { Source::find_for_planning } else { Source::find };
        let source = job.model.as_ref().map_or_else(Source::built_in, |name| find(name, observer))?;
        let mut checkpoint = Checkpoint::open(&source.path)?;
        checkpoint.is_outline = !source.has_values();
        let for_one_file = if job.quantizes() { Format::Packed } else { Format::Tb };
        let format = named.unwrap_or(if is_lone_file(&source) { for_one_file } else { Format::Hf });
        let output = Output::choose(job, format, &source, &checkpoint)?;
        Ok(Self { source, checkpoint, fishers, output })
    }
}

/// Whether the model was named as one safetensors file, which is how tensorbit-core took its models.
pub fn is_lone_file(source: &Source) -> bool {
    source.path.is_file() && has_extension(&source.path, "safetensors")
}
