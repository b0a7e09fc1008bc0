//! The flags, and their help.

use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{ArgAction, Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use tb_prune_host::{DeviceChoice, Effort, EvalJob, Job, Level, Method, Pattern};

const ABOUT: &str = "Prunes a language model to N:M sparsity.

Examples:
  tb-prune --sparsity 2:4                                 the built-in model, offline
  tb-prune --model org/name --calibration text.jsonl      a real one, to name-2of4/
  tb-prune eval name-2of4 --text other.jsonl              its perplexity";

#[derive(Parser)]
#[command(name = "tb-prune", version = concat!("v", env!("CARGO_PKG_VERSION")), about = ABOUT)]
#[command(args_override_self = true, override_usage = "tb-prune [OPTIONS]\n       tb-prune <COMMAND>")]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub prune: Prune,
    /// Print the result as one JSON object
    #[arg(long, global = true)]
    pub json: bool,
    /// Log only warnings and errors
    #[arg(short, long, global = true, conflicts_with = "verbose")]
    quiet: bool,
    /// Log each layer
    #[arg(short, long, global = true, action = ArgAction::Count)]
    verbose: u8,
}

impl Arguments {
    /// Exits on bad usage. A pruning flag before a subcommand would be ignored, so it is refused.
    pub fn from_command_line() -> Self {
        let mut command = Self::command();
        let matches = command.get_matches_mut();
        let is_given =
            |flag: &&clap::Arg| matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine);
        let stray = Self::command().get_arguments().filter(|flag| !flag.is_global_set()).find(is_given).cloned();
        if let Some((name, flag)) = matches.subcommand_name().zip(stray) {
            let flag = flag.get_long().unwrap_or_default();
            command
                .error(
                    ErrorKind::ArgumentConflict,
                    format!("--{flag} is for pruning; put the flags of `{name}` after it"),
                )
                .exit();
        }
        Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
    }

    /// The lowest level that is shown.
    pub fn verbosity(&self) -> Level {
        match (self.quiet, self.verbose) {
            (true, _) => Level::Warn,
            (_, 0) => Level::Info,
            _ => Level::Debug,
        }
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Measure a model's perplexity on a text
    Eval(Eval),
    /// Check that a model is whole, finite and N:M, and say where it is not
    Verify {
        /// A folder, a .safetensors file, a shard index or a hub name
        model: PathBuf,
        /// The pattern [default: the one in its report, else 2:4]
        #[arg(long, value_name = "N:M")]
        sparsity: Option<Pattern>,
    },
    /// List a model's tensors, their patterns, and their stored and packed sizes
    Inspect {
        /// A folder, a .safetensors file, a shard index or a hub name
        model: PathBuf,
    },
    /// Show the driver, GPUs and CPU, and test every kernel on them
    Doctor,
}

#[derive(Args)]
pub struct Prune {
    /// A folder, a .safetensors file, a shard index, or a hub name (org/name[@revision]) [default: the built-in model]
    #[arg(long)]
    model: Option<PathBuf>,
    /// Keep N of every M weights
    #[arg(long, value_name = "N:M", default_value = "2:4")]
    sparsity: Pattern,
    /// Where the result goes [default: <model>-2of4]
    #[arg(long, value_name = "PATH")]
    output: Option<PathBuf>,
    /// admm, sparsegpt, wanda or magnitude [default: admm]
    #[arg(long)]
    method: Option<Method>,
    /// fast: the layer solver alone
    #[arg(long)]
    effort: Option<Effort>,
    /// Text to calibrate on: .txt, or .jsonl whose rows have a "text"
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    /// Windows to calibrate on [default: 128 on a GPU, 16 on a CPU]
    #[arg(long, value_name = "N")]
    samples: Option<u64>,
    /// Tokens in a window [default: 2048, or the model's context if shorter]
    #[arg(long, value_name = "L")]
    seq_len: Option<u64>,
    /// Decides every random choice
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// Prune the matrices that match, instead of the blocks' linear layers; may be repeated
    #[arg(long, value_name = "GLOB")]
    include: Vec<String>,
    /// Leave the matrices that match dense; may be repeated
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// Check the inputs and print the plan, but do no work
    #[arg(long)]
    pub dry_run: bool,
    /// Replace an existing output
    #[arg(long)]
    force: bool,
}

impl From<Prune> for Job {
    fn from(flags: Prune) -> Self {
        let mut job = Self::default();
        job.model = flags.model;
        job.sparsity = flags.sparsity;
        job.output = flags.output;
        job.method = flags.method;
        job.effort = flags.effort;
        job.calibration = flags.calibration;
        job.samples = flags.samples;
        job.seq_len = flags.seq_len;
        job.seed = flags.seed;
        job.device = flags.device;
        job.include = flags.include;
        job.exclude = flags.exclude;
        job.force = flags.force;
        job
    }
}

#[derive(Args)]
pub struct Eval {
    /// A folder, a .safetensors file, a shard index or a hub name
    model: PathBuf,
    /// .txt, or .jsonl whose rows have a "text"
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Tokens in a window [default: 2048, or the model's context if shorter]
    #[arg(long, value_name = "L")]
    seq_len: Option<u64>,
    /// Score only the first N windows
    #[arg(long, value_name = "N")]
    windows: Option<u64>,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
}

impl From<Eval> for EvalJob {
    fn from(flags: Eval) -> Self {
        let mut job = Self::new(flags.model, flags.text);
        job.seq_len = flags.seq_len;
        job.windows = flags.windows;
        job.device = flags.device;
        job
    }
}
