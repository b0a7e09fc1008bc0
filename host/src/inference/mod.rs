//! Decoding: a paged KV cache, continuous batching and sampling. `generate`, `serve`, `bench` and own text all run on it.

mod pages;
mod sampling;

mod request;

mod decoder;
mod scheduler;

mod runner;

mod batch_sampler;
mod detokenizer;
mod generator;
mod prompts;
mod throughput;

pub use batch_sampler::BatchSampler;
pub use decoder::{Decoder, DecoderShape, Input, Weights};
pub use detokenizer::Detokenizer;
pub use generator::Generator;
pub use prompts::Prompts;
pub use request::{Finish, Request, Token};
pub use runner::Runner;
pub use sampling::{Logprobs, Sampling};
pub use scheduler::Load;
pub use throughput::{Throughput, ThroughputBench, Workload};
