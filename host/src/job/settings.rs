//! What a pruning job can be asked for.

use std::path::PathBuf;

use crate::stages::Storage;
use crate::types::{CoringSettings, DeviceChoice, Effort, EhapSettings, Format, Method, Sparsity, TuningSettings};

/// A model to prune, and how. Start from the default, which prunes the built-in model, and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Job {
    /// A folder, a `.safetensors` file, a shard index, or a hub name (`org/name[@revision]`).
    pub model: Option<PathBuf>,
    /// Prunes tensorbit-core's mock tensor of this size instead, into one `.tb` file.
    pub mock_size: Option<u64>,
    /// The pattern, or the share to remove.
    pub sparsity: Sparsity,
    /// Where the result goes; by default `<model>-2of4`, or `output.tb` for the `tb` format.
    pub output: Option<PathBuf>,
    /// By default `tb` if the model is a `.safetensors` file, else `hf`.
    pub format: Option<Format>,
    /// How the result is stored in that format.
    pub storage: Storage,
    /// By default ADMM, or EHAP if the sparsity, `ehap` or `fisher` calls for it.
    pub method: Option<Method>,
    /// Leaves the MLPs' inner channels in their order, as adapters of the dense model need. So does naming a method.
    pub keep_order: bool,
    /// For EHAP and magnitude.
    pub ehap: Option<EhapSettings>,
    /// For EHAP: a safetensors file of Fisher diagonals, in place of gradients.
    pub fisher: Option<PathBuf>,
    /// For EHAP, magnitude and Wanda.
    pub coring: Option<CoringSettings>,
    /// The repair after the method: by default balanced on a GPU if no method is named, else fast.
    pub effort: Option<Effort>,
    /// For the efforts beyond fast.
    pub tuning: TuningSettings,
    /// Text to calibrate on: `.txt`, `.md`, `.jsonl`, `.json`, `.csv` and `.tsv` files, their `.gz` and `.zst` forms,
    /// `.parquet` and `.arrow` files, folders of such, or `hf://datasets/owner/name[@revision]/file`.
    /// With none, the model writes its own.
    pub calibration: Vec<PathBuf>,
    /// The field of a row that holds its text or its chat; by default `text`, or else `messages`.
    pub text_field: Option<String>,
    /// A `.jsonl` file to save that own text in.
    pub save_calibration: Option<PathBuf>,
    /// The most bytes to take on the device.
    pub max_memory: Option<u64>,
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
    /// Whether an existing output, or an unfinished job for it, may be replaced.
    pub force: bool,
    /// Goes on with an unfinished job for the same output, if there is one. Its model, text, settings and kind of device
    /// must be the same.
    pub resume: bool,
}
