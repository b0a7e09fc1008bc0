//! Matrix products. A task computes one tile of the output through all of its depth.

use std::sync::atomic::{AtomicBool, Ordering};

use tb_kernels::ops::MatMul;

use super::dot::{self, Operands};
use super::tile::{self, Extent, ROWS, SIDE, Scratch, Tile, narrow};
use super::{PackedB, Tier, amx};
use crate::backend::host::{row, row_mut};
use crate::types::{CpuTier, DType, Error, Matrix, Result};

/// A bf16 product takes its `b` from `packed`.
///
/// # Safety
///
/// That of [`Device::execute`](crate::device::Device::execute).
pub unsafe fn run(tier: Tier, op: &MatMul, packed: &PackedB) -> Result<()> {
    let (across, is_sound) = (op.out.cols.div_ceil(SIDE as u64), AtomicBool::new(true));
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
                    |scratch| {
                        // SAFETY: the caller's contract; tasks have different tiles.
                        let passed =
                            unsafe { compute_tile(tier, op, packed, [top, left, bottom - top, right - left], scratch) };
                        is_sound.fetch_and(passed, Ordering::Relaxed);
                    },
                );
            }
        },
    );
    let fault = "AMX gave a wrong sum, as it can on an oversubscribed virtual machine; use --device cpu";
    if is_sound.into_inner() { Ok(()) } else { Err(Error::Device(fault.into())) }
}

/// Gives whether it passed its tier's checks.
#[inline(always)]
unsafe fn compute_tile(
    tier: Tier,
    op: &MatMul,
    packed: &PackedB,
    [top, left, rows, cols]: [u64; 4],
    scratch: &mut Scratch,
) -> bool {
    let Scratch { tiles: [sums, a, ..], right: b, narrow: narrow_a } = scratch;
    let (out, mut is_sound) = (op.out.window(top, left, rows, cols), true);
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
            let (own, is_bf16) = (slice(op.a, op.a_depth_major, top, rows), op.a.dtype == DType::Bf16);
            extent.depth = depth as usize;
            if is_bf16 && matches!(tier.name(), CpuTier::Amx | CpuTier::Avx512Bf16) {
                load_narrow(tier, narrow_a, &own, op.a_depth_major, extent);
                let operands = Operands {
                    left: narrow_a,
                    right: packed,
                    first_depth: first as usize,
                    first_col: left as usize,
                    extent,
                };
                is_sound &= multiply_pairs(tier, sums, operands, own.address ^ out.address << 20);
            } else {
                tile::load_left(tier, a, &own, op.a_depth_major);
                match is_bf16 {
                    true => packed.widen([first as usize, left as usize], [extent.depth, extent.cols], b),
                    false => tile::load_right(tier, b, &slice(op.b, op.b_depth_major, left, cols), !op.b_depth_major),
                }
                if op.update.negates() {
                    a[..extent.rows].as_flattened_mut().iter_mut().for_each(|value| *value = -*value);
                }
                tile::multiply(tier, sums, a, b, extent);
            }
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
    is_sound
}

/// Like [`tile::load_left`], in bf16, with zeros up to a depth that 32 divides.
#[inline(always)]
unsafe fn load_narrow(tier: Tier, tile: &mut [[u16; SIDE]; ROWS], source: &Matrix, transpose: bool, extent: Extent) {
    // SAFETY: the caller's contract.
    unsafe {
        if transpose {
            tile::unpack(tier, source, true, |row, col, values| {
                tile[row][col..].iter_mut().zip(values).for_each(|(out, value)| *out = (value.to_bits() >> 16) as u16);
            });
        } else {
            (0..source.rows)
                .zip(&mut *tile)
                .for_each(|(index, out)| out[..extent.depth].copy_from_slice(row(source, index)));
        }
    }
    tile[..extent.rows].iter_mut().for_each(|row| row[extent.depth..extent.depth.next_multiple_of(32)].fill(0));
}

#[inline(always)]
fn multiply_pairs(tier: Tier, sums: &mut Tile, operands: Operands, salt: u64) -> bool {
    match (tier.name(), tier.is_modelled()) {
        // SAFETY: a tier that is not modelled exists only if the CPU has its instructions.
        #[cfg(target_arch = "x86_64")]
        (CpuTier::Amx, false) => return amx::multiply(&mut unsafe { amx::Native::new() }, sums, operands, salt),
        // SAFETY: as above.
        #[cfg(target_arch = "x86_64")]
        (_, false) => unsafe { dot::multiply_natively(sums, operands) },
        (CpuTier::Amx, _) => return amx::multiply(&mut amx::Model::default(), sums, operands, salt),
        _ => dot::multiply(sums, operands, dot::modelled),
    }
    true
}
