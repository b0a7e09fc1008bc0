//! Matrix products. A task computes one tile of the output through all of its depth.

use tb_kernels::ops::MatMul;

use super::Tier;
use super::tile::{self, Extent, ROWS, SIDE, Scratch, narrow};
use crate::backend::host::row_mut;
use crate::types::{DType, Matrix};

/// # Safety
///
/// That of [`Device::execute`](crate::device::Device::execute).
pub unsafe fn run(tier: Tier, op: &MatMul) {
    let across = op.out.cols.div_ceil(SIDE as u64);
    tier.for_each(
        op.out.rows.div_ceil(ROWS as u64) * across,
        u64::MAX,
        #[inline(always)]
        |task| {
            let (top, left) = (task / across * ROWS as u64, task % across * SIDE as u64);
            let bottom = op.out.rows.min(top + ROWS as u64);
            let right = op.out.cols.min(left + SIDE as u64);
            // Rows above the tile's first column hold nothing of the lower triangle.
            let top = if op.lower_only { top.max(left) } else { top };
            if top < bottom {
                tile::with_scratch(
                    #[inline(always)]
                    // SAFETY: the caller's contract; tasks have different tiles.
                    |scratch| unsafe { compute_tile(tier, op, [top, left, bottom - top, right - left], scratch) },
                );
            }
        },
    );
}

#[inline(always)]
unsafe fn compute_tile(tier: Tier, op: &MatMul, [top, left, rows, cols]: [u64; 4], scratch: &mut Scratch) {
    let Scratch { tiles: [sums, a, ..], right: b } = scratch;
    let out = op.out.window(top, left, rows, cols);
    let mut extent = Extent { rows: rows as usize, cols: cols as usize, depth: 0, accumulate: op.update.accumulates() };
    // SAFETY: every window lies inside its matrix, and only this task touches `out`.
    unsafe {
        if extent.accumulate {
            tile::load_left(tier, sums, &out, false);
        }
        for first in (0..op.depth().max(1)).step_by(SIDE) {
            let depth = (op.depth() - first).min(SIDE as u64);
            let slice = |operand: Matrix, depth_major, outer, count| {
                if depth_major {
                    operand.window(first, outer, depth, count)
                } else {
                    operand.window(outer, first, count, depth)
                }
            };
            tile::load_left(tier, a, &slice(op.a, op.a_depth_major, top, rows), op.a_depth_major);
            tile::load_right(tier, b, &slice(op.b, op.b_depth_major, left, cols), !op.b_depth_major);
            if op.update.negates() {
                a[..extent.rows].as_flattened_mut().iter_mut().for_each(|value| *value = -*value);
            }
            extent.depth = depth as usize;
            tile::multiply(tier, sums, a, b, extent);
            extent.accumulate = true;
        }
        for (index, sums) in (0..rows).zip(sums) {
            if out.dtype == DType::Bf16 {
                for (out, &sum) in row_mut(&out, index).iter_mut().zip(&*sums) {
                    *out = narrow(sum);
                }
            } else {
                row_mut(&out, index).copy_from_slice(&sums[..extent.cols]);
            }
        }
    }
}
