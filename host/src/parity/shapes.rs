//! The cases whose sizes depend on each other: GEMMs, attention and convolutions.

use tb_kernels::ops::*;

use super::builder::Builder;
use super::image::{encode, places};
use super::oracle;
use crate::types::DType::{Bf16, F32, U16, U32};
use crate::types::Matrix;

pub fn gemm(b: &mut Builder, rows: u64, cols: u64, depth: u64) -> Gemm {
    use Epilogue::*;
    let negating = b.pick(&[AssignNegated, Subtract]);
    let kinds = [(Bf16, Bf16, Assign), (Bf16, F32, Assign), (Bf16, F32, Add), (F32, F32, negating)];
    let plain = b.pick(&[Assign, Add]);
    // The reference is too slow for large f32 products.
    let (operands, result, epilogue) = match rows * cols * depth {
        ..100_000_000 => b.pick(&[kinds[0], kinds[0], kinds[1], kinds[2], kinds[2], kinds[3], (F32, F32, plain)]),
        _ => b.pick(&kinds[..3]),
    };
    if operands == Bf16 {
        b.finite_values();
    }
    // Hopper's TMA kernels need rows of whole 16-byte pieces.
    let cols = if b.aligned && b.rng.u32(..4) > 0 { cols.next_multiple_of(8) } else { cols };
    let lower_only = b.rng.u32(..4) == 0;
    let rows = if lower_only { cols } else { rows };
    let mut operand = |outer| match b.rng.bool() {
        true => (b.input(operands, depth, outer), true),
        false => (b.input(operands, outer, depth), false),
    };
    let ((left, a_mn_major), (right, b_mn_major)) = (operand(rows), operand(cols));
    let out = if epilogue.accumulates() { b.input(result, rows, cols) } else { b.output(result, rows, cols) };
    let allow_int16 = operands == Bf16 && b.rng.u32(..3) == 0;
    let (right, b_mn_major) = if lower_only && b.rng.bool() { (left, a_mn_major) } else { (right, b_mn_major) };
    Gemm { a: left, b: right, out, a_mn_major, b_mn_major, epilogue, lower_only, allow_int16 }
}

pub fn attention(b: &mut Builder, rows: u64, cols: u64, depth: u64) -> Attention {
    b.finite_values();
    let (window, is_plain) = (rows.max(1), b.rng.bool());
    let width =
        b.pick(&[64, 128, 8 * (1 + cols % 16), 1 + cols % 128]) * if is_plain { 1 } else { b.pick(&[1, 2, 2, 4]) };
    let short = b.rng.u32(1..=window as u32);
    let tokens = rows * (1 + depth % 2 + depth / 1000);
    let key_width = width * b.rng.u64(1..=2);
    let query_width = key_width * b.rng.u64(1..=2);
    Attention {
        queries: b.input(Bf16, tokens, query_width),
        keys: b.input(Bf16, tokens, key_width),
        values: b.input(Bf16, tokens, key_width),
        out: b.output(Bf16, tokens, query_width),
        lse: b.maybe(|b| b.output(F32, tokens / window * query_width / width, window)),
        window: window as u32,
        past: 0,
        head_dim: width as u32,
        scale: b.pick(&[1.0, 4.0]) / (width as f32).sqrt(),
        sliding_window: if is_plain { u32::MAX } else { b.pick(&[short, short, u32::MAX]) },
        cap: if is_plain { 0.0 } else { b.pick(&[0.0, 2.0, 50.0]) },
    }
}

/// The same, or for one window also a chunk that follows some pages of earlier tokens.
pub fn attention_of_chunk(b: &mut Builder, rows: u64, cols: u64, depth: u64) -> Attention {
    let op = attention(b, rows, cols, depth);
    if op.queries.rows != u64::from(op.window) || b.rng.u32(..3) == 0 {
        return op;
    }
    let past = AttentionDecode::PAGE * b.pick(&[1, 2, 3, 4]);
    let [keys, values] = [(); 2].map(|()| b.input(Bf16, u64::from(past) + rows, op.keys.cols));
    Attention { keys, values, past, sliding_window: op.sliding_window.saturating_add(b.pick(&[0, 70])), ..op }
}

/// A decode step whose sequences have their pages in any order, share some, and name a few that do not exist.
pub fn attention_decode(b: &mut Builder, rows: u64, cols: u64, depth: u64) -> AttentionDecode {
    let Attention { head_dim, scale, keys, cap, .. } = attention(b, 0, cols, 0);
    let is_latent = b.rng.u32(..5) == 0;
    let head_dim = if is_latent { b.pick(&[576, 576, 320, 259]) } else { head_dim };
    let (keys, cap) = if is_latent { (Matrix { cols: head_dim.into(), ..keys }, 0.0) } else { (keys, cap) };
    let (sequences, length, width) = (depth % 4, rows as u32 + 1, keys.cols * b.pick(&[1, 3, 19]));
    let capacity = length + b.rng.u32(..3);
    let pages = u64::from(capacity.div_ceil(AttentionDecode::PAGE)) + b.rng.u64(..2);
    let [keys, values] = [(); 2].map(|()| b.input(Bf16, pages * u64::from(AttentionDecode::PAGE), keys.cols));
    AttentionDecode {
        queries: b.input(Bf16, sequences, width),
        keys,
        values: if is_latent { keys } else { values },
        positions: b.matrix(U32, sequences, 1, |b, _| b.pick(&[length - 1, length - 1, length / 2, capacity])),
        first_pages: b.tokens(sequences, 2 * pages),
        page_table: b.tokens(2 * pages, pages),
        out: b.output(Bf16, sequences, width),
        capacity,
        head_dim,
        scale,
        sliding_window: b.pick(&[u32::MAX, u32::MAX, 1 + length / 3]),
        cap,
        small_batch: b.rng.bool(),
    }
}

/// A backward pass whose `out` and `lse` come from the oracle's forward pass, so that the softmax is a real one.
pub fn attention_backward(b: &mut Builder, rows: u64, cols: u64, depth: u64) -> AttentionBackward {
    // Hopper's own kernels take only such windows.
    let rows = if b.aligned && b.rng.u32(..4) > 0 { (rows / 64).max(1) * 64 } else { rows };
    let mut forward = attention(b, rows, cols, depth);
    let [lse, deltas] = [(); 2].map(|()| b.output(F32, forward.heads_in_all_windows(), forward.window.into()));
    forward.lse = lse;
    let Attention { queries, keys, values, out, window, head_dim, scale, sliding_window, cap, .. } = forward;
    for (matrix, (_, intervals)) in [out, lse].into_iter().zip(oracle::attention(&b.image, forward)) {
        for (place, (low, high)) in places(matrix).zip(intervals) {
            b.image.set_word(matrix, place, encode(matrix.dtype, low.midpoint(high)));
        }
    }
    let d_out = b.input(Bf16, out.rows, out.cols);
    let [d_queries, d_keys, d_values] = [queries, keys, values].map(|input| b.output(Bf16, input.rows, input.cols));
    AttentionBackward {
        queries,
        keys,
        values,
        out,
        lse,
        d_out,
        d_queries,
        d_keys,
        d_values,
        deltas,
        window,
        head_dim,
        scale,
        sliding_window,
        cap,
    }
}

pub fn linear(b: &mut Builder, rows: u64, features: u64, depth: u64) -> Linear {
    b.finite_values();
    let (tokens, depth) =
        (b.pick(&[rows, rows, rows % 140, rows % 40, rows % 9, 1 + rows % 2]), (1 + depth / 16) * Linear::STEP);
    let features = if b.aligned && b.rng.u32(..4) > 0 { features.next_multiple_of(8) } else { features };
    let (dtype, accumulate) = b.pick(&[(Bf16, false), (F32, false), (F32, true)]);
    let out = if accumulate { b.input(dtype, tokens, features) } else { b.output(dtype, tokens, features) };
    b.aligned = true;
    let word = |b: &mut Builder, _| (0..4).map(|group| b.pick(&[4, 8, 9, 12, 13, 14]) << (4 * group)).sum();
    let indices = if b.rng.u32(..3) > 0 { b.matrix(U16, features, depth / 16, word) } else { Matrix::ABSENT };
    let weights = b.input(Bf16, features, if indices.is_present() { depth / 2 } else { depth });
    Linear { input: b.input(Bf16, tokens, depth), weights, indices, out, accumulate }
}

/// A convolution, with the shapes of its images and of its patches.
pub fn convolution(b: &mut Builder, rows: u64, cols: u64, depth: u64) -> (Geometry, [(u64, u64); 2]) {
    let axes = [rows, cols].map(|size| Axis {
        pixels: 1 + size as u32 % 12,
        taps: b.rng.u32(1..5),
        stride: b.rng.u32(1..4),
        dilation: b.rng.u32(1..3),
        padding: [b.rng.u32(..3), b.rng.u32(..3)],
    });
    let (count, channels, [down, across]) = (b.pick(&[0, 1, 2, 3, 3]), depth as u32 % 11, axes);
    let patches = (count * u64::from(down.places() * across.places()), (channels * down.taps * across.taps).into());
    (Geometry { channels, axes }, [(count, (channels * down.pixels * across.pixels).into()), patches])
}
