//! Opens the files that a job names, and checks where its result will go.

use std::path::Path;

use super::output::Output;
use super::settings::Job;
use super::validate::validate;
use crate::formats::{Checkpoint, Source, has_extension, local_text_files};
use crate::report::Report;
use crate::stages::format_of_output;
use crate::types::{Format, Observer, Result, require};

/// A job's model, teacher and Fisher diagonals, and its output.
pub struct Inputs {
    pub source: Source,
    pub checkpoint: Checkpoint,
    pub teacher: Option<(Source, Checkpoint)>,
    pub fishers: Option<Checkpoint>,
    pub output: Output,
}

impl Inputs {
    /// A dry run downloads only the headers of the weights, unless their zeros decide the plan.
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

        let find = |name: &Path, needs_values: bool| match is_dry_run && !needs_values {
            true => Source::find_for_planning(name, observer),
            false => Source::find(name, observer),
        };
        let (source, checkpoint) = open(
            job.model.as_ref().map_or_else(Source::built_in, |name| find(name, job.recovers()))?,
            !job.recovers(),
        )?;
        let teacher = job.teacher.as_ref().map(|name| open(find(name, false)?, true)).transpose()?;
        let format = named.unwrap_or_else(|| usual_format(job, &source, &checkpoint));
        let models = [&checkpoint].into_iter().chain(teacher.iter().map(|(_, own)| own));
        let output = Output::choose(job, format, &source, models.flat_map(Checkpoint::files).collect())?;
        Ok(Self { source, checkpoint, teacher, fishers, output })
    }

    /// The report of the job that made the model, if there is one.
    pub fn earlier_report(&self) -> Option<Report> {
        Report::load(self.checkpoint.location()).ok()
    }

    /// The model that the result should equal.
    pub fn dense(&self) -> &Checkpoint {
        self.teacher.as_ref().map_or(&self.checkpoint, |(_, teacher)| teacher)
    }
}

/// A model in fp8 may serve as an original, unless a job made it from a better one.
fn open(source: Source, is_original: bool) -> Result<(Source, Checkpoint)> {
    let mut checkpoint = Checkpoint::open(&source.path)?;
    if is_original && checkpoint.is_quantized() && Report::load(checkpoint.location()).is_err() {
        checkpoint = Checkpoint::open_as_original(&source.path)?;
    }
    checkpoint.is_outline = !source.has_values();
    Ok((source, checkpoint))
}

fn usual_format(job: &Job, source: &Source, checkpoint: &Checkpoint) -> Format {
    match job.recovers() {
        true if checkpoint.is_gguf() => Format::Gguf,
        true if checkpoint.has_packed_files() => Format::Packed,
        true if checkpoint.is_tensorbit() => Format::Tb,
        false if job.size.is_some() || is_lone_file(source) && job.quantizes() => Format::Packed,
        false if is_lone_file(source) => Format::Tb,
        _ => Format::Hf,
    }
}

/// Whether the model was named as one safetensors file, which is how tensorbit-core took its models.
pub fn is_lone_file(source: &Source) -> bool {
    source.path.is_file() && has_extension(&source.path, "safetensors")
}
