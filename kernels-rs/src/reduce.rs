//! The one order in which every kernel reduces a row, whether a warp does it or a single CPU thread.

use core::array::from_fn;

use crate::intrinsics::{WARP, block_index, lane, shuffle_xor, warp};
use crate::matrix::{CHUNK, Matrix, chunk_of};

/// Partial results of a row: column `c` goes to slot `c mod SLOTS`, in rising order.
///
/// The slots then fold in pairs at distances 4, 2 and 1, within a lane, and 128, 64, 32, 16 and 8, across lanes. The
/// order suits a warp with 16-byte loads and a CPU's vector registers alike.
pub const SLOTS: usize = WARP as usize * CHUNK;
const _: () = assert!(WARP == 32 && CHUNK == 8, "the folds are written out for these distances");

/// Rows, and so warps, in a block.
pub(crate) const ROWS_IN_BLOCK: u32 = 4;

/// The row of this thread's warp.
#[inline(always)]
pub(crate) fn own_row() -> u64 {
    u64::from(block_index()) * u64::from(ROWS_IN_BLOCK) + u64::from(warp())
}

/// One lane's slots, for `K` results at once.
pub type Slots<const K: usize> = [[f32; CHUNK]; K];

/// The threads that work on one row together.
pub trait RowThreads {
    /// Whether this is the thread that stores a row's single results.
    fn is_leader() -> bool;

    /// Visits the first column of each of this thread's chunks.
    fn for_chunks(cols: u64, visit: impl FnMut(u64));
}

/// The threads of a row, if they can also reduce it.
pub trait RowReducer: RowThreads {
    /// Lets `accumulate` add each chunk to its slots, and folds them with `join`. Every thread gets the result.
    ///
    /// # Safety
    ///
    /// All threads of the row call it, with the same `cols`.
    unsafe fn fold<const K: usize>(
        cols: u64,
        start: [f32; K],
        accumulate: impl Fn(u64, &mut Slots<K>),
        join: impl Fn([f32; K], [f32; K]) -> [f32; K],
    ) -> [f32; K];

    /// [`Self::fold`] for sums from +0.
    ///
    /// # Safety
    ///
    /// All threads of the row call it, with the same `cols`.
    #[inline(always)]
    unsafe fn sum<const K: usize>(cols: u64, accumulate: impl Fn(u64, &mut Slots<K>)) -> [f32; K] {
        Self::fold(cols, [0.0; K], accumulate, |a, b| from_fn(|k| a[k] + b[k]))
    }

    /// The largest number of a row and the first column that has it, which must be below 2^24. With no number above
    /// -∞, that is column 0.
    ///
    /// # Safety
    ///
    /// All threads of the row call it, with the same `cols`.
    #[inline(always)]
    unsafe fn argmax(cols: u64, chunk: impl Fn(u64) -> [f32; CHUNK]) -> (f32, u32) {
        let accumulate = |col: u64, [maxima, columns]: &mut Slots<2>| {
            let (values, count) = (chunk(col), (cols - col) as u32);
            let wins = |i: usize| (values[i] > maxima[i]) & ((i as u32) < count);
            *columns = chunk_of(|i| if wins(i) { col as u32 as f32 + i as f32 } else { columns[i] });
            *maxima = chunk_of(|i| if wins(i) { values[i] } else { maxima[i] });
        };
        let join = |a: [f32; 2], b: [f32; 2]| if (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1])) { a } else { b };
        let [max, column] = Self::fold(cols, [f32::NEG_INFINITY, 0.0], accumulate, join);
        (max, column as u32)
    }
}

/// `sums[i] = add(i, sums[i])` for the columns of the chunk at `col` that lie inside a matrix.
#[inline(always)]
pub(crate) fn add_inside(matrix: &Matrix, col: u64, sums: &mut [f32; CHUNK], add: impl Fn(usize, f32) -> f32) {
    let (added, count) = (chunk_of(|i| add(i, sums[i])), matrix.count_from(col));
    *sums = chunk_of(|i| if i < count { added[i] } else { sums[i] });
}

#[inline(always)]
fn fold_lane<const K: usize>(slots: Slots<K>, join: &impl Fn([f32; K], [f32; K]) -> [f32; K]) -> [f32; K] {
    let pair = |i: usize| join(from_fn(|k| slots[k][i]), from_fn(|k| slots[k][i + 4]));
    join(join(pair(0), pair(2)), join(pair(1), pair(3)))
}

/// A warp, whose lanes take the chunks in turn and meet by shuffles.
pub(crate) struct Warp;

impl RowThreads for Warp {
    #[inline(always)]
    fn is_leader() -> bool {
        lane() == 0
    }

    #[inline(always)]
    fn for_chunks(cols: u64, mut visit: impl FnMut(u64)) {
        let mut col = u64::from(lane()) * CHUNK as u64;
        while col < cols {
            visit(col);
            col += SLOTS as u64;
        }
    }
}

impl RowReducer for Warp {
    #[inline(always)]
    unsafe fn fold<const K: usize>(
        cols: u64,
        start: [f32; K],
        accumulate: impl Fn(u64, &mut Slots<K>),
        join: impl Fn([f32; K], [f32; K]) -> [f32; K],
    ) -> [f32; K] {
        let mut slots = start.map(|value| [value; CHUNK]);
        Self::for_chunks(cols, |col| accumulate(col, &mut slots));
        let mut values = fold_lane(slots, &join);
        for distance in [16, 8, 4, 2, 1] {
            values = join(values, values.map(|value| shuffle_xor(value, distance)));
        }
        values
    }
}

/// One thread that does the work of all lanes, for the CPU back end.
pub struct SingleThread;

impl RowThreads for SingleThread {
    #[inline(always)]
    fn is_leader() -> bool {
        true
    }

    #[inline(always)]
    fn for_chunks(cols: u64, mut visit: impl FnMut(u64)) {
        for chunk in 0..cols.div_ceil(CHUNK as u64) {
            visit(chunk * CHUNK as u64);
        }
    }
}

impl RowReducer for SingleThread {
    #[inline(always)]
    unsafe fn fold<const K: usize>(
        cols: u64,
        start: [f32; K],
        accumulate: impl Fn(u64, &mut Slots<K>),
        join: impl Fn([f32; K], [f32; K]) -> [f32; K],
    ) -> [f32; K] {
        const LANES: usize = WARP as usize;
        let mut slots = [start.map(|value| [value; CHUNK]); LANES];
        for chunk in 0..cols.div_ceil(CHUNK as u64) {
            accumulate(chunk * CHUNK as u64, &mut slots[chunk as usize % LANES]);
        }
        fold_lanes(|lane| slots[lane], join)
    }
}

#[inline(always)]
fn fold_lanes<const K: usize>(
    slots: impl Fn(usize) -> Slots<K>,
    join: impl Fn([f32; K], [f32; K]) -> [f32; K],
) -> [f32; K] {
    let mut lanes = [[0.0; K]; WARP as usize];
    for (lane, out) in lanes.iter_mut().enumerate() {
        *out = fold_lane(slots(lane), &join);
    }
    for distance in [16, 8, 4, 2, 1] {
        for lane in 0..distance {
            lanes[lane] = join(lanes[lane], lanes[lane + distance]);
        }
    }
    lanes[0]
}

/// The sum of a row's [`SLOTS`], in their order.
#[inline(always)]
pub fn sum_of_slots(slots: &[f32; SLOTS]) -> f32 {
    fold_lanes(|lane| [slots.as_chunks().0[lane]], |[a], [b]| [a + b])[0]
}
