//! The flags, and their help.

mod inference;
mod job;
mod judging;
mod prune;
#[cfg(feature = "serve")]
mod serve;
mod storage;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::parser::ValueSource;
use clap::{ArgAction, Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use job::RankFlags;
use prune::{Prune, Quantize, Recover};
use storage::StorageFlags;
use tb_prune_host::{ConvertJob, Level, Sparsity};

const ABOUT: &str = "Prunes a language model to N:M sparsity, quantizes it, or both.

Examples:
  tb-prune --sparsity 2:4                      the built-in model, offline
  tb-prune --model org/name                    a real one, with no data set, to name-2of4/
  tb-prune --model org/name --effort max       five more minutes for a better result
  tb-prune quantize --model org/name           int4 for transformers and vLLM, to name-int4/
  tb-prune quantize --model org/name --output name.gguf    for llama.cpp
  tb-prune recover --model name-2of4 --teacher org/name --minutes 60
  tb-prune eval name-2of4 --text text.jsonl    its perplexity
  tb-prune compare org/name name-2of4 name-int4 --output page.html
  tb-prune convert name-2of4 small --format packed
  tb-prune generate small --prompt Hello       text, from sparse kernels";

#[derive(Parser)]
#[command(name = "tb-prune", about = ABOUT)]
#[command(args_override_self = true, override_usage = "tb-prune [OPTIONS]\n       tb-prune <COMMAND>")]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub prune: Prune,
    /// Print the result as one JSON object
    #[arg(long, global = true, help_heading = "Messages")]
    pub json: bool,
    /// Log only warnings and errors
    #[arg(short, long, global = true, conflicts_with = "verbose", help_heading = "Messages")]
    quiet: bool,
    /// trace, debug, info, warn, error or fatal [default: info]
    #[arg(long, global = true, value_name = "LEVEL", conflicts_with_all = ["quiet", "verbose"], help_heading = "Messages")]
    log_level: Option<Level>,
    /// Print the version
    #[arg(short = 'V', long, help_heading = "Messages")]
    pub version: bool,
    /// Log each layer; twice, each step
    #[arg(short, long, global = true, action = ArgAction::Count, help_heading = "Messages")]
    verbose: u8,
}

impl Arguments {
    /// A pruning flag before a subcommand would be ignored, so it is refused.
    pub fn read(arguments: Vec<OsString>) -> Result<Self, clap::Error> {
        let mut command = Self::command();
        let matches =
            command.try_get_matches_from_mut(["tb-prune".into()].into_iter().chain(arguments)).map_err(with_tip)?;
        let is_given =
            |flag: &&clap::Arg| matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine);
        let stray = Self::command().get_arguments().filter(|flag| !flag.is_global_set()).find(is_given).cloned();
        if let Some((name, flag)) = matches.subcommand_name().zip(stray) {
            let flag = flag.get_long().unwrap_or_default();
            return Err(command.error(
                ErrorKind::ArgumentConflict,
                format!("--{flag} is for pruning; put the flags of `{name}` after it"),
            ));
        }
        Self::from_arg_matches(&matches)
    }

    /// Those of a job. Any other command has their defaults.
    pub fn ranks(&self) -> RankFlags {
        match &self.command {
            Some(Command::Quantize(flags)) => flags.shared.ranks,
            Some(Command::Recover(flags)) => flags.shared.ranks,
            _ => self.prune.shared.ranks,
        }
    }

    /// Whether another process of the same job prints its progress and its result.
    pub fn is_silent(&self) -> bool {
        self.ranks().rank().is_ok_and(|rank| rank.index > 0)
    }

    /// The lowest level that is shown.
    pub fn verbosity(&self) -> Level {
        match (self.quiet, self.verbose) {
            _ if self.is_silent() => Level::Fatal,
            (true, _) => Level::Warn,
            (_, 0) => self.log_level.unwrap_or(Level::Info),
            (_, 1) => Level::Debug,
            _ => Level::Trace,
        }
    }
}

/// `tb-prune org/name` and `tb-prune prune` are natural first tries.
fn with_tip(mut error: clap::Error) -> clap::Error {
    if error.kind() == ErrorKind::InvalidSubcommand {
        let tip = "pruning takes no subcommand: tb-prune --model FOLDER_OR_NAME";
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

#[derive(Subcommand)]
pub enum Command {
    /// Round a model's weights to fewer bits, and prune nothing
    Quantize(Box<Quantize>),
    /// Go on training a pruned or quantized model from its dense original
    Recover(Box<Recover>),
    /// Measure a model's perplexity on a text, and its accuracy on tasks
    Eval(judging::Eval),
    /// Show a dense model and its results side by side: size, quality, speed and answers
    Compare(judging::Compare),
    /// Check that a model is whole, finite and N:M, and say where it is not
    Verify {
        /// A folder, a .safetensors file, a shard index or a hub name
        model: PathBuf,
        /// The pattern [default: the one in its report, else none for a quantized model and 2:4 for others]
        #[arg(long, value_name = "N:M")]
        sparsity: Option<Sparsity>,
    },
    /// List a model's tensors, their patterns, and their stored and packed sizes
    Inspect {
        /// A folder, a .safetensors file, a shard index or a hub name
        model: PathBuf,
    },
    /// Continue a prompt or hold a conversation, with the kernels for 2:4 and quantized layers
    Generate(inference::Generate),
    /// Answer OpenAI's API over HTTP, for many clients at once
    #[cfg(feature = "serve")]
    Serve(serve::Serve),
    /// Time a model with dense, 2:4 and quantized weights on this machine
    Bench(inference::Bench),
    /// Store a model in another format
    Convert(Convert),
    /// Show the driver, GPUs and CPU, and test every kernel on them
    Doctor,
    /// Print a shell's completions
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Print the man page
    Manpage,
}

#[derive(Args)]
pub struct Convert {
    /// A folder, a .safetensors, .tb, .tbm or .gguf file, a shard index or a hub name
    input: PathBuf,
    /// A folder, or a .gguf or .tbm file
    output: PathBuf,
    /// Replace an existing output
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    storage: StorageFlags,
}

impl From<Convert> for ConvertJob {
    fn from(flags: Convert) -> Self {
        let mut job = Self::new(flags.input, flags.output);
        job.force = flags.force;
        job.format = flags.storage.format;
        job.storage = flags.storage.into();
        job
    }
}
