//! Every GPU kernel of tb-prune, with the argument structs and tile sizes that the host imports.
//!
//! Compiled for `nvptx64`, this crate is the PTX that the driver loads. Compiled for the host, the same kernels run
//! on a [simulated GPU](simulator), and the CPU back end runs the [`PerItem`] and [`PerRow`] ones directly.
//!
//! # Safety
//!
//! A kernel reads and writes raw addresses, so nearly every function here is `unsafe` for one and the same reason,
//! stated at [`Kernel::run`]. The host's engine establishes it before each launch.

#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx, asm_experimental_arch, core_float_math, stdarch_nvptx))]
#![allow(unsafe_op_in_unsafe_fn, clippy::missing_safety_doc, reason = "one contract covers the crate")]
#![allow(clippy::needless_range_loop, reason = "an index into a register array also places it in a tile")]

#[cfg(not(target_arch = "nvptx64"))]
extern crate std;

#[macro_use]
mod launch;
mod activation;
mod flash;
mod intrinsics;
pub mod math;
mod matrix;
pub mod ops;
mod panel;
mod reduce;
#[cfg(target_feature = "sm_90a")]
mod ring;
mod select;
#[cfg(not(target_arch = "nvptx64"))]
pub mod simulator;
mod tile_product;

pub use activation::Activation;
pub use launch::{Entry, Kernel, PerItem, PerRow};
pub use matrix::{CHUNK, DType, Matrix};
pub use reduce::{Alone, Crew, SLOTS, Team, sum_of_slots};
pub use select::{MAX_GROUP, Nm, highest_two, score_key};
