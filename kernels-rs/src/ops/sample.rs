use crate::Kernel;
use crate::intrinsics::*;
use crate::math::ln;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};
use crate::select::score_key;

/// Draws each sequence's next token where its next decode step reads it, so that no step waits for the host.
///
/// That is the first column with the largest `logit + temperature * noise`, among which NaN is on top, and so a draw
/// from the softmax (the Gumbel-max trick). The noise is [a function](Self::noise) of the row's stream and the column,
/// so a sequence does not depend on the batch that it is in.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// sequences x vocabulary, f32.
    pub logits: Matrix,
    /// sequences x 1, f32. With 0, the likeliest token is taken.
    pub temperatures: Matrix,
    /// sequences x 1, u32, from [`Self::stream`].
    pub streams: Matrix,
    /// Output: sequences x 1, u32.
    pub tokens: Matrix,
    /// Output, for the host: the tokens again, or [`Self::OVERFLOW`] where that logit is not finite.
    pub shown: Matrix,
}

const THREADS: u32 = WARP * WARP;

entry!(sample: Sample, threads = THREADS, resident = 1, shared = 8 * WARP, blocks = |this| this.logits.rows);

/// A bijection in which each input bit flips about half of the output's.
#[inline(always)]
fn scramble(word: u32) -> u32 {
    let word = (word ^ word >> 16).wrapping_mul(0x85eb_ca6b);
    let word = (word ^ word >> 13).wrapping_mul(0xc2b2_ae35);
    word ^ word >> 16
}

impl Sample {
    /// Stands for a token whose logit is infinite or NaN.
    pub const OVERFLOW: u32 = u32::MAX;

    /// What decides the noise for the token at one position of a sequence.
    #[inline(always)]
    pub fn stream(seed: u32, position: u32) -> u32 {
        scramble(scramble(seed).wrapping_add(position))
    }

    /// A Gumbel variate.
    #[inline(always)]
    pub fn noise(stream: u32, col: u32) -> f32 {
        let bits = scramble(scramble(col.wrapping_mul(0x9e37_79b9) ^ stream).wrapping_add(stream));
        -ln(-ln(((bits >> 9) as f32 + 0.5) / (1 << 23) as f32))
    }

    /// Stores a sequence's token.
    ///
    /// # Safety
    ///
    /// The matrices are live, and the logits have that row and that column.
    #[inline(always)]
    pub unsafe fn choose(&self, row: u64, token: u32) {
        let is_finite = self.logits.known(DType::F32).get(row, token.into()).is_finite();
        self.tokens.known(DType::U32).set_bits(row, 0, token);
        self.shown.known(DType::U32).set_bits(row, 0, if is_finite { token } else { Self::OVERFLOW });
    }
}

/// The best of a warp's keys and columns.
///
/// # Safety
///
/// The whole warp calls it.
#[inline(always)]
unsafe fn best_of_warp(own: [u32; 2]) -> [u32; 2] {
    (0..WARP.ilog2()).fold(own, |[key, col], bit| {
        let other = [key, col].map(|word| shuffle(word, lane() ^ 1 << bit));
        if crate::select::outranks(other[0], other[1], key, col) { other } else { [key, col] }
    })
}

impl Kernel for Sample {
    #[inline(always)]
    unsafe fn run(&self) {
        let (logits, row) = (self.logits.known(DType::F32), u64::from(block_index()));
        let temperature = self.temperatures.known(DType::F32).get(row, 0);
        let stream = self.streams.known(DType::U32).bits(row, 0);
        // Every logit's key is above 0.
        let (mut best, mut first) = ([0, 0], thread_index() * CHUNK as u32);
        while u64::from(first) < logits.cols {
            let mut values = logits.load(row, first.into());
            if temperature != 0.0 {
                values = chunk_of(|i| values[i] + temperature * Self::noise(stream, first + i as u32));
            }
            for i in 0..CHUNK {
                if i < logits.count_from(first.into()) && score_key(values[i]) > best[0] {
                    best = [score_key(values[i]), first + i as u32];
                }
            }
            first += THREADS * CHUNK as u32;
        }
        let [key, col] = best_of_warp(best);
        if lane() == 0 {
            store_shared(shared_base() + 8 * warp(), key);
            store_shared(shared_base() + 8 * warp() + 4, col);
        }
        sync_block();
        let [_, token] = best_of_warp(load_shared_64(shared_base() + 8 * lane()));
        if thread_index() == 0 {
            self.choose(row, token);
        }
    }
}
