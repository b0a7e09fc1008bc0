//! The parts of a forward pass.

use tb_kernels::math::{exp, ln};
use tb_kernels::ops::*;

use super::elements::{Elements, slot_sum};

pub fn embed(Embed { table, tokens, out }: Embed) {
    out.put_all(|row, col| match u64::from(tokens.word(row, 0)) {
        token if token < table.rows => table.value(token, col),
        _ => f32::NAN,
    });
}

pub fn rms_norm(RmsNorm { input, gain, out, epsilon }: RmsNorm) {
    for row in 0..input.rows {
        let squares = slot_sum(input.cols, |sum, col| input.value(row, col).mul_add(input.value(row, col), sum));
        let scale = 1.0 / (squares / input.cols as f32 + epsilon).sqrt();
        (0..input.cols).for_each(|col| out.put(row, col, input.value(row, col) * scale * gain.value(0, col)));
    }
}

pub fn rope(Rope { heads, angles }: Rope) {
    let half = angles.cols / 2;
    for row in 0..heads.rows {
        for col in (0..heads.cols).filter(|col| col % angles.cols < half) {
            let [cos, sin] = [0, half].map(|skip| angles.value(row % angles.rows, col % angles.cols + skip));
            let (x, y) = (heads.value(row, col), heads.value(row, col + half));
            heads.put(row, col, x.mul_add(cos, -(y * sin)));
            heads.put(row, col + half, y.mul_add(cos, x * sin));
        }
    }
}

pub fn attention(Attention { queries, keys, values, out, window, head_width, scale }: Attention) {
    let (width, sharing) = (u64::from(head_width), queries.cols / keys.cols);
    for row in 0..queries.rows {
        let seen = row - row % u64::from(window)..=row;
        for head in 0..queries.cols / width {
            let (own, shared) = (head * width, head / sharing * width);
            let score =
                |key| (0..width).map(|i| queries.value(row, own + i) * keys.value(key, shared + i)).sum::<f32>();
            let scores: Vec<f32> = seen.clone().map(|key| score(key) * scale).collect();
            let top = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let weights: Vec<f32> = scores.iter().map(|score| exp(score - top)).collect();
            for i in 0..width {
                let sum: f32 =
                    seen.clone().zip(&weights).map(|(key, weight)| weight * values.value(key, shared + i)).sum();
                out.put(row, own + i, sum / weights.iter().sum::<f32>());
            }
        }
    }
}

pub fn swiglu(SwiGlu { gate, up, out }: SwiGlu) {
    out.put_all(|row, col| gate.value(row, col) / (1.0 + exp(-gate.value(row, col))) * up.value(row, col));
}

pub fn cross_entropy(CrossEntropy { logits, targets, losses }: CrossEntropy) {
    losses.put_all(|row, _| {
        let top = (0..logits.cols).map(|col| logits.value(row, col)).fold(f32::NEG_INFINITY, f32::max);
        let total = slot_sum(logits.cols, |sum, col| sum + exp(logits.value(row, col) - top));
        let target = u64::from(targets.word(row, 0));
        if target < logits.cols { ln(total) - (logits.value(row, target) - top) } else { 0.0 }
    });
}
