//! The formats that are multiplied in f32: dense and packed 2:4 weights in bf16, and fp8.

use bytemuck::cast;

use super::format::{Format, Tile, widening, widening_lane};
use super::register::{LANES, Lanes, Place, Register, Table};
use super::scales::Scales;
use crate::backend::cpu::array::array_of;
use crate::types::Matrix;

/// Widens the inputs of words that hold `MEMBERS` weights. One vector then has the same member of each word.
#[inline(always)]
fn deinterleave<const MEMBERS: usize>(inputs: &[u16]) -> [Lanes; MEMBERS] {
    let inputs = &inputs[..MEMBERS * LANES];
    array_of(|member| array_of(|lane| u32::from(inputs[lane * MEMBERS + member]) << 16))
}

/// Every weight, in bf16.
#[derive(Clone, Copy)]
pub struct Dense(pub Matrix);

impl Format for Dense {
    const STEP: usize = 2 * LANES;
    const TILE: Tile = Tile { tokens: 5, rows: 2 };
    type Inputs = [Lanes; 2];
    type Weights<V: Register> = [V; 2];

    #[inline(always)]
    fn arrange(inputs: &[u16]) -> Self::Inputs {
        deinterleave(inputs)
    }

    #[inline(always)]
    fn matrices(&self) -> [Matrix; 2] {
        [self.0, Matrix::ABSENT]
    }

    #[inline(always)]
    unsafe fn expand<V: Register>(&self, words: V, _: Place, _: u64) -> [V; 2] {
        [words.shift_left(16), words.and(0xffff_0000)]
    }

    #[inline(always)]
    fn add<V: Register>(sums: V, [low, high]: [V; 2], inputs: &Self::Inputs) -> V {
        sums.add_product(low, sums.with(inputs[0])).add_product(high, sums.with(inputs[1]))
    }
}

/// Two bf16 weights of every four, and their indices.
///
/// The inputs stay in bf16. Eight of them fill the 16 bytes that a shuffle picks from, so one shuffle both gathers the
/// inputs of four kept weights and widens them.
#[derive(Clone, Copy)]
pub struct Sparse {
    pub values: Matrix,
    pub indices: Matrix,
}

/// For each byte of indices, the control that gathers and widens the inputs of its four weights. Computing one takes
/// more registers than AVX2 can spare.
static CONTROLS: Table = {
    let (mut table, mut at) = ([[0; 4]; 256], 0);
    while at < 4 * 256 {
        let (byte, kept) = (at / 4, at % 4);
        table[byte][kept] = widening_lane((kept / 2 * 4 + (byte >> (2 * kept) & 3)) as u32);
        at += 1;
    }
    Table(table)
};

impl Format for Sparse {
    const STEP: usize = 4 * LANES;
    const TILE: Tile = Tile { tokens: 8, rows: 1 };
    /// Runs 0 and 2 of eight inputs, and then runs 1 and 3.
    type Inputs = [Lanes; 2];
    /// For each of those vectors, the weights and the control that gathers their inputs.
    type Weights<V: Register> = [[V; 2]; 2];

    #[inline(always)]
    fn arrange(inputs: &[u16]) -> Self::Inputs {
        let runs = inputs.as_chunks::<8>().0;
        cast([runs[0], runs[2], runs[1], runs[3]])
    }

    #[inline(always)]
    fn matrices(&self) -> [Matrix; 2] {
        [self.values, self.indices]
    }

    #[inline(always)]
    unsafe fn expand<V: Register>(&self, words: V, side: Place, step: u64) -> [[V; 2]; 2] {
        // SAFETY: a step has four bytes of indices, one for each run, and `words` is proof of the instructions.
        let control = |run: u64| unsafe { V::look_up(&CONTROLS, side.advanced(4 * step + run)) };
        [
            [words.shuffle(words.with(widening([0, 1, 2, 3, 0, 1, 2, 3]))), control(0)],
            [words.shuffle(words.with(widening([4, 5, 6, 7, 4, 5, 6, 7]))), control(1)],
        ]
    }

    #[inline(always)]
    fn add<V: Register>(sums: V, [first, second]: [[V; 2]; 2], inputs: &Self::Inputs) -> V {
        sums.add_product(first[0], sums.with(inputs[0]).shuffle(first[1]))
            .add_product(second[0], sums.with(inputs[1]).shuffle(second[1]))
    }
}

/// Numbers of e4m3 with scales.
#[derive(Clone, Copy)]
pub struct Fp8 {
    pub codes: Matrix,
    pub scales: Scales,
}

/// The numbers of e4m3 in the top bytes of the lanes.
#[inline(always)]
fn e4m3<V: Register>(words: V) -> V {
    let splat = |value: f32| words.with([value.to_bits(); LANES]);
    // The bits go under an exponent of 2^1 and up, since a subnormal f32 would cost a microcode assist.
    let raised = words.shift_right([4; LANES]).and(0x7f << 20).or(splat(2.0));
    // An exponent of 0 has no leading 1. Without that, the number is the smaller one just for this exponent.
    let size = raised.min(splat(-4.0).add_product(raised, splat(2.0)));
    size.multiply(words.and(1 << 31).or(splat(1.0 / 256.0)))
}

impl Format for Fp8 {
    const STEP: usize = 4 * LANES;
    const TILE: Tile = Tile { tokens: 8, rows: 1 };
    type Inputs = [Lanes; 4];
    type Weights<V: Register> = [V; 4];

    #[inline(always)]
    fn arrange(inputs: &[u16]) -> Self::Inputs {
        deinterleave(inputs)
    }

    #[inline(always)]
    fn matrices(&self) -> [Matrix; 2] {
        [self.codes, self.scales.matrix]
    }

    #[inline(always)]
    unsafe fn expand<V: Register>(&self, words: V, side: Place, step: u64) -> [V; 4] {
        // SAFETY: the caller guarantees the scales of this step.
        let scales = unsafe { self.scales.of_lanes::<V, 4>(words, side, step) };
        array_of(
            #[inline(always)]
            |member| e4m3(words.shift_left(24 - 8 * member as u32)).multiply(scales),
        )
    }

    #[inline(always)]
    fn add<V: Register>(mut sums: V, weights: [V; 4], inputs: &Self::Inputs) -> V {
        for (weight, &inputs) in weights.into_iter().zip(inputs) {
            sums = sums.add_product(weight, sums.with(inputs));
        }
        sums
    }
}
