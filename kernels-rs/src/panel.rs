//! 64 x 64 panels of bf16 in shared memory, which feed the tensor cores.
//!
//! Panels have the 128-byte swizzle: a row is 128 bytes, and its 16-byte chunk `c` lies at place `c ^ (row mod 8)`. So
//! the eight rows that `ldmatrix` reads at once fall in different banks. TMA writes this layout and `wgmma` reads it.
//!
//! An operand is K-major if a row of the panel runs along K, and MN-major if it runs along M (for A) or N (for B).

use crate::intrinsics::*;
use crate::matrix::{CHUNK, DType, Matrix};

/// Rows, and columns, of a panel.
pub const SIDE: u32 = 64;
/// Bytes in a row of a panel.
pub const ROW_BYTES: u32 = SIDE * 2;
/// Bytes in a panel.
pub const BYTES: u32 = SIDE * ROW_BYTES;
/// The swizzle repeats every eight rows, and TMA and `wgmma` take it from the address. So a panel starts on a multiple
/// of this.
pub const ALIGNMENT: u32 = 8 * ROW_BYTES;
const _: () = assert!(ROW_BYTES == 128, "TMA and `wgmma` are told of a 128-byte swizzle");
const _: () = assert!(2 * CHUNK == 16, "the swizzle moves whole chunks of bf16");

/// The offset of a 16-byte chunk in swizzled rows of 128 bytes.
#[inline(always)]
pub fn swizzle(row: u32, chunk: u32) -> u32 {
    row * 128 + (chunk ^ (row % 8)) * 16
}

/// Along one side of a 16 x 16 square: where the square starts, and which half of it a lane addresses.
#[derive(Clone, Copy)]
struct Side {
    start: u32,
    half: u32,
}

/// A panel, by its address.
#[derive(Clone, Copy)]
pub struct Panel(pub u32);

impl Panel {
    /// The panel that lies `count` panels further on.
    #[inline(always)]
    pub fn skip(self, count: u32) -> Self {
        Self(self.0 + count * BYTES)
    }

    /// Starts a `cp.async` of the part of `source` whose corner is at `row` and `col`; what lies outside becomes 0.
    ///
    /// # Safety
    ///
    /// The whole block of `threads` calls it, with a live bf16 `source`. The panel lies in the block's shared memory,
    /// and nothing uses it until all threads have waited for their copies and for each other.
    #[inline(always)]
    pub unsafe fn fill(self, threads: u32, source: &Matrix, row: u64, col: u64) {
        let source = source.known(DType::Bf16);
        if !source.has_aligned_rows() {
            return self
                .fill_by_element(threads, &source, |down, right| (row + u64::from(down), col + u64::from(right)));
        }
        let thread = fresh_thread_index();
        let (own_row, chunk) = (thread / 8, thread % 8);
        let [rows_left, cols_left] = [source.rows.saturating_sub(row), source.cols.saturating_sub(col)];
        let bytes = 2 * (cols_left.min(SIDE.into()) as u32).saturating_sub(chunk * CHUNK as u32).min(CHUNK as u32);
        let mut address = source.at(row + u64::from(own_row), col + u64::from(chunk * CHUNK as u32));
        for step in (0..SIDE * 8 / threads).map(|step| step * (threads / 8)) {
            // A copy of no bytes reads nothing, so its address may lie outside.
            let bytes = if own_row + step < rows_left.min(SIDE.into()) as u32 { bytes } else { 0 };
            cp_async(self.0 + swizzle(own_row + step % 8, chunk) + step / 8 * 1024, address, bytes);
            address += 2 * source.stride * u64::from(threads / 8);
        }
    }

    /// Starts a `cp.async` of 128 of M or N from `mn` on, by 32 of K from `k` on. The second 64 of M or N take the place
    /// of the second 32 of K, so a fragment's `k` chooses between them.
    ///
    /// # Safety
    ///
    /// The contract of [`Self::fill`] holds.
    #[inline(always)]
    pub unsafe fn fill_folded<const MN_MAJOR: bool>(self, threads: u32, source: &Matrix, mn: u64, k: u64) {
        const HALF: u32 = SIDE / 2;
        let source = source.known(DType::Bf16);
        let origin = |down: u32, right: u32| {
            let (along_mn, along_k) = if MN_MAJOR { (right, down) } else { (down, right) };
            let (mn, k) = (mn + u64::from(along_k / HALF * SIDE + along_mn), k + u64::from(along_k % HALF));
            if MN_MAJOR { (k, mn) } else { (mn, k) }
        };
        if !source.has_aligned_rows() {
            return self.fill_by_element(threads, &source, origin);
        }
        let thread = fresh_thread_index();
        let (own_row, chunk) = (thread / 8 % (threads / 8), thread % 8);
        for step in (0..SIDE * 8 / threads).map(|step| step * (threads / 8)) {
            let (row, col) = origin(own_row + step, chunk * CHUNK as u32);
            let values = if row < source.rows { source.cols.saturating_sub(col).min(CHUNK as u64) } else { 0 };
            cp_async(
                self.0 + swizzle(own_row + step % 8, chunk) + step / 8 * 1024,
                source.at(row, col),
                2 * values as u32,
            );
        }
    }

    /// Fills it from rows that `cp.async` cannot read. `origin` maps a row and a column of the panel to the source's.
    ///
    /// # Safety
    ///
    /// The whole block of `threads` calls it, with a live bf16 `source`. The panel lies in the block's shared memory,
    /// and nothing uses it until the block's next barrier.
    #[inline(always)]
    unsafe fn fill_by_element(self, threads: u32, source: &Matrix, origin: impl Fn(u32, u32) -> (u64, u64)) {
        let thread = fresh_thread_index();
        let (mut own_row, lane) = (thread / WARP, thread % WARP);
        while own_row < SIDE {
            let (row, col) = origin(own_row, 2 * lane);
            let element = |col| if row < source.rows && col < source.cols { source.bits(row, col) } else { 0 };
            store_shared(self.0 + swizzle(own_row, lane / 4) + lane % 4 * 4, element(col) | element(col + 1) << 16);
            own_row += threads / WARP;
        }
    }

    /// The `wgmma` descriptor of the operand that starts at this panel, for the `k16`-th 16 of its 64 steps of K.
    #[cfg(target_feature = "sm_90a")]
    #[inline(always)]
    pub fn descriptor<const MN_MAJOR: bool>(self, k16: u32) -> u64 {
        const SWIZZLE_128: u64 = 1 << 62;
        const EIGHT_ROWS: u64 = 8 * 128;
        let (next_panel, k16_bytes) = if MN_MAJOR { (BYTES, 16 * 128) } else { (16, 16 * 2) };
        let start = ((self.0 & 0x3ffff) >> 4) + k16 * (k16_bytes >> 4);
        SWIZZLE_128 | (EIGHT_ROWS >> 4) << 32 | u64::from(next_panel >> 4 << 16 | start)
    }

    /// The A fragment of an `mma`: 16 of M from `mn` on, by 16 of K from `k` on.
    ///
    /// # Safety
    ///
    /// The whole warp calls it on a filled panel, and `mn` and `k` are multiples of 16 below [`SIDE`].
    #[inline(always)]
    pub unsafe fn a_fragment<const MN_MAJOR: bool>(self, mn: u32, k: u32) -> [u32; 4] {
        self.quarters::<MN_MAJOR>(Side { start: mn, half: lane() / 8 % 2 }, Side { start: k, half: lane() / 16 })
    }

    /// The B fragments of two `mma`s: 8 of N each from `mn` on, by 16 of K from `k` on.
    ///
    /// # Safety
    ///
    /// The whole warp calls it on a filled panel, and `mn` and `k` are multiples of 16 below [`SIDE`].
    #[inline(always)]
    pub unsafe fn b_fragments<const MN_MAJOR: bool>(self, mn: u32, k: u32) -> [[u32; 2]; 2] {
        let [a, b, c, d] =
            self.quarters::<MN_MAJOR>(Side { start: mn, half: lane() / 16 }, Side { start: k, half: lane() / 8 % 2 });
        [[a, b], [c, d]]
    }

    /// Loads the 16 x 16 square at `mn` and `k`. Each eight lanes name one 8 x 8 quarter, by its half of each side.
    ///
    /// # Safety
    ///
    /// The whole warp calls it on a filled panel, and each side starts at a multiple of 16 below [`SIDE`].
    #[inline(always)]
    unsafe fn quarters<const MN_MAJOR: bool>(self, mn: Side, k: Side) -> [u32; 4] {
        let (row, col) = if MN_MAJOR { (k, mn) } else { (mn, k) };
        // The lane's part stays apart from the square's, so that one register serves a whole column of squares.
        let own = swizzle(8 * row.half + lane() % 8, col.half) ^ (2 * col.start);
        ldmatrix::<MN_MAJOR>(self.0 + own + row.start * 128)
    }
}

/// Stores two neighbours of an `mma` result, as far as they lie inside a bf16 or f32 matrix.
///
/// # Safety
///
/// `out` is a live matrix of bf16 or f32.
#[inline(always)]
pub unsafe fn store_pair(out: &Matrix, row: u64, col: u64, pair: [f32; 2], accumulate: bool) {
    if row >= out.rows || col >= out.cols {
        return;
    }
    let (address, both) = (out.at(row, col), col + 1 < out.cols);
    if out.dtype == DType::Bf16 {
        let packed = pack_bf16(pair[0], pair[1]);
        if both && address.is_multiple_of(4) {
            return store_32(address, packed);
        }
        store_16(address, packed);
        if both {
            store_16(address + 2, packed >> 16);
        }
    } else {
        let put = |address, value: f32| {
            store_32(address, if accumulate { f32::from_bits(load_32(address)) + value } else { value }.to_bits());
        };
        put(address, pair[0]);
        if both {
            put(address + 4, pair[1]);
        }
    }
}
