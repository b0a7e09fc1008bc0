//! Losses over rows of logits, as loops that vectorize and that sum in the GPU kernels' order.

use tb_kernels::math::{exp, ln};
use tb_kernels::ops::{CrossEntropy, KlDivergence};
use tb_kernels::{SLOTS, sum_of_slots};

use super::convert::narrow;
use super::reduce::reduce;
use super::tier::Tier;
use crate::device::rows::{row, row_mut};

/// The first column that has the largest number, and that number.
#[inline(always)]
fn argmax(values: &[f32]) -> (usize, f32) {
    let max = reduce(values, f32::NEG_INFINITY, |a, b| if b > a { b } else { a });
    if max == f32::NEG_INFINITY {
        return (0, max);
    }
    let mut first = 0;
    for chunk in values.chunks(SLOTS) {
        if chunk.iter().fold(false, |found, &value| found | (value == max)) {
            break;
        }
        first += SLOTS;
    }
    (first..).zip(values[first..].iter().copied()).find(|&(_, value)| value == max).unwrap_or((0, max))
}

/// Computes each row's softmax cross-entropy, and its gradient if that is wanted.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn cross_entropy(tier: Tier, op: &CrossEntropy) {
    tier.for_each(
        op.logits.rows,
        op.logits.cols,
        #[inline(always)]
        // SAFETY: the caller guarantees the contract, and a task has its own row.
        |index| unsafe {
            let (logits, target) = (row::<f32>(&op.logits, index), op.targets.bits(index, 0) as usize);
            let ((_, max), mut sums) = (argmax(logits), [0.0; SLOTS]);
            for chunk in logits.chunks(SLOTS) {
                for (sum, logit) in sums.iter_mut().zip(chunk) {
                    *sum += exp(logit - max);
                }
            }
            let (sum, target_logit) = (sum_of_slots(&sums), logits.get(target));
            op.losses.set(index, 0, target_logit.map_or(0.0, |logit| ln(sum) - (logit - max)));
            if op.gradient.is_present() {
                let (gradients, inverse_sum) = (row_mut::<u16>(&op.gradient, index), sum.recip());
                let Some(target_logit) = target_logit else { return gradients.fill(0) };
                for (gradient, logit) in gradients.iter_mut().zip(logits) {
                    *gradient = narrow(exp(logit - max) * inverse_sum);
                }
                gradients[target] = narrow(exp(target_logit - max) * inverse_sum - 1.0);
            }
        },
    );
}

/// Computes each row's KL divergence from the teacher, and its gradient if that is wanted.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn kl_divergence(tier: Tier, op: &KlDivergence) {
    tier.for_each(
        op.student.rows,
        op.student.cols,
        #[inline(always)]
        // SAFETY: the caller guarantees the contract, and a task has its own row.
        |index| unsafe {
            let (student, teacher) = (row::<f32>(&op.student, index), row::<f32>(&op.teacher, index));
            let ((student_argmax, student_max), (teacher_argmax, teacher_max)) = (argmax(student), argmax(teacher));
            let [mut students, mut teachers, mut crosses] = [[0.0; SLOTS]; 3];
            for (student, teacher) in student.chunks(SLOTS).zip(teacher.chunks(SLOTS)) {
                for slot in 0..student.len().min(teacher.len()).min(SLOTS) {
                    let (s, t) = (student[slot] - student_max, teacher[slot] - teacher_max);
                    let weight = exp(t);
                    students[slot] += exp(s);
                    teachers[slot] += weight;
                    crosses[slot] = weight.mul_add(t - s, crosses[slot]);
                }
            }
            let [student_sum, teacher_sum, cross] = [&students, &teachers, &crosses].map(sum_of_slots);
            op.results.set(index, 0, cross / teacher_sum + (ln(student_sum) - ln(teacher_sum)));
            op.results.set(index, 1, f32::from(student_argmax == teacher_argmax));
            if op.gradient.is_present() {
                let (student_inverse, teacher_inverse) = (student_sum.recip(), teacher_sum.recip());
                for ((gradient, s), t) in row_mut::<u16>(&op.gradient, index).iter_mut().zip(student).zip(teacher) {
                    *gradient = narrow(exp(s - student_max) * student_inverse - exp(t - teacher_max) * teacher_inverse);
                }
            }
        },
    );
}
