//! The gradients of attention, split as on the GPU: a task owns a tile of queries or of keys, and the other side
//! passes.

use std::f32::consts::LN_2;

use tb_kernels::ops::AttentionBackward;

use super::Tier;
use super::attention::{apply_cap, clear_outside, earliest_keys, part, seen_keys, weight, within};
use super::tile::{self, Extent, SIDE, Scratch, narrow};
use crate::device::rows::{row, row_mut};

/// # Safety
///
/// That of [`Device::execute`](crate::device::Device::execute).
pub unsafe fn run(tier: Tier, op: &AttentionBackward) {
    let (tiles, heads) = (u64::from(op.window).div_ceil(SIDE as u64), op.forward().heads_in_all_windows());
    for (for_keys, sharing) in [(false, 1), (true, u64::from(op.sharing()))] {
        tier.for_each(
            heads / sharing * tiles,
            u64::MAX,
            #[inline(always)]
            |task| {
                let (first_head, first) = (task / tiles * sharing, task % tiles * SIDE as u64);
                tile::with_scratch(
                    #[inline(always)]
                    // SAFETY: the caller's contract; tasks own different tokens, and the deltas are complete before
                    // any key's task starts.
                    |scratch| unsafe { gather(tier, op, for_keys, first_head..first_head + sharing, first, scratch) },
                );
            },
        );
    }
}

/// Computes the gradients of the tile of tokens from `first` on, over the query heads that reach them.
#[inline(always)]
unsafe fn gather(
    tier: Tier,
    op: &AttentionBackward,
    for_keys: bool,
    heads: std::ops::Range<u64>,
    first: u64,
    scratch: &mut Scratch,
) {
    let Scratch { tiles: [own_scoring, own_weighting, weights, slopes, scoring_sums, value_sums], right, .. } = scratch;
    // For a side: what makes scores with the other, and what makes the weights' gradients.
    let side = |head: u64, keys: bool| {
        let (forward, backward) = (op.forward().head(head), op.gradients_of_head(head));
        if keys { [forward[1], forward[2]] } else { [forward[0], backward[3]] }
    };
    let own = side(heads.start, for_keys).map(|matrix| part(matrix, first));
    let (rows, width) = (own[0].rows as usize, op.head_dim as usize);
    // SAFETY: every part lies inside its matrix, and only this task writes to its own tokens.
    unsafe {
        tile::load_left(tier, own_scoring, &own[0], false);
        tile::load_left(tier, own_weighting, &own[1], false);
        if !for_keys {
            tile::load_left(tier, weights, &part(op.forward().head(heads.start)[3], first), false);
            for (query, (d_out, out)) in (first..).zip(own_weighting.iter().zip(&weights[..rows])) {
                op.deltas.set(heads.start, query, d_out.iter().zip(&out[..width]).map(|(a, b)| a * b).sum());
            }
        }
        let (mut accumulate, sliding_window, share) =
            (false, u64::from(op.sliding_window), if op.cap == 0.0 { 0.0 } else { op.scale / op.cap });
        let others = match for_keys {
            true => first..(first + rows as u64 - 1 + sliding_window).min(op.window.into()),
            false => earliest_keys(first, op.sliding_window)..first + 1,
        };
        for head in heads.clone() {
            for other_first in others.clone().step_by(SIDE) {
                let other = side(head, !for_keys).map(|matrix| part(matrix, other_first));
                let count = other[0].rows as usize;
                for (sums, own, other) in
                    [(&mut *weights, &*own_scoring, other[0]), (&mut *slopes, &*own_weighting, other[1])]
                {
                    tile::load_right(tier, right, &other, true);
                    tile::multiply(
                        tier,
                        sums,
                        own,
                        right,
                        Extent { rows, cols: count, depth: width, accumulate: false },
                    );
                }
                let (first_query, queries) = if for_keys { (other_first, count) } else { (first, rows) };
                let [lse, deltas] =
                    [op.lse, op.deltas].map(|all| row::<f32>(&all.window(head, first_query, 1, queries as u64), 0));
                for index in 0..rows {
                    let (weights, slopes) = (&mut weights[index][..count], &mut slopes[index][..count]);
                    apply_cap(weights, op.cap / op.scale);
                    let statistics =
                        if for_keys { [lse, deltas] } else { [&[lse[index]; SIDE][..], &[deltas[index]; SIDE]] };
                    for (((p, slope), log_total), delta) in
                        weights.iter_mut().zip(slopes.iter_mut()).zip(statistics[0]).zip(statistics[1])
                    {
                        let steepness = (-*p * share).mul_add(*p * share, 1.0);
                        *p = weight(p.mul_add(op.scale, -log_total * LN_2));
                        *slope = *p * (*slope - delta) * op.scale * steepness;
                    }
                    let token = first + index as u64;
                    let seen = match for_keys {
                        true => within(token..token + sliding_window, other_first, count),
                        false => seen_keys(token, op.sliding_window, other_first, count),
                    };
                    clear_outside(weights, seen.clone());
                    clear_outside(slopes, seen);
                }
                let products = [(&mut *scoring_sums, &*slopes, other[0]), (&mut *value_sums, &*weights, other[1])];
                for (sums, left, other) in products.into_iter().take(1 + usize::from(for_keys)) {
                    tile::load_right(tier, right, &other, false);
                    tile::multiply(tier, sums, left, right, Extent { rows, cols: width, depth: count, accumulate });
                }
                accumulate = true;
            }
        }
        let [d_queries, d_keys, d_values, _] = op.gradients_of_head(heads.start);
        let results = [(if for_keys { d_keys } else { d_queries }, scoring_sums), (d_values, value_sums)];
        for (out, sums) in results.into_iter().take(1 + usize::from(for_keys)) {
            for (token, sums) in (first..).zip(&sums[..rows]) {
                row_mut(&out, token).iter_mut().zip(sums).for_each(|(out, &sum)| *out = narrow(sum));
            }
        }
    }
}
