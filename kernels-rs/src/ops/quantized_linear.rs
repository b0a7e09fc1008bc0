//! A linear layer of few tokens whose weights stay quantized in memory, and are expanded in registers.
//!
//! As in [`LinearThin`](super::LinearThin), each lane multiplies the 16 bytes that it loaded, whichever steps of K those
//! are, and reads the tokens in the same order.

use super::Linear;
use crate::intrinsics::*;
use crate::levels::{Levels, group_shift};
use crate::matrix::{DType, Matrix};
use crate::thin::{self, Tile, WARPS};
use crate::{Entry, Kernel};

/// `input weightsᵀ` with f32 sums, where a weight is `level * scale`.
///
/// A device may round each weight to bf16. Or it may round the inputs to int16, which moves each by at most 2^-15 of
/// the largest in its aligned run of eight, or of 2^-112 if that is more. An infinite input may then give NaN.
///
/// The rows of the input and of the codes start on 16 bytes, and [`Self::STEP`] divides K.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct QuantizedLinear {
    /// tokens x K, bf16.
    pub input: Matrix,
    /// u32, a row for each feature: K [fields](Levels::level_of_field), the first in the lowest bits.
    pub codes: Matrix,
    /// features x groups, bf16. A group is a whole row, or a power of two from [`Self::SMALLEST_GROUP`] up.
    pub scales: Matrix,
    /// Output: tokens x features, bf16 or f32.
    pub out: Matrix,
    /// The levels that the codes name.
    pub levels: Levels,
    /// Whether the result is added to an f32 output.
    pub accumulate: bool,
}

impl QuantizedLinear {
    /// The steps of K that the kernels take at once.
    pub const STEP: u64 = Linear::STEP;
    /// The fewest weights that share a scale.
    pub const SMALLEST_GROUP: u64 = 16;

    /// The layer that it equals, given its expanded weights.
    #[inline(always)]
    pub fn expanded(&self, weights: Matrix) -> Linear {
        Linear { input: self.input, weights, indices: Matrix::ABSENT, out: self.out, accumulate: self.accumulate }
    }
}

/// The kernel for up to `8 TILES` tokens in a block.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct QuantizedThin<const TILES: usize>(pub QuantizedLinear);

/// 16-byte loads of each of its two rows that a lane has in flight.
const LOADS: usize = 4;
/// The factor that copies a half word into the other half.
const BOTH_HALVES: u32 = 0x1_0001;

macro_rules! entries {
    ($($name:ident: $tiles:literal;)*) => {$(
        entry!($name: QuantizedThin<$tiles>, threads = thin::THREADS, resident = 2,
            shared = thin::shared_bytes($tiles), blocks = |this| thin::blocks(&this.0.out, $tiles));
    )*};
}

entries! {
    quantized_thin_8: 1;
    quantized_thin_16: 2;
}

/// The low and the high bytes of the levels of iq4 in bf16, four to a word.
const IQ4_BYTES: [[u32; 4]; 2] = {
    let (mut planes, mut index) = ([[0; 4]; 2], 0);
    while index < 32 {
        let (plane, code) = (index / 16, index % 16);
        planes[plane][code / 4] |= (Levels::IQ4[code].to_bits() >> (16 + 8 * plane) & 0xff) << (code % 4 * 8);
        index += 1;
    }
    planes
};

/// The levels of the eight fields that start at `words[first]`, as pairs of bf16 in the order of [`paired_like`].
#[inline(always)]
fn eight_levels(levels: Levels, words: [u32; 4], first: usize) -> [u32; 4] {
    match levels {
        Levels::Int3 | Levels::Int4 => {
            // A field in the mantissa of 128 gives 136 + level.
            let [one, minus_136] = [0x3f80, 0xc308].map(|half| half * BOTH_HALVES);
            [0, 4, 8, 12]
                .map(|shift| fma_bf16x2(and_or(words[first] >> shift, 0x000f_000f, 0x4300_4300), one, minus_136))
        }
        Levels::Iq4 => {
            // `prmt` looks up four bytes among eight, so a field's fourth bit chooses between two lookups.
            let (places, sides) = (words[first] & 0x7777_7777, and_or(words[first] >> 1, 0x4444_4444, 0x3210_3210));
            let [[a, b], [c, d]] = [0, 16].map(|shift| {
                let [low, high] = IQ4_BYTES.map(|[a, b, c, d]| {
                    permute(permute(a, b, places >> shift), permute(c, d, places >> shift), sides >> shift)
                });
                [permute(low, high, 0x5140), permute(low, high, 0x7362)]
            });
            [a, b, c, d]
        }
        Levels::Int8 | Levels::Fp8 => [0, 1, 2, 3].map(|pair| {
            let fields = words[first + pair / 2] >> (pair % 2 * 16);
            pack_bf16(levels.level_of_field(fields), levels.level_of_field(fields >> 8))
        }),
    }
}

/// Pairs eight inputs as [`eight_levels`] pairs their weights: each with the fourth after it for int4, else the next.
#[inline(always)]
fn paired_like(levels: Levels, [a, b, c, d]: [u32; 4]) -> [u32; 4] {
    match levels {
        Levels::Int3 | Levels::Int4 => {
            [permute(a, c, 0x5410), permute(a, c, 0x7632), permute(b, d, 0x5410), permute(b, d, 0x7632)]
        }
        _ => [a, b, c, d],
    }
}

/// Multiplies one load of each of the lane's two rows. `scales` has both rows' pairs for each 16 weights.
///
/// # Safety
///
/// The whole warp calls it. Each of `inputs` is the aligned address of `8 CHUNKS` steps of K in a live row of the input.
#[inline(always)]
unsafe fn multiply<const CHUNKS: usize, const TILES: usize>(
    sums: &mut [[f32; 4]; TILES],
    levels: Levels,
    words: [[u32; 4]; 2],
    scales: [[u32; 2]; 2],
    inputs: [u64; TILES],
) {
    for chunk in 0..CHUNKS {
        let weights = |half: usize| {
            eight_levels(levels, words[half], chunk * 4 / CHUNKS)
                .map(|pair| fma_bf16x2(pair, scales[chunk / 2][half], 0))
        };
        let (upper, lower) = (weights(0), weights(1));
        for tile in 0..TILES {
            let x = paired_like(levels, load_128(inputs[tile] + 16 * chunk as u64));
            mma(&mut sums[tile], [upper[0], lower[0], upper[1], lower[1]], [x[0], x[1]]);
            mma(&mut sums[tile], [upper[2], lower[2], upper[3], lower[3]], [x[2], x[3]]);
        }
    }
}

impl<const TILES: usize> QuantizedThin<TILES> {
    /// This warp's share of the block's sums. A 16-byte load holds `CHUNKS` times eight weights.
    ///
    /// # Safety
    ///
    /// The whole warp calls it, under the contract of [`Kernel::run`], and `levels` names the operation's levels.
    #[inline(always)]
    unsafe fn sums<const CHUNKS: usize>(&self, levels: Levels) -> [[f32; 4]; TILES] {
        let (op, tile) = (&self.0, Tile::<TILES>::of(&self.0.out));
        let (codes, scales) = (tile.features(op.codes.known(DType::U32)), tile.features(op.scales.known(DType::Bf16)));
        let tokens = tile.tokens(&op.input);
        let (loads, shift) = (op.codes.cols as u32 / 4, group_shift(op.input.cols, op.scales.cols));
        let (mut sums, mut first) = ([[0.0; 4]; TILES], uniform_warp() * 4 * LOADS as u32);
        while first < loads {
            let own = |step: usize| first + 4 * step as u32 + lane() % 4;
            // Past the row's end, its last load is repeated with a scale of 0.
            let load = |step: usize| own(step).min(loads - 1);
            let col = |step: usize, chunk: usize| 8 * (CHUNKS as u32 * load(step) + chunk as u32);
            let (mut words, mut factors) = ([[[0; 4]; 2]; LOADS], [[[0; 2]; 2]; LOADS]);
            for step in 0..LOADS {
                words[step] = codes.map(|row| stream_128(row + u64::from(16 * load(step))));
            }
            for (step, part) in (0..LOADS * CHUNKS / 2).map(|index| (index % LOADS, index / LOADS)) {
                let offset = u64::from(2 * (col(step, 2 * part) >> shift));
                let is_new = part == 0 || 1 << shift == QuantizedLinear::SMALLEST_GROUP;
                factors[step][part] = if is_new { scales.map(|row| load_16(row + offset)) } else { factors[step][0] };
            }
            for step in 0..LOADS {
                let spread = if own(step) < loads { BOTH_HALVES } else { 0 };
                let scales = factors[step].map(|rows| rows.map(|scale| scale * spread));
                let inputs = tokens.map(|row| row + u64::from(2 * col(step, 0)));
                multiply::<CHUNKS, TILES>(&mut sums, levels, words[step], scales, inputs);
            }
            first += WARPS * 4 * LOADS as u32;
        }
        sums
    }
}

impl<const TILES: usize> Kernel for QuantizedThin<TILES>
where
    Self: Entry,
{
    #[inline(always)]
    unsafe fn run(&self) {
        let sums = match self.0.levels {
            Levels::Int3 | Levels::Int4 => self.sums::<4>(Levels::Int4),
            Levels::Iq4 => self.sums::<4>(Levels::Iq4),
            Levels::Int8 => self.sums::<2>(Levels::Int8),
            Levels::Fp8 => self.sums::<2>(Levels::Fp8),
        };
        Tile::of(&self.0.out).store(&self.0.expanded(Matrix::ABSENT), sums);
    }

    #[cfg(target_feature = "sm_90a")]
    #[inline(always)]
    unsafe fn prefetch(&self) {
        let bytes = thin::PREFETCHED_BYTES.min(4 * self.0.codes.cols as u32);
        Tile::<TILES>::of(&self.0.out).prefetch(self.0.codes.known(DType::U32), bytes);
    }
}
