//! Attention from one new token of each sequence to its KV cache, which is widened in registers as it is read.
#![expect(clippy::needless_range_loop, reason = "a `zip` that is not inlined would send the registers to memory")]

use tb_kernels::Matrix;
use tb_kernels::ops::{AttentionDecode, QueryGroup};

use super::array::array_of;
use super::attention::OnlineSoftmax;
use super::convert::{widen, widen_row};
use super::simd::Vector;
use super::tier::{Instructions, Tier};
use super::tile::prefetch_row;
use crate::device::rows::{row, row_mut};

/// Partial sums in a dot product. The number is the same on every tier, so the order of additions is too.
const LANES: usize = 16;
const MAX_HEAD_DIM: usize = AttentionDecode::MAX_HEAD_DIM as usize;
const PAGE: usize = AttentionDecode::PAGE as usize;
/// The most queries that share each key and value in registers.
const HEADS: u64 = 4;

/// A task takes a few query heads of one GQA group, so that they share its cache, or one head if threads would idle.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn run(tier: Tier, op: &AttentionDecode) {
    // SAFETY: the caller guarantees the contract, and a `Tier` exists only if the CPU has its instructions.
    unsafe {
        match tier.instructions() {
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx512 => in_tasks::<std::arch::x86_64::__m512, 1, 4>(tier, op),
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 => in_tasks::<std::arch::x86_64::__m256, 2, 2>(tier, op),
            #[cfg(target_arch = "aarch64")]
            Instructions::Neon => in_tasks::<std::arch::aarch64::float32x4_t, 4, 4>(tier, op),
            Instructions::Scalar => in_tasks::<f32, 16, 4>(tier, op),
        }
    }
}

/// `PARTS` vectors hold the [`LANES`] of a dot product, and `RUN` vectors of each head's sums stay in registers.
///
/// # Safety
///
/// The contract of [`run`] holds, and the CPU has the instructions of `V`.
unsafe fn in_tasks<V: Vector, const PARTS: usize, const RUN: usize>(tier: Tier, op: &AttentionDecode) {
    let in_group = (op.queries.cols / op.keys.cols.max(1)).clamp(1, AttentionDecode::GROUP);
    let most = if op.groups() * in_group.div_ceil(HEADS) < rayon::current_num_threads() as u64 { 1 } else { HEADS };
    let parts = in_group.div_ceil(most);
    tier.for_each(
        op.groups() * parts,
        u64::from(op.capacity) * u64::from(op.head_dim),
        #[inline(always)]
        // SAFETY: the caller guarantees the contract, and tasks have different queries.
        |task| unsafe {
            let group = op.group(task / parts);
            let [first, end] = [0, 1].map(|next| (task % parts + next) * group.queries.rows / parts);
            match end - first {
                0 => {}
                1 => attend::<V, PARTS, RUN, 1>(op, &group, first),
                2 => attend::<V, PARTS, RUN, 2>(op, &group, first),
                3 => attend::<V, PARTS, RUN, 3>(op, &group, first),
                _ => attend::<V, PARTS, RUN, 4>(op, &group, first),
            }
        },
    );
}

/// Computes the outputs of `COUNT` of a group's queries, a page at a time.
///
/// # Safety
///
/// The group is one of `op`, which is in host memory, and has these queries, whose outputs no other thread uses. The CPU
/// has the instructions of `V`.
#[inline(always)]
unsafe fn attend<V: Vector, const PARTS: usize, const RUN: usize, const COUNT: usize>(
    op: &AttentionDecode,
    group: &QueryGroup,
    first: u64,
) {
    let ([mut queries, mut sums], mut scores) = ([[[0.0; MAX_HEAD_DIM]; COUNT]; 2], [[0.0; PAGE]; COUNT]);
    let (width, mut position, mut softmaxes) = (group.keys.cols as usize, group.start, [OnlineSoftmax::START; COUNT]);
    // SAFETY: the caller guarantees the matrices and the instructions, and each page's rows lie in the cache.
    unsafe {
        for (head, query) in (first..).zip(&mut queries) {
            widen_row(&group.queries, head, 0, &mut query[..width]);
        }
        while position < group.end {
            let [keys, values] = group.rest_of_page(position);
            position += keys.rows as u32;
            // Rows are too short and too far apart for the hardware prefetcher, so each phase fetches for the next.
            let [next_keys, _] = group.rest_of_page(position);
            for key in 0..keys.rows {
                prefetch_row(&values, key);
                let dots = dot_products::<V, PARTS, COUNT>(&queries, row(&keys, key));
                (0..COUNT).for_each(|head| scores[head][key as usize] = dots[head]);
            }
            for head in 0..COUNT {
                let (scores, sums) = (&mut scores[head][..keys.rows as usize], &mut sums[head][..width]);
                softmaxes[head].update(scores, op.scale, op.cap, sums);
            }
            let done = add_values::<V, RUN, COUNT>(&mut sums, &scores, [values, next_keys], 0);
            let done = add_values::<V, 1, COUNT>(&mut sums, &scores, [values, next_keys], done);
            add_values::<f32, 1, COUNT>(&mut sums, &scores, [values, next_keys], done);
        }
        for (head, (softmax, sums)) in (first..).zip(softmaxes.iter().zip(&sums)) {
            softmax.finish(sums, row_mut(&group.out, head));
        }
    }
}

/// The dot products of some queries with a key in bf16.
///
/// # Safety
///
/// The CPU has the instructions of `V`.
#[inline(always)]
unsafe fn dot_products<V: Vector, const PARTS: usize, const COUNT: usize>(
    queries: &[[f32; MAX_HEAD_DIM]; COUNT],
    key: &[u16],
) -> [f32; COUNT] {
    const { assert!(PARTS * V::LANES == LANES, "every tier must add in the same order") };
    let ((chunks, rest), mut dots) = (key[..key.len().min(MAX_HEAD_DIM)].as_chunks::<LANES>(), [0.0; COUNT]);
    // SAFETY: the caller guarantees the instructions.
    unsafe {
        let mut lanes = [[V::splat(0.0); PARTS]; COUNT];
        for (index, chunk) in chunks.iter().enumerate() {
            for part in 0..PARTS {
                let own = V::widen(chunk, part);
                for head in 0..COUNT {
                    lanes[head][part] =
                        lanes[head][part].add_product(V::load(&queries[head], index * PARTS + part), own);
                }
            }
        }
        for head in 0..COUNT {
            let (lanes, mut half) = (&mut lanes[head], PARTS);
            while half > 1 {
                half /= 2;
                for part in 0..half {
                    lanes[part] = lanes[part].add_product(lanes[part + half], V::splat(1.0));
                }
            }
            dots[head] = lanes[0].total();
        }
    }
    for (col, &own) in rest.iter().enumerate() {
        dots = array_of(|head| queries[head][chunks.len() * LANES + col].mul_add(widen(own), dots[head]));
    }
    dots
}

/// Adds the weighted rows of `values` to as many whole runs of sums as follow `left`, and returns where those end. The
/// first run of all prefetches `upcoming`.
///
/// # Safety
///
/// `values` is a bf16 matrix in host memory of at most a page, and the CPU has the instructions of `V`.
#[inline(always)]
unsafe fn add_values<V: Vector, const RUN: usize, const COUNT: usize>(
    sums: &mut [[f32; MAX_HEAD_DIM]; COUNT],
    weights: &[[f32; PAGE]; COUNT],
    [values, upcoming]: [Matrix; 2],
    mut left: usize,
) -> usize {
    let width = RUN * V::LANES;
    while left + width <= values.cols as usize {
        let part = values.window(0, left as u64, values.rows, width as u64);
        // SAFETY: the caller guarantees the instructions and these rows.
        unsafe {
            let mut own = [[V::splat(0.0); RUN]; COUNT];
            for (index, register) in own.as_flattened_mut().iter_mut().enumerate() {
                *register = V::load(&sums[index / RUN][left..], index % RUN);
            }
            for key in 0..PAGE.min(values.rows as usize) {
                if left == 0 && key < upcoming.rows as usize {
                    prefetch_row(&upcoming, key as u64);
                }
                for index in 0..RUN {
                    let value = V::widen(row(&part, key as u64), index);
                    for head in 0..COUNT {
                        own[head][index] = own[head][index].add_product(V::splat(weights[head][key]), value);
                    }
                }
            }
            for (index, register) in own.as_flattened().iter().enumerate() {
                register.store(&mut sums[index / RUN][left..], index % RUN);
            }
        }
        left += width;
    }
    left
}
