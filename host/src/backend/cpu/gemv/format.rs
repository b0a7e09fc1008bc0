//! What the GEMV needs of a format of weights.

use bytemuck::Pod;

use super::register::{Lanes, Place, Register};
use crate::types::Matrix;

/// The bytes of a row that are read at once.
pub const STEP_BYTES: u64 = size_of::<Lanes>() as u64;

/// A format whose rows are read in steps of [`STEP_BYTES`].
pub trait Format: Copy + Sync {
    /// The inputs that a step covers.
    const STEP: usize;

    /// Those inputs of one token, as [`Self::add`] reads them.
    type Inputs: Pod + Sync;

    /// A step's weights, expanded once for all tokens.
    type Weights<V: Register>: Copy;

    /// Arranges [`Self::STEP`] inputs in bf16.
    fn arrange(inputs: &[u16]) -> Self::Inputs;

    /// The matrix that the steps go through, and the indices or scales that belong to it, if any.
    fn matrices(&self) -> [Matrix; 2];

    /// Expands the words of one step. `side` is where the same rows start in the second matrix.
    ///
    /// # Safety
    ///
    /// Those rows are readable, and have this step.
    unsafe fn expand<V: Register>(&self, words: V, side: Place, step: u64) -> Self::Weights<V>;

    /// Adds the products of a step to f32 sums.
    fn add<V: Register>(sums: V, weights: Self::Weights<V>, inputs: &Self::Inputs) -> V;
}

/// In a control of [`Register::shuffle`], the two bytes that give a half word of 0.
pub const ZERO_HALF: u32 = 0x8080;

/// The control that widens the bf16 at these places of each run of eight to f32.
#[inline(always)]
pub fn widening(places: Lanes) -> Lanes {
    places.map(|place| (0x0100 + 0x0202 * place) << 16 | ZERO_HALF)
}
