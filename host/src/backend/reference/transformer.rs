//! The parts of a forward pass.

use tb_kernels::Activation;
use tb_kernels::math::{exp, ln, normal_below, tanh};
use tb_kernels::ops::*;

use super::elements::{Elements, largest, slot_sum};

pub fn mix(GatherRows { table, picks, weights, out, scale, accumulate }: GatherRows) {
    out.put_all(|row, col| {
        let known = (0..picks.cols).filter(|&choice| u64::from(picks.word(row, choice)) < table.rows);
        known.fold(if accumulate { out.value(row, col) } else { 0.0 }, |sum, choice| {
            let weight = if weights.is_present() { weights.value(row, choice) } else { 1.0 };
            (scale * weight).mul_add(table.value(picks.word(row, choice).into(), col), sum)
        })
    });
}

pub fn add_bias(AddBias { bias, out }: AddBias) {
    out.put_all(|row, col| out.value(row, col) + bias.value(0, col));
}

pub fn norm(Norm { input, gain, bias, out, normalized, scales, epsilon, offset, centers }: Norm) {
    let (input, width) = (if input.is_present() { input } else { out }, gain.cols);
    for (row, left) in (0..out.rows).flat_map(|row| (0..out.cols).step_by(width as usize).map(move |left| (row, left)))
    {
        let mean =
            if centers { slot_sum(width, |sum, col| sum + input.value(row, left + col)) / width as f32 } else { 0.0 };
        let x = |col| input.value(row, left + col) - mean;
        let scale = 1.0 / (slot_sum(width, |sum, col| x(col).mul_add(x(col), sum)) / width as f32 + epsilon).sqrt();
        for col in 0..width {
            if normalized.is_present() {
                normalized.put(row, left + col, x(col) * scale);
            }
            let scaled = x(col) * scale * (gain.value(0, col) + offset);
            let result = if bias.is_present() { scaled + bias.value(0, col) } else { scaled };
            out.put(
                row,
                left + col,
                if out.dtype == tb_kernels::DType::F32 { out.value(row, left + col) + result } else { result },
            );
        }
        if scales.is_present() {
            scales.put(row, left / width, scale);
        }
    }
}

pub fn rope(Rope { heads, angles, positions, head_dim, inverse }: Rope) {
    let (half, width) = (angles.cols / 2, u64::from(head_dim));
    for row in 0..heads.rows {
        let position = if positions.is_present() { positions.word(row, 0).into() } else { row };
        for col in (0..heads.cols).filter(|col| col % width < half) {
            let [cos, sin] = [0, half].map(|skip| angles.value(position % angles.rows, col % width + skip));
            let sin = if inverse { -sin } else { sin };
            let (x, y) = (heads.value(row, col), heads.value(row, col + half));
            heads.put(row, col, x.mul_add(cos, -(y * sin)));
            heads.put(row, col + half, y.mul_add(cos, x * sin));
        }
    }
}

pub fn kv_cache_store(KvCacheStore { source, positions, cache, capacity }: KvCacheStore) {
    for row in (0..source.rows).filter(|&row| positions.word(row, 0) < capacity) {
        let slot = row * u64::from(capacity) + u64::from(positions.word(row, 0));
        (0..source.cols).for_each(|col| cache.put_word(slot, col, source.word(row, col)));
    }
}

pub fn activation(function: Activation, x: f32) -> f32 {
    let [a, b] = Activation::CUBIC;
    match function {
        Activation::Silu => x / (1.0 + exp(-x)),
        Activation::GeluTanh => x / (1.0 + exp(-(x * b.mul_add(x * x, a)))),
        Activation::Gelu => x * normal_below(x),
        Activation::Relu if x < 0.0 => 0.0,
        Activation::Relu => x,
    }
}

pub fn activate(Activate { gate, up, out, function }: Activate) {
    out.put_all(|row, col| {
        activation(function, gate.value(row, col)) * if up.is_present() { up.value(row, col) } else { 1.0 }
    });
}

pub fn soft_cap(SoftCap { logits, gradient, cap }: SoftCap) {
    let t = |row, col| logits.value(row, col) / cap;
    match gradient.is_present() {
        true => gradient.put_all(|row, col| gradient.value(row, col) * (-t(row, col)).mul_add(t(row, col), 1.0)),
        false => logits.put_all(|row, col| cap * tanh(t(row, col))),
    }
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
