use crate::math::{exp, ln};
use crate::matrix::{DType, Matrix, chunk_of};
use crate::reduce::add_inside;
use crate::{PerRow, Team};

/// Softmax cross-entropy: `ln(sum) - (logits[target] - top)`, where `top` is the row's largest number and `sum` adds
/// `exp(logit - top)` in the order of [`SLOTS`](crate::SLOTS). A target outside the vocabulary costs 0.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CrossEntropy {
    /// tokens x vocabulary, f32.
    pub logits: Matrix,
    /// tokens x 1, u32.
    pub targets: Matrix,
    /// Output: tokens x 1, f32.
    pub losses: Matrix,
    /// Optional output: the shape of `logits`, bf16. `exp(logit - top) * (1 / sum)`, less 1 at the target.
    pub gradient: Matrix,
}

per_row_entry!(cross_entropy: CrossEntropy);

impl PerRow for CrossEntropy {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.logits.rows, self.logits.cols)
    }

    #[inline(always)]
    unsafe fn row<T: Team>(&self, row: u64) {
        let logits = self.logits.known(DType::F32);
        let (top, _) = T::largest(logits.cols, |col| logits.load(row, col));
        let [sum] = T::sum(logits.cols, |col, [sums]| {
            let values = logits.load(row, col);
            add_inside(&logits, col, sums, |i, sum| sum + exp(values[i] - top));
        });
        let target = u64::from(self.targets.known(DType::U32).bits(row, 0));
        let counts = target < logits.cols;
        if T::leads() {
            self.losses.known(DType::F32).set(
                row,
                0,
                if counts { ln(sum) - (logits.get(row, target) - top) } else { 0.0 },
            );
        }
        T::for_chunks(self.gradient.cols, |col| {
            let values = logits.load(row, col);
            let slopes = chunk_of(|i| exp(values[i] - top) * sum.recip() - f32::from(col + i as u64 == target));
            self.gradient.known(DType::Bf16).store(row, col, chunk_of(|i| if counts { slopes[i] } else { 0.0 }));
        });
    }
}
