//! The steps of SparseGPT, GPTQ, ADMM, the channel permutation and BlockOBS.

use tb_kernels::ops::{AdmmProject, BlockObs, GptqSweep, Overlap, SparseGptSweep};
use tb_kernels::{Nm, score_key};

use super::convert::{narrow, store_row, widen_row};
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

/// The level of a weight that is among its group's N largest, and so above every threshold.
const SAFE: i16 = i16::MAX;

/// Computes ADMM's projection and dual update, with a task for each row.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn admm_project(tier: Tier, op: &AdmmProject) {
    tier.for_each(
        op.state.rows,
        op.state.cols,
        #[inline(always)]
        // SAFETY: the caller guarantees the contract, and a task has its own row.
        |index| unsafe {
            // The row of `step` holds the weights' levels until it gets its own values.
            let (state, levels) = (row_mut::<f32>(&op.state, index), row_mut::<i16>(&op.step, index));
            let threshold = match op.pattern == Nm::TWO_OF_FOUR {
                true => update_two_of_four_mask(op.drop, state, levels, row_mut(&op.mask, index)),
                false => update_mask(op, index, state, levels),
            };
            for ((v, step), &w) in state.iter_mut().zip(levels).zip(row::<f32>(&op.dense, index)) {
                let kept = *step > threshold;
                *step = narrow(if kept { *v } else { -*v } - w) as i16;
                *v = if kept { w } else { w + *v };
            }
        },
    );
}

#[inline(always)]
fn level(value: f32, is_safe: bool) -> i16 {
    if is_safe { SAFE } else { AdmmProject::level(value) as i16 }
}

/// Finds the highest level that has fewer than `drop` candidates below it, by a radix search.
#[inline(always)]
fn find_threshold(levels: &[i16], drop: u32) -> i16 {
    let mut threshold = 0;
    for bit in (0..12).rev() {
        let mut below = 0;
        // Counting in 16 bits doubles the lanes.
        for chunk in levels.chunks(1 << 15) {
            below += u32::from(chunk.iter().map(|&level| u16::from(level < threshold | 1 << bit)).sum::<u16>());
        }
        threshold |= i16::from(below < drop) << bit;
    }
    threshold
}

/// Updates a row's mask, fills in its levels, and returns the level above which weights are kept.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument. `state`
/// and `levels` are as long as a row, and no other thread uses row `index` of the mask.
#[inline(always)]
unsafe fn update_mask(op: &AdmmProject, index: u64, state: &[f32], levels: &mut [i16]) -> i16 {
    let m = op.pattern.m as usize;
    for (group, (values, levels)) in (0..).zip(state.chunks_exact(m).zip(levels.chunks_exact_mut(m))) {
        let safe = match op.drop {
            // SAFETY: the caller guarantees the contract, and the group exists.
            AdmmProject::KEEP_MASK => unsafe { op.mask.bits(index, group) },
            _ => op.pattern.highest(|member| values[member as usize].abs().to_bits()),
        };
        (0..m).for_each(|member| levels[member] = level(values[member], safe >> member & 1 == 1));
    }
    if op.drop == AdmmProject::KEEP_MASK {
        return SAFE - 1;
    }
    let threshold = find_threshold(levels, op.drop);
    for (group, levels) in (0..).zip(levels.chunks_exact(m)) {
        let kept = (0..m).map(|member| u32::from(levels[member] > threshold) << member).sum();
        // SAFETY: the caller guarantees the contract, and the group exists.
        unsafe { op.mask.set_bits(index, group, kept) };
    }
    threshold
}

/// Does the work of [`update_mask`] for 2:4, in loops over groups that vectorize.
#[inline(always)]
fn update_two_of_four_mask(drop: u32, state: &[f32], levels: &mut [i16], mask: &mut [u8]) -> i16 {
    if drop == AdmmProject::KEEP_MASK {
        for (levels, &kept) in levels.as_chunks_mut::<4>().0.iter_mut().zip(&*mask) {
            *levels = LEVELS_OF_MASK[usize::from(kept & 15)];
        }
        return SAFE - 1;
    }
    for (levels, &[a, b, c, d]) in levels.as_chunks_mut::<4>().0.iter_mut().zip(state.as_chunks().0) {
        let beats = |first: f32, second: f32| i32::from(first.abs().to_bits() as i32 >= second.abs().to_bits() as i32);
        let (ab, ac, ad, bc, bd, cd) = (beats(a, b), beats(a, c), beats(a, d), beats(b, c), beats(b, d), beats(c, d));
        *levels = [
            level(a, ab + ac + ad >= 2),
            level(b, bc + bd - ab >= 1),
            level(c, cd - ac - bc >= 0),
            level(d, ad + bd + cd <= 1),
        ];
    }
    let threshold = find_threshold(levels, drop);
    for (kept, &[a, b, c, d]) in mask.iter_mut().zip(levels.as_chunks().0) {
        *kept = u8::from(a > threshold)
            | u8::from(b > threshold) << 1
            | u8::from(c > threshold) << 2
            | u8::from(d > threshold) << 3;
    }
    threshold
}

/// For each 2:4 mask, [`SAFE`] where it keeps a weight and 0 elsewhere.
const LEVELS_OF_MASK: [[i16; 4]; 16] = {
    let (mut table, mut bit) = ([[0; 4]; 16], 0);
    while bit < 64 {
        table[bit / 4][bit % 4] = if (bit / 4) >> (bit % 4) & 1 == 1 { SAFE } else { 0 };
        bit += 1;
    }
    table
};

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
