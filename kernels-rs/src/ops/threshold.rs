use crate::PerItem;
use crate::matrix::{CHUNK, DType, Matrix};
use crate::select::{Nm, score_key};

/// Counts, and optionally marks, the scores that pass a cut. Bisecting on the cut selects any number of them exactly.
///
/// A score passes if its [`score_key`] is above `key`, or equal with an index below `ties_before`, or if it is safe.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Threshold {
    /// 1 x n, f32.
    pub scores: Matrix,
    /// Optional: 1 x n/M, of the pattern's mask type. M then divides n.
    pub safe: Matrix,
    /// Output: one u32 for each [`Self::RUN`] scores.
    pub counts: Matrix,
    /// Optional output: 1 x n, u8. 1 where the score passes, else 0.
    pub passed: Matrix,
    /// The groups of `safe`.
    pub pattern: Nm,
    /// The cut, as a [`score_key`].
    pub key: u32,
    /// Scores equal to the cut pass if their index is below this.
    pub ties_before: u64,
}

impl Threshold {
    /// Scores that share a count.
    pub const RUN: u64 = 512;
}

const _: () = assert!(Threshold::RUN.is_multiple_of(CHUNK as u64), "a run is whole chunks");

per_item_entry!(threshold: Threshold);

impl PerItem for Threshold {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (1, self.counts.cols)
    }

    #[inline(always)]
    unsafe fn item(&self, _: u64, index: u64) {
        let (mut col, mut count) = (index * Self::RUN, 0);
        while col < self.scores.cols && col / Self::RUN == index {
            let (scores, inside) = (self.scores.known(DType::F32).load(0, col), self.scores.count_from(col));
            let ties = self.ties_before.saturating_sub(col).min(CHUNK as u64) as usize;
            let mut passed = if self.safe.is_present() { self.pattern.kept_from(&self.safe, col) } else { 0 };
            for i in 0..CHUNK {
                let key = score_key(scores[i]);
                passed |= u32::from((key > self.key) | ((key == self.key) & (i < ties))) << i;
            }
            count += (passed & ((1 << inside) - 1)).count_ones();
            for i in 0..if self.passed.is_present() { inside } else { 0 } {
                self.passed.known(DType::U8).set_bits(0, col + i as u64, passed >> i & 1);
            }
            col += CHUNK as u64;
        }
        self.counts.known(DType::U32).set_bits(0, index, count);
    }
}
