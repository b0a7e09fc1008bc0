use super::{AnyLinear, Linear, StreamMma};
use crate::grouped_tiles::GroupedTiles;
use crate::intrinsics::WARP;
use crate::layer_tiles::{Schedule, WARPS};
use crate::levels::Levels;
use crate::matrix::Matrix;

/// The linear layers of a mixture's experts as one grouped GEMM, in any format. Each run of tokens is multiplied by its
/// expert's weights, as by a [`Linear`] or a [`QuantizedLinear`](super::QuantizedLinear).
///
/// Runs follow one another from the first token on, and end at the last at the latest. Tokens after them are left alone. An
/// expert that is out of range stands for the last one. For dense bf16 weights, K need only be a multiple of 8.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct GroupedLinear {
    /// tokens x K, bf16.
    pub input: Matrix,
    /// The rows of one expert after another: bf16, or with scales their codes.
    pub weights: Matrix,
    /// Optional: the 2:4 indices.
    pub indices: Matrix,
    /// Optional.
    pub scales: Matrix,
    /// runs x 2, u32: an expert, and its number of tokens.
    pub runs: Matrix,
    /// Output: tokens x one expert's features, bf16.
    pub out: Matrix,
    /// Unused without scales.
    pub levels: Levels,
    /// Lets a CPU pick the kernel for dense weights by the length of a run, so that a token's bits depend on its batch.
    pub small_batch: bool,
    /// For dense weights: as in a [`Gemm`](super::Gemm).
    pub allow_int16: bool,
}

impl GroupedLinear {
    /// All its tokens and weights as one layer.
    #[inline]
    pub fn stacked(&self) -> AnyLinear {
        let Self { input, weights, indices, scales, out, levels, .. } = *self;
        AnyLinear { linear: Linear { input, weights, indices, out, accumulate: false }, scales, levels }
    }

    /// The layer of one run, from a token on.
    #[inline]
    pub fn of_run(&self, expert: u32, first: u64, count: u64) -> AnyLinear {
        let (features, rows) = (self.out.cols, |all: Matrix, top, rows| all.window(top, 0, rows, all.cols));
        let top = (u64::from(expert) * features).min(self.weights.rows - features);
        let [weights, indices, scales] = [self.weights, self.indices, self.scales]
            .map(|all| if all.is_present() { rows(all, top, features) } else { all });
        let [input, out] = [self.input, self.out].map(|all| rows(all, first, count));
        Self { input, weights, indices, scales, out, ..*self }.stacked()
    }

    /// The tokens of an average run.
    #[inline]
    pub fn usual_run(&self) -> u64 {
        self.out.rows.div_ceil(self.runs.rows.max(1))
    }
}

/// The kernel for any card, by `mma.sync`.
pub type GroupedMma<const BITS: u32, const IS_SPARSE: bool> = StreamMma<BITS, IS_SPARSE, 64, GroupedTiles>;

macro_rules! entries {
    ($($name:ident: $bits:literal, $is_sparse:literal;)*) => {$(
        entry!($name: GroupedMma<$bits, $is_sparse>, threads = WARPS * WARP, resident = 1, shared = Self::RING_BYTES,
            blocks = |this| this.schedule.blocks());
    )*};
}

entries! {
    grouped_mma_4: 4, false;
    grouped_mma_8: 8, false;
    grouped_mma_16: 16, false;
    grouped_mma_sparse_4: 4, true;
    grouped_mma_sparse_8: 8, true;
    grouped_mma_sparse_16: 16, true;
}
