//! Which kernel computes which operation, on a real GPU and on the simulated one alike.

mod fusion;
mod linear;

pub(super) use fusion::execute_all;
pub(super) use linear::portable_gemv;
use tb_kernels::ops::*;
use tb_kernels::{Fusion, Kernel, Workspace};
#[cfg(feature = "cuda")]
pub(super) use {fusion::keeps_its_weights, linear::by_format};

use crate::device::Op;
use crate::types::{DType, Result};

/// Launches kernels on a real or a simulated GPU.
pub(super) trait Launcher {
    /// The number of streaming multiprocessors (SMs).
    fn multiprocessors(&self) -> u32;

    /// The shared memory of one SM.
    fn shared_bytes(&self) -> u32;

    /// The memory in which the blocks of a kernel hand partial results on.
    fn workspace(&self) -> Workspace;

    /// Calls `launch`, which starts so many of the first operations as it returns. A profile times them.
    fn timed(&self, _: &[Op], launch: impl FnOnce() -> Result<usize>) -> Result<usize> {
        launch()
    }

    /// Launches one kernel with the grid that it asks for.
    ///
    /// # Safety
    ///
    /// The kernel's matrices are allocated on this GPU with the shapes and types that it documents, and no output
    /// overlaps another argument.
    unsafe fn launch<K: Kernel + 'static>(&self, kernel: &K) -> Result<()>;

    /// Launches a layer as a GEMV with the operations that are fused into it, or returns `None` if it has too many
    /// tokens for that.
    ///
    /// # Safety
    ///
    /// All meet their contracts, and their matrices lie in the arena. What one of them writes overlaps only what
    /// [`Fusion`] hands from one to the next.
    unsafe fn launch_gemv(&self, op: &AnyLinear, fusion: Fusion) -> Option<Result<()>>;

    /// Launches a GEMM with the activation of its output in its epilogue, or returns `None` if no kernel supports that.
    ///
    /// # Safety
    ///
    /// Both meet their contracts, and their matrices lie in the arena. What one of them writes overlaps only the
    /// activation's inputs.
    unsafe fn launch_gated(&self, _: &Gemm, _: &Activate) -> Option<Result<()>> {
        None
    }

    /// Launches an operation with a kernel for this card's own architecture, or returns `None` if none supports it.
    ///
    /// # Safety
    ///
    /// The operation meets its contract, its matrices lie in the arena, and none that it writes overlaps another.
    unsafe fn launch_native(&self, _: &Op) -> Option<Result<()>> {
        None
    }

    /// The same for a linear layer that stream-K suits.
    ///
    /// # Safety
    ///
    /// The layer meets its contract, its matrices lie in the arena, and its output overlaps no other.
    unsafe fn launch_native_stream_k(&self, _: &AnyLinear) -> Option<Result<()>> {
        None
    }
}

/// Calls `$launch` with the instance of a GEMM kernel that matches the layouts of both operands.
macro_rules! by_layout {
    ($gemm:expr, $kernel:ident $(<$more:literal>)? ($arguments:expr), $launcher:ident.$launch:ident) => {
        match ($gemm.a_mn_major, $gemm.b_mn_major) {
            (false, false) => $launcher.$launch(&$kernel::<false, false $(, $more)?>($arguments)),
            (false, true) => $launcher.$launch(&$kernel::<false, true $(, $more)?>($arguments)),
            (true, false) => $launcher.$launch(&$kernel::<true, false $(, $more)?>($arguments)),
            (true, true) => $launcher.$launch(&$kernel::<true, true $(, $more)?>($arguments)),
        }
    };
}
#[cfg(feature = "cuda")]
pub(super) use by_layout;

/// Defines `execute` from the table of operations. The match is exhaustive, so a cooperative kernel needs an arm here.
macro_rules! define_execute {
    (per_item { $($item:ident $_i:tt;)* } per_row { $($row:ident $_r:tt;)* } cooperative $_c:tt) => {
        /// Launches the kernels that compute an operation.
        ///
        /// # Safety
        ///
        /// The operation meets its contract, its matrices lie in the arena, and none that it writes overlaps another.
        pub(super) unsafe fn execute(gpu: &impl Launcher, op: &Op) -> Result<()> {
            // SAFETY: an operation's contract is also that of each kernel that computes it.
            unsafe {
                match op {
                    Op::Attention(op) => attention(gpu, op),
                    Op::AttentionBackward(pass) => gpu.launch_native(op).unwrap_or_else(|| attention_backward(gpu, pass)),
                    Op::AttentionDecode(op) => attention_decode(gpu, op),
                    Op::BlockObs(op) => gpu.launch(op),
                    Op::CholeskyTile(op) => gpu.launch(op),
                    Op::DeltaRule(op) => gpu.launch(&DeltaScan::<4>(*op)),
                    Op::DeltaRuleBackward(op) => {
                        gpu.launch(&DeltaBackwardScan::<0, 4>(*op))?;
                        gpu.launch(&DeltaBackwardScan::<1, 4>(*op))?;
                        gpu.launch(&DeltaBackwardSums(*op))
                    }
                    Op::Fp8Linear(layer) => gpu.launch_native(op).unwrap_or_else(|| gpu.launch(layer)),
                    Op::Gemm(op) => gemm(gpu, op),
                    Op::GptqSweep(op) => gpu.launch(op),
                    Op::GroupedLinear(layers) => gpu.launch_native(op).unwrap_or_else(|| linear::grouped(gpu, layers)),
                    Op::Linear(op) => linear::run(gpu, &(*op).into()),
                    Op::NmMaskGeneric(op) if op.suits_pairs() => paired_mask(gpu, op),
                    Op::Norm(op) if prefers_block_per_row(op) => gpu.launch(&NormByBlock(*op)),
                    Op::QuantizedLinear(op) => linear::run(gpu, &(*op).into()),
                    Op::RoundToFp8(op) => gpu.launch(op),
                    Op::Sample(op) => gpu.launch(op),
                    Op::SortSlots(op) => gpu.launch(op),
                    Op::SparseGptSweep(op) => gpu.launch(op),
                    $(#[allow(unreachable_patterns)] Op::$item(op) => gpu.launch(op),)*
                    $(Op::$row(op) => gpu.launch(op),)*
                }
            }
        }
    };
}

tb_kernels::with_operations!(define_execute);

/// A warp for each row would leave the card idle when rows are long or few. The block kernel reads only f32.
fn prefers_block_per_row(op: &Norm) -> bool {
    op.input.is_present() && op.input.dtype == DType::F32 && (op.gain.cols >= 2048 || op.out.rows < 8)
}

/// Picks the kernel for the size of the groups. The smallest have so few comparisons that pairs would gain nothing.
///
/// # Safety
///
/// The operation meets its contract and suits pairs, its matrices lie in the arena, and they do not overlap.
unsafe fn paired_mask(gpu: &impl Launcher, op: &NmMaskGeneric) -> Result<()> {
    macro_rules! by_size {
        ($($m:literal)*) => {
            match op.pattern.m {
                $($m => gpu.launch(&NmMaskPaired::<$m>(*op)),)*
                _ => gpu.launch(op),
            }
        };
    }
    // SAFETY: the caller guarantees the contract, and each kernel gets the size that it is built for.
    unsafe { by_size!(5 6 7 8 9 10 11 12 13 14 15 16) }
}

/// Runs a bf16 GEMM on tensor cores, and an f32 GEMM on CUDA cores.
///
/// # Safety
///
/// The operation meets its contract, its matrices lie in the arena, and none that it writes overlaps another.
unsafe fn gemm(gpu: &impl Launcher, op: &Gemm) -> Result<()> {
    // Large tiles reuse more, but only pay once they fill the card.
    let fills_card = op.out.rows.div_ceil(128) * op.out.cols.div_ceil(128) >= gpu.multiprocessors().into();
    // SAFETY: the caller guarantees the contract, and each kernel gets the type and the layouts that it is built for.
    unsafe {
        match op.a.dtype {
            DType::F32 if fills_card => gpu.launch(&GemmF32::<2>(*op)),
            DType::F32 => gpu.launch(&GemmF32::<1>(*op)),
            _ => gpu.launch_native(&Op::Gemm(*op)).unwrap_or_else(|| match gemm_mma_stage_k(gpu.shared_bytes()) {
                64 => by_layout!(op, GemmMma<64>(*op), gpu.launch),
                _ => by_layout!(op, GemmMma<32>(*op), gpu.launch),
            }),
        }
    }
}

/// Runs FlashAttention where the operation allows it, and the general kernel otherwise.
///
/// # Safety
///
/// The operation meets its contract, its matrices lie in the arena, and none that it writes overlaps another.
unsafe fn attention(gpu: &impl Launcher, op: &Attention) -> Result<()> {
    // SAFETY: the caller guarantees the contract, and each kernel gets a `head_dim` and options that it supports.
    unsafe {
        gpu.launch_native(&Op::Attention(*op)).unwrap_or_else(|| match op.head_dim {
            _ if !op.is_plain() => gpu.launch(&GeneralAttention(*op)),
            ..=64 => gpu.launch(&FlashAttention::<1, 2>(*op)),
            _ => gpu.launch(&FlashAttention::<2, 1>(*op)),
        })
    }
}

/// Picks the kernel that attends from one new token of each sequence to its KV cache.
///
/// # Safety
///
/// The operation meets its contract, its matrices lie in the arena, and none that it writes overlaps another.
unsafe fn attention_decode(gpu: &impl Launcher, op: &AttentionDecode) -> Result<()> {
    let (count, workspace) = (gpu.multiprocessors(), gpu.workspace());
    // SAFETY: the caller guarantees the contract, and each kernel gets a `head_dim` and options that it supports.
    unsafe {
        match (op.has_warp_per_group(), op.head_dim) {
            (true, ..=64) => gpu.launch(&FlashDecode::<1>(*op)),
            (true, _) => gpu.launch(&FlashDecode::<2>(*op)),
            (false, ..=64) => gpu.launch(&DecodeByBlock::<8>::new(op, count, workspace)),
            (false, ..=128) => gpu.launch(&DecodeByBlock::<16>::new(op, count, workspace)),
            (false, ..=256) => gpu.launch(&DecodeByBlock::<32>::new(op, count, workspace)),
            (false, _) => gpu.launch(&WideDecode(*op)),
        }
    }
}

/// Launches the passes of attention's backward kernel in order, since the later ones read the first one's deltas.
///
/// # Safety
///
/// The operation meets its contract, its matrices lie in the arena, and none that it writes overlaps another.
unsafe fn attention_backward(gpu: &impl Launcher, op: &AttentionBackward) -> Result<()> {
    // SAFETY: the caller guarantees the contract, and each kernel gets a `head_dim` and options that it supports.
    unsafe {
        if !op.forward().is_plain() {
            gpu.launch(&GeneralBackward::<0>(*op))?;
            gpu.launch(&GeneralBackward::<1>(*op))?;
            gpu.launch(&GeneralBackward::<2>(*op))
        } else if op.head_dim <= 64 {
            gpu.launch(&FlashBackward::<1, false>(*op))?;
            gpu.launch(&FlashBackward::<1, true>(*op))
        } else {
            gpu.launch(&FlashBackward::<2, false>(*op))?;
            gpu.launch(&FlashBackward::<2, true>(*op))
        }
    }
}
