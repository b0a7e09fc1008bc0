use crate::intrinsics::fma;
use crate::matrix::{DType, Matrix, chunk_of};
use crate::reduce::add_inside;
use crate::{PerRow, Team};

/// Adds a norm's share to the gradient of the residual stream.
///
/// With `y = d_out * gain`, and `mean` the row's `fma(y, unit, sum)` in the order of [`SLOTS`](crate::SLOTS) over the
/// width, `d_input = fma(scale, fma(-unit, mean, y), d_input)`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RmsNormBackward {
    /// tokens x width, bf16, from [`RmsNorm`](super::RmsNorm).
    pub unit: Matrix,
    /// tokens x 1, f32, likewise.
    pub scales: Matrix,
    /// 1 x width, f32.
    pub gain: Matrix,
    /// tokens x width, bf16.
    pub d_out: Matrix,
    /// Updated: tokens x width, f32.
    pub d_input: Matrix,
    /// Output: the new `d_input` in bf16, for the products that follow.
    pub rounded: Matrix,
}

per_row_entry!(rms_norm_backward: RmsNormBackward);

impl PerRow for RmsNormBackward {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.unit.rows, self.unit.cols)
    }

    #[inline(always)]
    unsafe fn row<T: Team>(&self, row: u64) {
        let (unit, d_input) = (self.unit.known(DType::Bf16), self.d_input.known(DType::F32));
        let [sum] = T::sum(unit.cols, |col, [sums]| {
            let (x, y) = (unit.load(row, col), self.d_unit(row, col));
            add_inside(&unit, col, sums, |i, sum| fma(y[i], x[i], sum));
        });
        let (mean, scale) = (sum / unit.cols as f32, self.scales.known(DType::F32).get(row, 0));
        T::for_chunks(unit.cols, |col| {
            let (old, x, y) = (d_input.load(row, col), unit.load(row, col), self.d_unit(row, col));
            let new = chunk_of(|i| fma(scale, fma(-x[i], mean, y[i]), old[i]));
            d_input.store(row, col, new);
            self.rounded.known(DType::Bf16).store(row, col, new);
        });
    }
}

impl RmsNormBackward {
    #[inline(always)]
    unsafe fn d_unit(&self, row: u64, col: u64) -> [f32; crate::CHUNK] {
        let (d_out, gain) = (self.d_out.known(DType::Bf16).load(row, col), self.gain.known(DType::F32).load(0, col));
        chunk_of(|i| d_out[i] * gain[i])
    }
}
