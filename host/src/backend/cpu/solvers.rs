//! The solvers' steps, a row to a task. Each function's safety contract is that of `Device::execute`.

use tb_kernels::ops::{AdmmProject, BlockObs, SparseGptSweep};
use tb_kernels::{Nm, highest_two, score_key};

use super::Tier;
use super::tile::narrow;
use crate::backend::host::{row, row_mut};
use crate::backend::reference;

pub unsafe fn sparsegpt_sweep(tier: Tier, op: &SparseGptSweep) {
    let m = op.pattern.m as usize;
    tier.for_each(
        op.weights.rows,
        op.weights.cols * 16,
        #[inline(always)]
        // SAFETY: the caller's contract; a task has its own row.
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

/// The level of a weight that is kept whatever the cut.
const SAFE: u16 = u16::MAX;

pub unsafe fn admm_project(tier: Tier, op: &AdmmProject) {
    tier.for_each(
        op.state.rows,
        op.state.cols,
        #[inline(always)]
        // SAFETY: the caller's contract; a task has its own row.
        |index| unsafe {
            // A constant pattern lets the compiler unroll the groups.
            if op.pattern == Nm::TWO_OF_FOUR {
                project_row(op, index, Nm::TWO_OF_FOUR)
            } else {
                project_row(op, index, op.pattern)
            }
        },
    );
}

#[inline(always)]
unsafe fn project_row(op: &AdmmProject, index: u64, pattern: Nm) {
    let (mask, m) = (op.mask.known(pattern.mask_dtype()), pattern.m as usize);
    // SAFETY: the caller's contract. The row of `step` holds the weights' levels until it gets its own values.
    let (dense, state, levels) =
        unsafe { (row::<f32>(&op.dense, index), row_mut::<f32>(&op.state, index), row_mut::<u16>(&op.step, index)) };
    for (group, (values, levels)) in state.chunks_exact(m).zip(levels.chunks_exact_mut(m)).enumerate() {
        let key = |member: u32| values[member as usize].abs().to_bits();
        let safe = match op.drop {
            // SAFETY: the group exists.
            AdmmProject::KEEP_MASK => unsafe { mask.bits(index, group as u64) },
            _ if pattern == Nm::TWO_OF_FOUR => highest_two([key(0), key(1), key(2), key(3)]),
            _ => pattern.highest(key),
        };
        for member in 0..m {
            levels[member] = AdmmProject::level(values[member]) as u16 | 0u16.wrapping_sub((safe >> member & 1) as u16);
        }
    }
    let mut cut = SAFE - 1;
    if op.drop != AdmmProject::KEEP_MASK {
        // The highest level with fewer than `drop` candidates below it, bit by bit.
        cut = 0;
        for bit in (0..12).rev() {
            let below: u32 = levels.iter().map(|&level| u32::from(level < cut | 1 << bit)).sum();
            cut |= u16::from(below < op.drop) << bit;
        }
        for (group, levels) in levels.chunks_exact(m).enumerate() {
            let kept = (0..m).map(|member| u32::from(levels[member] > cut) << member).sum();
            // SAFETY: the group exists.
            unsafe { mask.set_bits(index, group as u64, kept) };
        }
    }
    for ((v, step), &w) in state.iter_mut().zip(levels).zip(dense) {
        let kept = *step > cut;
        *step = narrow(if kept { *v } else { -*v } - w);
        *v = if kept { w } else { w + *v };
    }
}

pub unsafe fn block_obs(tier: Tier, op: &BlockObs) {
    tier.for_each(
        op.count(),
        u64::from(op.length).pow(2),
        #[inline(always)]
        // SAFETY: the caller's contract; a task has its own block.
        |block| unsafe { reference::prune_one_block(op, block) },
    );
}
