//! The scales of quantized weights, spread over the lanes of a step.

use tb_kernels::group_shift;
use tb_kernels::ops::QuantizedLinear;

use super::format::widening;
use super::register::{LANES, Place, Register};
use crate::backend::cpu::array::array_of;
use crate::types::Matrix;

#[derive(Clone, Copy)]
pub struct Scales {
    /// features x groups, bf16.
    pub matrix: Matrix,
    /// The shift that takes an input to its group.
    shift: u32,
}

impl Scales {
    pub fn of(op: &QuantizedLinear) -> Self {
        Self { matrix: op.scales, shift: group_shift(op.input.cols, op.scales.cols) }
    }

    /// The f32 scale of each of a step's `words`, which hold `MEMBERS` weights each.
    ///
    /// # Safety
    ///
    /// `rows` is where readable rows of these scales start, and they have this step.
    #[inline(always)]
    pub unsafe fn of_lanes<V: Register, const MEMBERS: usize>(&self, words: V, rows: Place, step: u64) -> V {
        const { assert!(MEMBERS * LANES <= 4 * QuantizedLinear::SMALLEST_GROUP as usize, "at most four groups a step") };
        let first = rows.advanced(2 * ((step * (MEMBERS * LANES) as u64) >> self.shift));
        // SAFETY: each arm reads just the scales of this step's groups, and `words` is proof of the instructions.
        unsafe {
            match (MEMBERS * LANES) >> self.shift {
                0 | 1 => V::load_repeated::<2>(first).and(0xffff_0000),
                2 => V::load_repeated::<4>(first).shuffle(words.with(widening(array_of(|lane| lane as u32 / 4)))),
                _ => V::load_repeated::<8>(first).shuffle(words.with(widening(array_of(|lane| lane as u32 / 2)))),
            }
        }
    }
}
