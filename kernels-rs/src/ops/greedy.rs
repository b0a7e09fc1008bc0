use crate::Kernel;
use crate::intrinsics::*;
use crate::matrix::{CHUNK, DType, Matrix};
use crate::select::score_key;

/// Makes each sequence's likeliest token the input of its next decode step, so that no step waits for the host.
///
/// That is the first column with the largest logit, where NaN counts as the largest.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Greedy {
    /// sequences x vocabulary, f32.
    pub logits: Matrix,
    /// Output: sequences x 1, u32.
    pub tokens: Matrix,
    /// Output: sequences x 1, u32. Each is `position`.
    pub positions: Matrix,
    /// Output, for the host: the tokens again, or [`Self::OVERFLOW`] where that logit is not finite.
    pub shown: Matrix,
    /// The place of these tokens in their sequences.
    pub position: u32,
}

const THREADS: u32 = WARP * WARP;

entry!(greedy: Greedy, threads = THREADS, resident = 1, shared = 8 * WARP, blocks = |this| this.logits.rows);

impl Greedy {
    /// Stands for a token whose logit is infinite or NaN.
    pub const OVERFLOW: u32 = u32::MAX;

    /// Stores a sequence's token.
    ///
    /// # Safety
    ///
    /// The matrices are live, and the logits have that row and that column.
    #[inline(always)]
    pub unsafe fn choose(&self, row: u64, token: u32) {
        let is_finite = self.logits.known(DType::F32).get(row, token.into()).is_finite();
        self.tokens.known(DType::U32).set_bits(row, 0, token);
        self.positions.known(DType::U32).set_bits(row, 0, self.position);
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

impl Kernel for Greedy {
    #[inline(always)]
    unsafe fn run(&self) {
        let (logits, row) = (self.logits.known(DType::F32), u64::from(block_index()));
        // Every logit's key is above 0.
        let (mut best, mut first) = ([0, 0], thread_index() * CHUNK as u32);
        while u64::from(first) < logits.cols {
            let values = logits.load(row, first.into());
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
