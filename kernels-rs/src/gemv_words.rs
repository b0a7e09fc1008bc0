//! The GEMV's product of dense quantized weights, which scales sums and not weights.
//!
//! Each lane takes 32 whole bytes of a row, and hands their fields to the tensor cores as the subnormal numbers that
//! they are. That leaves it with other steps of K than `mma` expects, but a dot product may take its terms in any order.
//! A row's four lanes have different scales, so each gets a column of its own: the eight columns of an `mma` are four
//! lanes of two tokens, and each has zeros for the other three lanes. A column's sum starts from its inputs' sum times
//! the zero point, and is multiplied by its scale in the end.

use crate::expander::{LIFT, powers, unscaled_pairs};
use crate::gemv_inputs::Inputs;
use crate::intrinsics::*;
use crate::levels::Levels;
use crate::weight_tile::{Tiling, Variant, WeightTile};

/// The tokens that fit in the columns.
pub const MAX_TOKENS: u32 = 2;
/// The inputs for each entry in a token's table of starts.
pub const START_SPAN: u32 = 16;

/// The weights of a row that a lane takes in a step.
#[inline(always)]
const fn lane_fields<T: Tiling>() -> u32 {
    256 / T::BITS
}

/// Eight inputs, paired as [`unscaled_pairs`] pairs their weights and raised by as much as those are too small.
#[inline(always)]
pub fn lifted(levels: Levels, [a, b, c, d]: [u32; 4]) -> [u32; 4] {
    let times = |pair: u32, power: i32| fma_bf16x2(pair, powers(power, power), 0);
    if matches!(levels, Levels::Int3 | Levels::Int4) {
        let [first, second] =
            [[a, c], [b, d]].map(|[near, far]| [0x5410, 0x7632].map(|places| permute(near, far, places)));
        return [times(first[0], LIFT), times(first[1], LIFT - 4), times(second[0], LIFT), times(second[1], LIFT - 4)];
    }
    [a, b, c, d].map(|pair| times(pair, if levels == Levels::Fp8 { LIFT - 13 } else { LIFT }))
}

/// What the sum of a span of inputs starts from, given a lane's eight of them.
///
/// # Safety
///
/// The whole warp calls it with consecutive inputs, and the [span](WeightTile::span) of a layer in the format `T`.
#[inline(always)]
pub unsafe fn start<T: Tiling>(levels: Levels, span: u32, words: [u32; 4]) -> f32 {
    let mut sum =
        words.iter().fold(0.0, |sum, pair| sum + (f32::from_bits(pair << 16) + f32::from_bits(pair & !0xffff)));
    for bit in 0..(lane_fields::<T>() / 8).ilog2() {
        sum += select(16 << bit <= span, shuffle_xor(sum, 1 << bit), 0.0);
    }
    let zero_point =
        select(matches!(levels, Levels::Int3 | Levels::Int4), 8.0, select(levels == Levels::Fp8, 0.0, 128.0));
    sum * (-zero_point / crate::expander::SHRUNK)
}

/// Whether a lane gives the inputs of its column, and that column's token.
#[inline(always)]
pub fn own_column(lane: u32) -> (bool, u32) {
    (lane / 4 % 4 == lane % 4, lane / 16)
}

/// Adds a warp's part of a tile to the sums of the lane's two rows, for the token `lane % 4 / 2`. Its neighbour has the
/// rest of those sums.
///
/// # Safety
///
/// The whole warp calls it on a filled tile, with its number and the layer's variant. `starts` is the address of that
/// token's starts, from the warp's first input in the tile on.
#[inline(always)]
pub unsafe fn multiply<T: Tiling>(
    sums: &mut [[f32; 4]; 4],
    variant: Variant,
    tile: WeightTile<T>,
    warp: u32,
    inputs: &mut Inputs,
    starts: u32,
) {
    let (byte, fields) = (32 * (4 * warp + variant.lane % 4), lane_fields::<T>());
    let (mut words, span) = ([[0; 4]; 2], variant.span.min(fields));
    for part in 0..fields / span {
        let firsts = [0, 1].map(|col| (variant.lane % 2 * 2 + col) * fields + part * span);
        let [left, right] = firsts.map(|first| SharedFloats(starts).get(first / START_SPAN));
        let scales = firsts.map(|first| tile.scales(variant, 0, 4 * fields * warp + first));
        // Two sums, which do not wait for each other.
        let (mut even, mut odd) = ([left, right, left, right], [0.0; 4]);
        for eight in (0..span / 8).map(|index| (part * span / 8 + index) as usize) {
            let (word, x) = (eight * T::BITS as usize / 4, inputs.run(eight));
            if word % 4 == 0 {
                words = tile.fields(variant, 0, byte + 4 * word as u32);
            }
            let pairs = |row: usize| unscaled_pairs(variant.levels, [words[row][word % 4], words[row][(word % 4) | 1]]);
            let [upper, lower] = [pairs(0), pairs(1)];
            mma(&mut even, [upper[0], lower[0], upper[1], lower[1]], [x[0], x[1]]);
            mma(&mut odd, [upper[2], lower[2], upper[3], lower[3]], [x[2], x[3]]);
        }
        for index in 0..4 {
            let scale = f32::from_bits(scales[index % 2][index / 2] << 16);
            sums[0][index] = fma(even[index] + odd[index], scale, sums[0][index]);
        }
    }
}
