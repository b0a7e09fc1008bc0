//! Results in f64, with derived bounds, for the kernels whose order of summation is the hardware's.

use std::f64::consts::{LN_2, LOG2_E};

use rayon::prelude::*;
use tb_kernels::Levels;
use tb_kernels::ops::{
    Attention, AttentionBackward, AttentionDecode, Fp8Linear, Gemm, GroupedLinear, Linear, QuantizedLinear,
};

use super::image::{Image, decode, encode, places};
use crate::device::{Op, layers_of_runs, packed_level};
use crate::types::{DType, Matrix};

/// The bounds of each element of an output, row by row.
pub type Intervals = Vec<(f32, f32)>;

/// The intervals of the outputs that need not equal the reference's, by the name of their argument.
pub type Tolerances = Vec<(&'static str, Intervals)>;

/// The tolerances of an operation on one device. There are none if it must match the reference bit for bit.
pub fn tolerances(image: &Image, op: Op, small_integers: bool, uses_int16: bool) -> Tolerances {
    match op {
        Op::Gemm(op) if op.a.dtype == DType::Bf16 => {
            // Only a device that does round its operands to int16 gets the wider bound for it.
            let op = Gemm { allow_int16: op.allow_int16 && uses_int16, ..op };
            vec![("out", gemm(image, op, small_integers))]
        }
        Op::Linear(op) => vec![("out", linear(image, op, small_integers))],
        Op::QuantizedLinear(op) => vec![("out", quantized_linear(image, op, small_integers, uses_int16))],
        Op::GroupedLinear(op) => vec![("out", grouped_linear(image, op, small_integers, uses_int16))],
        Op::Fp8Linear(op) => vec![("out", fp8_linear(image, op, small_integers))],
        Op::Attention(op) => attention(image, op),
        Op::AttentionDecode(op) => attention_decode(image, op),
        Op::AttentionBackward(op) => attention_backward(image, op),
        _ => Vec::new(),
    }
}

/// One f32 addition errs by at most this share (one step) of its sum, even if it truncates, as tensor cores do.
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
fn gemm(image: &Image, op: Gemm, small_integers: bool) -> Intervals {
    product(image, op, &rows(image, op.b, op.b_mn_major), Rounding::AsGemm, small_integers)
}

/// Expands packed weights, and bounds the layer as the GEMM that it equals.
fn linear(image: &Image, op: Linear, small_integers: bool) -> Intervals {
    let weights = with_zeros(image, op.indices, rows(image, op.weights, false));
    product(image, op.as_gemm(), &weights, Rounding::AsGemm, small_integers)
}

/// Spreads kept weights by their 2:4 indices, if there are any.
fn with_zeros(image: &Image, indices: Matrix, mut weights: Vec<Vec<f64>>) -> Vec<Vec<f64>> {
    for (feature, row) in (0..indices.rows).zip(&mut weights) {
        for (kept, weight) in (0..).zip(std::mem::replace(row, vec![0.0; 2 * row.len()])) {
            let member = image.word(indices, (feature, kept / 8)) >> (kept % 8 * 2) & 3;
            row[kept as usize / 2 * 4 + member as usize] = weight;
        }
    }
    weights
}

/// The same for quantized weights. A device either rounds those to bf16, or the inputs to int16.
fn quantized_linear(image: &Image, op: QuantizedLinear, small_integers: bool, uses_int16: bool) -> Intervals {
    let fields = op.input.cols >> u32::from(op.indices.is_present());
    let weight = |feature, col| {
        let scale = image.value(op.scales, (feature, col / (fields / op.scales.cols)));
        f64::from(packed_level(op.levels, col, |index| image.word(op.codes, (feature, index))) * scale)
    };
    let weights = (0..op.out.cols).map(|feature| (0..fields).map(|col| weight(feature, col)).collect());
    let weights = with_zeros(image, op.indices, weights.collect());
    let rounding = if uses_int16 { Rounding::RunsOfAToInt16 } else { Rounding::BToBf16 };
    product(image, op.expanded(Matrix::ABSENT).as_gemm(), &weights, rounding, small_integers)
}

/// Each run as the layer that it equals. The tokens after the last stay as they are.
fn grouped_linear(image: &Image, op: GroupedLinear, small_integers: bool, uses_int16: bool) -> Intervals {
    let runs = (0..op.runs.rows).map(|row| [0, 1].map(|col| image.word(op.runs, (row, col))));
    let mut all = Vec::from_iter(layers_of_runs(op, runs).flat_map(|layer| match layer.quantized() {
        Some(quantized) => quantized_linear(image, quantized, small_integers, uses_int16),
        None if op.indices.is_present() => linear(image, layer.linear, small_integers),
        None => gemm(image, Gemm { allow_int16: uses_int16, ..layer.linear.as_gemm() }, small_integers),
    }));
    all.extend(places(op.out).skip(all.len()).map(|place| image.value(op.out, place)).map(|value| (value, value)));
    all
}

/// The same for fp8 by fp8, whose sums have fewer bits than an f32.
fn fp8_linear(image: &Image, op: Fp8Linear, small_integers: bool) -> Intervals {
    let numbers = |codes: Matrix| -> Vec<Vec<f64>> {
        let number = |row, col| packed_level(Levels::Fp8, col, |index| image.word(codes, (row, index))).into();
        (0..codes.rows).map(|row| (0..4 * codes.cols).map(|col| number(row, col)).collect()).collect()
    };
    let (inputs, weights) = (numbers(op.input), with_zeros(image, op.indices, numbers(op.codes)));
    let share = if small_integers { 0.0 } else { op.tolerance() };
    let element = |(token, feature): (u64, u64)| {
        let old = if op.accumulate { image.value(op.out, (token, feature)).into() } else { 0.0 };
        let scale = f64::from(image.value(op.input_scales, (token, 0)) * image.value(op.scales, (feature, 0)));
        let (sum, size) = dot(&inputs[token as usize], &weights[feature as usize]);
        let rounding = if small_integers { 0.0 } else { F32_STEP * f64::abs(old) };
        // Around -0 an interval holds both zeros, either of which a scaled sum may be.
        let exact = Some(old + scale * sum).filter(|&exact| exact != 0.0).unwrap_or(-0.0);
        interval(op.out.dtype, exact, share * scale.abs() * size + rounding)
    };
    Vec::from_iter(places(op.out)).into_par_iter().map(element).collect()
}

/// What a product may round before it multiplies.
#[derive(Clone, Copy, PartialEq)]
enum Rounding {
    /// What the GEMM itself allows.
    AsGemm,
    BToBf16,
    /// As [`QuantizedLinear`] states it.
    RunsOfAToInt16,
}

/// How far each input of a [`QuantizedLinear`] may move when it is rounded to int16.
fn moves_in_runs(row: &[f64]) -> Vec<f64> {
    let largest = |run: &[f64]| run.iter().fold(2f64.powi(-112), |top, value| value.abs().max(top));
    row.chunks(8).flat_map(|run| [Gemm::INT16_TOLERANCE * largest(run); 8]).collect()
}

fn product(image: &Image, op: Gemm, b: &[Vec<f64>], rounding: Rounding, small_integers: bool) -> Intervals {
    let a = rows(image, op.a, op.a_mn_major);
    let b_error = if rounding == Rounding::BToBf16 { BF16_STEP } else { 0.0 };
    let run_moves: Vec<_> = match rounding {
        Rounding::RunsOfAToInt16 if !small_integers => a.iter().map(|row| moves_in_runs(row)).collect(),
        _ => vec![Vec::new(); a.len()],
    };
    let share = if small_integers { 0.0 } else { b_error + (1.0 + b_error) * (op.depth() + 2) as f64 * F32_STEP };
    // Rounding to int16 moves each element by at most this share of its row's L2 norm.
    let int16_error = if op.allow_int16 && !small_integers { Gemm::INT16_TOLERANCE } else { 0.0 };
    // For each row: how far its elements may move, and its L1 norm.
    let moves = |row: &Vec<f64>| [int16_error * dot(row, row).0.sqrt(), row.iter().map(|value| value.abs()).sum()];
    let [a_moves, b_moves] = [&a[..], b].map(|rows| rows.iter().map(moves).collect::<Vec<_>>());
    let element = |index: usize| {
        let (row, col) = (index / b.len(), index % b.len());
        let old = if op.epilogue.accumulates() { image.value(op.out, (row as u64, col as u64)).into() } else { 0.0 };
        let (sum, size) = dot(&a[row], &b[col]);
        let ([a_move, a_size], [b_move, b_size]) = (a_moves[row], b_moves[col]);
        let moved =
            a_move * b_size + b_move * a_size + a_move * b_move * op.depth() as f64 + dot(&run_moves[row], &b[col]).1;
        interval(op.out.dtype, old + sum, moved + share * (f64::abs(old) + size + moved))
    };
    (0..a.len() * b.len()).into_par_iter().map(element).collect()
}

/// Covers the weights below 2^-60, which may be flushed or raised.
const NEGLIGIBLE: f64 = 1e-15;

/// An f64 sum, and how far an f32 one may be from it.
#[derive(Clone, Copy, Default)]
struct Bounded {
    sum: f64,
    bound: f64,
}

/// All elements of one output.
struct Sums(Matrix, Vec<Bounded>);

impl Sums {
    fn of(output: Matrix) -> Self {
        Self(output, vec![Bounded::default(); (output.rows * output.cols) as usize])
    }

    /// Adds `factor` times a row of values, from one element on.
    fn add(&mut self, (row, col): (u64, u64), factor: Bounded, values: &[f64]) {
        for (element, value) in self.1[(row * self.0.cols + col) as usize..].iter_mut().zip(values) {
            element.sum += factor.sum * value;
            element.bound += factor.bound * value.abs();
        }
    }

    fn intervals(self) -> Intervals {
        self.1.into_iter().map(|element| interval(self.0.dtype, element.sum, element.bound + NEGLIGIBLE)).collect()
    }
}

/// A score, and the size that its error is a share of. A cap is no steeper than 1, and its `tanh` errs by four steps,
/// which that share of half the cap covers.
fn score(query: &[f64], key: &[f64], scale: f32, cap: f32) -> [f64; 2] {
    let ((sum, size), scale, cap) = (dot(query, key), f64::from(scale), f64::from(cap));
    [if cap == 0.0 { sum * scale } else { cap * (sum * scale / cap).tanh() }, size * scale + cap / 2.0]
}

/// The first key that a query sees.
fn earliest(row: u64, sliding_window: u32) -> usize {
    (row + 1).saturating_sub(sliding_window.into()) as usize
}

/// Adds one query's output, and returns its base-2 log-sum-exp (LSE).
///
/// A score errs by `width + 8` steps of `scale Σ |q k|`, the eight for scaling it and subtracting the largest. That
/// moves a weight's numerator and denominator by the same share each. Summing them, and shrinking the sums as the
/// largest score rises, costs two steps a key. Then the weight is rounded to bf16.
fn attend(
    query: &[f64],
    keys: &[Vec<f64>],
    values: &[Vec<f64>],
    scale: f32,
    cap: f32,
    out: &mut Sums,
    place: (u64, u64),
) -> Bounded {
    let scores: Vec<_> = keys.iter().map(|key| score(query, key, scale, cap)).collect();
    let [top, largest_size] = [0, 1].map(|part| scores.iter().map(|score| score[part]).fold(f64::MIN, f64::max));
    let total: f64 = scores.iter().map(|[score, _]| (score - top).exp()).sum();
    let share = (2.0 * (query.len() + 8) as f64 * largest_size + 2.0 * (keys.len() + 8) as f64) * F32_STEP;
    for ([score, _], value) in scores.iter().zip(values) {
        let weight = (score - top).exp() / total;
        out.add(place, Bounded { sum: weight, bound: (share + BF16_STEP) * weight }, value);
    }
    Bounded { sum: (top + total.ln()) * LOG2_E, bound: share * LOG2_E }
}

/// Visits each head of each run of `length` rows: its number, its first row, and its first query and key columns.
fn for_heads(queries: Matrix, keys: Matrix, length: u64, width: u64, mut visit: impl FnMut(u64, u64, u64, u64)) {
    let heads = Matrix { rows: queries.rows / length, cols: queries.cols / width, ..queries };
    for (number, (run, head)) in (0..).zip(places(heads)) {
        visit(number, run * length, head * width, head / (queries.cols / keys.cols) * width);
    }
}

pub fn attention(image: &Image, op: Attention) -> Tolerances {
    let (window, width) = (u64::from(op.window), u64::from(op.head_dim));
    let (mut out, mut lse) = (Sums::of(op.out), Sums::of(op.lse));
    for_heads(op.queries, op.keys, window, width, |head, top, query_col, kv_col| {
        let part = |matrix: Matrix, left, tokens| rows(image, matrix.window(top, left, tokens, width), false);
        let past = u64::from(op.past);
        let [keys, values] = [op.keys, op.values].map(|all| part(all, kv_col, past + window));
        for (row, query) in (0..).zip(part(op.queries, query_col, window)) {
            let visible = earliest(past + row, op.sliding_window)..=(past + row) as usize;
            let row_lse = attend(
                &query,
                &keys[visible.clone()],
                &values[visible],
                op.scale,
                op.cap,
                &mut out,
                (top + row, query_col),
            );
            if op.lse.is_present() {
                lse.add((head, row), row_lse, &[1.0]);
            }
        }
    });
    vec![("out", out.intervals()), ("lse", lse.intervals())]
}

fn attention_decode(image: &Image, op: AttentionDecode) -> Tolerances {
    let (width, mut out) = (u64::from(op.head_dim), Sums::of(op.out));
    for_heads(op.queries, op.keys, 1, width, |_, sequence, query_col, kv_col| {
        let last = u64::from(image.word(op.positions, (sequence, 0)).min(op.capacity - 1));
        let (first_page, page) =
            (u64::from(image.word(op.first_pages, (sequence, 0))), u64::from(AttentionDecode::PAGE));
        let slot = |position: u64| {
            let own = image.word(op.page_table, ((first_page + position / page).min(op.page_table.rows - 1), 0));
            (u64::from(own) * page).min(op.keys.rows - page) + position % page
        };
        let head = |matrix: Matrix, row, left| rows(image, matrix.window(row, left, 1, width), false).remove(0);
        let seen = earliest(last, op.sliding_window) as u64..=last;
        let [keys, values] =
            [op.keys, op.values].map(|all| Vec::from_iter(seen.clone().map(|at| head(all, slot(at), kv_col))));
        let query = head(op.queries, sequence, query_col);
        attend(&query, &keys, &values, op.scale, op.cap, &mut out, (sequence, query_col));
    });
    vec![("out", out.intervals())]
}

/// A weight errs as its exponent does, and `d_out · value - delta` as its two sums do. Each factor is then rounded to
/// bf16, and joins a sum that costs a step for each of its terms.
fn attention_backward(image: &Image, op: AttentionBackward) -> Tolerances {
    let (window, width, scale) = (u64::from(op.window), u64::from(op.head_dim), f64::from(op.scale));
    let [mut d_queries, mut d_keys, mut d_values, mut deltas] =
        [op.d_queries, op.d_keys, op.d_values, op.deltas].map(Sums::of);
    let dot_share = (width + 8) as f64 * F32_STEP;
    let sum_share = BF16_STEP + (window * op.queries.cols / op.keys.cols + 16) as f64 * F32_STEP;
    for_heads(op.queries, op.keys, window, width, |head, top, query_col, kv_col| {
        let part = |matrix: Matrix, left| rows(image, matrix.window(top, left, window, width), false);
        let ([queries, out, d_out], [keys, values]) = (
            [op.queries, op.out, op.d_out].map(|matrix| part(matrix, query_col)),
            [op.keys, op.values].map(|matrix| part(matrix, kv_col)),
        );
        for (row, ((query, out), d_out)) in (0..).zip(queries.iter().zip(&out).zip(&d_out)) {
            let ((delta, delta_size), row_lse) = (dot(d_out, out), f64::from(image.value(op.lse, (head, row))) * LN_2);
            deltas.add((head, row), Bounded { sum: delta, bound: dot_share * delta_size }, &[1.0]);
            for (col, (key, value)) in (0..=row).zip(keys.iter().zip(&values)).skip(earliest(row, op.sliding_window)) {
                let ([score, score_size], (d_weight, d_weight_size)) =
                    (score(query, key, op.scale, op.cap), dot(d_out, value));
                let weight = (score - row_lse).exp();
                let share = 1.01 * (dot_share * (score_size + row_lse.abs()) + sum_share);
                // The cap's slope errs by twice what the score does, over the cap.
                let (cap_slope, cap_slope_error) = match f64::from(op.cap) {
                    0.0 => (1.0, 0.0),
                    cap => (1.0 - (score / cap).powi(2), 2.02 * dot_share * score_size / cap),
                };
                let slack = (share + cap_slope_error) * (d_weight - delta).abs()
                    + 1.01 * dot_share * (d_weight_size + delta_size);
                let d_score =
                    Bounded { sum: weight * (d_weight - delta) * scale * cap_slope, bound: weight * slack * scale };
                d_queries.add((top + row, query_col), d_score, key);
                d_keys.add((top + col, kv_col), d_score, query);
                d_values.add((top + col, kv_col), Bounded { sum: weight, bound: share * weight }, d_out);
            }
        }
    });
    let named = [("d_queries", d_queries), ("d_keys", d_keys), ("d_values", d_values), ("deltas", deltas)];
    named.map(|(name, sums)| (name, sums.intervals())).into()
}
