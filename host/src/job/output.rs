//! Where a job's result goes, and what it may replace.

use std::path::{Path, PathBuf};

use super::settings::Job;
use crate::formats::{
    BUILT_IN, BUNDLE, Destination, Replace, SIDE_FILES, Source, has_extension, is_tb_file, local_text_files,
};
use crate::report::Report;
use crate::stages::format_of_output;
use crate::types::{Format, Result};

/// The output's name in the `tb` format, which is tensorbit-core's default.
pub const TB_OUTPUT: &str = "output.tb";

/// Where a job's result goes.
pub struct Output {
    /// The path as the user gave it, or the usual one.
    pub path: PathBuf,
    pub format: Format,
    pub destination: Destination,
}

impl Output {
    /// Names the output, and refuses a path that it may not take, such as one of the models' files.
    pub fn choose(job: &Job, format: Format, source: &Source, model_files: Vec<PathBuf>) -> Result<Self> {
        let usual = || match format {
            Format::Tb if !job.recovers() => TB_OUTPUT.into(),
            _ => {
                let name = usual_name(job, format, source);
                (name + if format == Format::Gguf { ".gguf" } else { "" }).into()
            }
        };
        let path = job.output.clone().unwrap_or_else(usual);
        let inputs: Vec<_> = model_files
            .into_iter()
            .chain(local_text_files(&job.calibration)?)
            .chain([&job.fisher, &job.save_calibration].into_iter().flatten().cloned())
            .collect();
        let is_ours = match format {
            Format::Tb => {
                is_lone_tb(&path) || earlier_report(&path).is_some_and(|report| report.plan.format == Format::Tb)
            }
            Format::Hf | Format::Packed => {
                source.is_built_in() && earlier_report(&path).is_some_and(|report| report.plan.model == BUILT_IN)
            }
            Format::Gguf => false,
        };
        let destination = Destination::check_path(&path, Replace::model_if(job.force || is_ours), &inputs)?;
        job.output.as_deref().map(|path| format_of_output(path, job.format)).transpose()?;
        // Whether a finished result is this job's own is known only once this job is planned.
        if !job.resume || Report::load(&path).ok().is_none_or(|report| report.job_hash.is_none()) {
            destination.check_free()?;
        }
        Ok(Self { path, format, destination })
    }
}

/// The model's name, and then what the job does to it.
fn usual_name(job: &Job, format: Format, source: &Source) -> String {
    if job.recovers() {
        let of_file = source.path.file_stem().filter(|_| source.path.is_file() && has_extension(&source.path, "gguf"));
        return format!("{}-recovered", of_file.map_or(source.stem.as_str().into(), |stem| stem.to_string_lossy()));
    }
    let sparsity = (!job.only_quantizes()).then(|| job.sparsity.to_string().replace(':', "of"));
    let weights = job.size.map(|_| "mixed".into()).or(job.weight_type(format).map(|own| own.to_string()));
    let words = [Some(source.stem.clone()), sparsity, weights];
    Vec::from_iter(words.into_iter().flatten()).join("-")
}

/// Whether a path is one `.tb` file, as the mock job writes.
pub fn is_lone_tb(path: &Path) -> bool {
    is_tb_file(path) && !has_extension(path, "tbm")
}

/// The report of a folder that holds our own earlier result, and nothing that someone has added.
fn earlier_report(folder: &Path) -> Option<Report> {
    let is_ours = |file: PathBuf| {
        let mut names =
            [Report::FILE, Report::PAGE, Report::CARD, BUNDLE, "model.safetensors", "model.packed.safetensors"]
                .into_iter()
                .chain(SIDE_FILES);
        file.is_file() && (has_extension(&file, "tb") || names.any(|name| file.ends_with(name)))
    };
    folder
        .read_dir()
        .ok()?
        .all(|entry| entry.is_ok_and(|entry| is_ours(entry.path())))
        .then(|| Report::load(folder).ok().filter(|report| report.edited_card(folder).is_none()))?
}
