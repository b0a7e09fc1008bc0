//! The flags of `eval` and `compare`.

use std::path::PathBuf;

use clap::Args;
use tb_prune_host::{CompareJob, DeviceChoice, EvalJob};

#[derive(Args)]
struct ExamFlags {
    /// .txt, .md, .jsonl, .json, .csv, .tsv, their .gz and .zst forms, .parquet, .arrow, folders of them, or hf://datasets/owner/name/file [default: the dense model's own text]
    #[arg(long, value_name = "FILE", num_args = 1..)]
    text: Vec<PathBuf>,
    /// The field of a row that holds its text or its chat [default: text, or else messages]
    #[arg(long, value_name = "NAME")]
    text_field: Option<String>,
    /// Files of multiple-choice or last-word questions, such as HellaSwag, ARC, PIQA, WinoGrande, MMLU or LAMBADA
    #[arg(long, value_name = "FILE", num_args = 1..)]
    tasks: Vec<PathBuf>,
    /// Tokens in a window [default: 2048, or the model's context if shorter]
    #[arg(long, value_name = "L")]
    seq_len: Option<u64>,
    /// Score only the first N windows
    #[arg(long, value_name = "N")]
    windows: Option<u64>,
    /// Decides the dense model's own text
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// auto, cuda, cuda:N, cpu, or cpu:TIER (amx, avx512-bf16, avx512, avx2, neon or scalar)
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
}

#[derive(Args)]
#[command(
    override_usage = "tb-prune eval <MODEL> [--text <FILE>...] [--tasks <FILE>...] [--reference <DENSE>] [OPTIONS]"
)]
pub struct Eval {
    /// A folder, a .safetensors file, a shard index or a hub name
    model: PathBuf,
    /// Also give the KL divergence from this model, how often the two agree, and a verdict
    #[arg(long, value_name = "DENSE")]
    reference: Option<PathBuf>,
    /// Exit with 3 if the KL divergence from the reference is above this
    #[arg(long, value_name = "X")]
    max_kl: Option<f64>,
    #[command(flatten)]
    exam: ExamFlags,
}

impl From<Eval> for EvalJob {
    fn from(Eval { model, reference, max_kl, exam }: Eval) -> Self {
        let mut job = Self::new(model, exam.text);
        (job.reference, job.max_kl, job.text_field, job.tasks) = (reference, max_kl, exam.text_field, exam.tasks);
        (job.seq_len, job.windows, job.seed, job.device) = (exam.seq_len, exam.windows, exam.seed, exam.device);
        job
    }
}

#[derive(Args)]
#[command(override_usage = "tb-prune compare <DENSE> <OTHER>... [OPTIONS]")]
pub struct Compare {
    /// The dense model: a folder, a .safetensors file, a shard index or a hub name
    dense: PathBuf,
    /// The results that were made from it, in any format
    #[arg(required = true, value_name = "OTHER")]
    others: Vec<PathBuf>,
    /// A .txt file with a prompt on each line, or rows that have a "prompt" [default: three fixed ones]
    #[arg(long, value_name = "FILE")]
    prompts: Option<PathBuf>,
    /// Write a page with a plot and the answers
    #[arg(long, value_name = "PAGE.html")]
    output: Option<PathBuf>,
    /// Let the page replace another file
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    exam: ExamFlags,
}

impl From<Compare> for CompareJob {
    fn from(Compare { dense, others, prompts, output, force, exam }: Compare) -> Self {
        let mut job = Self::new(dense, others);
        (job.prompts, job.output, job.force) = (prompts, output, force);
        (job.text, job.text_field, job.tasks) = (exam.text, exam.text_field, exam.tasks);
        (job.seq_len, job.windows, job.seed, job.device) = (exam.seq_len, exam.windows, exam.seed, exam.device);
        job
    }
}
