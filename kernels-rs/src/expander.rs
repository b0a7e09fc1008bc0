//! Turns the fields of quantized weights into pairs of bf16 for the tensor cores, with one `fma` for each pair.
//!
//! A byte `n` in the low half of a bf16 is the subnormal number `n 2^-133`. So a field needs no conversion: one `fma`
//! takes off its zero point and multiplies by its scale, and rounds once. No factor can undo all of that exponent, so
//! the weights come out [`SHRUNK`] times too small, and the epilogue multiplies the sums by that.

use crate::intrinsics::*;
use crate::levels::Levels;

/// A scale is multiplied by 2 to this power, which must not overflow.
const LIFT: i32 = 104;
/// The true weights over those that an [`Expander`] gives.
pub const SHRUNK: f32 = (1u32 << (133 - LIFT)) as f32;
const _: () = assert!(Levels::SCALE_LIMIT <= (1u32 << (128 - LIFT)) as f32, "a lifted scale is finite");

/// Two powers of two, as a pair of bf16.
#[inline(always)]
const fn powers(low: i32, high: i32) -> u32 {
    ((127 + low) << 7 | (127 + high) << 23) as u32
}

/// The magnitudes of the negative levels of iq4 and then of the positive ones, a byte each.
const IQ4_MAGNITUDES: [u32; 4] = {
    let (mut words, mut code) = ([0; 4], 0);
    while code < 16 {
        assert!((Levels::IQ4[code] < 0.0) == (code < 8) && Levels::IQ4[code].abs() < 128.0);
        words[code / 4] |= (Levels::IQ4[code].abs() as u32) << (code % 4 * 8);
        code += 1;
    }
    words
};

/// Expands the weights of one group.
#[derive(Clone, Copy)]
pub struct Expander {
    levels: Levels,
    /// In both halves.
    scale: u32,
}

impl Expander {
    /// `levels` must be known when the kernel is compiled, and `scale` is the bits of a bf16.
    #[inline(always)]
    pub fn new(levels: Levels, scale: u32) -> Self {
        Self { levels, scale: both_halves(scale) }
    }

    /// A pair of integers that lie `shifts` bits up in their halves, and have `2^zero` added.
    #[inline(always)]
    fn integers(self, pair: u32, shifts: [i32; 2], zero: i32) -> u32 {
        let factor = fma_bf16x2(self.scale, powers(LIFT - shifts[0], LIFT - shifts[1]), 0);
        let offset = fma_bf16x2(self.scale, powers(LIFT + zero - 133, LIFT + zero - 133) | 0x8000_8000, 0);
        fma_bf16x2(pair, factor, offset)
    }

    /// The two 8-bit fields that `prmt` picks by the first and the third nibble of `places`.
    #[inline(always)]
    fn bytes(self, [low, high]: [u32; 2], places: u32) -> u32 {
        // The other two nibbles repeat those bytes' signs.
        let pair = permute(low, high, places * 0x11 + 0x8080);
        match self.levels {
            // In the place of a bf16's exponent, that of e4m3 gives its number times 2^-120.
            Levels::Fp8 => {
                fma_bf16x2(pair << 4 & 0x87f0_87f0, fma_bf16x2(self.scale, powers(LIFT - 13, LIFT - 13), 0), 0)
            }
            _ => self.integers(pair & 0x00ff_00ff, [0, 0], 7),
        }
    }

    /// The four fields of iq4 in the low half of a word.
    #[inline(always)]
    fn uneven(self, fields: u32, flipped: u32) -> [u32; 2] {
        // `prmt` looks among eight bytes. With a field's fourth bit set it gives a byte's sign, which here is 0.
        let [a, b, c, d] = IQ4_MAGNITUDES;
        let levels = permute(in_register(c), d, flipped)
            .wrapping_sub(permute(in_register(a), b, fields))
            .wrapping_add(0x8080_8080);
        [0x4140, 0x4342].map(|places| self.integers(permute(levels, 0, places), [0, 0], 7))
    }

    /// Of 16 weights, the two pairs that `mma` expects of this lane. Fields of 4 bits fill only the first two words.
    #[inline(always)]
    pub fn own_pairs(self, [a, b, c, d]: [u32; 4]) -> [u32; 2] {
        let own = lane() % 4;
        let both = permute(a, b, 0x4040 + 0x1111 * own);
        match self.levels {
            Levels::Int3 | Levels::Int4 => [both, both >> 8].map(|byte| self.integers(byte & 0x00f0_000f, [0, 4], 3)),
            Levels::Iq4 => self.uneven(both, both ^ 0x8888),
            Levels::Int8 | Levels::Fp8 => [[a, b], [c, d]].map(|words| self.bytes(words, 0x0100 + 0x0202 * own)),
        }
    }

    /// Eight weights, in the order of [`paired_like`]. Fields of 4 bits fill only the first word.
    #[inline(always)]
    pub fn all_pairs(self, words: [u32; 2]) -> [u32; 4] {
        let word = words[0];
        match self.levels {
            Levels::Int3 | Levels::Int4 => [(word, 0), (word, 4), (word >> 8, 0), (word >> 8, 4)]
                .map(|(word, shift)| self.integers(word & 0x000f_000f << shift, [shift; 2], 3)),
            Levels::Iq4 => {
                let [[a, b], [c, d]] = [0, 16].map(|shift| self.uneven(word >> shift, (word ^ 0x8888_8888) >> shift));
                [a, b, c, d]
            }
            Levels::Int8 => [(0, 0x4140), (0, 0x4342), (1, 0x4140), (1, 0x4342)]
                .map(|(index, places)| self.integers(permute(words[index], 0, places), [0, 0], 7)),
            Levels::Fp8 => [0x0100, 0x0302, 0x0504, 0x0706].map(|places| self.bytes(words, places)),
        }
    }
}

/// Pairs eight inputs as [`Expander::all_pairs`] pairs their weights: each with the fourth after it for int4, and else
/// with the next.
#[inline(always)]
pub fn paired_like(levels: Levels, [a, b, c, d]: [u32; 4]) -> [u32; 4] {
    let is_int4 = matches!(levels, Levels::Int3 | Levels::Int4);
    let far = [permute(a, c, 0x5410), permute(a, c, 0x7632), permute(b, d, 0x5410), permute(b, d, 0x7632)];
    [(far[0], a), (far[1], b), (far[2], c), (far[3], d)].map(|(far, next)| if is_int4 { far } else { next })
}
