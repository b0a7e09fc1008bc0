//! The steps of SparseGPT, GPTQ, the channel permutation and BlockOBS.

use tb_kernels::ops::{BlockObs, GptqSweep, Overlap, SparseGptSweep};
use tb_kernels::score_key;

use super::convert::{store_row, widen_row};
use super::tier::Tier;
use super::tile::SIDE;
use crate::device::prune_one_block;
use crate::device::rows::{row, row_mut};

/// Sweeps one panel of columns, with a task for each row.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn sparsegpt_sweep(tier: Tier, op: &SparseGptSweep) {
    let m = op.pattern.m as usize;
    tier.for_each(
        op.weights.rows,
        op.weights.cols * 16,
        #[inline(always)]
        // SAFETY: the caller guarantees the contract, and a task has its own row.
        |index| unsafe {
            let (weights, errors) = (row_mut::<f32>(&op.weights, index), row_mut::<f32>(&op.errors, index));
            let factor = |col: usize| row::<f32>(&op.factor, col as u64);
            errors.fill(0.0);
            for first in (0..weights.len()).step_by(m) {
                let kept = op.pattern.highest(|member| {
                    let col = first + member as usize;
                    score_key((weights[col] / factor(col)[col]).powi(2))
                });
                op.mask.set_bits(index, (first / m) as u64, kept);
                for col in (first..first + m).filter(|col| kept >> (col - first) & 1 == 0) {
                    let error = weights[col] / factor(col)[col];
                    (errors[col], weights[col]) = (error, 0.0);
                    for (weight, &factor) in weights[col + 1..].iter_mut().zip(&factor(col)[col + 1..]) {
                        *weight = (-error).mul_add(factor, *weight);
                    }
                }
            }
        },
    );
}

/// Rounds one panel of columns, with a task for each row.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn gptq_sweep(tier: Tier, op: &GptqSweep) {
    tier.for_each(
        op.weights.rows,
        op.weights.cols * 16,
        #[inline(always)]
        // SAFETY: the caller guarantees the contract, and a task has its own row.
        |index| unsafe {
            let (weights, errors) = (row_mut::<f32>(&op.weights, index), row_mut::<f32>(&op.errors, index));
            for col in 0..weights.len() {
                let ([scale, inverse], factor) = (op.scale_of(index, col as u64), row::<f32>(&op.factor, col as u64));
                let code = op.levels.nearest(weights[col] * inverse);
                let error = (-op.levels.level(code)).mul_add(scale, weights[col]) * factor[col].recip();
                (weights[col], errors[col]) = (code, error);
                for (weight, &factor) in weights[col + 1..].iter_mut().zip(&factor[col + 1..]) {
                    *weight = (-error).mul_add(factor, *weight);
                }
            }
        },
    );
}

/// Sums the overlaps of columns. A task takes a few columns, against a piece of their band at a time.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn overlap(tier: Tier, op: &Overlap) {
    const COLS_IN_TASK: usize = 8;
    const _: () = assert!(8usize.is_multiple_of(COLS_IN_TASK), "a task must lie in one band, whose width 8 divides");
    let (width, band) = (op.scores.cols, op.out.cols);
    let part = |left: u64, most: u64| op.scores.window(0, left, op.scores.rows, width.saturating_sub(left).min(most));
    tier.for_each(
        width.div_ceil(COLS_IN_TASK as u64),
        u64::MAX,
        #[inline(always)]
        // SAFETY: the caller guarantees the contract, and a task has its own rows of the output.
        |task| unsafe {
            let top = task * COLS_IN_TASK as u64;
            for left in (0..band).step_by(SIDE) {
                let count = (band - left).min(SIDE as u64);
                let (own, others) = (part(top, COLS_IN_TASK as u64), part(top - top % band + left, count));
                let (mut sums, mut firsts, mut seconds) =
                    ([[0.0; SIDE]; COLS_IN_TASK], [0.0; COLS_IN_TASK], [0.0; SIDE]);
                for index in 0..own.rows {
                    widen_row(&own, index, 0, &mut firsts);
                    widen_row(&others, index, 0, &mut seconds);
                    for (sums, first) in sums.iter_mut().zip(firsts) {
                        for (sum, second) in sums.iter_mut().zip(&seconds) {
                            *sum += f32::from_bits(first.abs().to_bits().min(second.abs().to_bits()));
                        }
                    }
                }
                let out = op.out.window(top, left, own.cols, count);
                (0..out.rows).zip(&sums).for_each(|(index, sums)| store_row(&out, index, sums));
            }
        },
    );
}

/// Runs the scalar reference on each block, compiled with the tier's target features.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn block_obs(tier: Tier, op: &BlockObs) {
    tier.for_each(
        op.count(),
        u64::from(op.length).pow(2),
        #[inline(always)]
        // SAFETY: the caller guarantees the contract, and a task has its own block.
        |block| unsafe { prune_one_block(op, block) },
    );
}
