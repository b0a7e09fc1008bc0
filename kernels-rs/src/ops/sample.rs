use crate::math::ln;
use crate::matrix::{DType, Matrix, chunk_of};
use crate::{PerRow, RowReducer};

/// Draws each row's token from the softmax of its logits: the first column with the largest `logit + noise`.
///
/// The noise is [a function](Self::noise) of the row's seed, the position and the column, so a sequence does not
/// depend on the batch that it is in.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// sequences x vocabulary, f32.
    pub logits: Matrix,
    /// sequences x 1, u32.
    pub seeds: Matrix,
    /// Updated: sequences x 1, u32. Only those that are [`Self::OPEN`] are drawn; the others are prompts.
    pub tokens: Matrix,
    /// The place of these tokens in their sequences.
    pub position: u32,
}

/// A bijection in which each input bit flips about half of the output's.
#[inline(always)]
fn scramble(word: u32) -> u32 {
    let word = (word ^ word >> 16).wrapping_mul(0x85eb_ca6b);
    let word = (word ^ word >> 13).wrapping_mul(0xc2b2_ae35);
    word ^ word >> 16
}

impl Sample {
    /// A token that is still to be drawn.
    pub const OPEN: u32 = u32::MAX;

    /// A Gumbel variate.
    #[inline(always)]
    pub fn noise(seed: u32, position: u32, col: u32) -> f32 {
        let stream = scramble(scramble(seed).wrapping_add(position));
        let bits = scramble(scramble(col.wrapping_mul(0x9e37_79b9) ^ stream).wrapping_add(stream));
        -ln(-ln(((bits >> 9) as f32 + 0.5) / (1 << 23) as f32))
    }
}

per_row_entry!(sample: Sample);

impl PerRow for Sample {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.logits.rows, self.logits.cols)
    }

    #[inline(always)]
    unsafe fn row<T: RowReducer>(&self, row: u64) {
        let (tokens, seed) = (self.tokens.known(DType::U32), self.seeds.known(DType::U32).bits(row, 0));
        let (_, token) = T::argmax(self.logits.cols, |col| {
            let logits = self.logits.known(DType::F32).load(row, col);
            chunk_of(|i| logits[i] + Self::noise(seed, self.position, col as u32 + i as u32))
        });
        if T::is_leader() && tokens.bits(row, 0) == Self::OPEN {
            tokens.set_bits(row, 0, token);
        }
    }
}
