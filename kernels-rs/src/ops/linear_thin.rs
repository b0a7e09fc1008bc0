//! A [`Linear`] of few tokens, which memory bounds.
//!
//! Weights go from 16-byte loads straight into the tensor cores. That leaves each lane with other steps of K than `mma`
//! expects, but a dot product may take its terms in any order: the tokens and the indices are read in the same one.

use super::Linear;
use crate::intrinsics::*;
use crate::matrix::DType;
use crate::thin::{self, Tile, WARPS};
use crate::{Entry, Kernel};

/// The kernel for dense or packed weights.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct LinearThin<const IS_PACKED: bool, const TILES: usize>(pub Linear);

/// 16-byte loads of each of its two rows that a lane has in flight.
const LOADS: usize = 4;
const _: () = assert!(LOADS == 4, "each of a row's four lanes fetches the indices of one load");

macro_rules! entries {
    ($($name:ident: $is_packed:literal, $tiles:literal, $resident:literal;)*) => {$(
        entry!($name: LinearThin<$is_packed, $tiles>, threads = thin::THREADS, resident = $resident,
            shared = thin::shared_bytes($tiles), blocks = |this| thin::blocks(&this.0.out, $tiles));
    )*};
}

entries! {
    linear_thin_dense_8: false, 1, 2;
    linear_thin_dense_16: false, 2, 1;
    linear_thin_packed_8: true, 1, 2;
    linear_thin_packed_16: true, 2, 1;
}

impl<const IS_PACKED: bool, const TILES: usize> LinearThin<IS_PACKED, TILES> {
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
        let (op, tile) = (&self.0, Tile::<TILES>::of(&self.0.out));
        let weights = tile.features(op.weights.known(DType::Bf16));
        let indices = if IS_PACKED { tile.features(op.indices.known(DType::U16)) } else { [0; 2] };
        let tokens = tile.tokens(&op.input);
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
        tile.store(op, sums);
    }

    #[cfg(target_feature = "sm_90a")]
    #[inline(always)]
    unsafe fn prefetch(&self) {
        let (tile, bytes) =
            (Tile::<TILES>::of(&self.0.out), thin::PREFETCHED_BYTES.min(2 * self.0.weights.cols as u32));
        tile.prefetch(self.0.weights.known(DType::Bf16), bytes);
        if IS_PACKED {
            tile.prefetch(self.0.indices.known(DType::U16), bytes / 8);
        }
    }
}
