//! Which kernel computes which operation, on a real GPU and on the simulated one alike.

use tb_kernels::Kernel;
use tb_kernels::ops::*;

use crate::device::Op;
use crate::types::{DType, Result};

/// Starts kernels. Each method's safety contract is that of [`Kernel::run`].
pub(super) trait Launcher {
    fn multiprocessors(&self) -> u32;

    unsafe fn launch<K: Kernel + 'static>(&self, kernel: &K) -> Result<()>;

    /// Starts a bf16 product with instructions that only this card has, if it has any that suit.
    unsafe fn launch_native_product(&self, _: &MatMul) -> Option<Result<()>> {
        None
    }
}

/// Calls `$launch` with the one of a product's four kernels that suits its layouts.
macro_rules! by_layout {
    ($product:expr, $kernel:ident($arguments:expr), $launcher:ident.$launch:ident) => {
        match ($product.a_depth_major, $product.b_depth_major) {
            (false, false) => $launcher.$launch(&$kernel::<false, false>($arguments)),
            (false, true) => $launcher.$launch(&$kernel::<false, true>($arguments)),
            (true, false) => $launcher.$launch(&$kernel::<true, false>($arguments)),
            (true, true) => $launcher.$launch(&$kernel::<true, true>($arguments)),
        }
    };
}
#[cfg(feature = "cuda")]
pub(super) use by_layout;

/// # Safety
///
/// That of [`Device::execute`](crate::device::Device::execute).
pub(super) unsafe fn execute(gpu: &impl Launcher, op: &Op) -> Result<()> {
    // SAFETY: an operation's contract is its kernel's, and each variant is chosen within its own limits.
    unsafe {
        match op {
            Op::FisherDiagonal(op) => gpu.launch(op),
            Op::FisherAccumulate(op) => gpu.launch(op),
            Op::EhapImportance(op) => gpu.launch(op),
            Op::NmMask24(op) => gpu.launch(op),
            Op::NmMaskGeneric(op) => gpu.launch(op),
            Op::ApplyMask(op) => gpu.launch(op),
            Op::Convert(op) => gpu.launch(op),
            Op::Split(op) => gpu.launch(op),
            Op::Fill(op) => gpu.launch(op),
            Op::ScaleColumns(op) => gpu.launch(op),
            Op::RowDot(op) => gpu.launch(op),
            Op::MatMul(op) if op.a.dtype == DType::F32 => {
                // Large tiles reuse more, but only pay once they fill the card.
                let large_tiles = op.out.rows.div_ceil(128) * op.out.cols.div_ceil(128);
                if large_tiles >= gpu.multiprocessors().into() {
                    gpu.launch(&MatMulF32::<2>(*op))
                } else {
                    gpu.launch(&MatMulF32::<1>(*op))
                }
            }
            Op::MatMul(op) => {
                gpu.launch_native_product(op).unwrap_or_else(|| by_layout!(op, MatMulMma(*op), gpu.launch))
            }
            Op::Embed(op) => gpu.launch(op),
            Op::RmsNorm(op) => gpu.launch(op),
            Op::Rope(op) => gpu.launch(op),
            Op::Attention(op) if op.head_width <= 64 => gpu.launch(&FlashAttention::<1, 2>(*op)),
            Op::Attention(op) => gpu.launch(&FlashAttention::<2, 1>(*op)),
            Op::SwiGlu(op) => gpu.launch(op),
            Op::CrossEntropy(op) => gpu.launch(op),
            Op::Threshold(op) => gpu.launch(op),
            Op::BlockObs(op) => gpu.launch(op),
            Op::ColumnDot(op) => gpu.launch(op),
            Op::Sample(op) => gpu.launch(op),
            Op::EmbedBackward(op) => gpu.launch(op),
            Op::RmsNormBackward(op) => gpu.launch(op),
            Op::SwiGluBackward(op) => gpu.launch(op),
            Op::Divergence(op) => gpu.launch(op),
            Op::BlockError(op) => gpu.launch(op),
            Op::MaskStep(op) => gpu.launch(op),
            Op::Overlap(op) => gpu.launch(op),
            Op::GatherColumns(op) => gpu.launch(op),
            Op::OptimizerStep(op) => gpu.launch(op),
            Op::AttentionDecode(op) if op.head_width <= 64 => gpu.launch(&FlashDecode::<1>(*op)),
            Op::AttentionDecode(op) => gpu.launch(&FlashDecode::<2>(*op)),
            Op::AttentionBackward(op) if op.head_width <= 64 => {
                gpu.launch(&FlashBackward::<1, false>(*op)).and_then(|()| gpu.launch(&FlashBackward::<1, true>(*op)))
            }
            Op::AttentionBackward(op) => {
                gpu.launch(&FlashBackward::<2, false>(*op)).and_then(|()| gpu.launch(&FlashBackward::<2, true>(*op)))
            }
            Op::Correlation(op) => gpu.launch(op),
            Op::CholeskyTile(op) => gpu.launch(op),
            Op::SparseGptSweep(op) => gpu.launch(op),
            Op::AdmmProject(op) => gpu.launch(op),
        }
    }
}
