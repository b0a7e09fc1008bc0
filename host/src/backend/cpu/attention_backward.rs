//! The backward pass of attention, in two phases as on the GPU. First a task owns a tile of queries and loops over the
//! keys, for dQ. Then a task owns a tile of keys and loops over the queries, for dK and dV. So no sum crosses threads.

use std::f32::consts::LN_2;

use tb_kernels::ops::AttentionBackward;

use super::attention::{
    clear_outside, earliest_keys, slice, slices, soft_cap, softmax_exp, token_tile, visible_keys, within,
};
use super::convert::{narrow, widen};
use super::microkernel::{self, Extent};
use super::tier::Tier;
use super::tile::{self, SIDE, Scratch};
use crate::device::rows::{row, row_mut};

/// Computes the gradients of the queries, the keys and the values.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn run(tier: Tier, op: &AttentionBackward) {
    let (tiles, heads) = (u64::from(op.window).div_ceil(SIDE as u64), op.forward().heads_in_all_windows());
    for (for_keys, sharing) in [(false, 1), (true, u64::from(op.gqa_ratio()))] {
        tier.for_each(
            heads / sharing * tiles,
            u64::MAX,
            #[inline(always)]
            |task| {
                let (first_head, first) = (task / tiles * sharing, task % tiles * SIDE as u64);
                tile::with_scratch(
                    #[inline(always)]
                    |scratch| {
                        for channel in slices(op.head_dim) {
                            let heads = first_head..first_head + sharing;
                            // SAFETY: the caller guarantees the contract, tasks own different tokens, and the first phase
                            // completes the deltas before the second starts.
                            unsafe { compute_tile(tier, op, for_keys, heads, [first, channel], scratch) };
                        }
                    },
                );
            },
        );
    }
}

/// Computes the gradients of the tile of tokens from `first` on, in the slice from `channel` on, over the query heads
/// that reach them.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument. The
/// heads and the token exist, and no other thread uses this tile's gradients. If `for_keys`, all of `op.deltas` has
/// been computed.
#[inline(always)]
unsafe fn compute_tile(
    tier: Tier,
    op: &AttentionBackward,
    for_keys: bool,
    heads: std::ops::Range<u64>,
    [first, channel]: [u64; 2],
    scratch: &mut Scratch,
) {
    let Scratch { tiles: [own_qk, own_dov, probabilities, d_scores, d_qk, d_v], b, .. } = scratch;
    // Each side has one operand of `S = Q Kᵀ` and one of `dP = dO Vᵀ`: Q and dO for the queries, K and V for the keys.
    let side = |head: u64, keys: bool| {
        let (forward, backward) = (op.forward().head(head), op.gradients_of_head(head));
        if keys { [forward[1], forward[2]] } else { [forward[0], backward[3]] }
    };
    let own = side(heads.start, for_keys).map(|matrix| token_tile(matrix, first));
    let (rows, is_wide) = (own[0].rows as usize, op.head_dim as usize > SIDE);
    // SAFETY: every tile lies inside its matrix, and only this task writes to its own tokens.
    unsafe {
        tile::pack_a(tier, own_qk, &slice(own[0], 0), false);
        tile::pack_a(tier, own_dov, &slice(own[1], 0), false);
        if !for_keys {
            let out = op.forward().head(heads.start)[3];
            for (index, query) in (0..own[1].rows).zip(first..) {
                let pairs = row::<u16>(&own[1], index).iter().zip(row::<u16>(&out, query));
                op.deltas.set(heads.start, query, pairs.map(|(&a, &b)| widen(a) * widen(b)).sum());
            }
        }
        let (mut accumulate, sliding_window, scale_over_cap) =
            (false, u64::from(op.sliding_window), if op.cap == 0.0 { 0.0 } else { op.scale / op.cap });
        let others = match for_keys {
            true => first..(first + rows as u64 - 1 + sliding_window).min(op.window.into()),
            false => earliest_keys(first, op.sliding_window)..first + 1,
        };
        for head in heads.clone() {
            for other_first in others.clone().step_by(SIDE) {
                let other = side(head, !for_keys).map(|matrix| token_tile(matrix, other_first));
                let count = other[0].rows as usize;
                for (sums, packed, side) in [(&mut *probabilities, &mut *own_qk, 0), (&mut *d_scores, &mut *own_dov, 1)]
                {
                    for channel in slices(op.head_dim) {
                        let [own, other] = [own[side], other[side]].map(|all| slice(all, channel));
                        if is_wide {
                            tile::pack_a(tier, packed, &own, false);
                        }
                        tile::pack_b(tier, b, &other, true);
                        let extent = Extent { rows, cols: count, depth: own.cols as usize, accumulate: channel > 0 };
                        microkernel::multiply(tier, sums, packed, b, extent);
                    }
                }
                let (first_query, queries) = if for_keys { (other_first, count) } else { (first, rows) };
                let [lse, deltas] =
                    [op.lse, op.deltas].map(|all| row::<f32>(&all.window(head, first_query, 1, queries as u64), 0));
                for index in 0..rows {
                    let (probabilities, d_scores) = (&mut probabilities[index][..count], &mut d_scores[index][..count]);
                    soft_cap(probabilities, op.cap / op.scale);
                    let statistics =
                        if for_keys { [lse, deltas] } else { [&[lse[index]; SIDE][..], &[deltas[index]; SIDE]] };
                    for (((p, d_score), lse), delta) in
                        probabilities.iter_mut().zip(d_scores.iter_mut()).zip(statistics[0]).zip(statistics[1])
                    {
                        let cap_slope = (-*p * scale_over_cap).mul_add(*p * scale_over_cap, 1.0);
                        *p = softmax_exp(p.mul_add(op.scale, -lse * LN_2));
                        *d_score = *p * (*d_score - delta) * op.scale * cap_slope;
                    }
                    let token = first + index as u64;
                    let visible = match for_keys {
                        true => within(token..token + sliding_window, other_first, count),
                        false => visible_keys(token, op.sliding_window, other_first, count),
                    };
                    clear_outside(probabilities, visible.clone());
                    clear_outside(d_scores, visible);
                }
                let products = [(&mut *d_qk, &*d_scores, other[0]), (&mut *d_v, &*probabilities, other[1])];
                for (sums, left, other) in products.into_iter().take(1 + usize::from(for_keys)) {
                    let other = slice(other, channel);
                    tile::pack_b(tier, b, &other, false);
                    microkernel::multiply(
                        tier,
                        sums,
                        left,
                        b,
                        Extent { rows, cols: other.cols as usize, depth: count, accumulate },
                    );
                }
                accumulate = true;
            }
        }
        let [d_queries, d_keys, d_values, _] = op.gradients_of_head(heads.start);
        let results = [(if for_keys { d_keys } else { d_queries }, d_qk), (d_values, d_v)];
        for (out, sums) in results.into_iter().take(1 + usize::from(for_keys)) {
            for (token, sums) in (first..).zip(&sums[..rows]) {
                row_mut(&slice(out, channel), token).iter_mut().zip(sums).for_each(|(out, &sum)| *out = narrow(sum));
            }
        }
    }
}
