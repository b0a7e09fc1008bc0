use serde::{Deserialize, Serialize};

use super::{CoringSettings, Effort, EhapSettings, Format, Method, Quantization, Sparsity, TuningSettings};

/// What a job will do, with every default resolved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Plan {
    /// The model as it was named, or `built-in`.
    pub model: String,
    /// The dense model that it learns from and is scored against, as it was named, if that is another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub teacher: Option<String>,
    /// Where the result goes.
    pub output: String,
    /// How it is stored.
    #[serde(default = "usual_format")]
    pub format: Format,
    /// `cpu` or `cuda:N`.
    pub device: String,
    /// The card and its kernels, or the CPU's instruction set and threads.
    pub device_name: String,
    /// The processes that run the job together, each on such a device.
    #[serde(default = "one")]
    pub ranks: u32,
    /// The pattern, or the share removed.
    pub sparsity: Sparsity,
    /// How the weights are quantized, if they are.
    #[serde(default)]
    pub quantization: Option<Quantization>,
    /// The layer solver.
    pub method: Method,
    /// Its settings, if it prunes by EHAP's scores.
    pub ehap: Option<EhapSettings>,
    /// Its settings, if it chooses masks by CORING.
    pub coring: Option<CoringSettings>,
    /// Whether the MLPs' inner channels are put in an order that prunes better.
    #[serde(default)]
    pub reorders_channels: bool,
    /// The repair after it.
    pub effort: Effort,
    /// Its settings, unless the effort is `fast`.
    pub tuning: Option<TuningSettings>,
    /// Decides every random choice.
    pub seed: u64,
    /// Values in the checkpoint.
    pub parameters: u64,
    /// Values in the layers to prune or quantize.
    pub parameters_to_prune: u64,
    /// The number of those layers.
    pub layers_to_prune: u64,
    /// Linear layers of the blocks that stay as they are.
    pub layers_left_dense: Vec<String>,
    /// Whether the model writes its own text to calibrate on.
    #[serde(default)]
    pub own_text: bool,
    /// Tokens in a window of text.
    pub seq_len: u64,
    /// Tokens to calibrate on.
    pub calibration_tokens: u64,
    /// Other tokens, to score both models on.
    pub held_out_tokens: u64,
    /// The size of the arena, which is all that the job allocates on the device.
    pub peak_device_bytes: u64,
    /// Only a dry run has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimate: Option<Estimate>,
}

/// What a job is likely to take.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Estimate {
    /// A rough time, without downloads, tasks or the measuring of `--size`.
    pub seconds: f64,
    /// The most that its drafts, snapshots and result take on the disk at once.
    pub disk_bytes: u64,
}

fn one() -> u32 {
    1
}

fn usual_format() -> Format {
    Format::Hf
}
