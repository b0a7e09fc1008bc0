//! The formats that are multiplied in f32: dense and packed 2:4 weights in bf16, and fp8.

use std::array::from_fn;

use bytemuck::cast;

use super::format::{Format, ZERO_HALF, widening};

use super::register::{LANES, Lanes, Place, Register};
use super::scales::Scales;
use crate::types::Matrix;

/// Widens the inputs of words that hold `MEMBERS` weights. One vector then has the same member of each word.
#[inline(always)]
fn deinterleave<const MEMBERS: usize>(inputs: &[u16]) -> [Lanes; MEMBERS] {
    let inputs = &inputs[..MEMBERS * LANES];
    from_fn(|member| from_fn(|lane| u32::from(inputs[lane * MEMBERS + member]) << 16))
}

/// Every weight, in bf16.
#[derive(Clone, Copy)]
pub struct Dense(pub Matrix);

impl Format for Dense {
    const STEP: usize = 2 * LANES;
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

impl Format for Sparse {
    const STEP: usize = 4 * LANES;
    /// Runs 0 and 2 of eight inputs, and then runs 1 and 3. A run is its low bytes followed by its high bytes.
    type Inputs = [Lanes; 2];
    /// For each of those vectors, the weights and the control that gathers their inputs.
    type Weights<V: Register> = [[V; 2]; 2];

    #[inline(always)]
    fn arrange(inputs: &[u16]) -> Self::Inputs {
        let runs = inputs.as_chunks::<8>().0;
        let planes = |run: [u16; 8]| [run.map(|bits| bits as u8), run.map(|bits| (bits >> 8) as u8)];
        cast([planes(runs[0]), planes(runs[2]), planes(runs[1]), planes(runs[3])])
    }

    #[inline(always)]
    fn matrices(&self) -> [Matrix; 2] {
        [self.values, self.indices]
    }

    #[inline(always)]
    unsafe fn expand<V: Register>(&self, words: V, side: Place, step: u64) -> [[V; 2]; 2] {
        // SAFETY: a step has four bytes of indices, one for each run, and `words` is proof of the instructions.
        let indices = unsafe { V::load_repeated::<4>(side.advanced(4 * step)) };
        // A lane gets its index for the first vector in both high bytes, and that for the second in both low ones.
        let copies = indices.shuffle(words.with(from_fn(|lane| 0x0000_0101 + 0x0202_0202 * (lane as u32 / 4))));
        let members = copies.shift_right(from_fn(|lane| 2 * (lane as u32 % 4))).and(0x0303_0303);
        let groups = words.with(from_fn(|lane| (0x0800 + 0x0404 * (lane as u32 / 2 % 2)) << 16 | ZERO_HALF));
        [
            [words.shuffle(words.with(widening([0, 1, 2, 3, 0, 1, 2, 3]))), members.or(groups)],
            [words.shuffle(words.with(widening([4, 5, 6, 7, 4, 5, 6, 7]))), members.shift_left(16).or(groups)],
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
        let mut weights = [words; 4];
        for (member, weight) in (0..).zip(&mut weights) {
            *weight = e4m3(words.shift_left(24 - 8 * member)).multiply(scales);
        }
        weights
    }

    #[inline(always)]
    fn add<V: Register>(mut sums: V, weights: [V; 4], inputs: &Self::Inputs) -> V {
        for (weight, &inputs) in weights.into_iter().zip(inputs) {
            sums = sums.add_product(weight, sums.with(inputs));
        }
        sums
    }
}
