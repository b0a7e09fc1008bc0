//! Operations that reduce a row. Each function's safety contract is that of `Device::execute`.

use tb_kernels::math::{exp, ln};
use tb_kernels::ops::*;
use tb_kernels::{CHUNK, SLOTS};

use super::Tier;
use super::tile::{narrow, widen_row};
use crate::backend::host::{row, row_mut};

/// Folds a row's slots in the order of [`SLOTS`].
#[inline(always)]
pub fn fold(slots: &[f32; SLOTS]) -> f32 {
    let mut lanes = [0.0; SLOTS / CHUNK];
    for (lane, [a, b, c, d, e, f, g, h]) in lanes.iter_mut().zip(slots.as_chunks().0) {
        *lane = ((a + e) + (c + g)) + ((b + f) + (d + h));
    }
    for distance in [16, 8, 4, 2, 1] {
        for lane in 0..distance {
            lanes[lane] += lanes[lane + distance];
        }
    }
    lanes[0]
}

/// The sum of a row; `add(sum, value)` adds one value's term.
#[inline(always)]
pub fn sum(values: &[f32], add: impl Fn(f32, f32) -> f32) -> f32 {
    let mut slots = [0.0; SLOTS];
    for chunk in values.chunks(SLOTS) {
        for (slot, &value) in slots.iter_mut().zip(chunk) {
            *slot = add(*slot, value);
        }
    }
    fold(&slots)
}

/// The largest number, ignoring NaN.
#[inline(always)]
pub fn largest(values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    let mut tops = [f32::NEG_INFINITY; 16];
    let (chunks, rest) = values.as_chunks::<16>();
    for chunk in chunks {
        for (top, &value) in tops.iter_mut().zip(chunk) {
            *top = larger(*top, value);
        }
    }
    tops.iter().chain(rest).copied().fold(f32::NEG_INFINITY, larger)
}

pub unsafe fn row_dot(tier: Tier, op: &RowDot) {
    tier.for_each(
        op.a.rows,
        op.a.cols,
        #[inline(always)]
        |index| {
            let [mut slots, mut a, mut b] = [[0.0f32; SLOTS]; 3];
            for col in (0..op.a.cols).step_by(SLOTS) {
                let count = SLOTS.min((op.a.cols - col) as usize);
                // SAFETY: the caller's contract; the columns exist.
                unsafe {
                    widen_row(&op.a, index, col, &mut a[..count]);
                    widen_row(&op.b, index, col, &mut b[..count]);
                }
                for slot in 0..count {
                    slots[slot] = a[slot].mul_add(b[slot], slots[slot]);
                }
            }
            // SAFETY: the caller's contract; a task has its own row.
            unsafe { op.out.set(index, 0, fold(&slots)) };
        },
    );
}

pub unsafe fn rms_norm(tier: Tier, op: &RmsNorm) {
    tier.for_each(
        op.out.rows,
        op.out.cols,
        #[inline(always)]
        |index| {
            // SAFETY: the caller's contract; a task has its own row.
            let (input, gain, out) =
                unsafe { (row(&op.input, index), row::<f32>(&op.gain, 0), row_mut(&op.out, index)) };
            let scale = 1.0 / (sum(input, |sum, x| x.mul_add(x, sum)) / input.len() as f32 + op.epsilon).sqrt();
            for ((out, x), gain) in out.iter_mut().zip(input).zip(gain) {
                *out = narrow(x * scale * gain);
            }
        },
    );
}

pub unsafe fn cross_entropy(tier: Tier, op: &CrossEntropy) {
    tier.for_each(
        op.logits.rows,
        op.logits.cols,
        #[inline(always)]
        |index| {
            // SAFETY: the caller's contract; a task has its own row.
            let (logits, target, loss) =
                unsafe { (row(&op.logits, index), op.targets.bits(index, 0), row_mut(&op.losses, index)) };
            let top = largest(logits);
            let total = sum(
                logits,
                #[inline(always)]
                |sum, logit| sum + exp(logit - top),
            );
            loss[0] = logits.get(target as usize).map_or(0.0, |logit| ln(total) - (logit - top));
        },
    );
}
