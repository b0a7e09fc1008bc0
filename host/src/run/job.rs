//! What can be asked for.

use std::path::PathBuf;

use crate::types::{DeviceChoice, Effort, Error, Method, Pattern, Result};

/// A model to prune, and how. Start from the default, which prunes the built-in model, and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Job {
    /// A folder, a `.safetensors` file, a shard index, or a hub name (`org/name[@revision]`).
    pub model: Option<PathBuf>,
    /// The pattern.
    pub sparsity: Pattern,
    /// Where the result goes; by default `<model>-2of4`.
    pub output: Option<PathBuf>,
    /// The layer solver; by default ADMM.
    pub method: Option<Method>,
    /// The repair after it.
    pub effort: Option<Effort>,
    /// A `.txt` or `.jsonl` file to calibrate on.
    pub calibration: Option<PathBuf>,
    /// Windows to calibrate on; by default 128 on a GPU and 16 on a CPU.
    pub samples: Option<u64>,
    /// Tokens in a window; by default 2048, or the model's context if that is shorter.
    pub seq_len: Option<u64>,
    /// Decides every random choice.
    pub seed: u64,
    /// Where the arithmetic runs.
    pub device: DeviceChoice,
    /// Globs of the matrices to prune, instead of the blocks' linear layers.
    pub include: Vec<String>,
    /// Globs of the matrices to leave dense.
    pub exclude: Vec<String>,
    /// Whether an existing output may be replaced.
    pub force: bool,
}

/// A model to score, and the text.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EvalJob {
    /// As for [`Job::model`].
    pub model: PathBuf,
    /// A `.txt` or `.jsonl` file.
    pub text: PathBuf,
    /// As for [`Job::seq_len`].
    pub seq_len: Option<u64>,
    /// Score only the first so many windows.
    pub windows: Option<u64>,
    /// Where the arithmetic runs.
    pub device: DeviceChoice,
}

impl EvalJob {
    /// All of a text, on the best device.
    pub fn new(model: impl Into<PathBuf>, text: impl Into<PathBuf>) -> Self {
        Self { model: model.into(), text: text.into(), seq_len: None, windows: None, device: DeviceChoice::Auto }
    }
}

pub(super) fn require_positive(flag: &str, count: Option<u64>) -> Result<()> {
    if count == Some(0) { Err(Error::Usage(format!("{flag} must be at least 1"))) } else { Ok(()) }
}
