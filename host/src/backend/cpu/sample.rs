//! Draws tokens from rows of logits, in loops that vectorize.

use tb_kernels::ops::Sample;
use tb_kernels::score_key;

use super::tier::Tier;
use crate::device::rows::row;

/// The logits whose largest is found at once.
const RUN: usize = 256;

/// Draws each row's token.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn run(tier: Tier, op: &Sample) {
    tier.for_each(
        op.logits.rows,
        op.logits.cols,
        #[inline(always)]
        // SAFETY: the caller guarantees the contract, and a task has its own row.
        |index| unsafe {
            op.choose(index, draw(row(&op.logits, index), op.temperatures.get(index, 0), op.streams.bits(index, 0)));
        },
    );
}

#[inline(always)]
fn draw(logits: &[f32], temperature: f32, stream: u32) -> u32 {
    // These integers sort as the floats do, and the search for their maximum vectorizes.
    let key = |value: &f32| score_key(*value) as i32 ^ i32::MIN;
    let (mut token, mut best, mut noisy) = (0, i32::MIN, [0.0; RUN]);
    for (first, mut run) in (0..).step_by(RUN).zip(logits.chunks(RUN)) {
        if temperature != 0.0 {
            for (place, (noisy, logit)) in noisy.iter_mut().zip(run).enumerate() {
                *noisy = logit + temperature * Sample::noise(stream, first + place as u32);
            }
            run = &noisy[..run.len()];
        }
        let mut top = i32::MIN;
        for value in run {
            top = top.max(key(value));
        }
        if top > best {
            (token, best) = (first + run.iter().position(|value| key(value) == top).unwrap_or(0) as u32, top);
        }
    }
    token
}
