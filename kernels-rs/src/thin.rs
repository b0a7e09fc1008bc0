//! What the kernels for few tokens share. A block takes 16 features and up to `8 TILES` tokens, and its warps split K.

use crate::intrinsics::*;
use crate::matrix::{DType, Matrix};
use crate::ops::Linear;

pub const WARPS: u32 = 8;
pub const THREADS: u32 = WARPS * WARP;
/// The M of one `mma`.
const FEATURES: u32 = 16;

pub const fn shared_bytes(tiles: u32) -> u32 {
    WARPS * 8 * tiles * FEATURES * 4
}

pub fn blocks(out: &Matrix, tiles: u64) -> u64 {
    out.cols.div_ceil(FEATURES.into()) * out.rows.div_ceil(8 * tiles)
}

/// The address of a row, or of the last if there is no such row.
#[inline(always)]
fn row(matrix: Matrix, row: u32) -> u64 {
    matrix.at(u64::from(row).min(matrix.rows - 1), 0)
}

/// The part of the output that this block computes.
#[derive(Clone, Copy)]
pub struct Tile<const TILES: usize> {
    first_token: u32,
    first_feature: u32,
}

impl<const TILES: usize> Tile<TILES> {
    /// Neighbouring blocks have the same features, and so share their weights in L2.
    #[inline(always)]
    pub fn of(out: &Matrix) -> Self {
        let batches = (out.rows as u32).div_ceil(8 * TILES as u32).max(1);
        let first_token = block_index() % batches * 8 * TILES as u32;
        Self { first_token, first_feature: block_index() / batches * FEATURES }
    }

    /// The addresses of this lane's two rows, in a matrix that has a row for each feature.
    #[inline(always)]
    pub fn features(self, matrix: Matrix) -> [u64; 2] {
        [0, 8].map(|below| row(matrix, self.first_feature + lane() / 4 + below))
    }

    /// The addresses of this lane's tokens.
    #[inline(always)]
    pub fn tokens(self, input: &Matrix) -> [u64; TILES] {
        core::array::from_fn(|tile| row(input.known(DType::Bf16), self.first_token + 8 * tile as u32 + lane() / 4))
    }

    /// Adds the warps' sums in order, and stores them.
    ///
    /// # Safety
    ///
    /// The whole block calls it, with [`shared_bytes`] that it has not used. The output is live.
    #[inline(always)]
    pub unsafe fn store(self, op: &Linear, sums: [[f32; 4]; TILES]) {
        const { assert!(8 * TILES as u32 * FEATURES <= THREADS, "there is a thread for each output") };
        let of_warp = |warp: u32| SharedFloats(shared_base()).skip(warp * 8 * TILES as u32 * FEATURES);
        let own = fresh_thread_index();
        let (warp, lane) = (own / WARP, own % WARP);
        for (tile, index) in (0..4 * TILES).map(|index| (index / 4, index % 4)) {
            let (token, feature) = (lane % 4 * 2 + (8 * tile + index % 2) as u32, lane / 4 + index as u32 / 2 * 8);
            of_warp(warp).set(token * FEATURES + feature, sums[tile][index]);
        }
        sync_block();
        if own < 8 * TILES as u32 * FEATURES {
            let sum = (0..WARPS).fold(0.0, |sum, warp| sum + of_warp(warp).get(own));
            op.put((self.first_token + own / FEATURES).into(), (self.first_feature + own % FEATURES).into(), sum);
        }
    }

    /// Brings the start of the block's rows into L2, if it is one of the first blocks. Those start while the small
    /// kernels before them run, and so keep the memory busy meanwhile.
    ///
    /// # Safety
    ///
    /// The matrix is allocated, and its rows start on 16 bytes and have `bytes` of them.
    #[cfg(target_feature = "sm_90a")]
    #[inline(always)]
    pub unsafe fn prefetch(self, matrix: Matrix, bytes: u32) {
        /// About as many blocks as are resident.
        const BLOCKS: u32 = 256;
        if block_index() < BLOCKS && thread_index() < FEATURES && bytes >= 16 {
            hopper::prefetch(row(matrix, self.first_feature + thread_index()), bytes / 16 * 16);
        }
    }
}

/// How much of each row of weights is prefetched. That makes 16 MiB in all, which L2 holds.
#[cfg(target_feature = "sm_90a")]
pub const PREFETCHED_BYTES: u32 = 4096;
