//! What a job can be asked for.

use std::path::PathBuf;

use crate::stages::Storage;
use crate::types::{
    CoringSettings, DeviceChoice, Effort, EhapSettings, Embeddings, Format, Method, Rank, Sparsity, TuningSettings,
    WeightType,
};

/// A model to prune or quantize, and how. Start from the default, which prunes the built-in model, and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Job {
    /// A folder, a `.safetensors` file, a shard index, or a hub name (`org/name[@revision]`).
    pub model: Option<PathBuf>,
    /// The dense model that `model` was made from, named in the same way. It then takes the place of `model` in writing
    /// the text, in tuning and distillation, and in the scores.
    pub teacher: Option<PathBuf>,
    /// Prunes tensorbit-core's mock tensor of this size instead, into one `.tb` file.
    pub mock_size: Option<u64>,
    /// The pattern, or the share to remove.
    pub sparsity: Sparsity,
    /// The type to quantize to. If nothing is pruned, it is int4 by default, or iq4 for a GGUF output.
    pub weights: Option<WeightType>,
    /// In place of `weights`, when nothing is pruned: the most bytes in the result's files of weights. Each layer then
    /// gets a type of its own, and the format is `packed` or `gguf`.
    pub size: Option<u64>,
    /// The inputs that share a scale: 32, 64 or 128. By default 64, or 32 for iq4, for GGUF, or if a layer needs it.
    pub group_size: Option<u64>,
    /// What quantization does with the token table and the LM head: by default int8 in `packed` and `gguf`.
    pub embeddings: Option<Embeddings>,
    /// Keeps all scales positive, for the one mode of vLLM that misreads signed ones.
    pub positive_scales: bool,
    /// Where the result goes; by default `<model>-2of4` or `<model>-int4`, or `output.tb` for the `tb` format.
    /// A job that recovers writes `<model>-recovered`.
    pub output: Option<PathBuf>,
    /// By default `gguf` if the output is named so, `tb` if a `.safetensors` file is pruned, `packed` if one is
    /// quantized, and else `hf`. A job that recovers keeps the format of its model.
    pub format: Option<Format>,
    /// How the result is stored in that format.
    pub storage: Storage,
    /// By default ADMM, or EHAP if the sparsity, `ehap` or `fisher` calls for it. If nothing is pruned, GPTQ.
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
    /// Files of tasks to score the result and the dense model on, named as `calibration` is. Nothing is chosen by them.
    pub tasks: Vec<PathBuf>,
    /// The most KL divergence that passes. The result is kept either way, and [`Report::gate`](crate::Report::gate) tells.
    pub max_kl: Option<f64>,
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
    /// This process's place among several that run the same job, each on a GPU of its own. They must all see the output's
    /// folder, and they all return the same report.
    pub rank: Rank,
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

impl Job {
    pub(super) fn only_quantizes(&self) -> bool {
        self.sparsity == Sparsity::Dense && !self.recovers()
    }

    pub(super) fn recovers(&self) -> bool {
        self.method == Some(Method::Recover)
    }

    /// The type that it quantizes to, if it does, given its output's format.
    pub(super) fn weight_type(&self, format: Format) -> Option<WeightType> {
        let usual = if format == Format::Gguf { WeightType::Iq4 } else { WeightType::Int4 };
        self.weights.or(self.only_quantizes().then_some(usual))
    }

    pub(super) fn quantizes(&self) -> bool {
        self.only_quantizes() || self.weights.is_some()
    }

    /// Whether it has a setting that only quantization reads, beside the type.
    pub(super) fn sets_grid(&self) -> bool {
        self.group_size.is_some() || self.embeddings.is_some() || self.positive_scales
    }
}
