//! A [`Linear`] of few tokens, which memory bounds.
//!
//! A block takes 16 features and up to `8 TILES` tokens, and its warps split K. Weights go from 16-byte
//! loads straight into the tensor cores. That leaves each lane with other steps of K than `mma` expects, but a dot
//! product may take its terms in any order: the tokens and the indices are read in the same one.

use super::Linear;
use crate::intrinsics::*;
use crate::matrix::{DType, Matrix};
use crate::{Entry, Kernel};

/// The kernel for dense or packed weights.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct LinearThin<const IS_PACKED: bool, const TILES: usize>(pub Linear);

const WARPS: u32 = 8;
const FEATURES: u32 = 16;
/// 16-byte loads of each of its two rows that a lane has in flight.
const LOADS: usize = 4;
const _: () = assert!(FEATURES == 16, "the features are the M of one `mma`");
const _: () = assert!(LOADS == 4, "each of a row's four lanes fetches the indices of one load");

macro_rules! entries {
    ($($name:ident: $is_packed:literal, $tiles:literal, $resident:literal;)*) => {$(
        entry!($name: LinearThin<$is_packed, $tiles>, threads = WARPS * WARP, resident = $resident,
            shared = WARPS * 8 * $tiles * FEATURES * 4,
            blocks = |this| this.0.out.cols.div_ceil(FEATURES.into()) * this.0.out.rows.div_ceil(8 * $tiles));
    )*};
}

entries! {
    linear_thin_dense_8: false, 1, 2;
    linear_thin_dense_16: false, 2, 1;
    linear_thin_packed_8: true, 1, 2;
    linear_thin_packed_16: true, 2, 1;
}

impl<const IS_PACKED: bool, const TILES: usize> LinearThin<IS_PACKED, TILES> {
    /// This block's first token and first feature. Neighbouring blocks share their weights in L2.
    #[inline(always)]
    fn corner(&self) -> (u32, u32) {
        let batches = (self.0.out.rows as u32).div_ceil(8 * TILES as u32).max(1);
        (block_index() % batches * 8 * TILES as u32, block_index() / batches * FEATURES)
    }

    /// The address of a row, or of the last if there is no such row.
    #[inline(always)]
    fn row(matrix: &Matrix, row: u32) -> u64 {
        matrix.known(DType::U16).at(u64::from(row).min(matrix.rows - 1), 0)
    }

    /// The indices for each of four loads. Lane `t` of a row fetches those of load `t`, and the four then trade.
    ///
    /// # Safety
    ///
    /// The whole warp calls it.
    #[inline(always)]
    unsafe fn exchange_indices(rows: [[u32; 2]; 2]) -> [u32; LOADS] {
        // Lane `t` has the groups `4 t` to `4 t + 3` of a load, and so must give every fourth index from `t` on.
        transpose_quad([0, 4, 8, 12].map(|shift| {
            let [upper, lower] =
                rows.map(|[low, high]| (low >> shift & 0x000f_000f) | (high >> shift & 0x000f_000f) << 8);
            (upper | upper >> 12) & 0xffff | (lower | lower >> 12) << 16
        }))
    }

    /// Multiplies one load of each of the lane's two rows: 32 of K for dense weights, or 64 for packed ones.
    ///
    /// # Safety
    ///
    /// The whole warp calls it, with valid 2:4 indices if the weights are packed. `token` is the aligned address of as
    /// many steps of K in a live row of the input.
    #[inline(always)]
    unsafe fn multiply(sums: &mut [f32; 4], upper: [u32; 4], lower: [u32; 4], indices: u32, token: u64) {
        let (own, a) = (lane() % 4, |j: usize| [upper[2 * j], lower[2 * j], upper[2 * j + 1], lower[2 * j + 1]]);
        if !IS_PACKED {
            let x = load_128(token + u64::from(16 * own));
            return (0..2).for_each(|j| mma(sums, a(j), [x[2 * j], x[2 * j + 1]]));
        }
        let b = |j: u64| {
            let [near, far] = [0, 64].map(|skip| load_128(token + u64::from(own / 2 * 32) + skip + 16 * j));
            let half = |odd: u32, even: u32| select(own % 2 == 1, f32::from_bits(odd), f32::from_bits(even)).to_bits();
            [half(near[1], near[0]), half(far[1], far[0]), half(near[3], near[2]), half(far[3], far[2])]
        };
        mma_sparse::<0>(sums, a(0), b(0), indices);
        mma_sparse::<1>(sums, a(1), b(1), indices);
    }
}

impl<const IS_PACKED: bool, const TILES: usize> Kernel for LinearThin<IS_PACKED, TILES>
where
    Self: Entry,
{
    #[inline(always)]
    unsafe fn run(&self) {
        const { assert!(8 * TILES as u32 * FEATURES <= WARPS * WARP, "the epilogue has a thread for each output") };
        let (op, (first_token, first_feature), group) = (&self.0, self.corner(), lane() / 4);
        let rows = |matrix: &Matrix| [0, 8].map(|below| Self::row(matrix, first_feature + group + below));
        let (weights, indices) = (rows(&op.weights), if IS_PACKED { rows(&op.indices) } else { [0; 2] });
        let tokens: [u64; TILES] =
            core::array::from_fn(|tile| Self::row(&op.input, first_token + 8 * tile as u32 + group));
        let (loads, token_bytes) = (op.weights.cols as u32 / 32, if IS_PACKED { 128 } else { 64 });
        let (mut sums, mut first) = ([[0.0; 4]; TILES], uniform_warp() * LOADS as u32);
        // Past the end, the last is loaded again and not used.
        let load = |first: u32, step: u32| u64::from((first + step).min(loads - 1));
        let fetch = |first: u32| {
            let (mut values, mut places) = ([[[0; 4]; 2]; LOADS], [[0; 2]; 2]);
            if first < loads {
                if IS_PACKED {
                    places = indices.map(|row| load_64(row + 8 * load(first, lane() % 4)));
                }
                for (step, half) in (0..2 * LOADS).map(|index| (index % LOADS, index / LOADS)) {
                    values[step][half] =
                        stream_128(weights[half] + 64 * load(first, step as u32) + u64::from(lane() % 4 * 16));
                }
            }
            (values, places)
        };
        let mut consume = |first: u32, (values, places): ([[[u32; 4]; 2]; LOADS], _)| {
            let places = if IS_PACKED { Self::exchange_indices(places) } else { [0; LOADS] };
            for step in 0..LOADS {
                let kept = 0u32.wrapping_sub(u32::from(first + (step as u32) < loads));
                let [upper, lower] = values[step].map(|words| words.map(|word| word & kept));
                for tile in 0..TILES {
                    Self::multiply(
                        &mut sums[tile],
                        upper,
                        lower,
                        places[step],
                        tokens[tile] + token_bytes * load(first, step as u32),
                    );
                }
            }
        };
        // Two batches in turn, so that one is on its way while the other is multiplied.
        const STRIDE: u32 = WARPS * LOADS as u32;
        let mut even = fetch(first);
        while first < loads {
            let odd = fetch(first + STRIDE);
            consume(first, even);
            even = fetch(first + 2 * STRIDE);
            if first + STRIDE < loads {
                consume(first + STRIDE, odd);
            }
            first += 2 * STRIDE;
        }

        let of_warp = |warp: u32| SharedFloats(shared_base()).skip(warp * 8 * TILES as u32 * FEATURES);
        for (tile, index) in (0..4 * TILES).map(|index| (index / 4, index % 4)) {
            let (token, feature) = (lane() % 4 * 2 + (8 * tile + index % 2) as u32, group + index as u32 / 2 * 8);
            of_warp(warp()).set(token * FEATURES + feature, sums[tile][index]);
        }
        sync_block();
        let own = thread_index();
        if own < 8 * TILES as u32 * FEATURES {
            let sum = (0..WARPS).fold(0.0, |sum, warp| sum + of_warp(warp).get(own));
            op.put((first_token + own / FEATURES).into(), (first_feature + own % FEATURES).into(), sum);
        }
    }

    /// The first blocks start while the small kernels before them run, and so keep the memory busy meanwhile.
    #[cfg(target_feature = "sm_90a")]
    #[inline(always)]
    unsafe fn prefetch(&self) {
        /// About as many blocks as are resident, with 16 MiB in all, which L2 holds.
        const BLOCKS: u32 = 256;
        const ROW_BYTES: u32 = 4096;
        if block_index() < BLOCKS && thread_index() < FEATURES {
            let (row, bytes) = (self.corner().1 + thread_index(), ROW_BYTES.min(2 * self.0.weights.cols as u32));
            hopper::prefetch(Self::row(&self.0.weights, row), bytes);
            if IS_PACKED && bytes >= 128 {
                hopper::prefetch(Self::row(&self.0.indices, row), bytes / 128 * 16);
            }
        }
    }
}
