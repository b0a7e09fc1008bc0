//! The flags of the main job.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;
use tb_prune_host::*;

use super::StorageFlags;

#[derive(Args)]
pub struct Prune {
    /// A folder, a .safetensors file, a shard index, or a hub name (org/name[@revision]) [default: the built-in model]
    #[arg(long)]
    model: Option<OsString>,
    /// Keep N of every M weights; or the share to remove, such as 0.5
    #[arg(long, value_name = "N:M", default_value = "2:4")]
    sparsity: Sparsity,
    /// Where the result goes [default: <model>-2of4, or output.tb for tb]
    #[arg(long, value_name = "PATH")]
    output: Option<PathBuf>,
    /// admm, sparsegpt, wanda, ehap or magnitude [default: admm]
    #[arg(long)]
    method: Option<Method>,
    /// fast: the method alone; balanced: then tune each block; max: then distil [default: balanced on a GPU if no method is named, else fast]
    #[arg(long)]
    effort: Option<Effort>,
    /// Leave the MLPs' inner channels in their order, as adapters of the dense model need
    #[arg(long)]
    keep_order: bool,
    /// Text to calibrate on: .txt, .md, .jsonl, .json, .csv, .tsv, their .gz and .zst forms, .parquet, .arrow, folders of them, or hf://datasets/owner/name/file [default: the model writes its own]
    #[arg(long, value_name = "FILE", num_args = 1..)]
    calibration: Vec<PathBuf>,
    /// The field of a row that holds its text or its chat [default: text, or else messages]
    #[arg(long, value_name = "NAME")]
    text_field: Option<String>,
    /// Save the model's own text in this .jsonl file
    #[arg(long, value_name = "FILE")]
    save_calibration: Option<PathBuf>,
    /// Windows to calibrate on [default: 128 on a GPU, 16 on a CPU]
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
    /// Prune the matrices that match, instead of the blocks' linear layers; may be repeated
    #[arg(long, value_name = "GLOB")]
    include: Vec<String>,
    /// Leave the matrices that match dense; may be repeated
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// Prune one random tensor of N weights into a .tb file, instead of a model
    #[arg(long, value_name = "N")]
    mock_size: Option<u64>,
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
    tuning: TuningFlags,
    #[command(flatten)]
    ehap: Option<EhapFlags>,
    #[command(flatten)]
    coring: Option<CoringFlags>,
    #[command(flatten)]
    storage: StorageFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Tuning and distillation")]
struct TuningFlags {
    /// adam or sgd
    #[arg(long, default_value_t = TuningSettings::default().optimizer)]
    optimizer: Optimizer,
    /// Passes over the text for each block [default: 4, or 6 for a model narrower than 2048]
    #[arg(long, value_name = "N")]
    epochs: Option<u32>,
    /// How long to distil
    #[arg(long, value_name = "N", default_value_t = TuningSettings::default().minutes)]
    minutes: f64,
    /// Distil on so many tokens instead, which is repeatable
    #[arg(long, value_name = "N", conflicts_with = "minutes")]
    distill_tokens: Option<u64>,
}

#[derive(Args)]
#[command(next_help_heading = "EHAP and magnitude")]
struct EhapFlags {
    /// one-shot, iterative or block-obs
    #[arg(long, default_value_t = EhapSettings::default().strategy)]
    strategy: Strategy,
    /// obd, obs or normalized
    #[arg(long, default_value_t = EhapSettings::default().score)]
    score: Score,
    /// Added to the Fisher diagonal, as a share of each tensor's mean
    #[arg(long, value_name = "X", default_value_t = EhapSettings::default().damping)]
    damping: f64,
    /// Take --damping as it stands
    #[arg(long)]
    absolute_damping: bool,
    /// A safetensors file of Fisher diagonals, in place of gradients
    #[arg(long, value_name = "FILE")]
    fisher: Option<PathBuf>,
    /// The decay of the Fisher average; 1 counts all windows alike
    #[arg(long, value_name = "X", default_value_t = EhapSettings::default().ema_decay)]
    ema_decay: f64,
    /// Scale each Fisher diagonal to a norm of 1
    #[arg(long)]
    normalize_fisher: bool,
    /// none, bias or redist
    #[arg(long, default_value_t = EhapSettings::default().compensation)]
    compensation: Compensation,
    /// Rounds of the iterative strategy
    #[arg(long, value_name = "N", default_value_t = EhapSettings::default().rounds)]
    rounds: u32,
    /// Weights in a block of block-obs
    #[arg(long, value_name = "N", default_value_t = EhapSettings::default().block_size)]
    obs_block_size: u32,
    /// Gradients that block-obs keeps for its Hessian
    #[arg(long, value_name = "N", default_value_t = EhapSettings::default().history)]
    gradient_history: u32,
    /// The weight of its stand-in when there are none
    #[arg(long, value_name = "X", default_value_t = EhapSettings::default().off_diagonal)]
    obs_off_diagonal: f64,
}

#[derive(Args)]
#[command(next_help_heading = "CORING, for wanda, ehap and magnitude")]
struct CoringFlags {
    /// top-n, optimal or swap-refine; they differ only with wanda, which has a Hessian
    #[arg(long, default_value_t = CoringSettings::default().selection)]
    selection: MaskSearch,
    /// The most sweeps of swap-refine
    #[arg(long, value_name = "N", default_value_t = CoringSettings::default().rounds)]
    swap_rounds: u32,
    /// none, uniform or proportional
    #[arg(long, default_value_t = CoringSettings::default().redistribution)]
    redistribution: Redistribution,
}

/// A number with a unit: `GB` is 10^9 bytes, and `GiB` or `G` 2^30.
fn bytes(text: &str) -> std::result::Result<u64, &'static str> {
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

impl From<Prune> for Job {
    fn from(flags: Prune) -> Self {
        let mut job = Self::default();
        job.model = flags.model.filter(|model| !model.is_empty() || flags.mock_size.is_none()).map(PathBuf::from);
        job.mock_size = flags.mock_size;
        job.sparsity = flags.sparsity;
        job.output = flags.output;
        job.method = flags.method;
        job.effort = flags.effort;
        job.keep_order = flags.keep_order;
        job.calibration = flags.calibration;
        job.text_field = flags.text_field;
        job.save_calibration = flags.save_calibration;
        job.samples = flags.samples;
        job.seq_len = flags.seq_len;
        job.seed = flags.seed;
        job.device = flags.device;
        job.max_memory = flags.max_memory;
        job.include = flags.include;
        job.exclude = flags.exclude;
        job.force = flags.force;
        job.resume = flags.resume;
        job.tuning.optimizer = flags.tuning.optimizer;
        job.tuning.epochs = flags.tuning.epochs;
        job.tuning.minutes = flags.tuning.minutes;
        job.tuning.distill_tokens = flags.tuning.distill_tokens;
        job.format = flags.storage.format;
        job.storage = flags.storage.into();
        if let Some(flags) = flags.ehap {
            let ehap = job.ehap.insert(EhapSettings::default());
            ehap.strategy = flags.strategy;
            ehap.score = flags.score;
            ehap.damping = flags.damping;
            ehap.absolute_damping = flags.absolute_damping;
            ehap.ema_decay = flags.ema_decay;
            ehap.normalize_fisher = flags.normalize_fisher;
            ehap.compensation = flags.compensation;
            ehap.rounds = flags.rounds;
            ehap.block_size = flags.obs_block_size;
            ehap.history = flags.gradient_history;
            ehap.off_diagonal = flags.obs_off_diagonal;
            job.fisher = flags.fisher;
        }
        if let Some(flags) = flags.coring {
            let coring = job.coring.insert(CoringSettings::default());
            coring.selection = flags.selection;
            coring.rounds = flags.swap_rounds;
            coring.redistribution = flags.redistribution;
        }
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
