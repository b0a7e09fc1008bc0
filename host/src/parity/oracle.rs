//! Results in f64, with derived bounds, for the kernels whose order of summation is the hardware's.

use rayon::prelude::*;
use tb_kernels::ops::{Attention, MatMul};

use super::Intervals;
use super::image::{Image, decode, encode};
use crate::types::{DType, Matrix};

/// One f32 addition errs by at most this share of its sum, even if it truncates, as tensor cores do.
const F32_STEP: f64 = f32::EPSILON as f64;
/// Rounding to bf16 errs by at most this share.
const BF16_STEP: f64 = 1.0 / 256.0;

/// What may be stored for a value within `bound` of `exact`. Rounding is monotonic, so it needs no allowance.
fn interval(dtype: DType, exact: f64, bound: f64) -> (f32, f32) {
    let stored = |value: f64| decode(dtype, encode(dtype, value as f32));
    (stored(exact - bound), stored(exact + bound))
}

/// The rows of a matrix, or of its transpose.
fn rows(image: &Image, matrix: Matrix, transpose: bool) -> Vec<Vec<f64>> {
    let (outer, inner) = if transpose { (matrix.cols, matrix.rows) } else { (matrix.rows, matrix.cols) };
    let value = |i, j| f64::from(image.value(matrix, if transpose { (j, i) } else { (i, j) }));
    (0..outer).map(|i| (0..inner).map(|j| value(i, j)).collect()).collect()
}

/// `Σ a b` and `Σ |a b|`.
fn dot<'a>(a: impl IntoIterator<Item = &'a f64>, b: impl IntoIterator<Item = &'a f64>) -> (f64, f64) {
    a.into_iter().zip(b).fold((0.0, 0.0), |(sum, size), (a, b)| (sum + a * b, size + (a * b).abs()))
}

/// Products of bf16 values are exact in f32, so a sum of depth k in any order errs by k + 2 steps of `Σ |a b|` at
/// most, and not at all on small integers.
pub fn matmul(image: &Image, op: MatMul, small_integers: bool) -> Intervals {
    let (a, b) = (rows(image, op.a, op.a_depth_major), rows(image, op.b, op.b_depth_major));
    let share = if small_integers { 0.0 } else { (op.depth() + 2) as f64 * F32_STEP };
    let element = |index: usize| {
        let (row, col) = (index / b.len(), index % b.len());
        let old = if op.update.accumulates() { image.value(op.out, (row as u64, col as u64)).into() } else { 0.0 };
        let (sum, size) = dot(&a[row], &b[col]);
        interval(op.out.dtype, old + sum, share * (f64::abs(old) + size))
    };
    (0..a.len() * b.len()).into_par_iter().map(element).collect()
}

/// A query's softmax weights, and the share by which each may err before it is rounded.
///
/// A score errs by `width + 8` steps of `scale Σ |q k|`, the eight for scaling it and subtracting the largest. That
/// moves a weight's numerator and denominator by the same share each. Summing them, and shrinking the sums as the
/// largest score rises, costs two steps a key.
fn softmax(query: &[f64], keys: &[Vec<f64>], scale: f32) -> (Vec<f64>, f64) {
    let scores: Vec<_> =
        keys.iter().map(|key| dot(query, key)).map(|(sum, size)| [sum, size].map(|x| x * f64::from(scale))).collect();
    let largest = |part: usize| scores.iter().map(|score| score[part]).fold(f64::MIN, f64::max);
    let top = largest(0);
    let total: f64 = scores.iter().map(|[score, _]| (score - top).exp()).sum();
    let share = (2.0 * (query.len() + 8) as f64 * largest(1) + 2.0 * (keys.len() + 8) as f64) * F32_STEP;
    (scores.iter().map(|[score, _]| (score - top).exp() / total).collect(), share)
}

/// Weights are rounded to bf16 before they meet the values, so an output errs by their share of `Σ weight |value|`.
pub fn attention(image: &Image, op: Attention) -> Intervals {
    let (window, width) = (u64::from(op.window), u64::from(op.head_width));
    let mut intervals = vec![(0.0, 0.0); (op.out.rows * op.out.cols) as usize];
    for (top, head) in super::places(Matrix { rows: op.out.rows / window, cols: op.out.cols / width, ..op.out }) {
        let part = |matrix: Matrix, head: u64| matrix.window(top * window, head * width, window, width);
        let key_head = head / (op.queries.cols / op.keys.cols);
        let (keys, values) =
            (rows(image, part(op.keys, key_head), false), rows(image, part(op.values, key_head), true));
        for (row, query) in (0..).zip(rows(image, part(op.queries, head), false)) {
            let (weights, share) = softmax(&query, &keys[..=row as usize], op.scale);
            for (col, values) in (0..).zip(&values) {
                let (sum, size) = dot(&weights, values);
                // Weights below 2^-60 may be flushed or raised.
                let bound = (share + BF16_STEP) * size + 1e-15;
                intervals[((top * window + row) * op.out.cols + head * width + col) as usize] =
                    interval(DType::Bf16, sum, bound);
            }
        }
    }
    intervals
}
