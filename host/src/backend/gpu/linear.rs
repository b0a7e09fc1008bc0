//! Which kernel computes a linear layer, by its number of tokens and the format of its weights.

use tb_kernels::Fusion;
use tb_kernels::ops::{AnyLinear, Gemv, LinearMma, LinearThin, StreamMma};

use super::{Launcher, gemm};
use crate::device::Op;
use crate::types::Result;

pub fn knob(name: &str, usual: u64) -> u64 {
    std::env::var(name).map_or(usual, |value| value.parse().unwrap())
}

/// Evaluates `$work` with the layer's format in the constants `$bits` and `$is_sparse`.
macro_rules! by_format {
    ($op:expr, |$bits:ident, $is_sparse:ident| $work:expr) => {
        by_format!($op, $bits, $is_sparse, $work, (4, false) (4, true) (8, false) (8, true) (16, false) (16, true))
    };
    ($op:expr, $bits:ident, $is_sparse:ident, $work:expr, $(($own_bits:literal, $own_sparsity:literal))*) => {
        match $op.format() {
            $(($own_bits, $own_sparsity) => {
                const $bits: u32 = $own_bits;
                const $is_sparse: bool = $own_sparsity;
                $work
            })*
            (bits, _) => unreachable!("no field has {bits} bits"),
        }
    };
}
#[cfg(feature = "cuda")]
pub(in crate::backend) use by_format;

/// Launches a layer as a GEMV with some operations around it, or returns `None` if it has too many tokens for that.
///
/// # Safety
///
/// The layer and those operations meet their contracts, and their matrices lie in the arena. What one of them writes
/// overlaps only what [`Fusion`] hands from one to the next.
pub(super) unsafe fn gemv(gpu: &impl Launcher, op: &AnyLinear, fusion: Fusion) -> Option<Result<()>> {
    if op.linear.out.rows > knob("K_GEMV", 8) {
        return None;
    }
    // SAFETY: the caller guarantees the contracts.
    if let Some(launched) = unsafe { gpu.launch_native_gemv(op, fusion) } {
        return Some(launched);
    }
    if knob("K_PORTABLE", 1) == 0 {
        return None;
    }
    by_format!(op, |BITS, IS_SPARSE| {
        let kernel = Gemv::<BITS, IS_SPARSE>::new(op, fusion, gpu.multiprocessors())?;
        // SAFETY: the caller guarantees the contracts, and the kernel is the one for this format.
        Some(unsafe { gpu.launch(&kernel) })
    })
}

/// # Safety
///
/// The layer meets its contract, its matrices lie in the arena, and its output overlaps no other.
pub(super) unsafe fn run(gpu: &impl Launcher, op: &AnyLinear) -> Result<()> {
    let (linear, (bits, is_sparse), tokens) = (&op.linear, op.format(), op.linear.out.rows);
    // SAFETY: the caller guarantees the contract, and each kernel gets the format that it is built for.
    unsafe {
        if let Some(launched) = gemv(gpu, op, Fusion::NONE) {
            return launched;
        }
        match (bits, is_sparse, tokens) {
            (16, false, ..=8) if tokens <= knob("K_THIN", 0) => gpu.launch(&LinearThin::<false, 1>(*linear)),
            (16, true, ..=8) if tokens <= knob("K_THIN", 0) => gpu.launch(&LinearThin::<true, 1>(*linear)),
            (16, false, _) if tokens <= knob("K_THIN", 0) => gpu.launch(&LinearThin::<false, 2>(*linear)),
            (16, true, _) if tokens <= knob("K_THIN", 0) => gpu.launch(&LinearThin::<true, 2>(*linear)),
            (16, false, _) if tokens > knob("K_DENSE", 128) => gemm(gpu, &linear.as_gemm()),
            (16, true, _) if tokens > knob("K_SPARSE", 256) => {
                gpu.launch_native(&Op::Linear(*linear)).unwrap_or_else(|| gpu.launch(&LinearMma(*linear)))
            }
            _ => gpu.launch_native_stream_k(op).unwrap_or_else(|| {
                let (count, workspace) = (gpu.multiprocessors(), gpu.workspace());
                by_format!(op, |BITS, IS_SPARSE| match tokens {
                    ..=16 => gpu.launch(&StreamMma::<BITS, IS_SPARSE, 16>::new(op, count, workspace)),
                    _ => gpu.launch(&StreamMma::<BITS, IS_SPARSE, 64>::new(op, count, workspace)),
                })
            }),
        }
    }
}
