//! Top-k selection on a device, for unstructured sparsity. It bisects on a threshold, so nothing is sorted and only
//! counts are copied back.

use tb_kernels::Nm;
use tb_kernels::ops::Threshold;

use crate::device::{Arena, Engine, View};
use crate::types::{DType, Matrix, Result};

/// Selects the k largest of a row of scores.
#[derive(Clone, Copy)]
pub struct TopK {
    counts: Matrix,
    passed: Matrix,
}

impl TopK {
    /// Plans for up to `count` scores.
    pub fn new(arena: &mut Arena, count: u64) -> Self {
        Self {
            counts: arena.matrix(DType::U32, 1, count.div_ceil(Threshold::RUN)),
            passed: arena.matrix(DType::U8, 1, count),
        }
    }

    /// Returns a byte for each score of a row, set for exactly `kept` of them: those that `safe` masks, then the
    /// largest, and the first of equals.
    pub fn select(&self, engine: &Engine, scores: Matrix, safe: Option<(Matrix, Nm)>, kept: u64) -> Result<Matrix> {
        let (counts, passed) =
            (self.counts.cols_in(0..scores.cols.div_ceil(Threshold::RUN)), self.passed.cols_in(0..scores.cols));
        let (safe, pattern) = safe.unwrap_or((Matrix::ABSENT, Nm::EACH));
        // A threshold is a key and a tie-breaking index in one integer, rising from "none pass" to "all pass".
        let places = u128::from(scores.cols) + 1;
        let run = |threshold: u128, passed| {
            let (key, ties_before) = (u32::MAX - (threshold / places) as u32, (threshold % places) as u64);
            engine.run(Threshold { scores, safe, counts, passed, pattern, key, ties_before })
        };
        let (mut low, mut high) = (0, (places << 32) - 1);
        while low < high {
            let middle = low.midpoint(high);
            run(middle, Matrix::ABSENT)?;
            (low, high) = match engine.fetch::<u32>(counts)?.into_iter().map(u64::from).sum::<u64>().cmp(&kept) {
                std::cmp::Ordering::Less => (middle + 1, high),
                std::cmp::Ordering::Equal => (middle, middle),
                std::cmp::Ordering::Greater => (low, middle),
            };
        }
        run(low, passed).map(|()| passed)
    }
}
