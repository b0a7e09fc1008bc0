//! The flags that say how a result is stored.

use clap::Args;
use tb_prune_host::{Format, Precision, Storage};

#[derive(Args)]
#[command(next_help_heading = "Storage")]
pub struct StorageFlags {
    /// hf, packed, gguf or tb [default: gguf for a .gguf output, tb for a .safetensors file, else hf; for convert, tb from hf floats and else hf]
    #[arg(long)]
    pub format: Option<Format>,
    /// f32, f16, bf16 or f64; in hf it also expands quantized layers [default: as it is, but f32 for tb]
    #[arg(long)]
    dtype: Option<Precision>,
    /// For tb: write model.tbm, and no file for each tensor
    #[arg(long)]
    tbm_only: bool,
    #[command(flatten)]
    index: IndexFlags,
}

#[derive(Args)]
#[command(next_help_heading = "The index of a .tbm, in place of config.json")]
struct IndexFlags {
    /// The family, such as llama
    #[arg(long, value_name = "NAME")]
    architecture: Option<String>,
    /// Blocks
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..1 << 31))]
    num_layers: Option<u64>,
    /// The width of the residual stream
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..1 << 31))]
    hidden_size: Option<u64>,
    /// Query heads
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..1 << 31))]
    num_heads: Option<u64>,
    /// Key and value heads
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..1 << 31))]
    num_kv_heads: Option<u64>,
    /// The inner width of an MLP
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..1 << 31), alias = "intermediate")]
    intermediate_size: Option<u64>,
    /// Tokens in the vocabulary
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..1 << 31))]
    vocab_size: Option<u64>,
    /// The longest context
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..1 << 31))]
    max_seq_len: Option<u64>,
    /// The norms' epsilon
    #[arg(long, value_name = "X", value_parser = positive)]
    norm_eps: Option<f64>,
    /// The base of the rotary embedding
    #[arg(long, value_name = "X", value_parser = positive)]
    rope_theta: Option<f64>,
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&number: &f64| number > 0.0 && number.is_finite()).ok_or("it must be a positive number")
}

impl From<StorageFlags> for Storage {
    fn from(flags: StorageFlags) -> Self {
        let mut storage = Self::default();
        storage.dtype = flags.dtype;
        storage.tbm_only = flags.tbm_only;
        storage.index.architecture = flags.index.architecture;
        storage.index.num_layers = flags.index.num_layers;
        storage.index.hidden_size = flags.index.hidden_size;
        storage.index.num_heads = flags.index.num_heads;
        storage.index.num_kv_heads = flags.index.num_kv_heads;
        storage.index.intermediate_size = flags.index.intermediate_size;
        storage.index.vocab_size = flags.index.vocab_size;
        storage.index.max_seq_len = flags.index.max_seq_len;
        storage.index.norm_eps = flags.index.norm_eps;
        storage.index.rope_theta = flags.index.rope_theta;
        storage
    }
}
