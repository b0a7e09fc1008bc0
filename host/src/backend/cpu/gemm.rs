//! The blocked GEMM for f32 and bf16 operands. A task computes a few tiles of C side by side through all of K, so that
//! they share each tile of A.

use std::sync::atomic::{AtomicBool, Ordering};

use tb_kernels::ops::Gemm;

use super::amx;
use super::bf16_dot::{self, Bf16Operands};
use super::convert::store_row;
use super::microkernel::{self, Extent};
use super::pack_bf16::PackedB;
use super::tier::Tier;
use super::tile::{self, ROWS, SCRATCH_TILES, SIDE, Scratch, Tile};
use crate::device::rows::row;
use crate::types::{CpuTier, DType, Error, Matrix, Result};

/// Rows of a task, few enough for its tile of A to stay in L2 while C and B pass by.
const MC: u64 = 192;
const _: () = assert!(MC as usize <= ROWS, "a task's rows must fit a tile");

/// The most tiles of C in a task.
const TILES_IN_TASK: u64 = 5;
const _: () = assert!((TILES_IN_TASK as usize) < SCRATCH_TILES, "scratch memory must hold them and a tile of A");

/// The rectangle of C that a task computes.
#[derive(Clone, Copy)]
struct Block {
    top: u64,
    left: u64,
    rows: u64,
    cols: u64,
}

/// Computes a GEMM. One of bf16 operands reads B from `packed` alone, and ignores `op.b`.
///
/// # Safety
///
/// `op.a`, `op.out` and an f32 `op.b` are allocated in host memory with the shapes and types of the contract, and
/// `op.out` overlaps neither operand.
pub unsafe fn run(tier: Tier, op: &Gemm, packed: &PackedB) -> Result<()> {
    let (threads, is_sound) = (rayon::current_num_threads() as u64, AtomicBool::new(true));
    let (down, tiles) = (op.out.rows.div_ceil(MC), op.out.cols.div_ceil(SIDE as u64));
    // Tasks are as wide as they can be while each thread still gets several, so that none waits long at the end.
    let across = tiles.div_ceil(TILES_IN_TASK).max((5 * threads).div_ceil(down.max(1)).min(op.out.cols.div_ceil(128)));
    let width = op.out.cols.div_ceil(across.max(1)).next_multiple_of(64);
    tier.for_each(
        down * across,
        u64::MAX,
        #[inline(always)]
        |task| {
            // A triangle's longest rows are at the bottom, so its tasks start there.
            let task = if op.lower_only { down * across - 1 - task } else { task };
            let (top, left) = (task / across * MC, task % across * width);
            let bottom = op.out.rows.min(top + MC);
            let right = (left + width).min(if op.lower_only { bottom } else { op.out.cols });
            if left < right {
                tile::with_scratch(
                    #[inline(always)]
                    |scratch| {
                        let block = Block { top, left, rows: bottom - top, cols: right - left };
                        // SAFETY: the caller guarantees the matrices, and tasks have different blocks of C.
                        let passed = unsafe { compute_block(tier, op, packed, block, scratch) };
                        is_sound.fetch_and(passed, Ordering::Relaxed);
                    },
                );
            }
        },
    );
    let fault = "AMX gave a wrong sum, as it can on an oversubscribed virtual machine; use --device cpu";
    if is_sound.into_inner() { Ok(()) } else { Err(Error::Device(fault.into())) }
}

/// Computes one block of C, and returns whether it passed the checks of AMX, if that is the tier.
///
/// # Safety
///
/// The matrices are as [`run`] requires, the block lies inside `op.out`, and no other thread uses it.
#[inline(always)]
unsafe fn compute_block(tier: Tier, op: &Gemm, packed: &PackedB, block: Block, scratch: &mut Scratch) -> bool {
    let Block { top, left, rows, cols } = block;
    let Scratch { tiles: [a, all_sums @ ..], b, a_bf16, .. } = scratch;
    let (is_bf16, mut is_sound) = (op.a.dtype == DType::Bf16, true);
    let has_bf16_instructions = is_bf16 && matches!(tier.name(), CpuTier::Amx | CpuTier::Avx512Bf16);
    let tiles = || {
        (left..left + cols)
            .step_by(SIDE)
            .map(|col| (col, op.out.window(top, col, rows, (left + cols - col).min(SIDE as u64))))
    };
    let mut extent = Extent { rows: rows as usize, cols: 0, depth: 0, accumulate: op.epilogue.accumulates() };
    // SAFETY: every window lies inside its matrix, and only this task touches its part of the output.
    unsafe {
        for ((_, out), sums) in tiles().zip(&mut *all_sums).filter(|_| extent.accumulate) {
            tile::pack_a(tier, sums, &out, false);
        }
        for first in (0..op.depth().max(1)).step_by(SIDE) {
            let depth = (op.depth() - first).min(SIDE as u64);
            let slice = |operand: Matrix, mn_major, outer, count| {
                if mn_major {
                    operand.window(first, outer, depth, count)
                } else {
                    operand.window(outer, first, count, depth)
                }
            };
            let a_block = slice(op.a, op.a_mn_major, top, rows);
            extent.depth = depth as usize;
            match has_bf16_instructions {
                true => pack_a_bf16(tier, a_bf16, &a_block, op.a_mn_major, extent),
                false => tile::pack_a(tier, a, &a_block, op.a_mn_major),
            }
            if op.epilogue.negates() {
                a[..extent.rows].as_flattened_mut().iter_mut().for_each(|value| *value = -*value);
            }
            for ((col, out), sums) in tiles().zip(&mut *all_sums) {
                let (first_depth, first_col, extent) =
                    (first as usize, col as usize, Extent { cols: out.cols as usize, ..extent });
                if has_bf16_instructions {
                    let operands = Bf16Operands { a: a_bf16, b: packed, first_depth, first_col, extent };
                    is_sound &= multiply_bf16(tier, sums, operands, a_block.address ^ out.address << 20);
                } else if is_bf16 {
                    // Each panel is widened just before its use, and so is in L1.
                    for col in (0..extent.cols).step_by(microkernel::nr(tier)) {
                        packed.widen(tier, first_depth, first_col + col, extent.depth, microkernel::nr(tier), b);
                        microkernel::multiply_columns(tier, sums, col, a, b, extent);
                    }
                } else {
                    tile::pack_b(tier, b, &slice(op.b, op.b_mn_major, col, out.cols), !op.b_mn_major);
                    microkernel::multiply(tier, sums, a, b, extent);
                }
            }
            extent.accumulate = true;
        }
        for ((_, out), sums) in tiles().zip(&*all_sums) {
            for (index, sums) in (0..rows).zip(sums) {
                store_row(&out, index, sums);
            }
        }
    }
    is_sound
}

/// Copies a bf16 matrix, or its transpose, into a tile, and pads it with zeros to a depth that 32 divides.
///
/// # Safety
///
/// `source` is a bf16 matrix in host memory that nothing writes during the call.
#[inline(always)]
unsafe fn pack_a_bf16(tier: Tier, tile: &mut [[u16; SIDE]; ROWS], source: &Matrix, transpose: bool, extent: Extent) {
    // SAFETY: the caller guarantees that `source` is readable bf16, and only its own rows are read.
    unsafe {
        if transpose {
            tile::for_each_piece(tier, source, true, |row, col, values| {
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

/// Runs the micro-kernel of a tier that has bf16 instructions, and returns whether it passed the checks of AMX.
#[inline(always)]
fn multiply_bf16(tier: Tier, sums: &mut Tile, operands: Bf16Operands, seed: u64) -> bool {
    match (tier.name(), tier.is_emulated()) {
        // SAFETY: a tier that is not emulated exists only if the CPU has its instructions.
        #[cfg(target_arch = "x86_64")]
        (CpuTier::Amx, false) => return amx::multiply(&mut unsafe { amx::Native::new() }, sums, operands, seed),
        // SAFETY: a tier that is not emulated exists only if the CPU has its instructions.
        #[cfg(target_arch = "x86_64")]
        (_, false) => unsafe { bf16_dot::multiply_natively(sums, operands) },
        (CpuTier::Amx, _) => return amx::multiply(&mut amx::Emulated::default(), sums, operands, seed),
        _ => bf16_dot::multiply(sums, operands, bf16_dot::emulated),
    }
    true
}
