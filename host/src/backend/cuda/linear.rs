//! Plans and launches Hopper's kernels for linear layers of few tokens, which overlap the kernel before them.

use cust::error::CudaResult;
use tb_kernels::ops::{AnyLinear, GemvTma, GroupedLinear, GroupedWgmma, StreamWgmma};
use tb_kernels::{Entry, Fusion};

use super::driver::tensor_map_of_width;
use super::errors::Explain;
use super::{Cuda, Start};
use crate::backend::gpu::{Launcher, by_format};
use crate::types::{Matrix, Result};

/// Whether an output has enough tokens for a GEMM, and fills enough of its waves of tiles to be faster than stream-K.
fn suits_gemm(out: Matrix, multiprocessors: u32) -> bool {
    /// The side of a tile, which takes two multiprocessors.
    const SIDE: u64 = 256;
    let tiles = out.rows.div_ceil(SIDE) * out.cols.div_ceil(SIDE);
    let places = tiles.next_multiple_of(u64::from(multiprocessors / 2).max(1));
    out.rows > SIDE && 5 * out.rows * out.cols >= 4 * places * SIDE * SIDE
}

impl Cuda {
    /// # Safety
    ///
    /// The contract of [`Launcher::launch_gemv`] holds, and the build is Hopper's.
    pub(super) unsafe fn tma_gemv(&self, op: &AnyLinear, fusion: Fusion) -> Option<Result<()>> {
        by_format!(op, |BITS, IS_SPARSE| {
            let plan = GemvTma::<BITS, IS_SPARSE>::new(op, fusion, self.multiprocessors, tensor_map_of_width)?;
            // SAFETY: the caller's contract, and the kernel is the one for this format.
            Some(unsafe { self.launch_overlapping(plan, Start::EarlyIfBeside) })
        })
    }

    /// Launches the kernel with the narrowest tile that holds the tokens, unless a GEMM is faster.
    ///
    /// # Safety
    ///
    /// The contract of [`Launcher::launch_native_stream_k`] holds, and the build is Hopper's.
    pub(super) unsafe fn stream_k(&self, op: &AnyLinear) -> Option<Result<()>> {
        if !op.scales.is_present() && suits_gemm(op.linear.out, self.multiprocessors) {
            return None;
        }
        macro_rules! narrowest {
            ($($tokens:literal)*) => {
                by_format!(op, |BITS, IS_SPARSE| {
                    let (tokens, count) = (op.linear.out.rows.min(128), self.multiprocessors);
                    $(if tokens <= $tokens && StreamWgmma::<BITS, IS_SPARSE, $tokens>::supports(op) {
                        let plan = StreamWgmma::<BITS, IS_SPARSE, $tokens>::new(op, count, self.workspace(), tensor_map_of_width);
                        // SAFETY: the caller's contract, and the kernel supports this layer.
                        return Some(unsafe { self.launch_overlapping(plan, Start::Early) });
                    })*
                    None
                })
            };
        }
        narrowest!(16 32 64 96 128)
    }

    /// Launches a grouped GEMM, in narrow tiles if those hold most runs.
    ///
    /// # Safety
    ///
    /// The contract of [`Launcher::launch_native`] holds, and the build is Hopper's.
    pub(super) unsafe fn grouped(&self, op: &GroupedLinear) -> Option<Result<()>> {
        let (layer, count) = (&op.stacked(), self.multiprocessors);
        macro_rules! in_tiles_of {
            ($tokens:literal) => {
                by_format!(layer, |BITS, IS_SPARSE| {
                    GroupedWgmma::<BITS, IS_SPARSE, $tokens>::supports(layer).then(|| {
                        let plan =
                            GroupedWgmma::<BITS, IS_SPARSE, $tokens>::new(layer, count, op.runs, tensor_map_of_width);
                        // SAFETY: the caller's contract, and the kernel supports these layers.
                        unsafe { self.launch_overlapping(plan, Start::Early) }
                    })
                })
            };
        }
        (op.usual_run() <= 16).then(|| in_tiles_of!(16)).flatten().or_else(|| in_tiles_of!(128))
    }

    /// # Safety
    ///
    /// The contract of [`Self::launch_entry`] holds for the plan, and before it waits for its predecessor the kernel
    /// reads only a layer's weights.
    unsafe fn launch_overlapping<E: Entry>(&self, plan: CudaResult<E>, start: Start) -> Result<()> {
        // SAFETY: the caller's contract, and kernels overlap only where none writes such weights.
        unsafe { self.start(&plan.doing("planning a layer")?, start) }
    }
}
