//! The flags of the commands that run a model.

use std::path::PathBuf;

use clap::Args;
use tb_prune_host::{BenchJob, DeviceChoice, GenerateJob, WeightType};

#[derive(Args)]
pub struct Generate {
    /// A folder (dense, pruned, quantized or packed), a .tbm or .gguf file, or a hub name
    model: PathBuf,
    /// The text to continue. Without it, --chat reads a turn from each line of stdin
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, required_unless_present_any = ["chat", "system"])]
    pub prompt: Option<String>,
    /// Take the prompt as a user's turn, through the model's chat template
    #[arg(long)]
    chat: bool,
    /// A system message for the chat; implies --chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens to write [default: 128, or 1024 for each answer of a conversation]
    #[arg(long, value_name = "N")]
    max_tokens: Option<u64>,
    /// 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = 0.0)]
    temperature: f64,
    /// Draw from the likeliest tokens that have this share together
    #[arg(long, value_name = "P", default_value_t = 1.0)]
    top_p: f64,
    /// Decides the draws
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Use the dense products even for 2:4 and quantized layers
    #[arg(long)]
    dense: bool,
    /// auto, cuda, cuda:N, cpu or cpu:TIER
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
}

impl From<Generate> for GenerateJob {
    fn from(flags: Generate) -> Self {
        let mut job = Self::new(flags.model, flags.prompt.as_deref().unwrap_or_default());
        job.chat = flags.chat;
        job.system = flags.system;
        job.max_tokens = flags.max_tokens.unwrap_or(if flags.prompt.is_some() { job.max_tokens } else { 1024 });
        job.temperature = flags.temperature;
        job.top_p = flags.top_p;
        job.seed = flags.seed;
        job.dense = flags.dense;
        job.device = flags.device;
        job
    }
}

#[derive(Args)]
pub struct Bench {
    /// A folder (dense, pruned, quantized or packed), a .tbm or .gguf file, or a hub name
    model: PathBuf,
    /// The types to time beside dense and 2:4 weights [default: int8,fp8,int4,iq4]
    #[arg(long, value_name = "TYPE,TYPE", value_delimiter = ',')]
    weights: Vec<WeightType>,
    /// Sequences to decode at once [default: 1,4,16,64 on a GPU, 1,4 on a CPU]
    #[arg(long, value_name = "N,N", value_delimiter = ',')]
    batch: Vec<u64>,
    /// Tokens in the prompt that is timed [default: 2048 on a GPU, 512 on a CPU]
    #[arg(long, value_name = "N")]
    prefill: Option<u64>,
    /// Tokens of each sequence before the timed ones, rounded down to a multiple of 64 [default: 128]
    #[arg(long, value_name = "N")]
    context: Option<u64>,
    /// auto, cuda, cuda:N, cpu or cpu:TIER
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
}

impl From<Bench> for BenchJob {
    fn from(flags: Bench) -> Self {
        let mut job = Self::new(flags.model);
        job.weights = flags.weights;
        job.batches = flags.batch;
        job.prefill_tokens = flags.prefill;
        job.context_tokens = flags.context;
        job.device = flags.device;
        job
    }
}
