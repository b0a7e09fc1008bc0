//! Prunes language models to N:M sparsity and quantizes them, on a GPU or the CPU. This is the library behind `tb-prune`.
//!
//! ```
//! use tb_prune_host::{GenerateJob, Job, Silent, generate, prune};
//!
//! # let folder = tempfile::tempdir()?;
//! // With no model named, the built-in one is pruned.
//! let mut job = Job::default();
//! let output = folder.path().join("pruned");
//! job.output = Some(output.clone());
//! job.samples = Some(8);
//! let report = prune(&job, &Silent)?;
//! assert!(report.dense_perplexity < report.pruned_perplexity);
//!
//! let story = generate(&GenerateJob::new(output, "Once upon a time"), &Silent)?;
//! assert!(story.sparse_layers > 0 && !story.text.is_empty());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// Each module imports only from those above it.
mod types;

mod formats;

mod device;

mod backend;

mod parity;

mod linalg;

mod solvers;

mod interop;
mod tensors;

mod model;

mod inference;
mod journal;

mod calibration;
#[cfg(feature = "serve")]
mod server;

mod evaluation;

mod stages;

mod report;

mod job;

mod commands;

pub use commands::{
    BatchSpeed, BenchJob, Benchmark, CompareJob, Conversion, ConvertJob, DecodingSpeed, DeviceCheck, Diagnosis,
    EvalJob, FormatSpeed, GenerateJob, Generation, Rates, bench, chat, compare, convert, diagnose, evaluate, generate,
    inspect, plan, prune, quantize, recover, verify,
};
#[cfg(feature = "serve")]
pub use commands::{ServeJob, serve};
pub use evaluation::{
    Evaluation, Gate, Grade, Inspection, Metric, Problem, TaskScore, TensorSummary, Verdict, Verification,
};
pub use formats::TbFile;
pub use job::Job;
pub use journal::{Completion, Curve, Fallback, LayerReport, StageReport};
pub use report::{ComparedModel, Comparison, Report, Sizes, Speeds};
pub use stages::Storage;
pub use tensors::{Accelerator, Coring, Ehap, Mask, Tensor};
pub use types::{
    Compensation, CoringSettings, CpuTier, DeviceChoice, Effort, EhapSettings, Embeddings, Error, Estimate, Event,
    Format, IndexOverrides, Level, MaskSearch, Method, Observer, Optimizer, Pattern, Plan, Precision, Quantization,
    Rank, Real, Redistribution, Result, Score, Silent, Sparsity, Strategy, TuningSettings, WeightType,
};

/// The inner layers, for this workspace's tests, benchmarks and bindings. They change without notice.
#[doc(hidden)]
pub mod internals {
    pub use crate::backend::*;
    pub use crate::commands::open_device;
    pub use crate::device::*;
    pub use crate::formats::{Checkpoint, exercise_readers, exercise_text_readers};
    pub use crate::inference::{
        BatchSampler, Decoder, DecoderShape, Input, Load, Logprobs, Request, Runner, Sampling, Token, Weights,
    };
    pub use crate::interop::{BorrowedCall, Interop, quantized_layer};
    pub use crate::linalg::*;
    pub use crate::model::*;
    pub use crate::parity::*;
    pub use crate::solvers::*;
    pub use crate::types::{DType, Grid, Matrix, human_bytes};
}
