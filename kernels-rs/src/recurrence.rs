//! What the recurrent kernels share: whose tokens a batch has, and a thread's line of a head's state.

use crate::intrinsics::{fma, lane, shuffle};
use crate::matrix::{CHUNK, DType, Matrix};

/// The widest head of a gated DeltaNet. A scan keeps a head's state in registers.
pub const MAX_STATE_SIDE: u32 = 128;
const CHUNKS: usize = MAX_STATE_SIDE as usize / CHUNK;

/// A sequence's row of an optional state, and whether that holds anything yet.
///
/// # Safety
///
/// If the state is present, `slots` and `positions` are live, and have that sequence and that token.
#[inline(always)]
pub(crate) unsafe fn own_state(
    state: Matrix,
    [slots, positions]: [Matrix; 2],
    sequence: u64,
    first: u64,
) -> Option<(Matrix, bool)> {
    let word = |column: Matrix, row| u64::from(column.known(DType::U32).bits(row, 0));
    let slot = state.is_present().then(|| word(slots, sequence)).filter(|&slot| slot < state.rows)?;
    Some((state.known(DType::F32).window(slot, 0, 1, state.cols), word(positions, first) > 0))
}

/// A head's α and β for a token.
///
/// # Safety
///
/// The gates are live, and have that token and that head.
#[inline(always)]
pub(crate) unsafe fn gates_of(gates: Matrix, row: u64, head: u64) -> [f32; 2] {
    [0, 1].map(|which| gates.known(DType::F32).get(row, 2 * head + which))
}

/// One row or column of a head's state, whose chunks are dealt to `LANES` neighbouring threads in turn: 4 on a GPU, and 1 on
/// a CPU. The vectors that it meets are one row of whole chunks, which start on 16 bytes.
pub(crate) struct Line<const LANES: u64> {
    values: [[f32; CHUNK]; CHUNKS],
    chunks: u64,
    part: u64,
}

impl<const LANES: u64> Line<LANES> {
    /// Calls `work` with an item's part of a line of zeros. One of the full length has a branch of its own, whose loads wait
    /// for no test.
    #[inline(always)]
    pub fn with(length: u32, item: u64, work: impl Fn(Self)) {
        let (values, part) = ([[0.0; CHUNK]; CHUNKS], item % LANES);
        match length {
            MAX_STATE_SIDE => work(Self { values, chunks: CHUNKS as u64, part }),
            _ => work(Self { values, chunks: u64::from(length) / CHUNK as u64, part }),
        }
    }

    /// Whether this thread stores what all threads of the line have found.
    #[inline(always)]
    pub fn is_leader(&self) -> bool {
        self.part == 0
    }

    /// Visits each of the thread's chunks, with its number among those and the place of its first element.
    #[inline(always)]
    pub fn for_chunks(&mut self, mut visit: impl FnMut(usize, u64, &mut [f32; CHUNK])) {
        macro_rules! unrolled {
            ($($own:literal)*) => {$(
                let chunk = LANES.wrapping_mul($own) + self.part;
                if chunk < self.chunks && $own < CHUNKS / LANES as usize {
                    visit($own, chunk * CHUNK as u64, &mut self.values[$own]);
                }
            )*};
        }
        const { assert!(CHUNKS == 16, "an index that is no constant would send the line to local memory") };
        unrolled!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    }

    #[inline(always)]
    pub fn scale(&mut self, factor: f32) {
        self.for_chunks(
            #[inline(always)]
            |_, _, own| (0..CHUNK).for_each(|i| own[i] *= factor),
        );
    }

    /// `fma(factor, vector, line)`.
    ///
    /// # Safety
    ///
    /// The vector is live, and as long as the line.
    #[inline(always)]
    pub unsafe fn add(&mut self, factor: f32, vector: Matrix) {
        self.for_chunks(
            #[inline(always)]
            |_, col, own| {
                let other = vector.load_aligned(0, col);
                (0..CHUNK).for_each(|i| own[i] = fma(factor, other[i], own[i]));
            },
        );
    }

    /// The dot product, in the order that [`DeltaRule`](crate::ops::DeltaRule) gives.
    ///
    /// # Safety
    ///
    /// The vector is live, and as long as the line. With several lanes, the whole warp calls it.
    #[inline(always)]
    pub unsafe fn dot(&mut self, vector: Matrix) -> f32 {
        const { assert!(LANES == 1 || LANES == 4) };
        let mut sums = [[0.0; CHUNK]; 4];
        self.for_chunks(
            #[inline(always)]
            |number, col, own| {
                let (other, sums) = (vector.load_aligned(0, col), &mut sums[number * LANES as usize % 4]);
                (0..CHUNK).for_each(|i| sums[i] = fma(own[i], other[i], sums[i]));
            },
        );
        let total = |part: usize| (0..CHUNK).fold(0.0, |total, i| total + sums[part][i]);
        let with_lane = |own: f32, away| own + f32::from_bits(shuffle(own.to_bits(), lane() ^ away));
        match LANES {
            1 => (total(0) + total(1)) + (total(2) + total(3)),
            _ => with_lane(with_lane(total(0), 1), 2),
        }
    }
}
