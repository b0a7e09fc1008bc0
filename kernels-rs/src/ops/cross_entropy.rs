use crate::math::{exp, ln};
use crate::matrix::{DType, Matrix, chunk_of};
use crate::reduce::add_inside;
use crate::{PerRow, RowReducer};

/// Softmax cross-entropy: `ln(sum) - (logits[target] - max)`, where `max` is the row's largest number and `sum` adds
/// `exp(logit - max)` in the order of [`SLOTS`](crate::SLOTS). A target outside the vocabulary costs 0.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CrossEntropy {
    /// tokens x vocabulary, f32.
    pub logits: Matrix,
    /// tokens x 1, u32.
    pub targets: Matrix,
    /// Output: tokens x 1, f32.
    pub losses: Matrix,
    /// Optional output: the shape of `logits`, bf16. `exp(logit - max) * (1 / sum)`, less 1 at the target.
    pub gradient: Matrix,
}

per_row_entry!(cross_entropy: CrossEntropy);

impl PerRow for CrossEntropy {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.logits.rows, self.logits.cols)
    }

    #[inline(always)]
    unsafe fn row<T: RowReducer>(&self, row: u64) {
        let logits = self.logits.known(DType::F32);
        let (max, _) = T::argmax(logits.cols, |col| logits.load(row, col));
        let [sum] = T::sum(logits.cols, |col, [sums]| {
            let values = logits.load(row, col);
            add_inside(&logits, col, sums, |i, sum| sum + exp(values[i] - max));
        });
        let target = u64::from(self.targets.known(DType::U32).bits(row, 0));
        let counts = target < logits.cols;
        if T::is_leader() {
            self.losses.known(DType::F32).set(
                row,
                0,
                if counts { ln(sum) - (logits.get(row, target) - max) } else { 0.0 },
            );
        }
        T::for_chunks(self.gradient.cols, |col| {
            let values = logits.load(row, col);
            let gradient = chunk_of(|i| exp(values[i] - max) * sum.recip() - f32::from(col + i as u64 == target));
            self.gradient.known(DType::Bf16).store(row, col, chunk_of(|i| if counts { gradient[i] } else { 0.0 }));
        });
    }
}
