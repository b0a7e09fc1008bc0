//! What the GEMV needs of a format of weights.

use bytemuck::Pod;

use super::register::{Lanes, Place, Register};
use crate::backend::cpu::array::array_of;
use crate::types::Matrix;

/// The bytes of a row that are read at once.
pub const STEP_BYTES: u64 = size_of::<Lanes>() as u64;

/// The sums that stay in registers at once.
pub struct Tile {
    /// Up to 8.
    pub tokens: usize,
    /// 1 or 2.
    pub rows: usize,
}

/// A format whose rows are read in steps of [`STEP_BYTES`].
pub trait Format: Copy + Sync {
    /// The inputs that a step covers.
    const STEP: usize;

    /// The largest tile on a CPU with 16 registers. They must hold the expanded weights of each row too, and L1 should
    /// hold the inputs of all tokens.
    const TILE: Tile;

    /// Those inputs of one token, as [`Self::add`] reads them.
    type Inputs: Pod + Send + Sync;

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

/// The lane of a control of [`Register::shuffle`] that widens the bf16 at this place in its run of eight to f32.
#[inline(always)]
pub const fn widening_lane(place: u32) -> u32 {
    (0x0100 + 0x0202 * place) << 16 | 0x8080
}

/// The same for every lane.
#[inline(always)]
pub fn widening(places: Lanes) -> Lanes {
    array_of(|lane| widening_lane(places[lane]))
}
