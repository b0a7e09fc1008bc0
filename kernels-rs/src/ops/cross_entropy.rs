use crate::Kernel;
use crate::intrinsics::{WARP, lane};
use crate::math::{exp, ln};
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};
use crate::reduce::{ROWS_IN_BLOCK, fold, for_own_chunks, own_row};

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
}

entry!(cross_entropy: CrossEntropy, threads = ROWS_IN_BLOCK * WARP, resident = 8, shared = 0,
    blocks = |this| this.losses.rows.div_ceil(ROWS_IN_BLOCK.into()));

impl Kernel for CrossEntropy {
    #[inline(always)]
    unsafe fn run(&self) {
        let (logits, row) = (self.logits.known(DType::F32), own_row());
        if row >= logits.rows {
            return;
        }
        let load = |col| {
            let (values, count) = (logits.load(row, col), logits.count_from(col));
            chunk_of(|i| if i < count { values[i] } else { f32::NEG_INFINITY })
        };
        let mut tops = [f32::NEG_INFINITY; CHUNK];
        for_own_chunks(logits.cols, |col| {
            let values = load(col);
            tops = chunk_of(|i| tops[i].max(values[i]));
        });
        let top = fold(tops, f32::max);
        let mut sums = [0.0; CHUNK];
        for_own_chunks(logits.cols, |col| {
            let values = load(col);
            sums = chunk_of(|i| sums[i] + exp(values[i] - top));
        });
        let sum = fold(sums, |a, b| a + b);
        if lane() == 0 {
            let target = u64::from(self.targets.known(DType::U32).bits(row, 0));
            let loss = if target < logits.cols { ln(sum) - (logits.get(row, target) - top) } else { 0.0 };
            self.losses.known(DType::F32).set(row, 0, loss);
        }
    }
}
