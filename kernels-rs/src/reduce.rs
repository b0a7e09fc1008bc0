//! The one order in which every kernel sums a row. A warp takes a row.

use crate::intrinsics::{WARP, block_index, lane, shuffle_xor, warp};
use crate::matrix::CHUNK;

/// Partial results of a row: column `c` goes to slot `c mod SLOTS`, in rising order.
///
/// The slots then fold in pairs at distances 4, 2 and 1, within a lane, and 128, 64, 32, 16 and 8, across lanes. The
/// order suits a warp with 16-byte loads and a CPU's vector registers alike.
pub const SLOTS: usize = WARP as usize * CHUNK;

/// Rows, and so warps, in a block.
pub(crate) const ROWS_IN_BLOCK: u32 = 4;

/// The row of this thread's warp.
#[inline(always)]
pub(crate) unsafe fn own_row() -> u64 {
    u64::from(block_index()) * u64::from(ROWS_IN_BLOCK) + u64::from(warp())
}

/// Visits the first column of each of this lane's chunks.
#[inline(always)]
pub(crate) unsafe fn for_own_chunks(cols: u64, mut visit: impl FnMut(u64)) {
    let mut col = u64::from(lane()) * CHUNK as u64;
    while col < cols {
        visit(col);
        col += SLOTS as u64;
    }
}

/// Folds the warp's slots; every lane gets the result.
#[inline(always)]
pub(crate) unsafe fn fold(mut slots: [f32; CHUNK], join: impl Fn(f32, f32) -> f32) -> f32 {
    for distance in [4, 2, 1] {
        for index in 0..distance {
            slots[index] = join(slots[index], slots[index + distance]);
        }
    }
    let mut value = slots[0];
    for distance in [16, 8, 4, 2, 1] {
        value = join(value, shuffle_xor(value, distance));
    }
    value
}
