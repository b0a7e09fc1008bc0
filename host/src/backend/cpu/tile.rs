//! f32 tiles that fit a core's cache, and the packing of a GEMM's operands into them.
//!
//! Tiles of A and of C are row-major. A tile of B is cut into panels of [`PANEL`] columns, each stored along K, so that
//! the micro-kernel reads it in one stream. The code calls the K dimension the depth.

use std::cell::RefCell;

use super::array::array_of;
use super::convert::widen_row;
use super::simd::prefetch;
#[cfg(target_arch = "x86_64")]
use super::tier::Instructions;
use super::tier::Tier;
use crate::types::Matrix;

/// Rows of C that the micro-kernel computes at once.
pub const MR: usize = 6;
const _: () = assert!(2 * MR + 2 < 16, "the accumulators, a row of B and a value of A must fit AVX2's 16 registers");

/// Columns in a panel of B.
pub const PANEL: usize = 16;
const _: () = assert!(PANEL * size_of::<f32>() == 64, "a panel's row must be one cache line and one AVX-512 vector");

/// Columns of any tile, and the depth of a tile of B. BLIS calls the latter KC.
pub const SIDE: usize = 16 * PANEL;
const _: () = assert!(SIDE.is_multiple_of(4 * PANEL), "the widest micro-kernel takes four whole panels");

/// Rows of a tile of A or of C.
pub const ROWS: usize = 48 * MR;
const _: () = assert!(ROWS >= SIDE.next_multiple_of(MR), "a square tile must fit, with its last strip of MR rows");
const _: () = assert!(ROWS.is_multiple_of(PANEL), "`for_each_piece` reads its lines of ROWS values in whole panels");

/// Tiles in a thread's scratch memory.
pub const SCRATCH_TILES: usize = 6;

/// A row-major tile of A or of C.
pub type Tile = [[f32; SIDE]; ROWS];
/// A tile of B, indexed by panel, depth and column.
pub type Panels = [[[f32; PANEL]; SIDE]; SIDE / PANEL];

/// One thread's tiles.
#[repr(C, align(64))]
pub struct Scratch {
    pub tiles: [Tile; SCRATCH_TILES],
    pub b: Panels,
    pub second_b: Panels,
    /// A tile of A in bf16, for the tiers that have bf16 instructions.
    pub a_bf16: [[u16; SIDE]; ROWS],
}

// SAFETY: it holds only floats and integers, for which zero bits are a value.
unsafe impl bytemuck::Zeroable for Scratch {}

thread_local! {
    static SCRATCH: RefCell<Option<Box<Scratch>>> = const { RefCell::new(None) };
}

/// Lends this thread's tiles, which hold whatever their last use left.
#[inline(always)]
pub fn with_scratch(work: impl FnOnce(&mut Scratch)) {
    // The box is taken out because, through `LocalKey::with`, `work` would not be inlined into the caller and so would
    // lose the tier's target features.
    let mut scratch = SCRATCH.take().unwrap_or_else(bytemuck::zeroed_box);
    work(&mut scratch);
    SCRATCH.set(Some(scratch));
}

/// How many rows ahead of the one being read a prefetch goes.
pub const PREFETCH_ROWS: u64 = 8;

/// Prefetches one row, which need not exist. A tile's rows are too short and too far apart for the hardware prefetcher.
#[inline(always)]
pub fn prefetch_row(matrix: &Matrix, index: u64) {
    let (mut address, end) = (matrix.at(index, 0), matrix.at(index, matrix.cols));
    while address < end {
        prefetch(address as usize);
        address += 64;
    }
}

/// Widens a matrix of at most [`ROWS`] x [`ROWS`], or its transpose, and calls `put(row, col, values)` for each piece.
/// No piece crosses a panel's edge.
///
/// # Safety
///
/// `source` is a float matrix in host memory that nothing writes during the call.
#[inline(always)]
pub unsafe fn for_each_piece(tier: Tier, source: &Matrix, transpose: bool, mut put: impl FnMut(usize, usize, &[f32])) {
    let (rows, cols) = (source.rows as usize, source.cols as usize);
    let mut lines = [[0.0; ROWS]; 8];
    for top in (0..rows).step_by(8) {
        let height = 8.min(rows - top);
        for (offset, line) in lines[..height].iter_mut().enumerate() {
            prefetch_row(source, (top + offset) as u64 + PREFETCH_ROWS);
            // SAFETY: the caller guarantees that `source` is readable, and the row exists.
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
/// `source` is a float matrix in host memory that nothing writes during the call.
#[inline(always)]
pub unsafe fn pack_a(tier: Tier, tile: &mut Tile, source: &Matrix, transpose: bool) {
    // SAFETY: the caller guarantees that `source` is readable, and only its own rows are read.
    unsafe {
        if transpose {
            return for_each_piece(
                tier,
                source,
                true,
                #[inline(always)]
                |row, col, values| tile[row][col..][..values.len()].copy_from_slice(values),
            );
        }
        for (index, line) in (0..source.rows).zip(tile) {
            prefetch_row(source, index + PREFETCH_ROWS);
            widen_row(source, index, 0, &mut line[..source.cols as usize]);
        }
    }
}

/// Copies a K x N matrix, or the transpose of an N x K one, into panels. The rest of the panels is unspecified.
///
/// # Safety
///
/// `source` is a float matrix in host memory that nothing writes during the call.
#[inline(always)]
pub unsafe fn pack_b(tier: Tier, panels: &mut Panels, source: &Matrix, transpose: bool) {
    let put = |row: usize, col: usize, values: &[f32]| {
        panels[col / PANEL][row][col % PANEL..][..values.len()].copy_from_slice(values);
    };
    // SAFETY: the caller guarantees that `source` is readable, and only its own rows are read.
    unsafe { for_each_piece(tier, source, transpose, put) }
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
    array_of(|col| array_of(|row| lines[row][left + col]))
}
