//! Losses over rows of logits, in the kernels' order of summation, as loops that vectorize.
//!
//! Each function's safety contract is that of `Device::execute`.

use tb_kernels::math::{exp, ln};
use tb_kernels::ops::{CrossEntropy, KlDivergence};
use tb_kernels::{SLOTS, sum_of_slots};

use super::Tier;
use super::tile::{narrow, reduce};
use crate::device::rows::{row, row_mut};

/// The first column that has the largest number, and that number.
#[inline(always)]
fn favourite(values: &[f32]) -> (usize, f32) {
    let top = reduce(values, f32::NEG_INFINITY, |a, b| if b > a { b } else { a });
    if top == f32::NEG_INFINITY {
        return (0, top);
    }
    let mut first = 0;
    for chunk in values.chunks(SLOTS) {
        if chunk.iter().fold(false, |found, &value| found | (value == top)) {
            break;
        }
        first += SLOTS;
    }
    (first..).zip(values[first..].iter().copied()).find(|&(_, value)| value == top).unwrap_or((0, top))
}

pub unsafe fn cross_entropy(tier: Tier, op: &CrossEntropy) {
    tier.for_each(
        op.logits.rows,
        op.logits.cols,
        #[inline(always)]
        // SAFETY: the caller's contract; a task has its own row.
        |index| unsafe {
            let (logits, target) = (row::<f32>(&op.logits, index), op.targets.bits(index, 0) as usize);
            let ((_, top), mut sums) = (favourite(logits), [0.0; SLOTS]);
            for chunk in logits.chunks(SLOTS) {
                for (sum, logit) in sums.iter_mut().zip(chunk) {
                    *sum += exp(logit - top);
                }
            }
            let (sum, aim) = (sum_of_slots(&sums), logits.get(target));
            op.losses.set(index, 0, aim.map_or(0.0, |logit| ln(sum) - (logit - top)));
            if op.gradient.is_present() {
                let (slopes, share) = (row_mut::<u16>(&op.gradient, index), sum.recip());
                let Some(aim) = aim else { return slopes.fill(0) };
                for (slope, logit) in slopes.iter_mut().zip(logits) {
                    *slope = narrow(exp(logit - top) * share);
                }
                slopes[target] = narrow(exp(aim - top) * share - 1.0);
            }
        },
    );
}

pub unsafe fn divergence(tier: Tier, op: &KlDivergence) {
    tier.for_each(
        op.student.rows,
        op.student.cols,
        #[inline(always)]
        // SAFETY: the caller's contract; a task has its own row.
        |index| unsafe {
            let (student, teacher) = (row::<f32>(&op.student, index), row::<f32>(&op.teacher, index));
            let ((student_choice, student_top), (teacher_choice, teacher_top)) =
                (favourite(student), favourite(teacher));
            let [mut students, mut teachers, mut crosses] = [[0.0; SLOTS]; 3];
            for (student, teacher) in student.chunks(SLOTS).zip(teacher.chunks(SLOTS)) {
                for slot in 0..student.len().min(teacher.len()).min(SLOTS) {
                    let (s, t) = (student[slot] - student_top, teacher[slot] - teacher_top);
                    let weight = exp(t);
                    students[slot] += exp(s);
                    teachers[slot] += weight;
                    crosses[slot] = weight.mul_add(t - s, crosses[slot]);
                }
            }
            let [student_sum, teacher_sum, cross] = [&students, &teachers, &crosses].map(sum_of_slots);
            op.results.set(index, 0, cross / teacher_sum + (ln(student_sum) - ln(teacher_sum)));
            op.results.set(index, 1, f32::from(student_choice == teacher_choice));
            if op.gradient.is_present() {
                let (student_share, teacher_share) = (student_sum.recip(), teacher_sum.recip());
                for ((slope, s), t) in row_mut::<u16>(&op.gradient, index).iter_mut().zip(student).zip(teacher) {
                    *slope = narrow(exp(s - student_top) * student_share - exp(t - teacher_top) * teacher_share);
                }
            }
        },
    );
}
