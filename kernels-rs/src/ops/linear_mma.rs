use super::Linear;
use crate::Kernel;
use crate::intrinsics::*;
use crate::matrix::DType;
use crate::panel::{self, Panel, SIDE};
use crate::scheduler::TileOrder;

/// A packed [`Linear`] by `mma.sp`, for any card from sm_80 up.
///
/// Only the A operand of a tensor core can be sparse, so it computes the transpose: a block 128 features by 128
/// tokens, and each of its eight warps 32 x 64. Each of two stages is 128 of K: two panels of weights and four of
/// tokens.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct LinearMma(pub Linear);

const THREADS: u32 = 8 * WARP;
const TILE: u64 = 2 * SIDE as u64;
const _: () = assert!(TILE * TILE == (THREADS / WARP * 32 * SIDE) as u64, "a warp computes 32 x 64");

entry!(linear_mma: LinearMma, threads = THREADS, resident = 1, shared = 12 * panel::BYTES,
    blocks = |this| this.0.as_gemm().tiles::<TILE>().count().into());

impl LinearMma {
    /// The block's first token and first feature.
    #[inline(always)]
    fn corner(&self) -> (u64, u64) {
        let tile = self.0.as_gemm().tiles::<TILE>().tile(block_index());
        (u64::from(tile.row) * TILE, u64::from(tile.col) * TILE)
    }

    #[inline(always)]
    fn own_feature(&self) -> u64 {
        let thread = thread_index();
        self.corner().1 + u64::from(thread / (2 * WARP) * 32 + thread % WARP / 4)
    }
}

impl Kernel for LinearMma {
    #[inline(always)]
    unsafe fn run(&self) {
        let op = &self.0;
        let (steps, stage) = (op.input.cols.div_ceil(TILE), |step: u64| Panel(shared_base()).skip(step as u32 % 2 * 6));
        let mut sums = [[[0.0; 4]; 8]; 2];
        for ahead in 0..steps + 1 {
            cp_async_wait::<0>();
            sync_block();
            if ahead < steps {
                let (first_token, first_feature) = self.corner();
                for half in 0..2 {
                    let below = u64::from(half * SIDE);
                    stage(ahead).skip(half).fill(THREADS, &op.weights, first_feature + below, ahead * TILE / 2);
                    for part in 0..2 {
                        let k = ahead * TILE + u64::from(part * SIDE);
                        stage(ahead).skip(2 + 2 * half + part).fill(THREADS, &op.input, first_token + below, k);
                    }
                }
            }
            cp_async_commit();
            for part in 0..if ahead > 0 { 2 } else { 0 } {
                let (col, own_feature) =
                    (8 * (ahead - 1) + u64::from(4 * part + thread_index() % 4), self.own_feature());
                let of_row = |row: u64| match row < op.indices.rows && col < op.indices.cols {
                    true => op.indices.known(DType::U16).bits(row, col),
                    false => Linear::PADDING_INDICES,
                };
                let indices = [0, 16].map(|row| of_row(own_feature + row) | of_row(own_feature + row + 8) << 16);
                let [weights, tokens] =
                    [warp() / 4, 2 + warp() % 2 * 2 + part].map(|index| stage(ahead - 1).skip(index));
                multiply::<0>(&mut sums, weights, tokens, 32 * part, indices);
                multiply::<1>(&mut sums, weights, tokens, 32 * part + 16, indices);
            }
        }
        let (own_token, own_feature) =
            (self.corner().0 + u64::from(warp() % 2 * SIDE + lane() % 4 * 2), self.own_feature());
        for (i, j, index) in (0..64).map(|index| (index / 32, index / 4 % 8, index % 4)) {
            op.put(
                own_token + (8 * j + index % 2) as u64,
                own_feature + (16 * i + index / 2 * 8) as u64,
                sums[i][j][index],
            );
        }
    }
}

/// Multiplies one half of the K of a panel of tokens with the 16 kept weights from `kept` on.
///
/// # Safety
///
/// The whole warp calls it, on filled panels and with valid 2:4 indices.
#[inline(always)]
unsafe fn multiply<const HALF: u32>(
    sums: &mut [[[f32; 4]; 8]; 2],
    weights: Panel,
    tokens: Panel,
    kept: u32,
    indices: [u32; 2],
) {
    let a = [0, 16].map(|row| weights.a_fragment::<false>(warp() / 2 % 2 * 32 + row, kept));
    for j in 0..4 {
        let [near, far] = [0, 16].map(|k| tokens.b_fragments::<false>(16 * j as u32, 32 * HALF + k));
        for (i, n) in (0..4).map(|index| (index / 2, index % 2)) {
            mma_sparse::<HALF>(
                &mut sums[i][2 * j + n],
                a[i],
                [near[n][0], near[n][1], far[n][0], far[n][1]],
                indices[i],
            );
        }
    }
}
