//! A kernel's view of memory: an address that travels with its shape and element type.

use crate::intrinsics::*;

/// Elements that a thread moves at once: 16 bytes of a 16-bit type.
pub const CHUNK: usize = 8;
const _: () = assert!(2 * CHUNK == size_of::<[u32; 4]>(), "a chunk of a 16-bit type is one 128-bit access");

/// The type of a matrix's elements.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DType {
    /// IEEE binary32.
    F32,
    /// IEEE binary16.
    F16,
    /// The upper half of a binary32.
    Bf16,
    /// Masks of groups up to 8.
    U8,
    /// Masks of groups up to 16.
    U16,
    /// Masks of groups up to 32, token ids and status words.
    U32,
}

impl DType {
    /// Bytes in one element.
    #[inline(always)]
    pub const fn bytes(self) -> u64 {
        // Arithmetic, because a `match` becomes a table in global memory.
        1 << (0b10_01_00_01_01_10 >> (2 * self as u32) & 3)
    }
}

/// A row-major matrix at any address that its element size divides.
///
/// The element type is a run-time value. All threads take the same branch on it, which costs a memory-bound kernel
/// nothing, and one kernel then serves every mixture of types.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    /// Where its first element lies.
    pub address: u64,
    /// Rows.
    pub rows: u64,
    /// Columns.
    pub cols: u64,
    /// Elements from the start of one row to the start of the next.
    pub stride: u64,
    /// Element type.
    pub dtype: DType,
}

impl Matrix {
    /// Stands for an optional argument that was left out.
    pub const ABSENT: Self = Self { address: 0, rows: 0, cols: 0, stride: 0, dtype: DType::F32 };

    /// Whether an optional argument was given.
    #[inline(always)]
    pub fn is_present(&self) -> bool {
        self.address != 0
    }

    /// Whether every row starts on a 16-byte boundary.
    #[inline(always)]
    pub fn has_aligned_rows(&self) -> bool {
        (self.address | (self.stride * self.dtype.bytes())).is_multiple_of(16)
    }

    /// Rows, and chunks in a row.
    #[inline(always)]
    pub fn chunks(&self) -> (u64, u64) {
        (self.rows, self.cols.div_ceil(CHUNK as u64))
    }

    /// The address of an element.
    #[inline(always)]
    pub fn at(&self, row: u64, col: u64) -> u64 {
        self.address + (row * self.stride + col) * self.dtype.bytes()
    }

    /// A rectangle of this matrix.
    #[inline(always)]
    pub fn window(&self, row: u64, col: u64, rows: u64, cols: u64) -> Self {
        Self { address: self.at(row, col), rows, cols, ..*self }
    }

    /// The same matrix, with a type that the compiler knows, so that it drops the other types' code.
    #[inline(always)]
    pub fn known(&self, dtype: DType) -> Self {
        Self { dtype, ..*self }
    }

    /// An element's bits, zero-extended.
    ///
    /// # Safety
    ///
    /// The matrix is live, and has that element.
    #[inline(always)]
    pub unsafe fn bits(&self, row: u64, col: u64) -> u32 {
        match self.dtype.bytes() {
            1 => load_8(self.at(row, col)),
            2 => load_16(self.at(row, col)),
            _ => load_32(self.at(row, col)),
        }
    }

    /// Stores the low bits of `bits` as an element.
    ///
    /// # Safety
    ///
    /// The matrix is live, and has that element.
    #[inline(always)]
    pub unsafe fn set_bits(&self, row: u64, col: u64, bits: u32) {
        match self.dtype.bytes() {
            1 => store_8(self.at(row, col), bits),
            2 => store_16(self.at(row, col), bits),
            _ => store_32(self.at(row, col), bits),
        }
    }

    /// A floating-point element, widened.
    ///
    /// # Safety
    ///
    /// The matrix is live and of a float type, and has that element.
    #[inline(always)]
    pub unsafe fn get(&self, row: u64, col: u64) -> f32 {
        let address = self.at(row, col);
        match self.dtype {
            DType::F16 => widen_f16(load_16(address)),
            DType::Bf16 => f32::from_bits(load_16(address) << 16),
            _ => f32::from_bits(load_32(address)),
        }
    }

    /// Stores a floating-point element, rounded to nearest even.
    ///
    /// # Safety
    ///
    /// The matrix is live and of a float type, and has that element.
    #[inline(always)]
    pub unsafe fn set(&self, row: u64, col: u64, value: f32) {
        let address = self.at(row, col);
        match self.dtype {
            DType::F16 => store_16(address, pack_f16(value, 0.0)),
            DType::Bf16 => store_16(address, pack_bf16(value, 0.0)),
            _ => store_32(address, value.to_bits()),
        }
    }

    /// The floating-point elements from `col` on, widened; zeros past the row's end.
    ///
    /// # Safety
    ///
    /// The matrix is live and of a float type, and has the element at `row` and `col`.
    #[inline(always)]
    pub unsafe fn load(&self, row: u64, col: u64) -> [f32; CHUNK] {
        self.widen(self.load_words(row, col))
    }

    /// [`Self::load`] without any test.
    ///
    /// # Safety
    ///
    /// The matrix is live and of a float type, and has a whole chunk there, which starts on 16 bytes.
    #[inline(always)]
    pub(crate) unsafe fn load_aligned(&self, row: u64, col: u64) -> [f32; CHUNK] {
        let [a, b, c, d] = load_128(self.at(row, col));
        let [e, f, g, h] = if self.dtype == DType::F32 { load_128(self.at(row, col) + 16) } else { [0; 4] };
        self.widen([a, b, c, d, e, f, g, h])
    }

    /// Two chunks, with one test of the fast path: a thread then has enough of a 16-bit type in flight.
    ///
    /// # Safety
    ///
    /// The matrix is live and of a float type, and has the element at `row` and `col`.
    #[inline(always)]
    pub(crate) unsafe fn load_two(&self, row: u64, col: u64) -> [[f32; CHUNK]; 2] {
        let (address, next) = (self.at(row, col), col + CHUNK as u64);
        if self.dtype != DType::F32 && next + CHUNK as u64 <= self.cols && address.is_multiple_of(16) {
            let ([a, b, c, d], [e, f, g, h]) = (load_128(address), load_128(address + 16));
            return [self.widen([a, b, c, d, 0, 0, 0, 0]), self.widen([e, f, g, h, 0, 0, 0, 0])];
        }
        [self.load(row, col), if next < self.cols { self.load(row, next) } else { [0.0; CHUNK] }]
    }

    #[inline(always)]
    pub(crate) fn widen(&self, words: [u32; CHUNK]) -> [f32; CHUNK] {
        let mut values = [0.0; CHUNK];
        match self.dtype {
            DType::F16 => (0..CHUNK).for_each(|i| values[i] = widen_f16(words[i / 2] >> (i % 2 * 16))),
            DType::Bf16 => (0..CHUNK).for_each(|i| values[i] = f32::from_bits(words[i / 2] >> (i % 2 * 16) << 16)),
            _ => (0..CHUNK).for_each(|i| values[i] = f32::from_bits(words[i])),
        }
        values
    }

    /// Stores floating-point elements from `col` on, as far as the row's end.
    ///
    /// # Safety
    ///
    /// The matrix is live and of a float type, and has the element at `row` and `col`.
    #[inline(always)]
    pub unsafe fn store(&self, row: u64, col: u64, values: [f32; CHUNK]) {
        self.store_words(row, col, self.narrow(values));
    }

    /// The inverse of [`Self::widen`], which rounds to nearest even.
    #[inline(always)]
    pub(crate) fn narrow(&self, values: [f32; CHUNK]) -> [u32; CHUNK] {
        let mut words = [0; CHUNK];
        match self.dtype {
            DType::F16 => (0..CHUNK / 2).for_each(|i| words[i] = pack_f16(values[2 * i], values[2 * i + 1])),
            DType::Bf16 => (0..CHUNK / 2).for_each(|i| words[i] = pack_bf16(values[2 * i], values[2 * i + 1])),
            _ => (0..CHUNK).for_each(|i| words[i] = values[i].to_bits()),
        }
        words
    }

    /// A chunk of a floating-point row as it lies in memory: a 16-bit type fills the first four words.
    ///
    /// # Safety
    ///
    /// The matrix is live and of a float type, and has the element at `row` and `col`.
    #[inline(always)]
    pub(crate) unsafe fn load_words(&self, row: u64, col: u64) -> [u32; CHUNK] {
        let (address, count) = (self.at(row, col), self.count_from(col));
        let mut words = [0; CHUNK];
        if count == CHUNK && address.is_multiple_of(16) {
            [words[0], words[1], words[2], words[3]] = load_128(address);
            if self.dtype == DType::F32 {
                [words[4], words[5], words[6], words[7]] = load_128(address + 16);
            }
        } else {
            for i in 0..CHUNK {
                if i < count && self.dtype == DType::F32 {
                    words[i] = load_32(address + 4 * i as u64);
                } else if i < count {
                    words[i / 2] |= load_16(address + 2 * i as u64) << (i % 2 * 16);
                }
            }
        }
        words
    }

    /// [`Self::load_words`] for several rows of a 16-bit type, with one test of the fast path, so that all are in flight together.
    ///
    /// # Safety
    ///
    /// The matrix is live and of such a type, and has the element at `col` in each of those rows.
    #[inline(always)]
    pub(crate) unsafe fn load_rows<const COUNT: usize>(
        &self,
        col: u64,
        row: impl Fn(usize) -> u64,
    ) -> [[u32; CHUNK]; COUNT] {
        let mut rows = [[0; CHUNK]; COUNT];
        if self.has_aligned_rows() && col.is_multiple_of(CHUNK as u64) && self.count_from(col) == CHUNK {
            for turn in 0..COUNT {
                let [a, b, c, d] = load_128(self.at(row(turn), col));
                rows[turn] = [a, b, c, d, 0, 0, 0, 0];
            }
        } else {
            for turn in 0..COUNT {
                rows[turn] = self.load_words(row(turn), col);
            }
        }
        rows
    }

    /// Stores a chunk that is laid out as [`Self::load_words`] gives it.
    ///
    /// # Safety
    ///
    /// The matrix is live and of a float type, and has the element at `row` and `col`.
    #[inline(always)]
    pub(crate) unsafe fn store_words(&self, row: u64, col: u64, words: [u32; CHUNK]) {
        let (address, count) = (self.at(row, col), self.count_from(col));
        if count == CHUNK && address.is_multiple_of(16) {
            store_128(address, [words[0], words[1], words[2], words[3]]);
            if self.dtype == DType::F32 {
                store_128(address + 16, [words[4], words[5], words[6], words[7]]);
            }
        } else {
            for i in 0..CHUNK {
                if i < count && self.dtype == DType::F32 {
                    store_32(address + 4 * i as u64, words[i]);
                } else if i < count {
                    store_16(address + 2 * i as u64, words[i / 2] >> (i % 2 * 16));
                }
            }
        }
    }

    /// How much of a chunk lies inside the row.
    #[inline(always)]
    pub(crate) fn count_from(&self, col: u64) -> usize {
        (self.cols - col).min(CHUNK as u64) as usize
    }
}

/// A chunk of `value(0)`, `value(1)` and so on. Unlike `array::from_fn`, the host always inlines it too.
#[inline(always)]
pub(crate) fn chunk_of(mut value: impl FnMut(usize) -> f32) -> [f32; CHUNK] {
    let mut chunk = [0.0; CHUNK];
    for index in 0..CHUNK {
        chunk[index] = value(index);
    }
    chunk
}
