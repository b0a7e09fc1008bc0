//! The parts of a forward pass.

use tb_kernels::math::{exp, ln};
use tb_kernels::ops::*;

use super::elements::{Elements, largest, slot_sum};

pub fn embed(Embed { table, tokens, out }: Embed) {
    out.put_all(|row, col| match u64::from(tokens.word(row, 0)) {
        token if token < table.rows => table.value(token, col),
        _ => f32::NAN,
    });
}

pub fn rms_norm(RmsNorm { input, gain, out, unit, scales, epsilon }: RmsNorm) {
    for row in 0..input.rows {
        let squares = slot_sum(input.cols, |sum, col| input.value(row, col).mul_add(input.value(row, col), sum));
        let scale = 1.0 / (squares / input.cols as f32 + epsilon).sqrt();
        (0..input.cols).for_each(|col| out.put(row, col, input.value(row, col) * scale * gain.value(0, col)));
        (0..unit.cols).for_each(|col| unit.put(row, col, input.value(row, col) * scale));
        (0..scales.cols).for_each(|col| scales.put(row, col, scale));
    }
}

pub fn rope(Rope { heads, angles, inverse }: Rope) {
    let half = angles.cols / 2;
    for row in 0..heads.rows {
        for col in (0..heads.cols).filter(|col| col % angles.cols < half) {
            let [cos, sin] = [0, half].map(|skip| angles.value(row % angles.rows, col % angles.cols + skip));
            let sin = if inverse { -sin } else { sin };
            let (x, y) = (heads.value(row, col), heads.value(row, col + half));
            heads.put(row, col, x.mul_add(cos, -(y * sin)));
            heads.put(row, col + half, y.mul_add(cos, x * sin));
        }
    }
}

pub fn swiglu(SwiGlu { gate, up, out }: SwiGlu) {
    out.put_all(|row, col| gate.value(row, col) / (1.0 + exp(-gate.value(row, col))) * up.value(row, col));
}

pub fn cross_entropy(CrossEntropy { logits, targets, losses, gradient }: CrossEntropy) {
    for row in 0..logits.rows {
        let (top, _) = largest(logits.cols, |col| logits.value(row, col));
        let total = slot_sum(logits.cols, |sum, col| sum + exp(logits.value(row, col) - top));
        let target = Some(u64::from(targets.word(row, 0))).filter(|&target| target < logits.cols);
        losses.put(row, 0, target.map_or(0.0, |target| ln(total) - (logits.value(row, target) - top)));
        for col in 0..gradient.cols {
            let share = exp(logits.value(row, col) - top) * (1.0 / total);
            gradient.put(row, col, target.map_or(0.0, |target| if col == target { share - 1.0 } else { share }));
        }
    }
}

pub fn sample(Sample { logits, seeds, tokens, position }: Sample) {
    for row in (0..tokens.rows).filter(|&row| tokens.word(row, 0) == Sample::OPEN) {
        let noisy = |col| logits.value(row, col) + Sample::noise(seeds.word(row, 0), position, col as u32);
        tokens.put_word(row, 0, largest(logits.cols, noisy).1 as u32);
    }
}
