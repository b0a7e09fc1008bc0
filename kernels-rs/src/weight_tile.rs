//! A tile of a linear layer's weights in shared memory, in any format, and the `mma` fragments that it gives.
//!
//! The weights lie as they do in global memory, a row for each feature, so no format is repacked for a GPU. A tile has
//! three parts: the fields, which may be bf16, then any 2:4 indices, then any scales. Each part is cut into boxes of at
//! most 128 bytes a row, which are swizzled as TMA does it. A *run* is 32 fields of a row, and gives two fragments.

use core::marker::PhantomData;

use crate::expander::scaled_pairs;
use crate::intrinsics::*;
use crate::levels::{Levels, group_shift};
use crate::matrix::{DType, Matrix};
use crate::ops::{AnyLinear, Linear};
use crate::tma::TensorMap;

/// The most bytes in a row of a box.
const BOX_WIDTH: u32 = 128;

/// The format and the shape of a kernel's tiles.
pub trait Tiling: Copy {
    /// The bits of a field: 4, 8, or 16 for bf16.
    const BITS: u32;
    /// Whether only the kept half of 2:4 weights is stored.
    const IS_SPARSE: bool;
    /// Features.
    const ROWS: u32;
    /// The most steps of K.
    const MAX_DEPTH: u32;
    /// The most boxes of fields. A tile has fewer steps of K if they would need more.
    const BOXES: u32 = 1;

    /// The fields in a row.
    const FIELDS: u32 = {
        let (wanted, fitting) = (Self::MAX_DEPTH >> Self::IS_SPARSE as u32, 8 * BOX_WIDTH * Self::BOXES / Self::BITS);
        if wanted < fitting { wanted } else { fitting }
    };
    /// Steps of K.
    const DEPTH: u32 = Self::FIELDS << Self::IS_SPARSE as u32;
    /// The scales that a row has room for.
    const SCALES: u32 = 8 * Self::BOXES;
    /// The bytes of a row in each of the three parts.
    const WIDTHS: [u32; 3] = [
        Self::FIELDS * Self::BITS / 8,
        if Self::IS_SPARSE { Self::DEPTH / 8 } else { 0 },
        if Self::BITS < 16 { 2 * Self::SCALES } else { 0 },
    ];
    /// Where each part starts.
    const STARTS: [u32; 3] = [0, Self::ROWS * Self::WIDTHS[0], Self::ROWS * (Self::WIDTHS[0] + Self::WIDTHS[1])];
    /// The bytes of a tile.
    const BYTES: u32 = Self::STARTS[2] + Self::ROWS * Self::WIDTHS[2];
}

/// What a kernel is compiled for several times over, so that its main loop does not branch on it.
#[derive(Clone, Copy)]
pub struct Variant {
    pub levels: Levels,
    /// So many neighbouring fields share their scale, or more.
    pub span: u32,
    /// Read anew in each variant, whose addresses would otherwise all be computed ahead and held in registers.
    pub lane: u32,
}

impl Variant {
    #[inline(always)]
    fn new(levels: Levels, span: u32) -> Self {
        Self { levels, span, lane: fresh_thread_index() % WARP }
    }
}

/// A tile's part of K. Its address is a multiple of 128, and of 1024 for TMA.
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
        T::BITS == 16 || T::FIELDS >> Self::new(op, 0, 0).shift <= T::SCALES
    }

    /// The tensor maps of the three parts, for boxes of so many rows. `encode` makes one for so many rows and bytes.
    pub fn tensor_maps<E>(
        op: &AnyLinear,
        rows: u32,
        encode: impl Fn(&Matrix, u32, u32) -> Result<TensorMap, E>,
    ) -> Result<[TensorMap; 3], E> {
        let map = |part: usize| match T::WIDTHS[part] {
            0 => Ok(TensorMap([0; 16])),
            width => encode(&Self::source(op, part), rows, width.min(BOX_WIDTH)),
        };
        Ok([map(0)?, map(1)?, map(2)?])
    }

    /// The spans that a kernel is compiled for, from the widest down. Groups of 64 are usual, and GGUF's have 32.
    const SPANS: [u32; 3] = {
        let narrowest = if T::FIELDS <= 16 * T::SCALES { 16 } else { 32 };
        [64 >> T::IS_SPARSE as u32, if T::BITS == 4 { 32 } else { narrowest }, narrowest]
    };

    /// The span of a layer's variant.
    #[inline(always)]
    pub fn span(op: &AnyLinear) -> u32 {
        let ([wide, middle, narrow], group) = (Self::SPANS, 1 << Self::new(op, 0, 0).shift);
        if group >= wide {
            wide
        } else if group >= middle {
            middle
        } else {
            narrow
        }
    }

    /// Calls `work` in a branch of its own for each variant of the format, and takes the layer's.
    #[inline(always)]
    pub fn specialized(op: &AnyLinear, mut work: impl FnMut(Variant)) {
        let ([wide, middle, narrow], span) = (Self::SPANS, Self::span(op));
        macro_rules! by_span {
            ($levels:expr) => {
                if span == wide {
                    work(Variant::new($levels, wide))
                } else if middle != wide && (span == middle || middle == narrow) {
                    work(Variant::new($levels, middle))
                } else {
                    work(Variant::new($levels, narrow))
                }
            };
        }
        match T::BITS {
            4 if op.levels == Levels::Iq4 => by_span!(Levels::Iq4),
            4 => by_span!(Levels::Int4),
            8 if op.levels == Levels::Fp8 => by_span!(Levels::Fp8),
            8 => by_span!(Levels::Int8),
            _ => work(Variant::new(op.levels, wide)),
        }
    }

    #[inline(always)]
    pub fn new(op: &AnyLinear, address: u32, step: u32) -> Self {
        let shift = group_shift(op.linear.input.cols >> T::IS_SPARSE as u32, op.scales.cols);
        Self { address, step, shift, tiling: PhantomData }
    }

    /// The matrix that a part comes from.
    #[inline(always)]
    fn source(op: &AnyLinear, part: usize) -> Matrix {
        match part {
            0 => op.linear.weights.known(if T::BITS == 16 { DType::Bf16 } else { DType::U32 }),
            1 => op.linear.indices.known(DType::U16),
            _ => op.scales.known(DType::Bf16),
        }
    }

    /// The first byte of a part's rows in global memory.
    #[inline(always)]
    fn first_byte(self, part: usize) -> u32 {
        T::WIDTHS[part] * if part == 2 { ((self.step * T::FIELDS) >> self.shift) / T::SCALES } else { self.step }
    }

    /// The address of a byte of a row. The same 16 bytes of eight rows lie in different banks.
    #[inline(always)]
    fn at(self, part: usize, row: u32, byte: u32) -> u32 {
        let width = T::WIDTHS[part].clamp(16, BOX_WIDTH);
        let own = (row % 8 * width) ^ ((row % 8 * width / 8) & (width - 16));
        // The byte comes last, so that a row's addresses need not each have a register.
        ((self.address + own) ^ (byte % width)) + (T::STARTS[part] + (byte / width * T::ROWS + row / 8 * 8) * width)
    }

    /// Starts the `cp.async`s that fill it. What lies past a row's end becomes 0, and a row past the last repeats that.
    ///
    /// # Safety
    ///
    /// The whole block of `THREADS` calls it, with a live layer of the tile's format. The tile lies in the block's shared
    /// memory, and nothing uses it until all threads have waited for their copies and for each other.
    #[inline(always)]
    pub unsafe fn fill<const THREADS: u32>(self, op: &AnyLinear, feature_of: impl Fn(u32) -> u32) {
        for part in 0..3 {
            let (Matrix { address, cols, stride, dtype, .. }, width) = (Self::source(op, part), T::WIDTHS[part]);
            let (pieces, [length, pitch]) = ((width / 16).max(1), [cols, stride].map(|n| (n * dtype.bytes()) as u32));
            let (own_row, own_byte) = (thread_index() / pieces, thread_index() % pieces * 16);
            let first = self.first_byte(part) + own_byte;
            for turn in 0..if width > 0 { (T::ROWS * pieces).div_ceil(THREADS) } else { 0 } {
                let row = own_row + turn * (THREADS / pieces);
                let feature = feature_of(row).min(op.linear.weights.rows as u32 - 1);
                let source = address + u64::from(first) + u64::from(feature) * u64::from(pitch);
                if T::ROWS * pieces >= THREADS || row < T::ROWS {
                    match part {
                        0 => stream_async(self.at(part, row, own_byte), source, first < length),
                        _ => cp_async(self.at(part, row, own_byte), source, length.saturating_sub(first).min(16)),
                    }
                }
            }
        }
    }

    /// Gives `load` each box of its rows from `top` on: its part, its address, and its first column in its matrix.
    #[cfg(target_feature = "sm_90a")]
    #[inline(always)]
    pub fn for_boxes(self, op: &AnyLinear, top: u32, load: impl Fn(usize, u32, u32)) {
        for part in 0..3 {
            for byte in (0..T::WIDTHS[part].div_ceil(BOX_WIDTH)).map(|index| index * BOX_WIDTH) {
                let col = (self.first_byte(part) + byte) / Self::source(op, part).dtype.bytes() as u32;
                load(part, self.at(part, 0, byte) + top * T::WIDTHS[part].min(BOX_WIDTH), col);
            }
        }
    }

    /// The address of a byte in the lane's upper row, among the 16 from `top` on, and in its lower row.
    #[inline(always)]
    fn own_rows(self, lane: u32, part: usize, top: u32, byte: u32) -> [u32; 2] {
        let width = T::WIDTHS[part].min(BOX_WIDTH);
        let upper = self.at(part, lane / 4, byte) + top * width;
        [upper, upper + 8 * width]
    }

    /// The 16 bytes of fields from `byte` on, in the lane's two rows.
    ///
    /// # Safety
    ///
    /// The tile is filled, and has those bytes in the 16 rows from `top` on. 16 divides `top` and `byte`.
    #[inline(always)]
    pub unsafe fn fields(self, variant: Variant, top: u32, byte: u32) -> [[u32; 4]; 2] {
        self.own_rows(variant.lane, 0, top, byte).map(|address| load_shared_128(address))
    }

    /// The bits of a field's scale, in the lane's two rows.
    ///
    /// # Safety
    ///
    /// The tile is filled and quantized, and has that field in the 16 rows from `top` on. 16 divides `top`.
    #[inline(always)]
    pub unsafe fn scales(self, variant: Variant, top: u32, field: u32) -> [u32; 2] {
        // Of the two terms, only one changes from tile to tile and only the other from field to field.
        let [earlier, within] = [((self.step * T::FIELDS) >> self.shift) % T::SCALES, field >> self.shift];
        let rows = match T::SCALES {
            8 => self.own_rows(variant.lane, 2, top, 0).map(|row| row + 2 * earlier + 2 * within),
            _ => self.own_rows(variant.lane, 2, top, 2 * (earlier + within) % BOX_WIDTH),
        };
        rows.map(|address| load_shared_16(address))
    }

    /// The A fragments of one or two runs of 16 rows, from the `first` run on.
    ///
    /// # Safety
    ///
    /// The whole warp calls it, with the layer's variant. The tile is filled, and has those runs in the rows from `top`
    /// on, which 16 divides. `runs` divides `first`.
    #[inline(always)]
    pub unsafe fn fragments(self, variant: Variant, top: u32, first: u32, runs: usize) -> [[u32; 4]; 4] {
        let (mut all, mut scales, mut words) = ([[0; 4]; 4], [0; 2], [[0; 4]; 2]);
        for index in 0..2 * runs {
            let byte = (32 * first + 16 * index as u32) * T::BITS / 8;
            if T::BITS == 16 {
                let own = self.at(0, variant.lane % 16, byte + variant.lane / 16 * 16);
                all[index] = ldmatrix::<false>(own + top * T::WIDTHS[0].min(BOX_WIDTH));
            } else {
                if (16 * index as u32).is_multiple_of(variant.span) {
                    scales = self.scales(variant, top, 32 * first + 16 * index as u32);
                }
                words = if T::BITS == 4 && index % 2 == 1 {
                    words.map(|[_, _, c, d]| [c, d, 0, 0])
                } else {
                    self.fields(variant, top, byte)
                };
                let pairs = |row: usize| scaled_pairs(variant.levels, scales[row], variant.lane, words[row]);
                let [upper, lower] = [pairs(0), pairs(1)];
                all[index] = [upper[0], lower[0], upper[1], lower[1]];
            }
        }
        all
    }

    /// The indices of both fragments of a run, as `mma.sp` takes them.
    ///
    /// # Safety
    ///
    /// The tile is filled and sparse, and has that run in the 16 rows from `top` on. 16 divides `top`.
    #[inline(always)]
    pub unsafe fn indices(self, variant: Variant, top: u32, run: u32) -> u32 {
        // What lies past the row's end is 0, and all valid indices are at least the padding's.
        let [upper, lower] = self
            .own_rows(variant.lane, 1, top, 8 * run + variant.lane % 4 * 2)
            .map(|address| load_shared_16(address).max(Linear::PADDING_INDICES));
        upper | lower << 16
    }
}
