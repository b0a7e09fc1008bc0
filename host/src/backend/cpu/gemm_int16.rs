//! The int16 GEMM, for bf16 operands with [`Gemm::allow_int16`]. x86 multiplies twice as many int16 at once as f32.
//!
//! A task takes one square of C through all K blocks. A block is summed exactly in i32, then scaled and added in f32.

use tb_kernels::ops::Gemm;

use super::convert::store_row;
use super::pack_int16::{PANELS_IN_GROUP, PackedInt16, Panel};
use super::simd::{Int16Vector, PortableInt16};
#[cfg(target_arch = "x86_64")]
use super::tier::Instructions;
use super::tier::Tier;
use super::tile::{self, PANEL, SIDE, Scratch, Tile};
use crate::types::Matrix;

/// The side of a task's square of C. One K block of its operands fits L2.
const TASK: usize = 2 * PANELS_IN_GROUP * PANEL;
const _: () = assert!(TASK <= SIDE, "a square must fit a tile");
const _: () = assert!(TASK.is_multiple_of(PANELS_IN_GROUP * PANEL), "a square must be whole groups of panels");

/// Rows of C that the int16 micro-kernel computes at once.
const MR: usize = 4;
const _: () = assert!(PANEL.is_multiple_of(MR), "a strip must lie within one panel of A");

/// Packs the operands into `packed_a` and `packed_b`, and multiplies them. For `Xᵀ X`, one packing serves as both.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn run(tier: Tier, op: &Gemm, packed_a: &mut PackedInt16, packed_b: &mut PackedInt16) {
    let identity = |own: Matrix, is_mn_major| (own.address, own.rows, own.cols, own.stride, is_mn_major);
    // SAFETY: the caller guarantees that both operands are readable.
    let (a, b): (&PackedInt16, &PackedInt16) = unsafe {
        packed_a.pack(tier, op.a, op.a_mn_major);
        if identity(op.a, op.a_mn_major) == identity(op.b, op.b_mn_major) {
            (packed_a, packed_a)
        } else {
            packed_b.pack(tier, op.b, op.b_mn_major);
            (packed_a, packed_b)
        }
    };
    let [down, across] = [op.out.rows, op.out.cols].map(|length| length.div_ceil(TASK as u64));
    tier.for_each(
        down * across,
        u64::MAX,
        #[inline(always)]
        |task| {
            let [top, left] = [task / across, task % across].map(|index| index as usize * TASK);
            if !op.lower_only || left <= top {
                // SAFETY: the caller guarantees the contract, and tasks have different squares.
                tile::with_scratch(
                    #[inline(always)]
                    |scratch| unsafe { compute_square(tier, op, a, b, top, left, scratch) },
                );
            }
        },
    );
}

/// Computes the square of C whose corner is at row `top` and column `left`.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument. The
/// corner lies inside `op.out`, and no other thread uses the square.
#[inline(always)]
unsafe fn compute_square(
    tier: Tier,
    op: &Gemm,
    a: &PackedInt16,
    b: &PackedInt16,
    top: usize,
    left: usize,
    scratch: &mut Scratch,
) {
    let [rows, cols] = [op.out.rows as usize - top, op.out.cols as usize - left].map(|rest| rest.min(TASK));
    let (out, sums) = (op.out.window(top as u64, left as u64, rows as u64, cols as u64), &mut scratch.tiles[0]);
    // SAFETY: the caller guarantees the contract, and a `Tier` exists only if the CPU has its instructions.
    unsafe {
        match op.epilogue.accumulates() {
            true => tile::pack_a(tier, sums, &out, false),
            false => sums[..rows].iter_mut().for_each(|row| row[..cols].fill(0.0)),
        }
        for (number, first) in (0..op.depth() as usize).step_by(SIDE).enumerate() {
            let step = Step {
                a: &a.block(number)[top / PANEL..][..rows.div_ceil(PANEL)],
                b: &b.block(number)[left / PANEL..],
                cols,
                pairs: (op.depth() as usize - first).min(SIDE).div_ceil(2),
                lower_only: op.lower_only && top == left,
            };
            match tier.instructions() {
                #[cfg(target_arch = "x86_64")]
                Instructions::Avx512 if is_x86_feature_detected!("avx512vnni") => with_vnni(sums, step),
                #[cfg(target_arch = "x86_64")]
                Instructions::Avx512 | Instructions::Avx2 => with_avx2(sums, step),
                _ => microkernel::<PortableInt16, 2>(sums, step),
            }
        }
        (0..out.rows).zip(&*sums).for_each(|(index, sums)| store_row(&out, index, sums));
    }
}

/// One K block of a task's operands.
#[derive(Clone, Copy)]
struct Step<'a> {
    a: &'a [Panel],
    b: &'a [Panel],
    cols: usize,
    pairs: usize,
    lower_only: bool,
}

/// # Safety
///
/// The CPU has the target features that are enabled here.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512vnni,fma")]
fn with_vnni(sums: &mut Tile, step: Step) {
    // SAFETY: this function's target features cover the vector type.
    unsafe { microkernel::<std::arch::x86_64::__m512i, 4>(sums, step) }
}

/// # Safety
///
/// The CPU has the target features that are enabled here.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
fn with_avx2(sums: &mut Tile, step: Step) {
    // SAFETY: this function's target features cover the vector type.
    unsafe { microkernel::<std::arch::x86_64::__m256i, 2>(sums, step) }
}

/// Adds one K block to `sums`, with [`MR`] rows of `VECTORS` vectors in registers at a time.
///
/// # Safety
///
/// The CPU has the instructions of `V`.
#[inline(always)]
unsafe fn microkernel<V: Int16Vector, const VECTORS: usize>(sums: &mut Tile, step: Step) {
    const { assert!((PANELS_IN_GROUP * PANEL).is_multiple_of(VECTORS * V::LANES), "NR must divide a group of panels") };
    let (width, in_panel) = (VECTORS * V::LANES, PANEL / V::LANES);
    for col in (0..step.cols).step_by(width) {
        let right = &step.b[col / PANEL..][..width / PANEL];
        for top in (if step.lower_only { col } else { 0 }..step.a.len() * PANEL).step_by(MR) {
            let (left, strip) = (&step.a[top / PANEL], top % PANEL / MR);
            // SAFETY: the caller guarantees the instructions of `V`.
            unsafe {
                let mut registers = [[V::splat([0; 2]); VECTORS]; MR];
                for pair in 0..step.pairs.min(SIDE / 2) {
                    for (registers, &factors) in registers.iter_mut().zip(&left.lines[pair].0[strip * MR..]) {
                        for (j, register) in registers.iter_mut().enumerate() {
                            let others = V::load(&right[j / in_panel].lines[pair].0, j % in_panel);
                            *register = register.add_products(V::splat(factors), others);
                        }
                    }
                }
                for (i, registers) in registers.into_iter().enumerate() {
                    let scale = left.scales[strip * MR + i];
                    for (j, register) in registers.into_iter().enumerate() {
                        let scales = &right[j / in_panel].scales[j % in_panel * V::LANES..];
                        register.add_scaled(scale, scales, &mut sums[top + i][col + j * V::LANES..]);
                    }
                }
            }
        }
    }
}
