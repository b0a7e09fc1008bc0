//! Turns the fields of quantized weights into pairs of bf16 for the tensor cores, with one `fma` for each pair.
//!
//! A byte `n` in the low half of a bf16 is the subnormal number `n 2^-133`. So a field needs no conversion: one `fma`
//! takes off its zero point and multiplies by its scale, and rounds once. No factor can undo all of that exponent, so
//! the weights come out [`SHRUNK`] times too small, and the epilogue multiplies the sums by that.

use crate::intrinsics::*;
use crate::levels::Levels;

/// A scale, or an input, is multiplied by 2 to this power, which must not overflow.
pub const LIFT: i32 = 104;
/// The true weights over those that come out.
pub const SHRUNK: f32 = (1u32 << (133 - LIFT)) as f32;
const _: () = assert!(Levels::SCALE_LIMIT <= (1u32 << (128 - LIFT)) as f32, "a lifted scale is finite");

/// Two powers of two, as a pair of bf16.
#[inline(always)]
pub const fn powers(low: i32, high: i32) -> u32 {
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

/// The four fields of iq4 in the low half of a word, as their levels plus 128. `flipped` has their top bits flipped.
#[inline(always)]
fn uneven(fields: u32, flipped: u32) -> [u32; 2] {
    // `prmt` looks among eight bytes. With a field's fourth bit set it gives a byte's sign, which here is 0.
    let [a, b, c, d] = IQ4_MAGNITUDES;
    let [negative, positive] = [permute(in_register(a), b, fields), permute(in_register(c), d, flipped)];
    // Products with factors that the assembler cannot see go to the FMA pipe, and the lookups keep the ALU busy.
    let times = |bytes: u32, factor: i32| bytes.wrapping_mul(in_register(factor as u32));
    let levels = times(negative, -1).wrapping_add(times(positive, 1).wrapping_add(0x8080_8080));
    [0x4140, 0x4342].map(|places| permute(levels, 0, places))
}

/// The two bytes that the first and the third nibble of `places` name, each with its sign in the byte above it.
#[inline(always)]
fn signed_bytes([low, high]: [u32; 2], places: u32) -> u32 {
    permute(low, high, places * 0x11 + 0x8080)
}

/// Two such bytes of e4m3 as their numbers times 2^-120, which their exponents give in the place of a bf16's.
#[inline(always)]
fn small_floats(signed_bytes: u32) -> u32 {
    signed_bytes << 4 & 0x87f0_87f0
}

/// Eight fields, of which those of 4 bits fill only the first word, with neither zero point nor scale. Each is paired
/// with the next, but one of int4 with the fourth after it, and every second such pair is 16 times too large.
#[inline(always)]
pub fn unscaled_pairs(levels: Levels, words: [u32; 2]) -> [u32; 4] {
    let word = words[0];
    match levels {
        Levels::Int3 | Levels::Int4 => {
            [word & 0x000f_000f, word & 0x00f0_00f0, word >> 8 & 0x000f_000f, word >> 8 & 0x00f0_00f0]
        }
        Levels::Iq4 => {
            let [[a, b], [c, d]] = [0, 16].map(|shift| uneven(word >> shift, (word ^ 0x8888_8888) >> shift));
            [a, b, c, d]
        }
        Levels::Int8 => {
            let [[a, b], [c, d]] = words.map(|word| [0x4140, 0x4342].map(|places| permute(word, 0, places)));
            [a, b, c, d]
        }
        Levels::Fp8 => [0x0100, 0x0302, 0x0504, 0x0706].map(|places| small_floats(signed_bytes(words, places))),
    }
}

/// Of 16 weights under one scale, which is the bits of a bf16, the two pairs that `mma` expects of a lane. Fields of 4
/// bits fill only the first two words.
#[inline(always)]
pub fn scaled_pairs(levels: Levels, scale: u32, lane: u32, [a, b, c, d]: [u32; 4]) -> [u32; 2] {
    let times = |factors: u32| fma_bf16x2(both_halves(scale), factors, 0);
    // Integers that lie `shifts` bits up in their halves, and have `2^zero` added.
    let integers = |pair: u32, shifts: [i32; 2], zero: i32| {
        let offset = times(powers(LIFT + zero - 133, LIFT + zero - 133) | 0x8000_8000);
        fma_bf16x2(pair, times(powers(LIFT - shifts[0], LIFT - shifts[1])), offset)
    };
    let nibbles = permute(a, b, 0x4040 + 0x1111 * (lane % 4));
    let bytes = [[a, b], [c, d]].map(|words| signed_bytes(words, 0x0100 + 0x0202 * (lane % 4)));
    match levels {
        Levels::Int3 | Levels::Int4 => [nibbles, nibbles >> 8].map(|byte| integers(byte & 0x00f0_000f, [0, 4], 3)),
        Levels::Iq4 => uneven(nibbles, nibbles ^ 0x8888).map(|pair| integers(pair, [0, 0], 7)),
        Levels::Int8 => bytes.map(|pair| integers(pair & 0x00ff_00ff, [0, 0], 7)),
        Levels::Fp8 => bytes.map(|pair| fma_bf16x2(small_floats(pair), times(powers(LIFT - 13, LIFT - 13)), 0)),
    }
}
