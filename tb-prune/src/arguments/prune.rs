//! The flags of pruning, of `quantize` and of `recover`.

use std::path::PathBuf;

use clap::{Arg, Args};
use tb_prune_host::*;

use super::job::JobFlags;

#[derive(Args)]
pub struct Prune {
    /// Keep N of every M weights; or the share to remove, such as 0.5
    #[arg(long, value_name = "N:M", default_value = "2:4")]
    sparsity: Sparsity,
    /// admm, sparsegpt, wanda, ehap or magnitude [default: admm]
    #[arg(long)]
    method: Option<Method>,
    /// Leave the MLPs' inner channels in their order, as adapters of the dense model need
    #[arg(long)]
    keep_order: bool,
    /// Prune one random tensor of N weights into a .tb file, instead of a model
    #[arg(long, value_name = "N")]
    mock_size: Option<u64>,
    #[command(flatten)]
    pub shared: JobFlags,
    #[command(flatten)]
    ehap: Option<EhapFlags>,
    #[command(flatten)]
    coring: Option<CoringFlags>,
}

#[derive(Args)]
pub struct Quantize {
    /// gptq, or rtn, which needs no text [default: gptq]
    #[arg(long)]
    method: Option<Method>,
    /// Choose each layer's type so that the weights' file is at most this large, such as 900MB; for packed and gguf
    #[arg(long, value_name = "SIZE", value_parser = super::job::bytes)]
    size: Option<u64>,
    #[command(flatten)]
    pub shared: JobFlags,
}

#[derive(Args)]
#[command(mut_args = for_recovery, override_usage = "tb-prune recover --model <MODEL> --teacher <DENSE> [OPTIONS]")]
pub struct Recover {
    #[command(flatten)]
    pub shared: JobFlags,
}

/// A shared flag as `recover` has it. Those that it refuses are hidden, and the job says why if one is given.
fn for_recovery(flag: Arg) -> Arg {
    let help = match flag.get_id().as_str() {
        "model" => "A pruned or quantized model, in any format",
        "teacher" => "The dense model that it was made from",
        "output" => "Where the result goes [default: <model>-recovered]",
        "calibration" => {
            "Text to train on, of any size and in the forms that pruning takes [default: the teacher writes it]"
        }
        "epochs" => {
            "Passes over the first windows for each block [default: as for pruning, or none if the blocks are tuned]"
        }
        "format" => "hf, packed, gguf or tb [default: gguf for a .gguf output, else that of --model]",
        "effort" | "include" | "exclude" | "weights" | "group_size" | "embeddings" | "positive_scales" => {
            return flag.hide(true);
        }
        _ => return flag,
    };
    flag.help(help)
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

impl From<Quantize> for Job {
    fn from(flags: Quantize) -> Self {
        let mut job = Self::from(flags.shared);
        job.sparsity = Sparsity::Dense;
        job.size = flags.size;
        job.method = flags.method;
        job
    }
}

impl From<Recover> for Job {
    fn from(flags: Recover) -> Self {
        let mut job = Self::from(flags.shared);
        job.method = Some(Method::Recover);
        job
    }
}

impl From<Prune> for Job {
    fn from(flags: Prune) -> Self {
        let mut job = Self::from(flags.shared);
        job.model.take_if(|model| model.as_os_str().is_empty() && flags.mock_size.is_some());
        job.mock_size = flags.mock_size;
        job.sparsity = flags.sparsity;
        job.method = flags.method;
        job.keep_order = flags.keep_order;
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
