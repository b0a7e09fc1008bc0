//! Which kernel computes which operation, on a real GPU and on the simulated one alike.

use tb_kernels::Kernel;
use tb_kernels::ops::*;

use crate::device::Op;
use crate::types::{DType, Result};

/// Starts kernels. Each method's safety contract is that of [`Kernel::run`].
pub(super) trait Launcher {
    fn multiprocessors(&self) -> u32;

    unsafe fn launch<K: Kernel + 'static>(&self, kernel: &K) -> Result<()>;

    /// Starts an operation with instructions that only this card has, if it has any that suit.
    unsafe fn launch_native(&self, _: &Op) -> Option<Result<()>> {
        None
    }
}

/// Up to so many tokens, the kernels that read weights straight into registers are the faster ones.
const THIN_TOKENS: u64 = 32;

/// Calls `$launch` with the one of a product's four kernels that suits its layouts.
macro_rules! by_layout {
    ($product:expr, $kernel:ident($arguments:expr), $launcher:ident.$launch:ident) => {
        match ($product.a_mn_major, $product.b_mn_major) {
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
            Op::Gemm(op) if op.a.dtype == DType::F32 => {
                // Large tiles reuse more, but only pay once they fill the card.
                let large_tiles = op.out.rows.div_ceil(128) * op.out.cols.div_ceil(128);
                if large_tiles >= gpu.multiprocessors().into() {
                    gpu.launch(&GemmF32::<2>(*op))
                } else {
                    gpu.launch(&GemmF32::<1>(*op))
                }
            }
            Op::Gemm(product) => {
                gpu.launch_native(op).unwrap_or_else(|| by_layout!(product, GemmMma(*product), gpu.launch))
            }
            Op::Linear(linear) => match (linear.indices.is_present(), linear.out.rows) {
                (false, ..=8) => gpu.launch(&LinearThin::<false, 1>(*linear)),
                (true, ..=8) => gpu.launch(&LinearThin::<true, 1>(*linear)),
                (false, ..=THIN_TOKENS) => gpu.launch(&LinearThin::<false, 2>(*linear)),
                (true, ..=THIN_TOKENS) => gpu.launch(&LinearThin::<true, 2>(*linear)),
                (false, _) => execute(gpu, &linear.as_gemm().into()),
                (true, _) => gpu.launch_native(op).unwrap_or_else(|| gpu.launch(&LinearMma(*linear))),
            },
            Op::Compress(op) => gpu.launch(op),
            Op::AddBias(op) => gpu.launch(op),
            Op::GatherRows(op) => gpu.launch(op),
            Op::SoftCap(op) => gpu.launch(op),
            Op::KvCacheStore(op) => gpu.launch(op),
            Op::Im2col(op) => gpu.launch(op),
            Op::Col2im(op) => gpu.launch(op),

            Op::Norm(op)
                if op.input.is_present()
                    && op.input.dtype == DType::F32
                    && (op.gain.cols >= 2048 || op.out.rows < 8) =>
            {
                gpu.launch(&NormByBlock(*op))
            }
            Op::Norm(op) => gpu.launch(op),
            Op::Rope(op) => gpu.launch(op),
            Op::Attention(attention) => gpu.launch_native(op).unwrap_or_else(|| match attention.head_dim {
                _ if !attention.is_plain() => gpu.launch(&GeneralAttention(*attention)),
                ..=64 => gpu.launch(&FlashAttention::<1, 2>(*attention)),
                _ => gpu.launch(&FlashAttention::<2, 1>(*attention)),
            }),
            Op::Activate(op) => gpu.launch(op),
            Op::CrossEntropy(op) => gpu.launch(op),
            Op::Threshold(op) => gpu.launch(op),
            Op::BlockObs(op) => gpu.launch(op),
            Op::ColumnDot(op) => gpu.launch(op),
            Op::Sample(op) => gpu.launch(op),
            Op::EmbedBackward(op) => gpu.launch(op),
            Op::NormBackward(op) => gpu.launch(op),
            Op::ActivateBackward(op) => gpu.launch(op),
            Op::KlDivergence(op) => gpu.launch(op),
            Op::BlockError(op) => gpu.launch(op),
            Op::MaskStep(op) => gpu.launch(op),
            Op::Overlap(op) => gpu.launch(op),
            Op::GatherColumns(op) => gpu.launch(op),
            Op::OptimizerStep(op) => gpu.launch(op),
            Op::AttentionDecode(op) => match (op.goes_by_warps(), op.head_dim) {
                (true, ..=64) => gpu.launch(&FlashDecode::<1>(*op)),
                (true, _) => gpu.launch(&FlashDecode::<2>(*op)),
                (false, ..=128) => gpu.launch(&DecodeByBlock::<2>(*op)),
                (false, _) => gpu.launch(&DecodeByBlock::<4>(*op)),
            },
            Op::AttentionBackward(op) if !op.forward().is_plain() => {
                gpu.launch(&GeneralBackward::<0>(*op))?;
                gpu.launch(&GeneralBackward::<1>(*op))?;
                gpu.launch(&GeneralBackward::<2>(*op))
            }
            Op::AttentionBackward(op) if op.head_dim <= 64 => {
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
