//! Decoding: the KV cache, the decode step and sampling. `generate`, `bench` and a job's own text all run on it.

mod kv_cache;
mod sampling;

mod decoder;

mod batch_sampler;
mod detokenizer;
mod generator;
mod throughput;

pub use batch_sampler::BatchSampler;
pub use decoder::{DecodeSession, Decoder, DecoderShape, Weights};
pub use detokenizer::Detokenizer;
pub use generator::Generator;
pub use sampling::Sampling;
pub use throughput::{Throughput, ThroughputBench, Workload};
