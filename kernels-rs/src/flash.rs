//! What the fused attention kernels share: tiles of scores that never leave registers, and the online softmax.
//!
//! A strip is the 16 rows of a tile that one warp holds. Each lane has a part of two of them, called its halves.

use core::f32::consts::LOG2_E;

use crate::intrinsics::*;
use crate::math::ln;
use crate::matrix::Matrix;
use crate::panel::{self, Panel, store_pair};

/// A warp's 16 x 64 tile, as `mma` holds it: a lane's `[j][2 r + c]` is row `lane / 4 + 8 r`, column
/// `8 j + 2 (lane mod 4) + c`.
pub type Tile = [[f32; 4]; 8];

/// The `index`-th buffer of `PANELS` panels in shared memory. A buffer holds 64 tokens of one head.
#[inline(always)]
pub fn buffer<const PANELS: usize>(index: u32) -> Panel {
    Panel(shared_base()).skip(index * PANELS as u32)
}

/// Starts filling a buffer with a head's tokens from `first_token` on.
///
/// # Safety
///
/// The whole block of `threads` calls it, with a live bf16 `head`. The buffer lies in the block's shared memory, and
/// nothing uses it until the copies have been waited for.
#[inline(always)]
pub unsafe fn fill_buffer<const PANELS: usize>(threads: u32, index: u32, head: &Matrix, first_token: u32) {
    for part in 0..PANELS as u32 {
        buffer::<PANELS>(index).skip(part).fill(threads, head, first_token.into(), (part * panel::SIDE).into());
    }
}

/// Sets to -∞ each score for which `is_masked(column - row)`.
#[inline(always)]
pub fn mask_scores(scores: &mut Tile, is_masked: impl Fn(i32) -> bool) {
    // Otherwise each element's distance would be computed ahead of the loop, and kept in a register.
    let lane = fresh_thread_index() % WARP;
    let own = (lane % 4 * 2) as i32 - (lane / 4) as i32;
    for j in 0..8 {
        for index in 0..4 {
            if is_masked(own + ((8 * j + index % 2) as i32 - (index / 2 * 8) as i32)) {
                scores[j][index] = f32::NEG_INFINITY;
            }
        }
    }
}

/// Sets to -∞ the scores from a column on.
#[inline(always)]
pub fn mask_columns_from(scores: &mut Tile, first: u32) {
    for index in 0..32 {
        if lane() % 4 * 2 + (index / 4 * 8 + index % 2) as u32 >= first {
            scores[index / 4][index % 4] = f32::NEG_INFINITY;
        }
    }
}

/// Visits the two indices of each of a lane's elements of a [`Tile`].
#[inline(always)]
pub fn for_elements(mut visit: impl FnMut(usize, usize)) {
    (0..32).for_each(|index| visit(index / 4, index % 4));
}

/// Makes each score [`soft_capped`].
#[inline(always)]
pub fn cap_scores(scores: &mut Tile, cap: f32) {
    for_elements(|j, i| scores[j][i] = soft_capped(scores[j][i], cap));
}

/// The dot products of two buffers' rows, for the lane's two rows of the strip from `own_row` on.
///
/// # Safety
///
/// The whole warp calls it, on filled buffers.
#[inline(always)]
pub unsafe fn row_dots<const PANELS: usize>(buffers: [Panel; 2], own_row: u32) -> [f32; 2] {
    let mut sums = [0.0; 2];
    for slice in 0..4 * PANELS as u32 {
        let [a, b] = buffers.map(|buffer| buffer.skip(slice / 4).a_fragment::<false>(own_row, slice % 4 * 16));
        for index in 0..8 {
            let value = |pairs: [u32; 4]| f32::from_bits(pairs[index / 2] >> (index % 2 * 16) << 16);
            sums[index / 2 % 2] = fma(value(a), value(b), sums[index / 2 % 2]);
        }
    }
    sums.map(|sum| reduce_quad(sum, |a, b| a + b))
}

/// Stores a strip from `first_row` on, with a factor for each of the lane's two rows.
///
/// # Safety
///
/// `out` is a live matrix of bf16 or f32.
#[inline(always)]
pub unsafe fn store_strip<const PANELS: usize>(out: &Matrix, first_row: u32, sums: &[Tile; PANELS], factors: [f32; 2]) {
    for half in 0..2 {
        let row = u64::from(first_row + lane() / 4) + 8 * half as u64;
        for j in 0..8 * PANELS {
            let pair = [0, 1].map(|c| sums[j / 8][j % 8][2 * half + c] * factors[half]);
            store_pair(out, row, u64::from(lane() % 4 * 2) + 8 * j as u64, pair, false);
        }
    }
}

/// Stores a value for each of the lane's two rows of a strip, into one row of f32.
///
/// # Safety
///
/// `out` is absent, or a live f32 matrix that has this row.
#[inline(always)]
pub unsafe fn store_by_row(out: &Matrix, row: u32, first_col: u32, values: [f32; 2]) {
    for half in 0..2 {
        let col = u64::from(first_col + lane() / 4) + 8 * half as u64;
        if lane().is_multiple_of(4) && col < out.cols {
            out.known(crate::DType::F32).set(row.into(), col, values[half]);
        }
    }
}

/// Reduces the values of the four lanes that share a row.
///
/// # Safety
///
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn reduce_quad(value: f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let value = join(value, shuffle_xor(value, 1));
    join(value, shuffle_xor(value, 2))
}

/// The state of the online softmax of a lane's two rows.
#[derive(Clone, Copy)]
pub struct OnlineSoftmax {
    /// Turns a score into a power of two.
    scale: f32,
    /// The largest scaled score. It is finite, so that a tile that is all masked has weights of 0 and not NaN.
    row_max: [f32; 2],
    /// This lane's part of the sum of weights.
    row_sum: [f32; 2],
}

impl OnlineSoftmax {
    #[inline(always)]
    pub fn new(scale: f32) -> Self {
        Self { scale: scale * LOG2_E, row_max: [f32::MIN; 2], row_sum: [0.0; 2] }
    }

    /// The reciprocal of each row's sum of weights, and the base-2 logarithm of its sum of `exp(score)`.
    ///
    /// # Safety
    ///
    /// The whole warp calls it.
    #[inline(always)]
    pub unsafe fn finish(&self) -> ([f32; 2], [f32; 2]) {
        let row_sum = self.row_sum.map(|total| reduce_quad(total, |a, b| a + b));
        (row_sum.map(f32::recip), [0, 1].map(|half| fma(ln(row_sum[half]), LOG2_E, self.row_max[half])))
    }

    /// Turns scores into weights, and rescales the earlier sums to the new maximum.
    ///
    /// # Safety
    ///
    /// The whole warp calls it.
    #[inline(always)]
    pub unsafe fn update<const PANELS: usize>(&mut self, scores: &mut Tile, sums: &mut [Tile; PANELS]) {
        for half in 0..2 {
            rescale(sums, half, self.exponentiate(core::array::from_mut(scores), half));
        }
    }

    /// Turns the scores of one of the lane's two rows into weights, and gives the factor for its earlier sums.
    ///
    /// # Safety
    ///
    /// The whole warp calls it.
    #[inline(always)]
    pub unsafe fn exponentiate<const TILES: usize>(&mut self, scores: &mut [Tile; TILES], half: usize) -> f32 {
        let own_max = (0..16 * TILES).fold(f32::NEG_INFINITY, |max, i| max.max(*of_row(scores, half, i)));
        let max = self.row_max[half].max(reduce_quad(own_max, f32::max) * self.scale);
        let factor = fast_exp2(self.row_max[half] - max);
        self.row_max[half] = max;
        self.row_sum[half] *= factor;
        for i in 0..16 * TILES {
            let score = of_row(scores, half, i);
            *score = fast_exp2(fma(*score, self.scale, -max));
            self.row_sum[half] += *score;
        }
        factor
    }
}

/// Multiplies one of a lane's two rows.
#[inline(always)]
pub fn rescale<const PANELS: usize>(sums: &mut [Tile; PANELS], half: usize, factor: f32) {
    (0..16 * PANELS).for_each(|i| *of_row(sums, half, i) *= factor);
}

#[inline(always)]
fn of_row<const TILES: usize>(tiles: &mut [Tile; TILES], half: usize, index: usize) -> &mut f32 {
    &mut tiles[index / 16][index / 2 % 8][2 * half + index % 2]
}

/// A score with a soft cap, both before scaling.
#[inline(always)]
pub fn soft_capped(score: f32, cap: f32) -> f32 {
    cap * (1.0 - 2.0 * fast_reciprocal(fast_exp2(score * (2.0 * LOG2_E / cap)) + 1.0))
}
