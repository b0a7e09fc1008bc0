//! The flags that pruning, quantization and recovery share.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;
use tb_prune_host::{DeviceChoice, Effort, Embeddings, Job, Optimizer, Rank, TuningSettings, WeightType};

use super::StorageFlags;

#[derive(Args)]
pub struct JobFlags {
    /// A folder, a .safetensors file, a shard index, or a hub name (org/name[@revision]) [default: the built-in model]
    #[arg(long)]
    model: Option<OsString>,
    /// The dense model that --model was made from, to learn from and to score against [default: --model itself]
    #[arg(long, value_name = "DENSE")]
    teacher: Option<OsString>,
    /// Where the result goes [default: <model>-2of4 or <model>-int4, or output.tb for tb]
    #[arg(long, value_name = "PATH")]
    output: Option<PathBuf>,
    /// fast: the method alone; balanced: then tune each block; max: then distil [default: balanced on a GPU if no method is named, else fast]
    #[arg(long)]
    effort: Option<Effort>,
    /// Text to calibrate on: .txt, .md, .jsonl, .json, .csv, .tsv, their .gz and .zst forms, .parquet, .arrow, folders of them, or hf://datasets/owner/name/file [default: the model writes its own]
    #[arg(long, value_name = "FILE", num_args = 1..)]
    calibration: Vec<PathBuf>,
    /// The field of a row that holds its text or its chat [default: text, or else messages]
    #[arg(long, value_name = "NAME")]
    text_field: Option<String>,
    /// Save the model's own text in this .jsonl file
    #[arg(long, value_name = "FILE")]
    save_calibration: Option<PathBuf>,
    /// Windows to calibrate on [default: 16 on a CPU; 128 on a GPU, or up to 768 of own text to prune with --effort max]
    #[arg(long, value_name = "N")]
    samples: Option<u64>,
    /// Tokens in a window [default: 2048, or the model's context if shorter]
    #[arg(long, value_name = "L")]
    seq_len: Option<u64>,
    /// Decides every random choice
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// auto, cuda, cuda:N, cpu, or cpu:TIER (amx, avx512-bf16, avx512, avx2, neon or scalar)
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// The most memory to take on the device, such as 24GiB [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    max_memory: Option<u64>,
    /// Score the result and the dense model on these files of questions, as `eval` does
    #[arg(long, value_name = "FILE", num_args = 1..)]
    tasks: Vec<PathBuf>,
    /// Exit with 3 if the result's KL divergence is above this; the result is kept
    #[arg(long, value_name = "X")]
    max_kl: Option<f64>,
    /// Take the matrices that match, instead of the blocks' linear layers; may be repeated
    #[arg(long, value_name = "GLOB")]
    include: Vec<String>,
    /// Leave the matrices that match as they are; may be repeated
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// Check the inputs and print the plan, but do no work
    #[arg(long)]
    pub dry_run: bool,
    /// Replace an existing output, or an unfinished job for it
    #[arg(long)]
    force: bool,
    /// Go on with an unfinished job for the same output, if there is one
    #[arg(long)]
    resume: bool,
    #[command(flatten)]
    pub ranks: RankFlags,
    #[command(flatten)]
    grid: GridFlags,
    #[command(flatten)]
    tuning: TuningFlags,
    #[command(flatten)]
    storage: StorageFlags,
}

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Several GPUs")]
pub struct RankFlags {
    /// Run on so many GPUs of this machine, through NCCL
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1024))]
    gpus: u32,
    /// Run as one of the processes that torchrun or srun has started, each on a GPU
    #[arg(long, conflicts_with = "gpus")]
    distributed: bool,
    /// Given by the first process of --gpus to those that it starts
    #[arg(long, hide = true, default_value_t = 0, requires = "gpus")]
    rank: u32,
}

impl RankFlags {
    pub fn rank(self) -> tb_prune_host::Result<Rank> {
        if self.distributed { Rank::from_launcher() } else { Ok(Rank::local(self.rank, self.gpus)) }
    }

    /// The processes that this one has to start.
    pub fn to_start(self) -> std::ops::Range<u32> {
        1..if self.rank == 0 { self.gpus } else { 1 }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Quantization")]
struct GridFlags {
    /// int4, iq4, int3, int8 or fp8 [default: for quantize int4, or iq4 in gguf; for pruning none]
    #[arg(long, value_name = "TYPE")]
    weights: Option<WeightType>,
    /// The inputs that share a scale: 32, 64 or 128 [default: 64, or 32 for iq4, in gguf, or if a layer needs it].
    /// Without it, iq4 and int3 in gguf are IQ4_XS and Q3_K where 256 divides the width
    #[arg(long, value_name = "N")]
    group_size: Option<u64>,
    /// int8 or keep, for the token table and the LM head [default: int8 in packed and gguf, else keep]
    #[arg(long, value_name = "TYPE")]
    embeddings: Option<Embeddings>,
    /// Keep all scales positive, as vLLM needs with VLLM_MARLIN_INPUT_DTYPE=int8
    #[arg(long)]
    positive_scales: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Tuning and distillation")]
struct TuningFlags {
    /// adam, or sgd, which is there only for comparison
    #[arg(long, default_value_t = TuningSettings::default().optimizer)]
    optimizer: Optimizer,
    /// Passes over the text for each block [default: 4, or 6 for a model narrower than 2048; down to 2 if --effort max writes more text]
    #[arg(long, value_name = "N")]
    epochs: Option<u32>,
    /// How long to distil
    #[arg(long, value_name = "N", default_value_t = TuningSettings::default().minutes)]
    minutes: f64,
    /// Distil on so many tokens instead, which is repeatable
    #[arg(long, value_name = "N", conflicts_with = "minutes")]
    distill_tokens: Option<u64>,
}

/// A number with a unit: `GB` is 10^9 bytes, and `GiB` or `G` 2^30.
pub fn bytes(text: &str) -> std::result::Result<u64, &'static str> {
    let text = text.to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let scale = (0..).zip(["", "k", "m", "g", "t"]).find_map(|(power, prefix)| match unit.strip_prefix(prefix)? {
        "b" => Some(1000f64.powi(power)),
        "" | "ib" => Some(1024f64.powi(power)),
        _ => None,
    });
    let size = number.trim().parse::<f64>().ok().zip(scale).map(|(number, scale)| number * scale);
    size.filter(|&size| size >= 1.0).map(|size| size as u64).ok_or("write a size such as 24GiB or 800MB")
}

impl From<JobFlags> for Job {
    fn from(flags: JobFlags) -> Self {
        let mut job = Self::default();
        job.model = flags.model.map(PathBuf::from);
        job.teacher = flags.teacher.map(PathBuf::from);
        job.output = flags.output;
        job.effort = flags.effort;
        job.calibration = flags.calibration;
        job.text_field = flags.text_field;
        job.save_calibration = flags.save_calibration;
        job.samples = flags.samples;
        job.seq_len = flags.seq_len;
        job.seed = flags.seed;
        job.device = flags.device;
        job.max_memory = flags.max_memory;
        job.tasks = flags.tasks;
        job.max_kl = flags.max_kl;
        job.include = flags.include;
        job.exclude = flags.exclude;
        job.force = flags.force;
        job.resume = flags.resume;
        job.weights = flags.grid.weights;
        job.group_size = flags.grid.group_size;
        job.embeddings = flags.grid.embeddings;
        job.positive_scales = flags.grid.positive_scales;
        job.tuning.optimizer = flags.tuning.optimizer;
        job.tuning.epochs = flags.tuning.epochs;
        job.tuning.minutes = flags.tuning.minutes;
        job.tuning.distill_tokens = flags.tuning.distill_tokens;
        job.format = flags.storage.format;
        job.storage = flags.storage.into();
        job
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_have_decimal_and_binary_units() {
        let sizes = ["24GiB", "24g", "1.5 GB", "800mb", "512"].map(|text| super::bytes(text).unwrap());
        assert_eq!(sizes, [24 << 30, 24 << 30, 1_500_000_000, 800_000_000, 512]);
        assert!(["", "GB", "-1G", "24 gigs", "0"].iter().all(|text| super::bytes(text).is_err()));
    }
}
