//! Which kernel computes a linear layer, by its number of tokens and the format of its weights.

use tb_kernels::Fusion;
use tb_kernels::ops::{AnyLinear, Gemv, GroupedLinear, GroupedMma, LinearMma, StreamMma};

use super::{Launcher, gemm};
use crate::device::Op;
use crate::types::Result;

/// Up to this many tokens, `mma.sync` is faster by stream-K than in the tiles of a GEMM.
const STREAM_TOKENS: u64 = 64;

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

/// [`Launcher::launch_gemv`] for any card.
///
/// # Safety
///
/// The contract of that method holds.
pub(in crate::backend) unsafe fn portable_gemv(
    gpu: &impl Launcher,
    op: &AnyLinear,
    fusion: Fusion,
) -> Option<Result<()>> {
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
    let (linear, tokens, count, workspace) = (&op.linear, op.linear.out.rows, gpu.multiprocessors(), gpu.workspace());
    // SAFETY: the caller guarantees the contract, and each kernel gets the format that it is built for.
    unsafe {
        if let Some(launched) = gpu.launch_gemv(op, Fusion::NONE).or_else(|| gpu.launch_native_stream_k(op)) {
            return launched;
        }
        match op.format() {
            (16, false) if tokens > STREAM_TOKENS => gemm(gpu, &linear.as_gemm()),
            (16, true) if tokens > STREAM_TOKENS => {
                gpu.launch_native(&Op::Linear(*linear)).unwrap_or_else(|| gpu.launch(&LinearMma(*linear)))
            }
            _ => by_format!(op, |BITS, IS_SPARSE| match tokens {
                ..=16 => gpu.launch(&StreamMma::<BITS, IS_SPARSE, 16>::new(op, count, workspace)),
                _ => gpu.launch(&StreamMma::<BITS, IS_SPARSE, 64>::new(op, count, workspace)),
            }),
        }
    }
}

/// A grouped GEMM for any card.
///
/// # Safety
///
/// The operation meets its contract, its matrices lie in the arena, and its output overlaps no other.
pub(super) unsafe fn grouped(gpu: &impl Launcher, op: &GroupedLinear) -> Result<()> {
    let (layer, count) = (&op.stacked(), gpu.multiprocessors());
    // SAFETY: the caller guarantees the contract, and the kernel is the one for this format.
    by_format!(layer, |BITS, IS_SPARSE| unsafe {
        gpu.launch(&GroupedMma::<BITS, IS_SPARSE>::new(layer, count, op.runs))
    })
}
