//! The flags of `serve`.

use std::path::PathBuf;

use clap::Args;
use tb_prune_host::{DeviceChoice, ServeJob};

#[derive(Args)]
pub struct Serve {
    /// A folder (dense, pruned, quantized or packed), a .tbm or .gguf file, or a hub name
    model: PathBuf,
    /// What clients call the model [default: MODEL]
    #[arg(long)]
    name: Option<String>,
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// What clients must send as a bearer token. Other users can see a flag, but not the variable
    #[arg(long, value_name = "KEY", env = "TB_API_KEY", hide_env_values = true, allow_hyphen_values = true)]
    api_key: Option<String>,
    /// The most tokens in a prompt and its answer [default: the model's context]
    #[arg(long, value_name = "N")]
    context: Option<u64>,
    /// Tokens in the KV cache [default: what the batch can use and a GPU holds; 16384 on a CPU]
    #[arg(long, value_name = "N")]
    cache_tokens: Option<u64>,
    /// The most sequences in a step [default: 128 on a GPU, 16 on a CPU]
    #[arg(long, value_name = "N")]
    max_batch: Option<u64>,
    /// The most sequences beyond those; further requests get a 429
    #[arg(long, value_name = "N", default_value_t = 1024)]
    max_queue: u64,
    /// The most tokens of prompts in a step; fewer hold up running answers less [default: 2048 on a GPU, 512 on a CPU]
    #[arg(long, value_name = "N")]
    prefill_chunk: Option<u64>,
    /// Use the dense products even for 2:4 and quantized layers
    #[arg(long)]
    dense: bool,
    /// auto, cuda, cuda:N, cpu or cpu:TIER
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
}

impl From<Serve> for ServeJob {
    fn from(flags: Serve) -> Self {
        let mut job = Self::new(flags.model);
        job.name = flags.name;
        job.host = flags.host;
        job.port = flags.port;
        job.api_key = flags.api_key;
        job.context = flags.context;
        job.cache_tokens = flags.cache_tokens;
        job.max_batch = flags.max_batch;
        job.max_queue = flags.max_queue;
        job.prefill_chunk = flags.prefill_chunk;
        job.dense = flags.dense;
        job.device = flags.device;
        job
    }
}
