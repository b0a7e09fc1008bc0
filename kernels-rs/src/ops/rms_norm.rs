use crate::intrinsics::{fma, sqrt};
use crate::matrix::{DType, Matrix, chunk_of};
use crate::{PerRow, Team};

/// `out = (x * scale) * gain`, where `scale = 1 / sqrt(sum / width + epsilon)` and `sum` is the row's `fma(x, x, sum)`
/// in the order of [`SLOTS`](crate::SLOTS).
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RmsNorm {
    /// tokens x width, f32.
    pub input: Matrix,
    /// 1 x width, f32.
    pub gain: Matrix,
    /// Output: tokens x width, bf16.
    pub out: Matrix,
    /// Optional output, for the backward pass: `x * scale`, bf16.
    pub unit: Matrix,
    /// Optional output, likewise: tokens x 1, f32.
    pub scales: Matrix,
    /// Keeps an all-zero row finite.
    pub epsilon: f32,
}

per_row_entry!(rms_norm: RmsNorm);

impl PerRow for RmsNorm {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.out.rows, self.out.cols)
    }

    #[inline(always)]
    unsafe fn row<T: Team>(&self, row: u64) {
        let input = self.input.known(DType::F32);
        let [squares] = T::sum(input.cols, |col, [sums]| {
            let x = input.load(row, col);
            *sums = chunk_of(|i| fma(x[i], x[i], sums[i]));
        });
        let scale = 1.0 / sqrt(squares / input.cols as f32 + self.epsilon);
        T::for_chunks(input.cols, |col| {
            let (x, gain) = (input.load(row, col), self.gain.known(DType::F32).load(0, col));
            self.out.known(DType::Bf16).store(row, col, chunk_of(|i| x[i] * scale * gain[i]));
            if self.unit.is_present() {
                self.unit.known(DType::Bf16).store(row, col, chunk_of(|i| x[i] * scale));
            }
        });
        if self.scales.is_present() && T::leads() {
            self.scales.known(DType::F32).set(row, 0, scale);
        }
    }
}
