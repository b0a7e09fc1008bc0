//! The bf16 GEMM micro-kernel for AVX512-BF16, whose `vdpbf16ps` adds the dot products of 16 pairs to 16 sums.

use super::convert::widen;
use super::microkernel::Extent;
use super::pack_bf16::{Line, PackedB};
use super::tile::{MR, PANEL, ROWS, SIDE, Tile};

/// The operands of one step of a bf16 GEMM: a tile of A, zero-padded to a depth that 32 divides, and the part of the
/// packed B that starts at `first_depth` and `first_col`.
#[derive(Clone, Copy)]
pub struct Bf16Operands<'a> {
    pub a: &'a [[u16; SIDE]; ROWS],
    pub b: &'a PackedB,
    pub first_depth: usize,
    pub first_col: usize,
    pub extent: Extent,
}

impl Bf16Operands<'_> {
    /// The lines of B's panel at `col`, over this step's padded depth.
    #[inline(always)]
    pub fn panel(&self, col: usize) -> &[Line] {
        &self.b.panel(self.first_depth, self.first_col + col)[..self.extent.depth.div_ceil(32) * 16]
    }
}

type Sums = [f32; PANEL];

/// Emulates `vdpbf16ps` as Intel's manual defines it: the odd product first, and subnormals flushed to zero.
pub fn emulated(sums: Sums, a: [u16; 2], b: &Line) -> Sums {
    std::array::from_fn(|lane| {
        [1, 0].into_iter().fold(sums[lane], |sum, half| flushing_fma(a[half], b.0[lane][half], sum))
    })
}

/// An FMA of two bf16 values that flushes subnormal inputs and results to zero.
pub fn flushing_fma(a: u16, b: u16, sum: f32) -> f32 {
    let flushed = |value: f32| if value.is_subnormal() { 0f32.copysign(value) } else { value };
    let [a, b] = [a, b].map(|bits| flushed(widen(bits)));
    flushed(a.mul_add(b, flushed(sum)))
}

/// The micro-kernel, which keeps [`MR`] rows of four panels in registers. `dot` is the instruction or its emulation.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "an index also places a register in its tile")]
pub fn multiply(sums: &mut Tile, operands: Bf16Operands, dot: impl Fn(Sums, [u16; 2], &Line) -> Sums) {
    let Extent { rows, cols, depth, accumulate } = operands.extent;
    for col in (0..cols).step_by(4 * PANEL) {
        let panels = [0, 1, 2, 3].map(|panel| &operands.panel(col + panel * PANEL)[..depth.div_ceil(2)]);
        let strips = sums.as_chunks_mut::<MR>().0.iter_mut().zip(operands.a.as_chunks::<MR>().0);
        for (sums, left) in strips.take(rows.div_ceil(MR)) {
            let mut registers = [[[0.0; PANEL]; 4]; MR];
            for (i, j) in (0..4 * MR).map(|index| (index / 4, index % 4)).filter(|_| accumulate) {
                registers[i][j] = sums[i].as_chunks().0[col / PANEL + j];
            }
            for pair in 0..depth.div_ceil(2).min(SIDE / 2) {
                for i in 0..MR {
                    for j in 0..4 {
                        registers[i][j] = dot(registers[i][j], left[i].as_chunks().0[pair], &panels[j][pair]);
                    }
                }
            }
            for (i, j) in (0..4 * MR).map(|index| (index / 4, index % 4)) {
                sums[i].as_chunks_mut().0[col / PANEL + j] = registers[i][j];
            }
        }
    }
}

/// Runs [`multiply`] with the real instruction.
///
/// # Safety
///
/// The CPU has the target features that are enabled here.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bf16")]
pub fn multiply_natively(sums: &mut Tile, operands: Bf16Operands) {
    use std::arch::x86_64::*;
    use std::mem::transmute;
    // SAFETY: every one of these types is 64 bytes that may hold any bits.
    multiply(sums, operands, |sums, a, b| unsafe {
        let a = transmute::<__m512i, __m512bh>(_mm512_set1_epi32(bytemuck::cast(a)));
        transmute::<__m512, Sums>(_mm512_dpbf16_ps(transmute::<Sums, __m512>(sums), a, transmute::<Line, __m512bh>(*b)))
    });
}
