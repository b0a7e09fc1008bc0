//! [Rough](MatMul::is_rough) products: a task takes a square of the output through all runs of both operands.

use tb_kernels::ops::Gemm;

use super::Tier;
use super::quantized::{Panel, Quantized, TOGETHER};
#[cfg(target_arch = "x86_64")]
use super::tier::Instructions;
use super::tile::{self, PANEL, SIDE, Scratch, Tile};
use super::vector::{Pairs, Portable};
use crate::types::Matrix;

/// The side of a task's square of the output. A run of its operands fits L2.
const TASK: usize = 2 * TOGETHER * PANEL;

/// # Safety
///
/// That of [`Device::execute`](crate::device::Device::execute).
pub unsafe fn run(tier: Tier, op: &Gemm, [left, right]: &mut [Quantized; 2]) {
    let identity = |own: Matrix, is_depth_major| (own.address, own.rows, own.cols, own.stride, is_depth_major);
    // SAFETY: the caller's contract.
    let operands: [&Quantized; 2] = unsafe {
        left.fill(tier, op.a, op.a_mn_major);
        if identity(op.a, op.a_mn_major) == identity(op.b, op.b_mn_major) {
            [left; 2]
        } else {
            right.fill(tier, op.b, op.b_mn_major);
            [left, right]
        }
    };
    let [down, across] = [op.out.rows, op.out.cols].map(|length| length.div_ceil(TASK as u64));
    tier.for_each(
        down * across,
        u64::MAX,
        #[inline(always)]
        |task| {
            let corner = [task / across, task % across].map(|index| index as usize * TASK);
            if !op.lower_only || corner[1] <= corner[0] {
                // SAFETY: the caller's contract; tasks have different squares.
                tile::with_scratch(
                    #[inline(always)]
                    |scratch| unsafe { square(tier, op, operands, corner, scratch) },
                );
            }
        },
    );
}

#[inline(always)]
unsafe fn square(tier: Tier, op: &Gemm, [a, b]: [&Quantized; 2], [top, left]: [usize; 2], scratch: &mut Scratch) {
    let [rows, cols] = [op.out.rows as usize - top, op.out.cols as usize - left].map(|rest| rest.min(TASK));
    let (out, sums) = (op.out.window(top as u64, left as u64, rows as u64, cols as u64), &mut scratch.tiles[0]);
    // SAFETY: the caller's contract, and a `Tier` exists only if the CPU has its instructions.
    unsafe {
        match op.epilogue.accumulates() {
            true => tile::load_left(tier, sums, &out, false),
            false => sums[..rows].iter_mut().for_each(|row| row[..cols].fill(0.0)),
        }
        for (number, first) in (0..op.depth() as usize).step_by(SIDE).enumerate() {
            let step = Step {
                left: &a.run(number)[top / PANEL..][..rows.div_ceil(PANEL)],
                right: &b.run(number)[left / PANEL..],
                cols,
                pairs: (op.depth() as usize - first).min(SIDE).div_ceil(2),
                lower_only: op.lower_only && top == left,
            };
            match tier.instructions() {
                #[cfg(target_arch = "x86_64")]
                Instructions::Avx512 if is_x86_feature_detected!("avx512vnni") => with_vnni(sums, step),
                #[cfg(target_arch = "x86_64")]
                Instructions::Avx512 | Instructions::Avx2 => with_avx2(sums, step),
                _ => in_registers::<Portable, 2>(sums, step),
            }
        }
        (0..out.rows).zip(&*sums).for_each(|(index, sums)| tile::store_row(&out, index, sums));
    }
}

/// One run of a task.
#[derive(Clone, Copy)]
struct Step<'a> {
    left: &'a [Panel],
    right: &'a [Panel],
    cols: usize,
    pairs: usize,
    lower_only: bool,
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512vnni,fma")]
fn with_vnni(sums: &mut Tile, step: Step) {
    // SAFETY: this function's features.
    unsafe { in_registers::<std::arch::x86_64::__m512i, 4>(sums, step) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
fn with_avx2(sums: &mut Tile, step: Step) {
    // SAFETY: this function's features.
    unsafe { in_registers::<std::arch::x86_64::__m256i, 2>(sums, step) }
}

/// The register kernel: four rows by so many vectors.
#[inline(always)]
unsafe fn in_registers<V: Pairs, const VECTORS: usize>(sums: &mut Tile, step: Step) {
    const STRIP: usize = 4;
    let (width, in_panel) = (VECTORS * V::LANES, PANEL / V::LANES);
    for col in (0..step.cols).step_by(width) {
        let right = &step.right[col / PANEL..][..width / PANEL];
        for top in (if step.lower_only { col } else { 0 }..step.left.len() * PANEL).step_by(STRIP) {
            let (left, strip) = (&step.left[top / PANEL], top % PANEL / STRIP);
            // SAFETY: the caller's CPU.
            unsafe {
                let mut registers = [[V::splat([0; 2]); VECTORS]; STRIP];
                for pair in 0..step.pairs.min(SIDE / 2) {
                    for (registers, &factors) in registers.iter_mut().zip(&left.lines[pair].0[strip * STRIP..]) {
                        for (j, register) in registers.iter_mut().enumerate() {
                            let others = V::load(&right[j / in_panel].lines[pair].0, j % in_panel);
                            *register = register.add_products(V::splat(factors), others);
                        }
                    }
                }
                for (i, registers) in registers.into_iter().enumerate() {
                    let unit = left.units[strip * STRIP + i];
                    for (j, register) in registers.into_iter().enumerate() {
                        let units = &right[j / in_panel].units[j % in_panel * V::LANES..];
                        register.add_scaled(unit, units, &mut sums[top + i][col + j * V::LANES..]);
                    }
                }
            }
        }
    }
}
