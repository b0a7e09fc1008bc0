//! What the fused attention kernels share: tiles of scores that never leave registers.

use core::f32::consts::LOG2_E;

use crate::intrinsics::*;
use crate::math::ln;
use crate::matrix::Matrix;
use crate::panel::{self, Panel, store_pair};

/// A warp's 16 x 64 tile, as `mma` holds it: a lane's `[j][2 r + c]` is row `lane / 4 + 8 r`, column
/// `8 j + 2 (lane mod 4) + c`.
pub type Tile = [[f32; 4]; 8];

/// The `index`-th run of `PANELS` panels in shared memory. A run holds 64 tokens of one head.
#[inline(always)]
pub unsafe fn run<const PANELS: usize>(index: u32) -> Panel {
    Panel(shared_base()).skip(index * PANELS as u32)
}

/// Starts filling a run with a head's tokens from `first_token` on.
#[inline(always)]
pub unsafe fn fill<const PANELS: usize>(threads: u32, index: u32, head: &Matrix, first_token: u32) {
    for part in 0..PANELS as u32 {
        run::<PANELS>(index).skip(part).fill(threads, head, first_token.into(), (part * panel::SIDE).into());
    }
}

/// A block's head, and the rank of its tile among that head's.
///
/// Heads go in bands that L2 holds, and in each band rank 0 goes first: give it the longest work.
#[inline(always)]
pub fn head_and_rank(block: u32, heads: u32, tiles: u32) -> (u32, u32) {
    const BAND: u32 = 24;
    let first = block / (BAND * tiles).max(1) * BAND;
    let (count, index) = ((heads - first).clamp(1, BAND), block - first * tiles);
    (first + index % count, index / count)
}

/// Sets to -∞ each score for which `is_hidden(column - row)`.
#[inline(always)]
pub unsafe fn hide(scores: &mut Tile, is_hidden: impl Fn(i32) -> bool) {
    let own = (lane() % 4 * 2) as i32 - (lane() / 4) as i32;
    for j in 0..8 {
        for index in 0..4 {
            if is_hidden(own + ((8 * j + index % 2) as i32 - (index / 2 * 8) as i32)) {
                scores[j][index] = f32::NEG_INFINITY;
            }
        }
    }
}

/// Stores a strip from `first_row` on, with a factor for each of the lane's two rows.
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
#[inline(always)]
pub unsafe fn store_by_row(out: &Matrix, row: u32, first_col: u32, values: [f32; 2]) {
    for half in 0..2 {
        let col = u64::from(first_col + lane() / 4) + 8 * half as u64;
        if lane().is_multiple_of(4) && col < out.cols {
            out.known(crate::DType::F32).set(row.into(), col, values[half]);
        }
    }
}

/// Joins the values of the four lanes that share a row.
#[inline(always)]
pub unsafe fn across_row(value: f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let value = join(value, shuffle_xor(value, 1));
    join(value, shuffle_xor(value, 2))
}

/// The softmax so far of a lane's two rows.
#[derive(Clone, Copy)]
pub struct RunningSoftmax {
    /// Turns a score into a power of two.
    scale: f32,
    /// The largest scaled score.
    tops: [f32; 2],
    /// This lane's part of the sum of weights.
    totals: [f32; 2],
}

impl RunningSoftmax {
    #[inline(always)]
    pub fn new(scale: f32) -> Self {
        Self { scale: scale * LOG2_E, tops: [f32::NEG_INFINITY; 2], totals: [0.0; 2] }
    }

    /// The reciprocal of each row's sum of weights, and the base-2 logarithm of its sum of `exp(score)`.
    #[inline(always)]
    pub unsafe fn finish(&self) -> ([f32; 2], [f32; 2]) {
        let totals = self.totals.map(|total| across_row(total, |a, b| a + b));
        (totals.map(f32::recip), [0, 1].map(|half| fma(ln(totals[half]), LOG2_E, self.tops[half])))
    }

    /// Turns scores into weights, and shrinks the earlier sums to the same scale.
    #[inline(always)]
    pub unsafe fn absorb<const PANELS: usize>(&mut self, scores: &mut Tile, sums: &mut [Tile; PANELS]) {
        for half in 0..2 {
            shrink(sums, half, self.weigh(core::array::from_mut(scores), half));
        }
    }

    /// The first step of that for one of the two rows, which gives the factor for its earlier sums.
    #[inline(always)]
    pub unsafe fn weigh<const TILES: usize>(&mut self, scores: &mut [Tile; TILES], half: usize) -> f32 {
        let own_top = (0..16 * TILES).fold(f32::NEG_INFINITY, |top, i| top.max(*of_row(scores, half, i)));
        let top = self.tops[half].max(across_row(own_top, f32::max) * self.scale);
        let factor = fast_exp2(self.tops[half] - top);
        self.tops[half] = top;
        self.totals[half] *= factor;
        for i in 0..16 * TILES {
            let score = of_row(scores, half, i);
            *score = fast_exp2(fma(*score, self.scale, -top));
            self.totals[half] += *score;
        }
        factor
    }
}

/// Multiplies one of a lane's two rows.
#[inline(always)]
pub fn shrink<const PANELS: usize>(sums: &mut [Tile; PANELS], half: usize, factor: f32) {
    (0..16 * PANELS).for_each(|i| *of_row(sums, half, i) *= factor);
}

#[inline(always)]
fn of_row<const TILES: usize>(tiles: &mut [Tile; TILES], half: usize, index: usize) -> &mut f32 {
    &mut tiles[index / 16][index / 2 % 8][2 * half + index % 2]
}

/// A score with a soft cap, both before scaling.
#[inline(always)]
pub fn capped(score: f32, cap: f32) -> f32 {
    cap * (1.0 - 2.0 * fast_reciprocal(fast_exp2(score * (2.0 * LOG2_E / cap)) + 1.0))
}
