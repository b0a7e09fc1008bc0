use crate::intrinsics::fma;
use crate::matrix::{DType, Matrix, chunk_of};
use crate::{PerRow, RowReducer};

/// The squared error of each token, relative to its target, so that a few huge activations cannot take over.
///
/// With `e = output - target`, sum `fma(e, e, sum)` to `E` and `fma(target, target, sum)` to `T`, in the order
/// of [`SLOTS`](crate::SLOTS). The loss is `E * share`, where `share = 1 / (T + FLOOR)`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BlockError {
    /// tokens x width, f32.
    pub target: Matrix,
    /// Updated: tokens x width, f32. It is replaced by half the loss's gradient, `e * share`.
    pub output: Matrix,
    /// Output: that gradient in bf16.
    pub rounded: Matrix,
    /// Output: tokens x 1, f32.
    pub losses: Matrix,
}

impl BlockError {
    /// Keeps an all-zero target finite.
    pub const FLOOR: f32 = 1e-12;
}

per_row_entry!(block_error: BlockError);

impl PerRow for BlockError {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.target.rows, self.target.cols)
    }

    #[inline(always)]
    unsafe fn row<T: RowReducer>(&self, row: u64) {
        let [target, output] = [self.target, self.output].map(|matrix| matrix.known(DType::F32));
        let [error, size] = T::sum(target.cols, |col, [errors, sizes]| {
            let (y, t) = (output.load(row, col), target.load(row, col));
            *errors = chunk_of(|i| fma(y[i] - t[i], y[i] - t[i], errors[i]));
            *sizes = chunk_of(|i| fma(t[i], t[i], sizes[i]));
        });
        let share = 1.0 / (size + Self::FLOOR);
        T::for_chunks(target.cols, |col| {
            let (y, t) = (output.load(row, col), target.load(row, col));
            let gradient = chunk_of(|i| (y[i] - t[i]) * share);
            output.store(row, col, gradient);
            self.rounded.known(DType::Bf16).store(row, col, gradient);
        });
        if T::is_leader() {
            self.losses.known(DType::F32).set(row, 0, error * share);
        }
    }
}
