//! What Hopper's attention kernels share. The grid is persistent, and a block owns 128 tokens of one head at a time. One
//! producer thread feeds it by TMA, and two consumer warpgroups take 64 of those tokens each.

#[cfg(target_feature = "sm_90a")]
pub use device::*;

use crate::intrinsics::{WARP, WARPGROUP_WARPS};
use crate::ops::Attention;
use crate::{panel, tma};

/// The tokens that a block owns.
pub const TOKENS: u32 = 2 * panel::SIDE;
pub const CONSUMER_WARPS: u32 = 2 * WARPGROUP_WARPS;
/// The producer has a whole warpgroup, because only warpgroups can hand registers to each other.
pub const THREADS: u32 = (CONSUMER_WARPS + WARPGROUP_WARPS) * WARP;
const PRODUCER_REGISTERS: u32 = 40;
const CONSUMER_REGISTERS: u32 = 232;
const _: () = assert!(16 * CONSUMER_WARPS == TOKENS, "a warp takes 16 tokens");
const _: () = assert!(
    (WARPGROUP_WARPS * PRODUCER_REGISTERS + CONSUMER_WARPS * CONSUMER_REGISTERS) * WARP <= 1 << 16,
    "the roles fit in a multiprocessor's registers"
);

/// Declares a pipeline for heads of `64 PANELS`.
macro_rules! head_pipeline {
    (
        $(#[$doc:meta])* $name:ident: stages = $stages:expr, tokens = $tokens:expr, stages_at = $stages_at:expr,
        barriers_at = $barriers_at:expr $(, every_lane_releases = $every_lane:literal)?
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        struct $name<const PANELS: usize>;

        impl<const PANELS: usize> $crate::pipeline::Pipeline for $name<PANELS> {
            const STAGES: u32 = $stages;
            const STAGE_BYTES: u32 = $tokens * PANELS as u32 * $crate::panel::ROW_BYTES;
            const STAGES_AT: u32 = $stages_at;
            const BARRIERS_AT: u32 = $barriers_at;
            const CONSUMER_WARPS: u32 = $crate::flash_wgmma::CONSUMER_WARPS;
            const CLUSTER: u32 = 1;
            $(const EVERY_LANE_RELEASES: bool = $every_lane;)?
        }
    };
}
pub(crate) use head_pipeline;

/// Where the heads of an [`Attention`] lie in its matrices.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    /// Query heads in one window.
    count: u32,
    /// Query heads for each KV head.
    pub gqa_ratio: u32,
    window: u32,
    head_dim: u32,
}

impl Heads {
    /// Whether TMA can load these heads. A box must not reach into the next one.
    #[inline]
    pub fn are_addressable(op: &Attention) -> bool {
        matches!(op.head_dim, 64 | 128 | 256) && [op.queries, op.keys, op.values, op.out].iter().all(tma::can_load)
    }

    #[inline]
    pub fn of(op: &Attention) -> Self {
        let (count, gqa_ratio) = (op.queries.cols as u32 / op.head_dim, (op.queries.cols / op.keys.cols) as u32);
        Self { count, gqa_ratio, window: op.window, head_dim: op.head_dim }
    }
}

#[cfg(target_feature = "sm_90a")]
mod device {
    use core::array::from_fn;

    use super::*;
    use crate::flash::Tile;
    use crate::intrinsics::hopper::*;
    use crate::intrinsics::*;
    use crate::matrix::{DType, Matrix};
    use crate::panel::{Panel, SIDE};
    use crate::tile_gemm::as_a_fragment;

    impl Heads {
        /// Where a token of a query head starts, or that of its KV head.
        #[inline(always)]
        pub fn corner(&self, head: u32, token: u32, of_keys: bool) -> Corner {
            let (window, head) = (head / self.count.max(1), head % self.count.max(1));
            let head = if of_keys { head / self.gqa_ratio.max(1) } else { head };
            Corner { row: window * self.window + token, col: head * self.head_dim }
        }
    }

    /// Gives each role its registers. A consumer warpgroup gets its number.
    ///
    /// # Safety
    ///
    /// The whole block of [`THREADS`] calls it, after one thread has initialized the pipelines.
    #[inline(always)]
    pub unsafe fn take_roles(produce: impl FnOnce(), consume: impl FnOnce(u32)) {
        sync_block();
        let group = uniform_warp() / WARPGROUP_WARPS;
        if group == CONSUMER_WARPS / WARPGROUP_WARPS {
            setmaxnreg_dec::<PRODUCER_REGISTERS>();
            if thread_index() == CONSUMER_WARPS * WARP {
                produce();
            }
        } else {
            setmaxnreg_inc::<CONSUMER_REGISTERS>();
            consume(group);
        }
    }

    /// Starts loading 64 tokens of a head, into panels that lie `spacing` panels apart.
    ///
    /// # Safety
    ///
    /// The contract of [`Tma::load`] holds for each of those panels.
    #[inline(always)]
    pub unsafe fn load_tokens<const PANELS: usize>(
        source: Tma,
        corner: Corner,
        to: Panel,
        spacing: u32,
        full: Mbarrier,
    ) {
        for panel in 0..PANELS as u32 {
            source.load(to.skip(panel * spacing).0, Corner { col: corner.col + panel * SIDE, ..corner }, full);
        }
    }

    /// Rounds a tile to the A fragments of [`add_weighted`], which are then in their registers before any fence.
    #[inline(always)]
    pub fn fragments(tile: &Tile) -> [[u32; 4]; 4] {
        let mut weights = from_fn(|quarter| as_a_fragment(tile, quarter));
        weights.iter_mut().for_each(pin_words);
        weights
    }

    /// Starts adding 64 tokens, weighted, as `O += P V` does.
    ///
    /// # Safety
    ///
    /// The whole warpgroup calls it after a [`wgmma_fence`], on filled panels. It touches the sums and the weights only
    /// after [`wgmma_wait`].
    #[inline(always)]
    pub unsafe fn add_weighted<const PANELS: usize>(sums: &mut [Tile; PANELS], weights: &[[u32; 4]; 4], tokens: Panel) {
        for k16 in 0..4 {
            let from = |panel: u32| tokens.skip(panel).descriptor::<true>(k16 as u32);
            match &mut sums[..] {
                [a] => wgmma_64x64_from_registers(a, weights[k16], from(0)),
                [a, b] => wgmma_64x128_from_registers([a, b], weights[k16], from(0)),
                [a, b, c, d] => {
                    wgmma_64x128_from_registers([a, b], weights[k16], from(0));
                    wgmma_64x128_from_registers([c, d], weights[k16], from(2));
                }
                _ => {}
            }
        }
    }

    /// Stores the first `rows` of a warp's 16, with a factor for each of the lane's two. The four lanes of a row trade
    /// pairs, so each stores 16 bytes at once.
    ///
    /// # Safety
    ///
    /// The whole warp calls it, with a live bf16 matrix that has aligned rows and those rows of a head at `corner`.
    #[inline(always)]
    pub unsafe fn store_rows<const PANELS: usize>(
        out: &Matrix,
        corner: Corner,
        rows: u32,
        sums: &[Tile; PANELS],
        factors: [f32; 2],
    ) {
        for half in 0..2 {
            let row = lane() / 4 + 8 * half as u32;
            let start = out.known(DType::Bf16).at((corner.row + row).into(), (corner.col + lane() % 4 * 8).into());
            for quad in 0..2 * PANELS {
                let pair = |j: usize| [0, 1].map(|c| sums[quad / 2][quad % 2 * 4 + j][2 * half + c] * factors[half]);
                let words = transpose_quad(from_fn(|j| pack_bf16(pair(j)[0], pair(j)[1])));
                if row < rows {
                    store_128(start + 64 * quad as u64, words);
                }
            }
        }
    }
}
