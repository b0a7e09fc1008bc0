//! Every GPU kernel of tb-prune, with the argument structs and tile sizes that the host imports.
//!
//! Compiled for `nvptx64`, this crate is the PTX that the driver loads. Compiled for the host, the same kernels run
//! on a [simulated GPU](simulator), and the CPU back end runs the [`PerItem`] and [`PerRow`] ones directly.
//!
//! # Safety
//!
//! A kernel reads and writes raw addresses. The contract of a whole launch is stated at [`Kernel::run`], and the host's
//! engine establishes it before each one. Every other `unsafe fn` states the part that it needs, in these terms:
//!
//! - A matrix is *live* if all that it spans is allocated, and no other thread writes what this one reads or writes.
//! - A shared address is *valid* if it lies in the block's shared memory, is aligned to the size of the access, and a
//!   barrier separates the access from any conflicting one of another thread.
//! - *The whole warp* (or warpgroup, or block) calls a function if all its threads reach that same call.

#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx, asm_experimental_arch, core_float_math, stdarch_nvptx))]
#![allow(unsafe_op_in_unsafe_fn, reason = "nearly every line of a kernel relies on the contract of its function")]
#![allow(clippy::needless_range_loop, reason = "an index into a register array also places it in a tile")]

#[cfg(not(target_arch = "nvptx64"))]
extern crate std;

#[macro_use]
mod launch;
mod activation;
mod expander;
mod flash;
mod flash_wgmma;
mod gemv;
mod gemv_fusion;
mod gemv_inputs;
mod gemv_words;
mod grouped_tiles;
mod intrinsics;
mod layer_tiles;
mod levels;
pub mod math;
mod matrix;
pub mod ops;
mod panel;
mod pipeline;
mod recurrence;
mod reduce;
mod scheduler;
mod select;
#[cfg(not(target_arch = "nvptx64"))]
pub mod simulator;
mod stream_k;
mod tile_gemm;
mod tma;
mod weight_tile;
mod workspace;

pub use activation::Activation;
pub use gemv_fusion::Fusion;
pub use grouped_tiles::GroupedTiles;
pub use launch::{Entry, HALF_SHARED_BYTES, Kernel, PerItem, PerRow};
pub use levels::{Levels, group_shift};
pub use matrix::{CHUNK, DType, Matrix};
pub use recurrence::MAX_STATE_SIDE;
pub use reduce::{RowReducer, RowThreads, SLOTS, SingleThread, sum_of_slots};
pub use select::{MAX_GROUP, Nm, highest_two, score_key};
pub use tma::TensorMap;
pub use workspace::Workspace;
