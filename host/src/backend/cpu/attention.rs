//! Causal attention with a running softmax. A task takes one tile of a head's queries.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use tb_kernels::Matrix;
use tb_kernels::math::{exp, exp_of_normal, ln, tanh};
use tb_kernels::ops::{Attention, AttentionDecode};

use super::Tier;
use super::tile::{self, Extent, SIDE, Scratch, narrow, reduce, widen_row};
use crate::device::rows::row_mut;

/// Queries that go through both products together. Their scores stay near, and few lie beyond the diagonal.
const BAND: usize = 8 * tile::STRIP;

/// # Safety
///
/// That of [`Device::execute`](crate::device::Device::execute).
pub unsafe fn run(tier: Tier, op: &Attention) {
    let (heads, tiles) = (op.heads_in_all_windows(), u64::from(op.window).div_ceil(SIDE as u64));
    tier.for_each(
        heads * tiles,
        u64::MAX,
        #[inline(always)]
        |task| {
            tile::with_scratch(
                #[inline(always)]
                // SAFETY: the caller's contract; tasks have different queries.
                |scratch| unsafe { attend(tier, op, task % heads, (tiles - 1 - task / heads) * SIDE as u64, scratch) },
            );
        },
    );
}

#[inline(always)]
unsafe fn attend(tier: Tier, op: &Attention, head: u64, first_query: u64, scratch: &mut Scratch) {
    let Scratch { tiles: [own_queries, scores, sums, ..], right, second_right, .. } = scratch;
    let [queries, keys, values, out] = op.head(head);
    let (rows, width) = (part(queries, first_query).rows as usize, queries.cols as usize);
    let mut softmaxes = [RunningSoftmax::START; SIDE];
    // SAFETY: every part lies inside its matrix, and only this task touches its rows of `out`.
    unsafe {
        tile::load_left(tier, own_queries, &part(queries, first_query), false);
        let earliest = earliest_keys(first_query, op.sliding_window);
        for first_key in (earliest..=first_query).step_by(SIDE) {
            let count = part(keys, first_key).rows as usize;
            tile::load_right(tier, right, &part(keys, first_key), true);
            tile::load_right(tier, second_right, &part(values, first_key), false);
            for top in (0..rows).step_by(BAND) {
                let rows = BAND.min(rows - top);
                let count = if first_key == first_query { top + rows } else { count };
                let extent = Extent { rows, cols: count, depth: width, accumulate: false };
                tile::multiply(tier, scores, &own_queries[top..], right, extent);
                for (row, scores) in (top..top + rows).zip(&mut *scores) {
                    let seen = seen_keys(first_query + row as u64, op.sliding_window, first_key, count);
                    if !seen.is_empty() {
                        softmaxes[row].absorb(&mut scores[seen.clone()], [op.scale, op.cap], &mut sums[row][..width]);
                    }
                    clear_outside(&mut scores[..count], seen);
                }
                let extent = Extent { rows, cols: width, depth: count, accumulate: first_key > earliest };
                tile::multiply(tier, &mut sums[top..], scores, second_right, extent);
            }
        }
        for (query, (softmax, sums)) in (first_query..).zip(softmaxes.iter().zip(&sums[..rows])) {
            softmax.finish(sums, row_mut(&out, query));
            if op.lse.is_present() {
                op.lse.set(head, query, (softmax.top + ln(softmax.total)) * LOG2_E);
            }
        }
    }
}

/// # Safety
///
/// That of [`Device::execute`](crate::device::Device::execute).
pub unsafe fn decode(tier: Tier, op: &AttentionDecode) {
    const WIDEST: usize = Attention::MAX_HEAD_DIM as usize;
    tier.for_each(
        op.groups(),
        u64::from(op.capacity) * u64::from(op.head_dim),
        #[inline(always)]
        // SAFETY: the caller's contract; tasks have different queries.
        |group| unsafe {
            let ([queries, keys, values, out], width) = (op.group(group), op.head_dim as usize);
            let ([mut query, mut line], mut scores) = ([[0.0; WIDEST]; 2], [0.0; SIDE]);
            let padded = width.next_multiple_of(LANES);
            for row in 0..queries.rows {
                let (mut softmax, mut sums) = (RunningSoftmax::START, [0.0; WIDEST]);
                widen_row(&queries, row, 0, &mut query[..width]);
                for first in (0..keys.rows).step_by(SIDE) {
                    let scores = &mut scores[..part(keys, first).rows as usize];
                    for (key, score) in (first..).zip(scores.iter_mut()) {
                        widen_row(&keys, key, 0, &mut line[..width]);
                        *score = dot(&query[..padded], &line[..padded]);
                    }
                    softmax.absorb(scores, [op.scale, op.cap], &mut sums[..width]);
                    for (key, weight) in (first..).zip(scores.iter()) {
                        widen_row(&values, key, 0, &mut line[..width]);
                        sums[..padded].iter_mut().zip(line).for_each(|(sum, value)| *sum = weight.mul_add(value, *sum));
                    }
                }
                softmax.finish(&sums, row_mut(&out, row));
            }
        },
    );
}

/// One tile's tokens of a head.
#[inline(always)]
pub fn part(head: Matrix, first: u64) -> Matrix {
    head.window(first, 0, (head.rows - first).min(SIDE as u64), head.cols)
}

/// The first token of the earliest tile of keys that a tile of queries reaches.
#[inline(always)]
pub fn earliest_keys(first_query: u64, sliding_window: u32) -> u64 {
    (first_query + 1).saturating_sub(sliding_window.into()) / SIDE as u64 * SIDE as u64
}

/// Which of `count` keys from `first` on a query sees.
#[inline(always)]
pub fn seen_keys(query: u64, sliding_window: u32, first: u64, count: usize) -> Range<usize> {
    within((query + 1).saturating_sub(sliding_window.into())..query + 1, first, count)
}

/// Which of `count` tokens from `first` on lie in a range.
#[inline(always)]
pub fn within(tokens: Range<u64>, first: u64, count: usize) -> Range<usize> {
    let place = |token: u64| (token.saturating_sub(first) as usize).min(count);
    place(tokens.start)..place(tokens.end)
}

#[inline(always)]
pub fn clear_outside(values: &mut [f32], kept: Range<usize>) {
    values[..kept.start].fill(0.0);
    values[kept.end..].fill(0.0);
}

/// Unless the cap is 0. Both are before scaling.
#[inline(always)]
pub fn apply_cap(scores: &mut [f32], cap: f32) {
    if cap != 0.0 {
        for score in scores {
            *score = cap * tanh(*score / cap);
        }
    }
}

/// `exp`, with a floor that keeps slow subnormals out of the next product.
#[inline(always)]
pub fn weight(power: f32) -> f32 {
    exp_of_normal(if power < -60.0 { -60.0 } else { power })
}

/// Dot products keep so many partial results, whatever the tier.
const LANES: usize = 8;

/// Of lengths that [`LANES`] divides.
#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut lanes = [0.0; LANES];
    for (a, b) in a.as_chunks::<LANES>().0.iter().zip(b.as_chunks::<LANES>().0) {
        (0..LANES).for_each(|lane| lanes[lane] = a[lane].mul_add(b[lane], lanes[lane]));
    }
    lanes.iter().sum()
}

#[derive(Clone, Copy)]
struct RunningSoftmax {
    top: f32,
    total: f32,
}

impl RunningSoftmax {
    const START: Self = Self { top: f32::NEG_INFINITY, total: 0.0 };

    /// Turns scores into weights, and shrinks the earlier sums to the same scale.
    #[inline(always)]
    fn absorb(&mut self, scores: &mut [f32], [scale, cap]: [f32; 2], sums: &mut [f32]) {
        apply_cap(scores, cap / scale);
        let top = self.top.max(scale * reduce(scores, f32::NEG_INFINITY, |a, b| if b > a { b } else { a }));
        let shrink = exp(self.top - top);
        for score in scores.iter_mut() {
            *score = weight(score.mul_add(scale, -top));
        }
        sums.iter_mut().for_each(|sum| *sum *= shrink);
        *self = Self { top, total: self.total * shrink + reduce(scores, 0.0, |a, b| a + b) };
    }

    #[inline(always)]
    fn finish(&self, sums: &[f32], out: &mut [u16]) {
        out.iter_mut().zip(sums).for_each(|(out, sum)| *out = narrow(sum / self.total));
    }
}
