use crate::Kernel;
use crate::intrinsics::*;
use crate::levels::pack_e4m3;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// Rounds each token's inputs to e4m3 under a scale of its own, for an [`Fp8Linear`](super::Fp8Linear).
///
/// `scale = max(largest magnitude, 2^-100) / 448`, and a code is the number nearest to `input * (1 / scale)`, with ties
/// to even and with the input's sign. The inputs are finite, 8 divides their width, and all rows start on 16 bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RoundToFp8 {
    /// tokens x K, bf16.
    pub input: Matrix,
    /// Output: tokens x K/4, u32. The bytes of the numbers, the first lowest.
    pub codes: Matrix,
    /// Output: tokens x 1, f32.
    pub scales: Matrix,
}

const WARPS: u32 = 8;
const THREADS: u32 = WARPS * WARP;
/// The 16-byte loads that a thread has in flight.
const IN_FLIGHT: usize = 3;

entry!(round_to_fp8: RoundToFp8, threads = THREADS, resident = 6, shared = 4 * WARPS, blocks = |this| this.input.rows);

impl RoundToFp8 {
    /// The largest number of e4m3.
    pub const LARGEST: f32 = 448.0;
    /// What a row's largest magnitude counts as at least, so that its scale has a reciprocal.
    pub const SMALLEST_RANGE: f32 = f32::from_bits((127 - 100) << 23);

    /// Visits this thread's chunks of the block's row.
    ///
    /// # Safety
    ///
    /// The input is live.
    #[inline(always)]
    unsafe fn for_chunks(&self, mut visit: impl FnMut(u32, [f32; CHUNK])) {
        let (input, mut first) = (self.input.known(DType::Bf16), thread_index());
        let (row, chunks) = (input.at(block_index().into(), 0), input.cols as u32 / CHUNK as u32);
        while first < chunks {
            let index = |turn: usize| first + turn as u32 * THREADS;
            let words: [_; IN_FLIGHT] =
                core::array::from_fn(|turn| load_128(row + 16 * u64::from(index(turn).min(chunks - 1))));
            for turn in 0..IN_FLIGHT {
                let [a, b, c, d] = words[turn];
                if index(turn) < chunks {
                    visit(index(turn), input.widen([a, b, c, d, 0, 0, 0, 0]));
                }
            }
            first += IN_FLIGHT as u32 * THREADS;
        }
    }
}

impl Kernel for RoundToFp8 {
    #[inline(always)]
    unsafe fn run(&self) {
        let (mut largest, of_warps) = (Self::SMALLEST_RANGE, SharedFloats(shared_base()));
        self.for_chunks(|_, values| largest = values.iter().fold(largest, |largest, value| largest.max(value.abs())));
        largest = (0..WARP.ilog2()).fold(largest, |largest, bit| largest.max(shuffle_xor(largest, 1 << bit)));
        if lane() == 0 {
            of_warps.set(warp(), largest);
        }
        sync_block();
        let scale = (0..WARPS).fold(largest, |largest, warp| largest.max(of_warps.get(warp))) / Self::LARGEST;
        let (factor, codes) = (1.0 / scale, self.codes.known(DType::U32).at(block_index().into(), 0));
        self.for_chunks(|index, values| {
            let x = chunk_of(|i| values[i] * factor);
            let words = [0, 4].map(|i| pack_e4m3(x[i], x[i + 1]) | pack_e4m3(x[i + 2], x[i + 3]) << 16);
            store_64(codes + 8 * u64::from(index), words);
        });
        if thread_index() == 0 {
            self.scales.known(DType::F32).set(block_index().into(), 0, scale);
        }
    }
}
