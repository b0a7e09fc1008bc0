//! Causal attention with a running softmax. A task takes one tile of a head's queries.

use tb_kernels::math::exp;
use tb_kernels::ops::Attention;

use super::tile::{self, Extent, SIDE, Scratch, narrow};
use super::{Tier, rows};
use crate::backend::host::row_mut;

/// # Safety
///
/// That of [`Device::execute`](crate::device::Device::execute).
pub unsafe fn run(tier: Tier, op: &Attention) {
    let tiles = u64::from(op.window).div_ceil(SIDE as u64);
    tier.for_each(
        op.heads_in_all_windows() * tiles,
        u64::MAX,
        #[inline(always)]
        |task| {
            tile::with_scratch(
                #[inline(always)]
                // SAFETY: the caller's contract; tasks have different queries.
                |scratch| unsafe { attend(tier, op, task / tiles, task % tiles * SIDE as u64, scratch) },
            );
        },
    );
}

#[inline(always)]
unsafe fn attend(tier: Tier, op: &Attention, head: u64, first_query: u64, scratch: &mut Scratch) {
    let Scratch { tiles: [own_queries, scores, sums, _], right } = scratch;
    let [queries, keys, values, out] = op.head(head);
    let part = |matrix: tb_kernels::Matrix, first: u64| {
        matrix.window(first, 0, (matrix.rows - first).min(SIDE as u64), matrix.cols)
    };
    let (rows, width) = (part(queries, first_query).rows as usize, queries.cols as usize);
    let (mut tops, mut totals) = ([f32::NEG_INFINITY; SIDE], [0.0; SIDE]);
    // SAFETY: every part lies inside its matrix, and only this task touches its rows of `out`.
    unsafe {
        tile::load_left(tier, own_queries, &part(queries, first_query), false);
        for first_key in (0..=first_query).step_by(SIDE) {
            let count = part(keys, first_key).rows as usize;
            tile::load_right(tier, right, &part(keys, first_key), true);
            tile::multiply(
                tier,
                scores,
                own_queries,
                right,
                Extent { rows, cols: count, depth: width, accumulate: false },
            );
            for row in 0..rows {
                let (seen, future) = scores[row].split_at_mut(if first_key == first_query { row + 1 } else { count });
                let top = tops[row].max(rows::largest(seen) * op.scale);
                let shrink = exp(tops[row] - top);
                for score in seen.iter_mut() {
                    // The floor keeps slow subnormals out of the next product.
                    let power = score.mul_add(op.scale, -top);
                    *score = exp(if power < -60.0 { -60.0 } else { power });
                }
                future.fill(0.0);
                sums[row][..width].iter_mut().for_each(|sum| *sum *= shrink);
                (tops[row], totals[row]) = (top, totals[row] * shrink + rows::sum(seen, |sum, weight| sum + weight));
            }
            tile::load_right(tier, right, &part(values, first_key), false);
            tile::multiply(
                tier,
                sums,
                scores,
                right,
                Extent { rows, cols: width, depth: count, accumulate: first_key > 0 },
            );
        }
        for row in 0..rows {
            for (out, sum) in row_mut(&out, first_query + row as u64).iter_mut().zip(&sums[row]) {
                *out = narrow(sum / totals[row]);
            }
        }
    }
}
