//! The inner product of the CPU: f32 tiles that fit a core's cache, and the register kernel that multiplies them.
//!
//! A left tile is row-major. A right tile is cut into panels of [`PANEL`] columns, each stored depth by depth, so that
//! the register kernel reads it in one stream.

use std::cell::RefCell;

use half::f16;

use super::Tier;
use super::tier::Instructions;
use crate::backend::host::row;
use crate::types::{DType, Matrix};

/// Rows of a left or a result tile.
pub const ROWS: usize = 48 * STRIP;
/// Columns of any tile, and the depth of a right one.
pub const SIDE: usize = 12 * PANEL;
/// Rows that the register kernel computes at once.
pub const STRIP: usize = 6;
/// One cache line.
pub const PANEL: usize = 16;

pub type Tile = [[f32; SIDE]; ROWS];
pub type Panels = [[[f32; PANEL]; SIDE]; SIDE / PANEL];

/// One thread's tiles.
#[repr(C, align(64))]
pub struct Scratch {
    pub tiles: [Tile; 6],
    pub right: Panels,
    /// A left tile in bf16.
    pub narrow: [[u16; SIDE]; ROWS],
}

// SAFETY: it is nothing but floats.
unsafe impl bytemuck::Zeroable for Scratch {}

thread_local! {
    static SCRATCH: RefCell<Option<Box<Scratch>>> = const { RefCell::new(None) };
}

/// Lends this thread's tiles, which hold whatever their last use left.
#[inline(always)]
pub fn with_scratch(work: impl FnOnce(&mut Scratch)) {
    // Taken out, because `work` would not be inlined into the caller's tier through `LocalKey::with`.
    let mut scratch = SCRATCH.take().unwrap_or_else(bytemuck::zeroed_box);
    work(&mut scratch);
    SCRATCH.set(Some(scratch));
}

/// The bits of the nearest bf16, without branches.
#[inline(always)]
pub fn narrow(value: f32) -> u16 {
    let rounded = value.to_bits().wrapping_add(0x7fff + (value.to_bits() >> 16 & 1)) >> 16;
    if value.is_nan() { 0x7fff } else { rounded as u16 }
}

/// Fills `out` with a row's elements from `col` on.
///
/// # Safety
///
/// That of [`row`].
#[inline(always)]
pub unsafe fn widen_row(matrix: &Matrix, index: u64, col: u64, out: &mut [f32]) {
    #[inline(always)]
    unsafe fn convert<T: Copy>(matrix: &Matrix, index: u64, col: u64, out: &mut [f32], widen: impl Fn(T) -> f32) {
        // SAFETY: the same contract.
        for (out, &value) in out.iter_mut().zip(&unsafe { row(matrix, index) }[col as usize..]) {
            *out = widen(value);
        }
    }
    // SAFETY: the same contract, and each type has the size of the elements.
    unsafe {
        match matrix.dtype {
            DType::Bf16 => convert(matrix, index, col, out, |bits: u16| f32::from_bits(u32::from(bits) << 16)),
            DType::F16 => convert(matrix, index, col, out, f16::to_f32),
            _ => convert(matrix, index, col, out, |value: f32| value),
        }
    }
}

/// Rows between the one that is read and the one that is asked for.
const AHEAD: u64 = 8;

/// A tile's rows are too short, and too far apart, for the CPU to foresee them.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "only x86 has the hint in stable Rust"))]
fn prefetch(matrix: &Matrix, index: u64) {
    #[cfg(target_arch = "x86_64")]
    for address in (matrix.at(index, 0)..matrix.at(index, matrix.cols)).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a hint reads nothing, so its address may lie anywhere.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address as usize)) };
    }
}

/// Hands over a matrix of at most [`ROWS`] x [`ROWS`], or its transpose, in pieces: `put(row, col, values)`. No piece
/// crosses a panel's edge.
#[inline(always)]
pub unsafe fn unpack(tier: Tier, source: &Matrix, transpose: bool, mut put: impl FnMut(usize, usize, &[f32])) {
    let (rows, cols) = (source.rows as usize, source.cols as usize);
    let mut lines = [[0.0; ROWS]; 8];
    for top in (0..rows).step_by(8) {
        let height = 8.min(rows - top);
        for (offset, line) in lines[..height].iter_mut().enumerate() {
            prefetch(source, (top + offset) as u64 + AHEAD);

            // SAFETY: the caller's contract; the row exists.
            unsafe { widen_row(source, (top + offset) as u64, 0, &mut line[..cols]) };
        }
        if transpose {
            for left in (0..cols).step_by(8) {
                let square = transposed(tier, &lines, left);
                for (offset, line) in square.iter().enumerate() {
                    put(left + offset, top, line);
                }
            }
        } else {
            for (offset, line) in lines[..height].iter().enumerate() {
                for left in (0..cols).step_by(PANEL) {
                    put(top + offset, left, &line[left..left + PANEL]);
                }
            }
        }
    }
}

/// Copies a matrix, or its transpose, into the corner of a tile. The rest of the tile is unspecified.
///
/// # Safety
///
/// That of [`row`], for all rows.
#[inline(always)]
pub unsafe fn load_left(tier: Tier, tile: &mut Tile, source: &Matrix, transpose: bool) {
    // SAFETY: the same contract.
    unsafe {
        if transpose {
            return unpack(
                tier,
                source,
                true,
                #[inline(always)]
                |row, col, values| tile[row][col..][..values.len()].copy_from_slice(values),
            );
        }
        for (index, line) in (0..source.rows).zip(tile) {
            prefetch(source, index + AHEAD);
            widen_row(source, index, 0, &mut line[..source.cols as usize]);
        }
    }
}

/// Like [`load_left`], for the right operand, whose rows are the depth.
///
/// # Safety
///
/// That of [`row`], for all rows.
#[inline(always)]
pub unsafe fn load_right(tier: Tier, panels: &mut Panels, source: &Matrix, transpose: bool) {
    let put = |row: usize, col: usize, values: &[f32]| {
        panels[col / PANEL][row][col % PANEL..][..values.len()].copy_from_slice(values);
    };
    // SAFETY: the same contract.
    unsafe { unpack(tier, source, transpose, put) }
}

/// The transpose of the 8 x 8 square that starts at column `left`.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "only x86 has a faster way"))]
fn transposed(tier: Tier, lines: &[[f32; ROWS]; 8], left: usize) -> [[f32; 8]; 8] {
    #[cfg(target_arch = "x86_64")]
    if tier.instructions() != Instructions::Scalar {
        use std::arch::x86_64::*;
        // SAFETY: both vector tiers have AVX, and each load takes a slice of eight.
        return unsafe {
            let mut rows = [_mm256_setzero_ps(); 8];
            for (row, line) in rows.iter_mut().zip(lines) {
                *row = _mm256_loadu_ps(line[left..left + 8].as_ptr());
            }
            macro_rules! exchange {
                ($low:expr, $high:expr, $($a:literal $b:literal),*) => {
                    rows = [$($low(rows[$a], rows[$b]), $high(rows[$a], rows[$b])),*];
                };
            }
            exchange!(_mm256_unpacklo_ps, _mm256_unpackhi_ps, 0 1, 2 3, 4 5, 6 7);
            exchange!(_mm256_shuffle_ps::<0x44>, _mm256_shuffle_ps::<0xee>, 0 2, 1 3, 4 6, 5 7);
            exchange!(_mm256_permute2f128_ps::<0x20>, _mm256_permute2f128_ps::<0x31>, 0 4, 1 5, 2 6, 3 7);
            std::mem::transmute::<[__m256; 8], [[f32; 8]; 8]>([
                rows[0], rows[2], rows[4], rows[6], rows[1], rows[3], rows[5], rows[7],
            ])
        };
    }
    std::array::from_fn(|col| std::array::from_fn(|row| lines[row][left + col]))
}

/// The part of a product to compute.
#[derive(Clone, Copy)]
pub struct Extent {
    pub rows: usize,
    pub cols: usize,
    pub depth: usize,
    /// Whether the sums go on from what the tile holds, or start at +0.
    pub accumulate: bool,
}

/// `sums = fma(left, right, sums)` over rising depth. What lies outside `extent` is unspecified afterwards.
#[inline(always)]
pub fn multiply(tier: Tier, sums: &mut Tile, left: &Tile, right: &Panels, extent: Extent) {
    /// The register kernel: `STRIP` rows by `$vectors` vectors.
    macro_rules! multiply_with {
        ($vectors:literal x $lanes:literal: $load:expr, $store:expr, $splat:expr, $fma:expr) => {
            for col in (0..extent.cols).step_by($vectors * $lanes) {
                let panels = &right[col / PANEL..][..$vectors * $lanes / PANEL];
                let strips = sums.as_chunks_mut::<STRIP>().0.iter_mut().zip(left.as_chunks::<STRIP>().0);
                for (sums, left) in strips.take(extent.rows.div_ceil(STRIP)) {
                    let mut registers = [[$splat(0.0); $vectors]; STRIP];
                    if extent.accumulate {
                        for (i, j) in (0..STRIP * $vectors).map(|index| (index / $vectors, index % $vectors)) {
                            registers[i][j] = $load(sums[i][col..][j * $lanes..][..$lanes].as_ptr());
                        }
                    }
                    for depth in 0..extent.depth.min(SIDE) {
                        for i in 0..STRIP {
                            let factor = $splat(left[i][depth]);
                            for j in 0..$vectors {
                                let vector = &panels[j * $lanes / PANEL][depth][j * $lanes % PANEL..];
                                registers[i][j] = $fma(factor, $load(vector.as_ptr()), registers[i][j]);
                            }
                        }
                    }
                    for (i, j) in (0..STRIP * $vectors).map(|index| (index / $vectors, index % $vectors)) {
                        $store(sums[i][col..][j * $lanes..][..$lanes].as_mut_ptr(), registers[i][j]);
                    }
                }
            }
        };
    }
    #[cfg(target_arch = "x86_64")]
    use std::arch::x86_64::*;
    // SAFETY: a `Tier` exists only if the CPU has its instructions, and each pointer is to a slice of one vector.
    unsafe {
        match tier.instructions() {
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx512 => {
                multiply_with!(4 x 16: _mm512_loadu_ps, _mm512_storeu_ps, _mm512_set1_ps, _mm512_fmadd_ps)
            }
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 => {
                multiply_with!(2 x 8: _mm256_loadu_ps, _mm256_storeu_ps, _mm256_set1_ps, _mm256_fmadd_ps)
            }
            #[cfg(target_arch = "aarch64")]
            Instructions::Neon => {
                use std::arch::aarch64::*;
                multiply_with!(4 x 4: vld1q_f32, vst1q_f32, vdupq_n_f32, |a, b, sum| vfmaq_f32(sum, a, b))
            }
            Instructions::Scalar => multiply_with!(16 x 1: std::ptr::read, std::ptr::write, f32::from, f32::mul_add),
        }
    }
}
