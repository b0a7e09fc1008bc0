//! The inner product of the CPU: f32 tiles that fit a core's cache, and the register kernel that multiplies them.
//!
//! A left tile is row-major. A right tile is cut into panels of [`PANEL`] columns, each stored depth by depth, so that
//! the register kernel reads it in one stream.

use std::array::from_fn;
use std::cell::RefCell;

use half::f16;

use super::Tier;
use super::tier::Instructions;
use super::vector::{Vector, prefetch};
use crate::device::rows::{row, row_mut};
use crate::types::{DType, Matrix};

/// Rows of a left or a result tile.
pub const ROWS: usize = 48 * STRIP;
/// Columns of any tile, and the depth of a right one.
pub const SIDE: usize = 16 * PANEL;
/// Rows that the register kernel computes at once.
pub const STRIP: usize = 6;
/// One cache line.
pub const PANEL: usize = 16;

pub type Tile = [[f32; SIDE]; ROWS];
/// A tile from some row on.
type Rows = [[f32; SIDE]];
pub type Panels = [[[f32; PANEL]; SIDE]; SIDE / PANEL];

/// One thread's tiles.
#[repr(C, align(64))]
pub struct Scratch {
    pub tiles: [Tile; 6],
    pub right: Panels,
    pub second_right: Panels,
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

/// The value of a bf16.
#[inline(always)]
pub fn widen(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// The values of a word's low and high bf16.
#[inline(always)]
pub fn halves(word: u32) -> [f32; 2] {
    [f32::from_bits(word << 16), f32::from_bits(word & 0xffff_0000)]
}

/// The low ones of eight words, and the high ones.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "only x86 has a faster way"))]
pub fn split_words(tier: Tier, words: [u32; 8]) -> [[f32; 8]; 2] {
    #[cfg(target_arch = "x86_64")]
    if tier.instructions() != Instructions::Scalar {
        use std::arch::x86_64::*;
        // SAFETY: both vector tiers have AVX2.
        return bytemuck::cast(unsafe {
            let words = bytemuck::cast(words);
            [_mm256_slli_epi32::<16>(words), _mm256_and_si256(words, _mm256_set1_epi32(-1 << 16))]
        });
    }
    [0, 1].map(|half| words.map(|word| halves(word)[half]))
}

/// Joins each lane with the one half the lanes further on, until one is left.
#[inline(always)]
pub fn fold_halves(mut lanes: [f32; 32], join: impl Fn(f32, f32) -> f32) -> f32 {
    // Without this, the compiler would narrow the vectors of the loop that made the lanes.
    std::hint::black_box(&mut lanes);
    let sixteen: [f32; 16] = from_fn(|lane| join(lanes[lane], lanes[lane + 16]));
    let eight: [f32; 8] = from_fn(|lane| join(sixteen[lane], sixteen[lane + 8]));
    let [a, b, c, d] = from_fn(|lane| join(eight[lane], eight[lane + 4]));
    join(join(a, c), join(b, d))
}

/// Joins all values, in one order whatever the tier.
#[inline(always)]
pub fn reduce(values: &[f32], start: f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let ((chunks, rest), mut lanes) = (values.as_chunks::<32>(), [start; 32]);
    for chunk in chunks {
        (0..32).for_each(|lane| lanes[lane] = join(lanes[lane], chunk[lane]));
    }
    rest.iter().copied().fold(fold_halves(lanes, &join), &join)
}

/// Fills `out` with a row's elements from `col` on.
///
/// # Safety
///
/// That of [`row`].
#[inline(always)]
pub unsafe fn widen_row(matrix: &Matrix, index: u64, col: u64, out: &mut [f32]) {
    #[inline(always)]
    unsafe fn convert<T: Copy>(matrix: &Matrix, index: u64, col: u64, out: &mut [f32], wide: impl Fn(T) -> f32) {
        // SAFETY: the same contract.
        for (out, &value) in out.iter_mut().zip(&unsafe { row(matrix, index) }[col as usize..]) {
            *out = wide(value);
        }
    }
    // SAFETY: the same contract, and each type has the size of the elements.
    unsafe {
        match matrix.dtype {
            DType::Bf16 => convert(matrix, index, col, out, widen),
            DType::F16 => convert(matrix, index, col, out, f16::to_f32),
            _ => convert(matrix, index, col, out, |value: f32| value),
        }
    }
}

/// The inverse of [`widen_row`], for a whole row of f32 or bf16.
///
/// # Safety
///
/// That of [`row_mut`].
#[inline(always)]
pub unsafe fn store_row(out: &Matrix, index: u64, values: &[f32]) {
    // SAFETY: the same contract, and each type has the size of the elements.
    unsafe {
        match out.dtype {
            DType::Bf16 => row_mut(out, index).iter_mut().zip(values).for_each(|(out, &value)| *out = narrow(value)),
            _ => row_mut(out, index).copy_from_slice(&values[..out.cols as usize]),
        }
    }
}

/// Rows between the one that is read and the one that is asked for.
const AHEAD: u64 = 8;

/// A tile's rows are too short, and too far apart, for the CPU to foresee them.
#[inline(always)]
pub fn prefetch_row(matrix: &Matrix, index: u64) {
    (matrix.at(index, 0)..matrix.at(index, matrix.cols)).step_by(64).for_each(|address| prefetch(address as usize));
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
            prefetch_row(source, (top + offset) as u64 + AHEAD);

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
            prefetch_row(source, index + AHEAD);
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
pub fn transposed(tier: Tier, lines: &[[f32; ROWS]; 8], left: usize) -> [[f32; 8]; 8] {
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
    from_fn(|col| from_fn(|row| lines[row][left + col]))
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

/// Columns that the register kernel computes at once.
#[inline(always)]
pub fn kernel_width(tier: Tier) -> usize {
    match tier.instructions() {
        #[cfg(target_arch = "x86_64")]
        Instructions::Avx512 => 4 * PANEL,
        _ => PANEL,
    }
}

/// `sums = fma(left, right, sums)` over rising depth. What lies outside `extent` is unspecified afterwards.
#[inline(always)]
pub fn multiply(tier: Tier, sums: &mut Rows, left: &Rows, right: &Panels, extent: Extent) {
    for col in (0..extent.cols).step_by(kernel_width(tier)) {
        multiply_columns(tier, (sums, col), left, &right[col / PANEL..], extent);
    }
}

/// The same for [`kernel_width`] columns, whose panels are the first of `right`.
#[inline(always)]
pub fn multiply_columns(
    tier: Tier,
    sums: (&mut Rows, usize),
    left: &Rows,
    right: &[[[f32; PANEL]; SIDE]],
    extent: Extent,
) {
    // SAFETY: a `Tier` exists only if the CPU has its instructions.
    unsafe {
        match tier.instructions() {
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx512 => in_registers::<std::arch::x86_64::__m512, 4>(sums, left, right, extent),
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 => in_registers::<std::arch::x86_64::__m256, 2>(sums, left, right, extent),
            #[cfg(target_arch = "aarch64")]
            Instructions::Neon => in_registers::<std::arch::aarch64::float32x4_t, 4>(sums, left, right, extent),
            Instructions::Scalar => in_registers::<f32, 16>(sums, left, right, extent),
        }
    }
}

/// The register kernel: [`STRIP`] rows by so many vectors.
#[inline(always)]
unsafe fn in_registers<V: Vector, const VECTORS: usize>(
    (sums, col): (&mut Rows, usize),
    left: &Rows,
    right: &[[[f32; PANEL]; SIDE]],
    extent: Extent,
) {
    let width = VECTORS * V::LANES;
    let (right, places) =
        (&right[..width / PANEL], || (0..STRIP * VECTORS).map(|index| (index / VECTORS, index % VECTORS)));
    let strips = sums.as_chunks_mut::<STRIP>().0.iter_mut().zip(left.as_chunks::<STRIP>().0);
    for (sums, left) in strips.take(extent.rows.div_ceil(STRIP)) {
        sums.iter().for_each(|row| prefetch(row[col..].as_ptr().addr() + size_of_val(sums)));
        // SAFETY: the caller's CPU.
        unsafe {
            let mut registers = [[V::splat(0.0); VECTORS]; STRIP];
            if extent.accumulate {
                for (i, j) in places() {
                    registers[i][j] = V::load(&sums[i][col..][..width], j);
                }
            }
            // The next strip is in L2, and too short for the CPU to foresee.
            let (next, length) = (left.as_ptr().addr() + size_of_val(left), extent.depth.min(SIDE));
            for eight in 0..length / 8 {
                (0..3).for_each(|line| prefetch(next + (3 * eight + line) * 64));
                // Written out, because a core that shares its decoder with another has none to spare for counting.
                macro_rules! steps {
                    ($($step:literal)*) => { $(one_depth(&mut registers, left, right, 8 * eight + $step);)* };
                }
                steps!(0 1 2 3 4 5 6 7);
            }
            for depth in length / 8 * 8..length {
                one_depth(&mut registers, left, right, depth);
            }
            for (i, j) in places() {
                registers[i][j].store(&mut sums[i][col..][..width], j);
            }
        }
    }
}

#[inline(always)]
unsafe fn one_depth<V: Vector, const VECTORS: usize>(
    registers: &mut [[V; VECTORS]; STRIP],
    left: &[[f32; SIDE]; STRIP],
    right: &[[[f32; PANEL]; SIDE]],
    depth: usize,
) {
    let in_panel = PANEL / V::LANES;
    for (registers, row) in registers.iter_mut().zip(left) {
        for (j, register) in registers.iter_mut().enumerate() {
            // SAFETY: the caller's CPU.
            *register = unsafe {
                register.add_product(V::splat(row[depth]), V::load(&right[j / in_panel][depth], j % in_panel))
            };
        }
    }
}
