//! Matrix products. A task computes a few tiles side by side through all of their depth, and they share each
//! left tile.

use std::sync::atomic::{AtomicBool, Ordering};

use tb_kernels::ops::Gemm;

use super::dot::{self, Operands};
use super::tile::{self, Extent, ROWS, SIDE, Scratch, Tile};
use super::{PackedB, Tier, amx};
use crate::device::rows::row;
use crate::types::{CpuTier, DType, Error, Matrix, Result};

/// Rows of a task: its left tile then stays in L2 while the sums and the right operand pass by.
const HEIGHT: u64 = 192;
/// The most tiles of a task.
const TILES: u64 = 5;

/// A bf16 product takes its `b` from `packed`.
///
/// # Safety
///
/// That of [`Device::execute`](crate::device::Device::execute).
pub unsafe fn run(tier: Tier, op: &Gemm, packed: &PackedB) -> Result<()> {
    let (threads, is_sound) = (rayon::current_num_threads() as u64, AtomicBool::new(true));
    let (down, tiles) = (op.out.rows.div_ceil(HEIGHT), op.out.cols.div_ceil(SIDE as u64));
    // As wide as leaves each thread several tasks, so that none waits long at the end.
    let across = tiles.div_ceil(TILES).max((5 * threads).div_ceil(down.max(1)).min(op.out.cols.div_ceil(128)));
    let width = op.out.cols.div_ceil(across.max(1)).next_multiple_of(64);
    tier.for_each(
        down * across,
        u64::MAX,
        #[inline(always)]
        |task| {
            // The lowest rows are the fewest, but a triangle's longest.
            let task = if op.lower_only { down * across - 1 - task } else { task };
            let (top, left) = (task / across * HEIGHT, task % across * width);
            let bottom = op.out.rows.min(top + HEIGHT);
            let right = (left + width).min(if op.lower_only { bottom } else { op.out.cols });
            if left < right {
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
    op: &Gemm,
    packed: &PackedB,
    [top, left, rows, cols]: [u64; 4],
    scratch: &mut Scratch,
) -> bool {
    let Scratch { tiles: [a, all_sums @ ..], right: b, narrow: narrow_a, .. } = scratch;
    let (is_bf16, mut is_sound) = (op.a.dtype == DType::Bf16, true);
    let takes_pairs = is_bf16 && matches!(tier.name(), CpuTier::Amx | CpuTier::Avx512Bf16);
    let tiles = || {
        (left..left + cols)
            .step_by(SIDE)
            .map(|col| (col, op.out.window(top, col, rows, (left + cols - col).min(SIDE as u64))))
    };
    let mut extent = Extent { rows: rows as usize, cols: 0, depth: 0, accumulate: op.epilogue.accumulates() };
    // SAFETY: every window lies inside its matrix, and only this task touches its part of the output.
    unsafe {
        for ((_, out), sums) in tiles().zip(&mut *all_sums).filter(|_| extent.accumulate) {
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
            let own = slice(op.a, op.a_mn_major, top, rows);
            extent.depth = depth as usize;
            match takes_pairs {
                true => load_narrow(tier, narrow_a, &own, op.a_mn_major, extent),
                false => tile::load_left(tier, a, &own, op.a_mn_major),
            }
            if op.epilogue.negates() {
                a[..extent.rows].as_flattened_mut().iter_mut().for_each(|value| *value = -*value);
            }
            for ((col, out), sums) in tiles().zip(&mut *all_sums) {
                let (first_depth, first_col, extent) =
                    (first as usize, col as usize, Extent { cols: out.cols as usize, ..extent });
                if takes_pairs {
                    let operands = Operands { left: narrow_a, right: packed, first_depth, first_col, extent };
                    is_sound &= multiply_pairs(tier, sums, operands, own.address ^ out.address << 20);
                } else if is_bf16 {
                    // Each panel is widened just before its use, and so is in L1.
                    for col in (0..extent.cols).step_by(tile::kernel_width(tier)) {
                        packed.widen(tier, [first_depth, first_col + col], [extent.depth, tile::kernel_width(tier)], b);
                        tile::multiply_columns(tier, (sums, col), a, b, extent);
                    }
                } else {
                    tile::load_right(tier, b, &slice(op.b, op.b_mn_major, col, out.cols), !op.b_mn_major);
                    tile::multiply(tier, sums, a, b, extent);
                }
            }
            extent.accumulate = true;
        }
        for ((_, out), sums) in tiles().zip(&*all_sums) {
            for (index, sums) in (0..rows).zip(sums) {
                tile::store_row(&out, index, sums);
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
