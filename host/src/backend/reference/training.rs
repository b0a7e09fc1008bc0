//! Backward passes, losses and the optimizer.

use tb_kernels::Activation;
use tb_kernels::math::{exp, ln, normal_below, normal_density};
use tb_kernels::ops::*;

use super::elements::{Elements, largest, slot_sum};
use super::masks::{by_score, highest};
use super::transformer::activation;

pub fn embed_backward(EmbedBackward { d_out, firsts, nexts, d_table }: EmbedBackward) {
    d_table.put_all(|token, col| {
        let next = |&row: &u64| (row < d_out.rows).then(|| u64::from(nexts.word(row, 0))).filter(|&next| next > row);
        let chain = std::iter::successors(Some(firsts.word(token, 0).into()), next).filter(|&row| row < d_out.rows);
        chain.fold(d_table.value(token, col), |sum, row| sum + d_out.value(row, col))
    });
}

pub fn norm_backward(
    NormBackward { normalized, scales, gain, d_out, d_input, rounded, offset, centers }: NormBackward,
) {
    let (d_out, width) = (if d_out.is_present() { d_out } else { rounded }, gain.cols);
    for (row, run) in (0..scales.rows).flat_map(|row| (0..scales.cols).map(move |run| (row, run))) {
        let (left, x) = (run * width, |col| normalized.value(row, run * width + col));
        let y = |col| d_out.value(row, left + col) * (gain.value(0, col) + offset);
        let along = slot_sum(width, |sum, col| y(col).mul_add(x(col), sum)) / width as f32;
        let mean = if centers { slot_sum(width, |sum, col| sum + y(col)) / width as f32 } else { 0.0 };
        for col in 0..width {
            let old = if d_input.is_present() { d_input.value(row, left + col) } else { 0.0 };
            let result = scales.value(row, run).mul_add((-x(col)).mul_add(along, y(col) - mean), old);
            [d_input, rounded].iter().filter(|out| out.is_present()).for_each(|out| out.put(row, left + col, result));
        }
    }
}

pub fn activate_backward(ActivateBackward { gate, up, d_out, d_gate, d_up, function }: ActivateBackward) {
    d_up.put_all(|row, col| d_out.value(row, col) * activation(function, gate.value(row, col)));
    d_gate.put_all(|row, col| {
        let (x, [a, b], sigmoid) = (gate.value(row, col), Activation::CUBIC, |x: f32| 1.0 / (1.0 + exp(-x)));
        let slope = match function {
            Activation::Silu => sigmoid(x) * x.mul_add(1.0 - sigmoid(x), 1.0),
            Activation::GeluTanh => {
                let s = sigmoid(x * b.mul_add(x * x, a));
                s * (x * (3.0 * b).mul_add(x * x, a)).mul_add(1.0 - s, 1.0)
            }
            Activation::Gelu => x.mul_add(normal_density(x), normal_below(x)),
            Activation::Relu => f32::from(x > 0.0),
        };
        (d_out.value(row, col) * if up.is_present() { up.value(row, col) } else { 1.0 }) * slope
    });
}

pub fn divergence(KlDivergence { student, teacher, results, gradient }: KlDivergence) {
    for row in 0..student.rows {
        let tops = [student, teacher].map(|logits| largest(logits.cols, |col| logits.value(row, col)));
        let (s, t) = (|col| student.value(row, col) - tops[0].0, |col| teacher.value(row, col) - tops[1].0);
        let student_sum = slot_sum(student.cols, |sum, col| sum + exp(s(col)));
        let teacher_sum = slot_sum(student.cols, |sum, col| sum + exp(t(col)));
        let cross = slot_sum(student.cols, |sum, col| exp(t(col)).mul_add(t(col) - s(col), sum));
        results.put(row, 0, cross / teacher_sum + (ln(student_sum) - ln(teacher_sum)));
        results.put(row, 1, f32::from(tops[0].1 == tops[1].1));
        for col in 0..gradient.cols {
            gradient.put(row, col, exp(s(col)) * (1.0 / student_sum) - exp(t(col)) * (1.0 / teacher_sum));
        }
    }
}

pub fn block_error(BlockError { target, output, rounded, losses }: BlockError) {
    for row in 0..target.rows {
        let error = |col| output.value(row, col) - target.value(row, col);
        let size = slot_sum(target.cols, |sum, col| target.value(row, col).mul_add(target.value(row, col), sum));
        let share = 1.0 / (size + BlockError::FLOOR);
        losses.put(row, 0, slot_sum(target.cols, |sum, col| error(col).mul_add(error(col), sum)) * share);
        (0..target.cols).for_each(|col| output.put(row, col, error(col) * share));
    }
    rounded.put_all(|row, col| output.value(row, col));
}

pub fn optimizer_step(op: OptimizerStep) {
    let (m, [first_decay, second_decay]) = (u64::from(op.pattern.m), op.betas);
    let is_kept = |col: u64| !op.mask.is_present() || op.mask.word(0, col / m) >> (col % m) & 1 == 1;
    for (slot, col) in (0..).zip((0..op.weights.cols).filter(|&col| is_kept(col))) {
        let (g, old) = (
            op.gradient.value(0, col),
            |state: tb_kernels::Matrix| if op.is_first { 0.0 } else { state.value(0, slot) },
        );
        let mut direction = first_decay.mul_add(old(op.momentum), (1.0 - first_decay) * g);
        op.momentum.put(0, slot, direction);
        if op.variance.is_present() {
            let variance = second_decay.mul_add(old(op.variance), ((1.0 - second_decay) * g) * g);
            op.variance.put(0, slot, variance);
            direction /= variance.sqrt() + OptimizerStep::EPSILON;
        }
        let weight = if op.is_first { op.weights.value(0, col) } else { op.master.value(0, slot) };
        op.master.put(0, slot, (-op.learning_rate).mul_add(direction, weight));
        op.weights.put(0, col, op.master.value(0, slot));
    }
    (0..op.weights.cols).filter(|&col| !is_kept(col)).for_each(|col| op.weights.put(0, col, 0.0));
}

pub fn mask_step(op: MaskStep) {
    let MaskStep {
        gradient, mask, weights, master, momentum, variance, pattern, learning_rate, betas, is_first, ..
    } = op;
    let all = tb_kernels::Matrix::ABSENT;
    optimizer_step(OptimizerStep {
        gradient,
        mask: all,
        weights,
        master,
        momentum,
        variance,
        pattern,
        learning_rate,
        betas,
        is_first,
    });
    let m = u64::from(pattern.m);
    let is_kept = |col: u64| mask.word(0, col / m) >> (col % m) & 1 == 1;
    master.put_all(|_, col| if is_kept(col) { master.value(0, col) } else { master.value(0, col) * op.fade });
    for group in 0..mask.cols {
        let worth = |member: u64| {
            let col = group * m + member;
            (master.value(0, col) * master.value(0, col)) * variance.value(0, col)
        };
        mask.put_word(0, group, highest(pattern, |a, b| by_score(worth(a), worth(b))));
    }
    weights.put_all(|_, col| if is_kept(col) { master.value(0, col) } else { 0.0 });
}
