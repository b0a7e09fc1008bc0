//! 64 x 64 panels of bf16 in shared memory, which feed the tensor cores.
//!
//! A row is 128 bytes, and its 16-byte chunk `c` lies at place `c ^ (row mod 8)`. So the eight rows that `ldmatrix`
//! reads at once fall in different banks. It is also the layout that Hopper's copy engine writes.

use crate::intrinsics::*;
use crate::matrix::{CHUNK, DType, Matrix};

/// Rows, and columns, of a panel.
pub const SIDE: u32 = 64;
/// Bytes in a panel.
pub const BYTES: u32 = SIDE * SIDE * 2;

/// The offset of a 16-byte chunk in swizzled rows of 128 bytes.
#[inline(always)]
pub fn swizzle(row: u32, chunk: u32) -> u32 {
    row * 128 + (chunk ^ (row % 8)) * 16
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

    /// Starts copying the part of `source` whose corner is at `row` and `col`; what lies outside becomes zero.
    ///
    /// All `threads` of the block call it, and later wait for their copies and for each other.
    #[inline(always)]
    pub unsafe fn fill(self, threads: u32, source: &Matrix, row: u64, col: u64) {
        let source = source.known(DType::Bf16);
        if !source.has_aligned_rows() {
            return self.fill_by_element(threads, &source, row, col);
        }
        let thread = fresh_thread_index();
        let (own_row, chunk) = (thread / 8, thread % 8);
        let [rows_left, cols_left] = [source.rows.saturating_sub(row), source.cols.saturating_sub(col)];
        let bytes = 2 * (cols_left.min(SIDE.into()) as u32).saturating_sub(chunk * CHUNK as u32).min(CHUNK as u32);
        let mut address = source.at(row + u64::from(own_row), col + u64::from(chunk * CHUNK as u32));
        for step in (0..SIDE * 8 / threads).map(|step| step * (threads / 8)) {
            // A copy of no bytes reads nothing, so its address may lie outside.
            let bytes = if own_row + step < rows_left.min(SIDE.into()) as u32 { bytes } else { 0 };
            copy_async(self.0 + swizzle(own_row + step % 8, chunk) + step / 8 * 1024, address, bytes);
            address += 2 * source.stride * u64::from(threads / 8);
        }
    }

    #[inline(always)]
    unsafe fn fill_by_element(self, threads: u32, source: &Matrix, row: u64, col: u64) {
        let thread = fresh_thread_index();
        let (mut own_row, lane) = (thread / WARP, thread % WARP);
        let col = col + 2 * u64::from(lane);
        while own_row < SIDE {
            let row = row + u64::from(own_row);
            let element = |col| if row < source.rows && col < source.cols { source.bits(row, col) } else { 0 };
            store_shared(self.0 + swizzle(own_row, lane / 4) + lane % 4 * 4, element(col) | element(col + 1) << 16);
            own_row += threads / WARP;
        }
    }

    /// The `wgmma` descriptor of one of the four times 16 steps of depth in the panels from this one on.
    #[cfg(target_feature = "sm_90a")]
    #[inline(always)]
    pub fn descriptor<const DEPTH_MAJOR: bool>(self, part: u32) -> u64 {
        const SWIZZLE_128: u64 = 1 << 62;
        const EIGHT_ROWS: u64 = 8 * 128;
        let (next_panel, part_bytes) = if DEPTH_MAJOR { (BYTES, 16 * 128) } else { (16, 16 * 2) };
        let start = ((self.0 & 0x3ffff) >> 4) + part * (part_bytes >> 4);
        SWIZZLE_128 | (EIGHT_ROWS >> 4) << 32 | u64::from(next_panel >> 4 << 16 | start)
    }

    /// The left operand of an `mma`: 16 outer indices by 16 of depth. With `DEPTH_MAJOR`, a row is one depth.
    #[inline(always)]
    pub unsafe fn left<const DEPTH_MAJOR: bool>(self, outer: u32, depth: u32) -> [u32; 4] {
        self.quarters::<DEPTH_MAJOR>([outer, lane() / 8 % 2], [depth, lane() / 16])
    }

    /// The right operands of two `mma`s, 8 outer indices each.
    #[inline(always)]
    pub unsafe fn right<const DEPTH_MAJOR: bool>(self, outer: u32, depth: u32) -> [[u32; 2]; 2] {
        let [a, b, c, d] = self.quarters::<DEPTH_MAJOR>([outer, lane() / 16], [depth, lane() / 8 % 2]);
        [[a, b], [c, d]]
    }

    /// Each eight lanes name one 8 x 8 quarter: along each side, the square's start and which half of it.
    #[inline(always)]
    unsafe fn quarters<const DEPTH_MAJOR: bool>(self, outer: [u32; 2], depth: [u32; 2]) -> [u32; 4] {
        let ([row, row_half], [col, col_half]) = if DEPTH_MAJOR { (depth, outer) } else { (outer, depth) };
        // The lane's part stays apart from the square's, so that one register serves a whole column of squares.
        let own = swizzle(8 * row_half + lane() % 8, col_half) ^ (2 * col);
        load_matrices::<DEPTH_MAJOR>(self.0 + own + row * 128)
    }
}

/// Stores two neighbours of an `mma` result, as far as they lie inside a bf16 or f32 matrix.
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
