//! Where a job's result goes, and what it may replace.

use std::path::{Path, PathBuf};

use super::Job;
use crate::formats::{BUILT_IN, Checkpoint, Destination, Source};
use crate::report::Report;
use crate::types::Result;

/// The output's name, and the right to write there.
pub fn choose(job: &Job, source: &Source, checkpoint: &Checkpoint) -> Result<(PathBuf, Destination)> {
    let usual = || format!("{}-{}of{}", source.stem, job.sparsity.kept(), job.sparsity.group()).into();
    let path = job.output.clone().unwrap_or_else(usual);
    let inputs: Vec<_> = checkpoint.files().into_iter().chain(job.calibration.clone()).collect();
    let may_replace = job.force || (source.is_built_in() && is_earlier_demo(&path, source));
    let destination = Destination::check(&path, may_replace, &inputs)?;
    Ok((path, destination))
}

/// Whether a folder holds our own pruning of the built-in model, and nothing that someone has added.
fn is_earlier_demo(folder: &Path, built_in: &Source) -> bool {
    let is_ours = |name: &Path| name == Path::new(Report::FILE) || built_in.path.join(name).exists();
    Report::load(folder).is_ok_and(|report| report.plan.model == BUILT_IN)
        && folder
            .read_dir()
            .is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(|entry| is_ours(entry.file_name().as_ref()))))
}
