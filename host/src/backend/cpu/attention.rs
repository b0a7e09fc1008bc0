//! Causal attention with an online softmax, as in FlashAttention. A task takes one tile of a head's queries.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use tb_kernels::Matrix;
use tb_kernels::math::{exp, exp_of_normal, ln, tanh};
use tb_kernels::ops::Attention;

use super::convert::narrow;
use super::microkernel::{self, Extent};
use super::reduce::reduce;
use super::tier::Tier;
use super::tile::{self, ROWS, SIDE, Scratch};
use crate::device::rows::row_mut;

const _: () = assert!(Attention::MAX_HEAD_DIM as usize <= 2 * SIDE, "a head is at most two slices");

/// Queries that go through both GEMMs together. Their scores stay in cache, and few of them lie above the diagonal.
const BAND: usize = 8 * tile::MR;
const _: () = assert!(BAND.is_multiple_of(tile::MR), "a partial strip would overwrite the next band's sums");
const _: () = assert!(SIDE.next_multiple_of(BAND) <= ROWS, "the last band must fit a tile");

/// Computes attention over whole windows, as in prefill.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn run(tier: Tier, op: &Attention) {
    let (heads, tiles) = (op.heads_in_all_windows(), u64::from(op.window).div_ceil(SIDE as u64));
    tier.for_each(
        heads * tiles,
        u64::MAX,
        #[inline(always)]
        |task| {
            tile::with_scratch(
                #[inline(always)]
                |scratch| {
                    for channel in slices(op.head_dim) {
                        let first_query = (tiles - 1 - task / heads) * SIDE as u64;
                        // SAFETY: the caller guarantees the contract, and tasks have different queries.
                        unsafe { attend(tier, op, task % heads, first_query, channel, scratch) };
                    }
                },
            );
        },
    );
}

/// Computes the outputs of one head's tile of queries from `first_query` on, in the slice from `channel` on.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument. The
/// head and the query exist, and no other thread uses this tile's outputs.
#[inline(always)]
unsafe fn attend(tier: Tier, op: &Attention, head: u64, first_query: u64, channel: u64, scratch: &mut Scratch) {
    let Scratch {
        tiles: [query_tile, scores, sums, later_queries, later_scores, _],
        b: packed_keys,
        second_b: packed_values,
        ..
    } = scratch;
    let [queries, keys, values, out] = op.head(head);
    let (queries, [values, out]) = (token_tile(queries, first_query), [values, out].map(|all| slice(all, channel)));
    let (rows, width, is_wide) = (queries.rows as usize, out.cols as usize, queries.cols > SIDE as u64);
    let mut softmaxes = [OnlineSoftmax::START; SIDE];
    // SAFETY: every tile lies inside its matrix, and only this task touches its rows of `out`.
    unsafe {
        tile::pack_a(tier, query_tile, &slice(queries, 0), false);
        if is_wide {
            tile::pack_a(tier, later_queries, &slice(queries, SIDE as u64), false);
        }
        let first_position = u64::from(op.past) + first_query;
        let earliest = earliest_keys(first_position, op.sliding_window);
        for first_key in (earliest..first_position + rows as u64).step_by(SIDE) {
            let count = token_tile(keys, first_key).rows as usize;
            if is_wide {
                tile::pack_b(tier, packed_keys, &slice(token_tile(keys, first_key), SIDE as u64), true);
                let extent = Extent { rows, cols: count, depth: keys.cols as usize - SIDE, accumulate: false };
                microkernel::multiply(tier, later_scores, later_queries, packed_keys, extent);
            }
            tile::pack_b(tier, packed_keys, &slice(token_tile(keys, first_key), 0), true);
            tile::pack_b(tier, packed_values, &token_tile(values, first_key), false);
            for top in (0..rows).step_by(BAND) {
                let rows = BAND.min(rows - top);
                let count = within(0..first_position + (top + rows) as u64, first_key, count).end;
                if count == 0 {
                    continue;
                }
                if is_wide {
                    scores[..rows].copy_from_slice(&later_scores[top..top + rows]);
                }
                let extent = Extent { rows, cols: count, depth: SIDE.min(keys.cols as usize), accumulate: is_wide };
                microkernel::multiply(tier, scores, &query_tile[top..], packed_keys, extent);
                for (row, scores) in (top..top + rows).zip(&mut *scores) {
                    let visible = visible_keys(first_position + row as u64, op.sliding_window, first_key, count);
                    if !visible.is_empty() {
                        softmaxes[row].update(&mut scores[visible.clone()], op.scale, op.cap, &mut sums[row][..width]);
                    }
                    clear_outside(&mut scores[..count], visible);
                }
                let extent = Extent { rows, cols: width, depth: count, accumulate: first_key > earliest };
                microkernel::multiply(tier, &mut sums[top..], scores, packed_values, extent);
            }
        }
        for (query, (softmax, sums)) in (first_query..).zip(softmaxes.iter().zip(&sums[..rows])) {
            softmax.finish(sums, row_mut(&out, query));
            if op.lse.is_present() {
                op.lse.set(head, query, (softmax.max + ln(softmax.total)) * LOG2_E);
            }
        }
    }
}

/// The rows of a head from token `first` on, as many as fit a tile.
#[inline(always)]
pub fn token_tile(head: Matrix, first: u64) -> Matrix {
    head.window(first, 0, (head.rows - first).min(SIDE as u64), head.cols)
}

/// The first channel of each slice of a head. A slice is as wide as a tile.
#[inline(always)]
pub fn slices(head_dim: u32) -> impl Iterator<Item = u64> {
    (0..u64::from(head_dim)).step_by(SIDE)
}

/// The slice of a head from `channel` on.
#[inline(always)]
pub fn slice(head: Matrix, channel: u64) -> Matrix {
    head.window(0, channel, head.rows, (head.cols - channel).min(SIDE as u64))
}

/// The first token of the earliest tile of keys that a tile of queries reaches.
#[inline(always)]
pub fn earliest_keys(first_query: u64, sliding_window: u32) -> u64 {
    (first_query + 1).saturating_sub(sliding_window.into()) / SIDE as u64 * SIDE as u64
}

/// Which of `count` keys from `first` on a query sees.
#[inline(always)]
pub fn visible_keys(query: u64, sliding_window: u32, first: u64, count: usize) -> Range<usize> {
    within((query + 1).saturating_sub(sliding_window.into())..query + 1, first, count)
}

/// Which of `count` tokens from `first` on lie in a range.
#[inline(always)]
pub fn within(tokens: Range<u64>, first: u64, count: usize) -> Range<usize> {
    let place = |token: u64| (token.saturating_sub(first) as usize).min(count);
    place(tokens.start)..place(tokens.end)
}

/// Zeroes the values that the causal mask or the sliding window hides.
#[inline(always)]
pub fn clear_outside(values: &mut [f32], kept: Range<usize>) {
    values[..kept.start].fill(0.0);
    values[kept.end..].fill(0.0);
}

/// Soft-caps scores, unless `cap` is 0. The scores and the cap are both from before the softmax scale.
#[inline(always)]
pub fn soft_cap(scores: &mut [f32], cap: f32) {
    if cap != 0.0 {
        for score in scores {
            *score = cap * tanh(*score / cap);
        }
    }
}

/// `exp`, with a floor that keeps slow subnormals out of the next GEMM.
#[inline(always)]
pub fn softmax_exp(power: f32) -> f32 {
    exp_of_normal(if power < -60.0 { -60.0 } else { power })
}

/// One query's largest score so far, and its sum of `exp(score - max)`.
#[derive(Clone, Copy)]
pub struct OnlineSoftmax {
    max: f32,
    total: f32,
}

impl OnlineSoftmax {
    pub const START: Self = Self { max: f32::NEG_INFINITY, total: 0.0 };

    /// Turns scores into unnormalized probabilities, and rescales the earlier sums to the new maximum.
    #[inline(always)]
    pub fn update(&mut self, scores: &mut [f32], scale: f32, cap: f32, sums: &mut [f32]) {
        soft_cap(scores, cap / scale);
        let max = self.max.max(scale * reduce(scores, f32::NEG_INFINITY, |a, b| if b > a { b } else { a }));
        let rescale = exp(self.max - max);
        for score in scores.iter_mut() {
            *score = softmax_exp(score.mul_add(scale, -max));
        }
        sums.iter_mut().for_each(|sum| *sum *= rescale);
        *self = Self { max, total: self.total * rescale + reduce(scores, 0.0, |a, b| a + b) };
    }

    #[inline(always)]
    pub fn finish(&self, sums: &[f32], out: &mut [u16]) {
        out.iter_mut().zip(sums).for_each(|(out, sum)| *out = narrow(sum / self.total));
    }
}
