//! The CPU back end: threads over outputs, and the widest SIMD instructions that the CPU has.
//!
//! Work is split so that no sum crosses threads, so results do not depend on the number of threads. The tiers that
//! compute in f32 also all add in the same order.

mod amx;
mod array;
mod attention;
mod attention_backward;
mod attention_decode;
mod bf16_dot;
mod convert;
mod elementwise;
mod gemm;
mod gemm_int16;
mod gemv;
mod generic;
mod losses;
mod masks;
mod microkernel;
mod pack_bf16;
mod pack_int16;
mod processor;
mod reduce;
mod sample;
mod simd;
mod solvers;
mod spmm;
mod tier;
mod tile;

pub use pack_bf16::PackedB;
pub use processor::Cpu;
pub use tier::Tier;
