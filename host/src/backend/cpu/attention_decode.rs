//! Attention from one new token of each sequence to its KV cache, which is widened in registers as it is read.

use tb_kernels::Matrix;
use tb_kernels::ops::{AttentionDecode, QueryGroup};

use super::array::array_of;
use super::attention::{MAX_HEAD_DIM, OnlineSoftmax};
use super::convert::{widen, widen_row};
use super::tier::Tier;
use super::tile::{PREFETCH_ROWS, prefetch_row};
use crate::device::rows::{row, row_mut};

/// Partial sums in a dot product. The number is the same on every tier, so the order of additions is too.
const LANES: usize = 16;
/// The outputs whose sums stay in registers while the values pass by.
const COLUMNS: usize = 4 * LANES;

/// A task takes the query heads of one GQA group, so that they share its cache, or one head if threads would idle.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn run(tier: Tier, op: &AttentionDecode) {
    let heads_in_group = (op.queries.cols / op.keys.cols.max(1)).clamp(1, AttentionDecode::GROUP);
    let parts = if op.groups() < 2 * rayon::current_num_threads() as u64 { heads_in_group } else { 1 };
    tier.for_each(
        op.groups() * parts,
        u64::from(op.capacity) * u64::from(op.head_dim),
        #[inline(always)]
        // SAFETY: the caller guarantees the contract, and tasks have different queries.
        |task| unsafe {
            let group @ QueryGroup { queries, out, .. } = op.group(task / parts);
            let ([mut query, mut sums], mut scores) = ([[0.0; MAX_HEAD_DIM]; 2], [0.0; AttentionDecode::PAGE as usize]);
            let (query, sums) = (&mut query[..queries.cols as usize], &mut sums[..queries.cols as usize]);
            for head in (task % parts..queries.rows).step_by(parts as usize) {
                let mut softmax = OnlineSoftmax::START;
                widen_row(&queries, head, 0, query);
                sums.fill(0.0);
                let mut position = group.start;
                while position < group.end {
                    let [keys, values] = group.rest_of_page(position);
                    position += keys.rows as u32;
                    let scores = &mut scores[..keys.rows as usize];
                    for (key, score) in (0..).zip(scores.iter_mut()) {
                        prefetch_row(&keys, key + PREFETCH_ROWS);
                        *score = dot(query, row(&keys, key));
                    }
                    (0..PREFETCH_ROWS).for_each(|key| prefetch_row(&values, key));
                    softmax.update(scores, op.scale, op.cap, sums);
                    let [next_keys, _] = group.rest_of_page(position);
                    (0..PREFETCH_ROWS).for_each(|key| prefetch_row(&next_keys, key));
                    let done = add_values::<COLUMNS>(sums, scores, &values, 0);
                    let done = add_values::<LANES>(sums, scores, &values, done);
                    add_values::<1>(sums, scores, &values, done);
                }
                softmax.finish(sums, row_mut(&out, head));
            }
        },
    );
}

/// The dot product of a query with a key in bf16.
#[inline(always)]
fn dot(query: &[f32], key: &[u16]) -> f32 {
    let ((queries, query_rest), (keys, key_rest)) = (query.as_chunks::<LANES>(), key.as_chunks::<LANES>());
    let mut lanes = [0.0; LANES];
    for (query, key) in queries.iter().zip(keys) {
        lanes = array_of(|lane| query[lane].mul_add(widen(key[lane]), lanes[lane]));
    }
    // Without this, the compiler would narrow the vectors of that loop.
    std::hint::black_box(&mut lanes);
    let eight: [f32; 8] = array_of(|lane| lanes[lane] + lanes[lane + 8]);
    let [a, b, c, d] = array_of(|lane| eight[lane] + eight[lane + 4]);
    query_rest.iter().zip(key_rest).fold((a + c) + (b + d), |sum, (query, &key)| query.mul_add(widen(key), sum))
}

/// Adds the weighted rows of `values` to as many whole runs of `WIDTH` sums as follow `left`. Returns where those end.
///
/// # Safety
///
/// `values` is a bf16 matrix in host memory, with a row for each weight and a column for each sum.
#[inline(always)]
unsafe fn add_values<const WIDTH: usize>(sums: &mut [f32], weights: &[f32], values: &Matrix, mut left: usize) -> usize {
    for sums in sums[left..].as_chunks_mut::<WIDTH>().0 {
        let (mut own, part) = (*sums, values.window(0, left as u64, values.rows, WIDTH as u64));
        for (key, weight) in (0..).zip(weights) {
            prefetch_row(&part, key + PREFETCH_ROWS);
            // SAFETY: the caller guarantees this row.
            let value = &unsafe { row::<u16>(&part, key) }[..WIDTH];
            own = array_of(
                #[inline(always)]
                |column| weight.mul_add(widen(value[column]), own[column]),
            );
        }
        (*sums, left) = (own, left + WIDTH);
    }
    left
}
