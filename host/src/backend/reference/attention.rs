//! Attention, one query at a time. The parity harness judges every device, this one too, against f64.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use tb_kernels::ops::*;

use super::elements::Elements;
use crate::types::Matrix;

fn dot((a, a_row): (Matrix, u64), (b, b_row): (Matrix, u64)) -> f32 {
    (0..a.cols).map(|col| a.value(a_row, col) * b.value(b_row, col)).sum()
}

fn score(dot: f32, [scale, cap]: [f32; 2]) -> f32 {
    if cap == 0.0 { dot * scale } else { cap * (dot * scale / cap).tanh() }
}

fn seen(row: u64, sliding_window: u32) -> Range<u64> {
    (row + 1).saturating_sub(sliding_window.into())..row + 1
}

/// Attends from one query to some keys, and gives its logarithm of the total.
fn attend([queries, keys, values, out]: [Matrix; 4], row: u64, seen: Range<u64>, scoring: [f32; 2]) -> f32 {
    let scores: Vec<f32> = seen.clone().map(|key| score(dot((queries, row), (keys, key)), scoring)).collect();
    let top = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let weights: Vec<f32> = scores.iter().map(|score| (score - top).exp()).collect();
    let total: f32 = weights.iter().sum();
    for col in 0..out.cols {
        out.put(
            row,
            col,
            seen.clone().zip(&weights).map(|(key, weight)| weight * values.value(key, col)).sum::<f32>() / total,
        );
    }
    (top + total.ln()) * LOG2_E
}

pub fn forward(op: Attention) {
    for head in 0..op.heads_in_all_windows() {
        for row in 0..op.window.into() {
            let log_total = attend(op.head(head), row, seen(row, op.sliding_window), [op.scale, op.cap]);
            if op.lse.is_present() {
                op.lse.put(head, row, log_total);
            }
        }
    }
}

pub fn decode(op: AttentionDecode) {
    // SAFETY: the engine checked the positions' matrix.
    for group in (0..op.groups()).map(|index| unsafe { op.group(index) }) {
        (0..group[0].rows).for_each(|row| _ = attend(group, row, 0..group[1].rows, [op.scale, op.cap]));
    }
}

pub fn backward(op: AttentionBackward) {
    let (window, width, sharing) = (u64::from(op.window), u64::from(op.head_dim), u64::from(op.sharing()));
    for first_head in (0..op.forward().heads_in_all_windows()).step_by(sharing as usize) {
        let mut sums = [(); 3].map(|()| vec![0.0; (window * width) as usize]);
        for head in first_head..first_head + sharing {
            let ([queries, keys, values, out], gradients) = (op.forward().head(head), op.gradients_of_head(head));
            sums[0].fill(0.0);
            for row in 0..window {
                let delta = dot((gradients[3], row), (out, row));
                op.deltas.put(head, row, delta);
                for key in seen(row, op.sliding_window) {
                    let score = score(dot((queries, row), (keys, key)), [op.scale, op.cap]);
                    let weight = (score * LOG2_E - op.lse.value(head, row)).exp2();
                    let steepness = if op.cap == 0.0 { 1.0 } else { 1.0 - (score / op.cap).powi(2) };
                    let slope = weight * (dot((gradients[3], row), (values, key)) - delta) * op.scale * steepness;
                    for col in 0..width {
                        sums[0][(row * width + col) as usize] += slope * keys.value(key, col);
                        sums[1][(key * width + col) as usize] += slope * queries.value(row, col);
                        sums[2][(key * width + col) as usize] += weight * gradients[3].value(row, col);
                    }
                }
            }
            for (gradient, sums) in gradients.iter().zip(&sums) {
                gradient.put_all(|row, col| sums[(row * width + col) as usize]);
            }
        }
    }
}
