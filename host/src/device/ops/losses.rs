//! Loss functions with their gradients, and sampling from logits.

use tb_kernels::math::{exp, ln};
use tb_kernels::ops::*;

use super::checks::{all, are_logits, is, shape};
use super::elements::{Elements, argmax, slot_sum};
use super::operation::Operation;
use crate::types::DType::{Bf16, F32, U32};
use crate::types::Matrix;

impl Operation for CrossEntropy {
    fn is_valid(&self) -> bool {
        are_logits(self.logits, self.gradient)
            && is(self.targets, &[U32], (self.logits.rows, 1))
            && is(self.losses, &[F32], (self.logits.rows, 1))
    }

    unsafe fn reference(self) {
        let Self { logits, targets, losses, gradient } = self;
        for row in 0..logits.rows {
            let (top, _) = argmax(logits.cols, |col| logits.value(row, col));
            let total = slot_sum(logits.cols, |sum, col| sum + exp(logits.value(row, col) - top));
            let target = Some(u64::from(targets.word(row, 0))).filter(|&target| target < logits.cols);
            losses.put(row, 0, target.map_or(0.0, |target| ln(total) - (logits.value(row, target) - top)));
            for col in 0..gradient.cols {
                let share = exp(logits.value(row, col) - top) * (1.0 / total);
                gradient.put(row, col, target.map_or(0.0, |target| if col == target { share - 1.0 } else { share }));
            }
        }
    }
}

impl Operation for KlDivergence {
    fn is_valid(&self) -> bool {
        are_logits(self.student, self.gradient)
            && is(self.teacher, &[F32], shape(self.student))
            && is(self.results, &[F32], (self.student.rows, 2))
    }

    unsafe fn reference(self) {
        let Self { student, teacher, results, gradient } = self;
        for row in 0..student.rows {
            let tops = [student, teacher].map(|logits| argmax(logits.cols, |col| logits.value(row, col)));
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
}

impl Operation for BlockError {
    fn is_valid(&self) -> bool {
        all(&[self.target, self.output], &[F32], shape(self.target))
            && is(self.rounded, &[Bf16], shape(self.target))
            && is(self.losses, &[F32], (self.target.rows, 1))
    }

    unsafe fn reference(self) {
        let Self { target, output, rounded, losses } = self;
        for row in 0..target.rows {
            let error = |col| output.value(row, col) - target.value(row, col);
            let size = slot_sum(target.cols, |sum, col| target.value(row, col).mul_add(target.value(row, col), sum));
            let share = 1.0 / (size + BlockError::FLOOR);
            losses.put(row, 0, slot_sum(target.cols, |sum, col| error(col).mul_add(error(col), sum)) * share);
            (0..target.cols).for_each(|col| output.put(row, col, error(col) * share));
        }
        rounded.put_all(|row, col| output.value(row, col));
    }
}

impl Operation for Sample {
    fn is_valid(&self) -> bool {
        are_logits(self.logits, Matrix::ABSENT)
            && self.logits.cols < 1 << 31
            && is(self.temperatures, &[F32], (self.logits.rows, 1))
            && all(&[self.streams, self.tokens, self.shown], &[U32], (self.logits.rows, 1))
    }

    unsafe fn reference(self) {
        let Self { logits, temperatures, streams, tokens, shown } = self;
        for row in 0..logits.rows {
            let noise = |col| temperatures.value(row, 0) * Sample::noise(streams.word(row, 0), col as u32);
            let noisy: Vec<f32> = (0..logits.cols).map(|col| logits.value(row, col) + noise(col)).collect();
            let beats = |a: f32, b: f32| a > b || (a.is_nan() && !b.is_nan());
            let token = (0..noisy.len()).fold(0, |best, col| if beats(noisy[col], noisy[best]) { col } else { best });
            let is_finite = logits.value(row, token as u64).is_finite();
            tokens.put_word(row, 0, token as u32);
            shown.put_word(row, 0, if is_finite { token as u32 } else { Self::OVERFLOW });
        }
    }
}
