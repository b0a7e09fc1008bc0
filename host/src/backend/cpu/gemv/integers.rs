//! The formats whose levels are integers, which are multiplied in 16-bit integers: twice as many at once as in f32.
//!
//! The four or eight inputs of one word of codes share a power of two that takes the largest of them to 15 bits. bf16
//! has 8, so only an input that is over 128 times smaller than that neighbour is rounded at all.

use bytemuck::{Pod, Zeroable, cast};
use tb_kernels::Levels;

use super::format::{Format, Tile};
use super::register::{LANES, Lanes, Place, Register};
use super::scales::Scales;
use crate::backend::cpu::array::array_of;
use crate::types::Matrix;

/// The inputs of a step as integers. The weights are unsigned, each with an offset added to its level.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Int16Inputs<const PAIRS: usize> {
    /// Vector `i` has members `i` and `i + PAIRS` of each word.
    pairs: [Lanes; PAIRS],
    /// The i32 that takes the weights' offset back out of a word's sum.
    corrections: Lanes,
    /// The f32 that an integer of 1 stands for.
    units: Lanes,
}

// SAFETY: it is arrays of u32 alone, so it has no padding and any bits are a value.
unsafe impl<const PAIRS: usize> Zeroable for Int16Inputs<PAIRS> {}
// SAFETY: it is arrays of u32 alone, so it has no padding and any bits are a value.
unsafe impl<const PAIRS: usize> Pod for Int16Inputs<PAIRS> {}

impl<const PAIRS: usize> Int16Inputs<PAIRS> {
    #[inline(always)]
    fn new(inputs: &[u16], offset: i32) -> Self {
        /// An f32 that this is added to is rounded to an integer, which is then in its low bits.
        const ROUNDER: f32 = 12_582_912.0;
        let inputs = &inputs[..2 * PAIRS * LANES];
        let bits = |member: usize| -> Lanes { array_of(|lane| u32::from(inputs[2 * PAIRS * lane + member]) << 16) };
        // The floor keeps the unit and its inverse normal.
        let mut exponents = [15; LANES];
        for member in 0..2 * PAIRS {
            let bits = bits(member);
            exponents = array_of(|lane| (bits[lane] >> 23 & 0xff).max(exponents[lane]));
        }
        let unit = |exponent: u32| if exponent == 0xff { f32::NAN.to_bits() } else { (exponent - 14) << 23 };
        let mut own = Self { units: array_of(|lane| unit(exponents[lane])), ..Self::zeroed() };
        for member in 0..2 * PAIRS {
            for (lane, bits) in bits(member).into_iter().enumerate() {
                let scaled = f32::from_bits(bits) * f32::from_bits((2 * 127 + 14 - exponents[lane]) << 23);
                let integer = (scaled + ROUNDER).to_bits() as i16;
                own.pairs[member % PAIRS][lane] |= u32::from(integer as u16) << (member / PAIRS * 16);
                own.corrections[lane] = own.corrections[lane].wrapping_add_signed(-offset * i32::from(integer));
            }
        }
        own
    }

    #[inline(always)]
    fn add<V: Register>(&self, sums: V, (weights, scales): ([V; PAIRS], V)) -> V {
        let mut exact = sums.with(self.corrections);
        for (weights, &inputs) in weights.into_iter().zip(&self.pairs) {
            exact = exact.add_pairs(weights, sums.with(inputs));
        }
        sums.add_product(exact.to_floats().multiply(sums.with(self.units)), scales)
    }
}

/// The even and the odd bytes, each as an i16.
#[inline(always)]
fn widen_bytes<V: Register>(bytes: V) -> [V; 2] {
    [bytes.and(0x00ff_00ff), bytes.shuffle(bytes.with(array_of(|lane| 0x8003_8001 + 0x0004_0004 * (lane as u32 % 4))))]
}

/// Codes of 4 bits: int3 and int4, or else iq4, whose levels come from a table.
#[derive(Clone, Copy)]
pub struct Nibbles<const IS_IQ4: bool> {
    pub codes: Matrix,
    pub scales: Scales,
}

impl<const IS_IQ4: bool> Format for Nibbles<IS_IQ4> {
    const STEP: usize = 8 * LANES;
    const TILE: Tile = Tile { tokens: 5, rows: 1 };
    type Inputs = Int16Inputs<4>;
    type Weights<V: Register> = ([V; 4], V);

    #[inline(always)]
    fn arrange(inputs: &[u16]) -> Self::Inputs {
        Int16Inputs::new(inputs, if IS_IQ4 { 128 } else { 8 })
    }

    #[inline(always)]
    fn matrices(&self) -> [Matrix; 2] {
        [self.codes, self.scales.matrix]
    }

    #[inline(always)]
    unsafe fn expand<V: Register>(&self, words: V, side: Place, step: u64) -> ([V; 4], V) {
        let (mut low, mut high) = (words.and(0x0f0f_0f0f), words.shift_right([4; LANES]).and(0x0f0f_0f0f));
        if IS_IQ4 {
            let table = words.with(cast::<[u8; 32], _>(array_of(|field| (Levels::IQ4[field % 16] + 128.0) as u8)));
            (low, high) = (table.shuffle(low), table.shuffle(high));
        }
        let ([first, third], [second, fourth]) = (widen_bytes(low), widen_bytes(high));
        // SAFETY: the caller guarantees the scales of this step.
        ([first, second, third, fourth], unsafe { self.scales.of_lanes::<V, 8>(words, side, step) })
    }

    #[inline(always)]
    fn add<V: Register>(sums: V, weights: ([V; 4], V), inputs: &Self::Inputs) -> V {
        inputs.add(sums, weights)
    }
}

/// Codes of int8.
#[derive(Clone, Copy)]
pub struct Bytes {
    pub codes: Matrix,
    pub scales: Scales,
}

impl Format for Bytes {
    const STEP: usize = 4 * LANES;
    const TILE: Tile = Tile { tokens: 5, rows: 1 };
    type Inputs = Int16Inputs<2>;
    type Weights<V: Register> = ([V; 2], V);

    #[inline(always)]
    fn arrange(inputs: &[u16]) -> Self::Inputs {
        Int16Inputs::new(inputs, 128)
    }

    #[inline(always)]
    fn matrices(&self) -> [Matrix; 2] {
        [self.codes, self.scales.matrix]
    }

    #[inline(always)]
    unsafe fn expand<V: Register>(&self, words: V, side: Place, step: u64) -> ([V; 2], V) {
        // SAFETY: the caller guarantees the scales of this step.
        (widen_bytes(words), unsafe { self.scales.of_lanes::<V, 4>(words, side, step) })
    }

    #[inline(always)]
    fn add<V: Register>(sums: V, weights: ([V; 2], V), inputs: &Self::Inputs) -> V {
        inputs.add(sums, weights)
    }
}
