//! A tile of a linear layer's weights in shared memory, in any format, and the `mma` fragments that it gives.
//!
//! The weights lie as they do in global memory, a row for each feature, so no format is repacked for a GPU. A tile has
//! three parts: the fields, which may be bf16, then any 2:4 indices, then any scales. Each is swizzled as TMA does it.

use core::marker::PhantomData;

use crate::expander::Expander;
use crate::intrinsics::*;
use crate::levels::{Levels, group_shift};
use crate::matrix::{DType, Matrix};
use crate::ops::{AnyLinear, Linear};

/// The scales of a row in a tile, which take 16 bytes.
pub const SCALES: u32 = 8;

/// The format and the shape of a kernel's tiles.
pub trait Tiling: Copy {
    /// The bits of a field: 4, 8, or 16 for bf16.
    const BITS: u32;
    /// Whether only the kept half of 2:4 weights is stored.
    const IS_SPARSE: bool;
    /// Features.
    const ROWS: u32;
    /// The most steps of K. A tile has fewer if a row's fields would pass 128 bytes.
    const MAX_DEPTH: u32;

    /// The fields in a row.
    const FIELDS: u32 = {
        let (wanted, fitting) = (Self::MAX_DEPTH >> Self::IS_SPARSE as u32, 1024 / Self::BITS);
        if wanted < fitting { wanted } else { fitting }
    };
    /// Steps of K.
    const DEPTH: u32 = Self::FIELDS << Self::IS_SPARSE as u32;
    /// The bytes of a row in each of the three parts.
    const WIDTHS: [u32; 3] = [
        Self::FIELDS * Self::BITS / 8,
        if Self::IS_SPARSE { Self::DEPTH / 8 } else { 0 },
        if Self::BITS < 16 { 2 * SCALES } else { 0 },
    ];
    /// Where each part starts.
    const STARTS: [u32; 3] = [0, Self::ROWS * Self::WIDTHS[0], Self::ROWS * (Self::WIDTHS[0] + Self::WIDTHS[1])];
    /// The bytes of a tile.
    const BYTES: u32 = Self::STARTS[2] + Self::ROWS * Self::WIDTHS[2];
}

/// The offset of a row's first 16 bytes. Its later ones are at this offset xor their place in the row, so that the
/// same piece of eight rows lies in different banks.
#[inline(always)]
fn row_offset(width: u32, row: u32) -> u32 {
    (row * width) ^ (row * width / 8 & width.saturating_sub(16))
}

/// A tile's part of K.
#[derive(Clone, Copy)]
pub struct WeightTile<T> {
    address: u32,
    /// The tiles before it along K.
    step: u32,
    /// From a field's place in its row to its group.
    shift: u32,
    tiling: PhantomData<T>,
}

impl<T: Tiling> WeightTile<T> {
    /// Whether a tile has room for the scales of a layer that is in its format.
    #[inline]
    pub fn holds_scales(op: &AnyLinear) -> bool {
        T::BITS == 16 || T::FIELDS >> Self::new(op, 0, 0).shift <= SCALES
    }

    #[inline(always)]
    pub fn new(op: &AnyLinear, address: u32, step: u32) -> Self {
        let shift = group_shift(op.linear.input.cols >> T::IS_SPARSE as u32, op.scales.cols);
        Self { address, step, shift, tiling: PhantomData }
    }

    /// The address of a part.
    #[inline(always)]
    pub fn part(self, part: usize) -> u32 {
        self.address + T::STARTS[part]
    }

    /// For each part, the first byte of a row in global memory that the tile holds.
    #[inline(always)]
    pub fn first_bytes(self) -> [u32; 3] {
        let scales = ((self.step * T::FIELDS) >> self.shift) / SCALES;
        [self.step * T::WIDTHS[0], self.step * T::WIDTHS[1], scales * T::WIDTHS[2]]
    }

    /// Starts the `cp.async`s that fill it. What lies past a row's end becomes 0, and a row past the last repeats that.
    ///
    /// # Safety
    ///
    /// Each of `THREADS` calls it with its number, and a live layer of the tile's format. The tile lies in the block's
    /// shared memory, and nothing uses it until all those threads have waited for their copies and for each other.
    #[inline(always)]
    pub unsafe fn fill<const THREADS: u32>(self, op: &AnyLinear, thread: u32, feature_of: impl Fn(u32) -> u32) {
        let fields = op.linear.weights.known(if T::BITS == 16 { DType::Bf16 } else { DType::U32 });
        let parts = [fields, op.linear.indices.known(DType::U16), op.scales.known(DType::Bf16)];
        for part in 0..3 {
            let (Matrix { address, cols, stride, dtype, .. }, width) = (parts[part], T::WIDTHS[part]);
            let (pieces, [length, pitch]) = ((width / 16).max(1), [cols, stride].map(|n| (n * dtype.bytes()) as u32));
            let (own_row, own_byte) = (thread / pieces, thread % pieces * 16);
            let first = self.first_bytes()[part] + own_byte;
            for turn in 0..if width > 0 { (T::ROWS * pieces).div_ceil(THREADS) } else { 0 } {
                let row = own_row + turn * (THREADS / pieces);
                let feature = feature_of(row).min(fields.rows as u32 - 1);
                let source = address + u64::from(first) + u64::from(feature) * u64::from(pitch);
                let destination = self.part(part) + (row_offset(width, row) ^ own_byte);
                if T::ROWS * pieces < THREADS && row >= T::ROWS {
                    continue;
                }
                match part {
                    0 => stream_async(destination, source, first < length),
                    _ => cp_async(destination, source, length.saturating_sub(first).min(16)),
                }
            }
        }
    }

    /// The address of a byte in the lane's upper row, among the 16 from `top` on, and in its lower row.
    #[inline(always)]
    fn own_rows(self, part: usize, top: u32, byte: u32) -> [u32; 2] {
        let width = T::WIDTHS[part];
        let upper = self.part(part) + top * width + (row_offset(width, lane() / 4) ^ byte);
        [upper, upper + 8 * width]
    }

    /// The 16 bytes of fields from `byte` on, in the lane's two rows.
    ///
    /// # Safety
    ///
    /// The tile is filled, and has those bytes in the 16 rows from `top` on. 16 divides `top` and `byte`.
    #[inline(always)]
    pub unsafe fn fields(self, top: u32, byte: u32) -> [[u32; 4]; 2] {
        self.own_rows(0, top, byte).map(|address| load_shared_128(address))
    }

    /// The expanders of a field's group, in the lane's two rows.
    ///
    /// # Safety
    ///
    /// The tile is filled and quantized, and has that field in the 16 rows from `top` on. 16 divides `top`.
    #[inline(always)]
    pub unsafe fn expanders(self, levels: Levels, top: u32, field: u32) -> [Expander; 2] {
        // Two terms, of which only one changes from tile to tile and only the other from field to field.
        let [first, within] = [((self.step * T::FIELDS) >> self.shift) % SCALES, field >> self.shift];
        self.own_rows(2, top, 0).map(|row| Expander::new(levels, load_shared_16(row + 2 * first + 2 * within)))
    }

    /// The A fragments of 16 rows, from the `first` run of 32 fields on. Those past the tile's end are 0.
    ///
    /// # Safety
    ///
    /// The whole warp calls it, with the layer's levels. The tile is filled, and has the rows from `top` on, which 16
    /// divides. 4 divides `first`.
    #[inline(always)]
    pub unsafe fn eight_fragments(self, levels: Levels, top: u32, first: u32) -> [[u32; 4]; 8] {
        let (mut all, runs) = ([[0; 4]; 8], (T::FIELDS as usize / 32).min(4));
        // One branch for all runs, so that the usual case loads and converts half as many scales.
        if T::BITS < 16 && T::FIELDS <= 16 * SCALES && self.shift < 5 {
            for run in 0..runs {
                [all[2 * run], all[2 * run + 1]] = self.two_fragments(levels, true, top, first + run as u32);
            }
        } else {
            for run in 0..runs {
                [all[2 * run], all[2 * run + 1]] = self.two_fragments(levels, false, top, first + run as u32);
            }
        }
        all
    }

    /// The fragments of one run, which has two scales if it `is_fine`.
    ///
    /// # Safety
    ///
    /// The contract of [`Self::eight_fragments`] holds, and the tile has that run.
    #[inline(always)]
    unsafe fn two_fragments(self, levels: Levels, is_fine: bool, top: u32, index: u32) -> [[u32; 4]; 2] {
        if T::BITS == 16 {
            let own = row_offset(T::WIDTHS[0], lane() % 16) ^ (lane() / 16 * 16);
            return [0, 32]
                .map(|byte| ldmatrix::<false>(self.address + top * T::WIDTHS[0] + (own ^ (64 * index + byte))));
        }
        let (first, near) = (self.expanders(levels, top, 32 * index), self.fields(top, 4 * T::BITS * index));
        let second = if is_fine { self.expanders(levels, top, 32 * index + 16) } else { first };
        let far = if T::BITS == 4 { near.map(|[_, _, c, d]| [c, d, 0, 0]) } else { self.fields(top, 32 * index + 16) };
        [(first, near), (second, far)].map(|(expanders, words)| {
            let [upper, lower] = [0, 1].map(|row| expanders[row].own_pairs(words[row]));
            [upper[0], lower[0], upper[1], lower[1]]
        })
    }

    /// The indices of both fragments of the `index`-th run, as `mma.sp` takes them.
    ///
    /// # Safety
    ///
    /// The tile is filled and sparse, and has those fields in the 16 rows from `top` on. 16 divides `top`.
    #[inline(always)]
    pub unsafe fn indices(self, top: u32, index: u32) -> u32 {
        // What lies past the row's end is 0, and all valid indices are at least the padding's.
        let [upper, lower] = self
            .own_rows(1, top, 8 * index + lane() % 4 * 2)
            .map(|address| load_shared_16(address).max(Linear::PADDING_INDICES));
        upper | lower << 16
    }
}
