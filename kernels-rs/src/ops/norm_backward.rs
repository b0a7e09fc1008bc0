use super::norm::{place_of_run, run_of};
use crate::intrinsics::fma;
use crate::matrix::{DType, Matrix, chunk_of};
use crate::reduce::add_inside;
use crate::{PerRow, RowReducer};

/// The gradient of a [`Norm`](super::Norm)'s input.
///
/// With `y = d_out * (gain + offset)` and sums in the order of [`SLOTS`](crate::SLOTS), `along` is
/// `sum(fma(y, normalized)) / width`, and `mean` is `sum(y) / width` if it centers and else 0. The result is
/// `fma(scale, fma(-normalized, along, y - mean), d_input)`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NormBackward {
    /// tokens x (runs x width), bf16, from the forward pass.
    pub normalized: Matrix,
    /// tokens x runs, f32, from the forward pass.
    pub scales: Matrix,
    /// 1 x width, f32.
    pub gain: Matrix,
    /// Optional: the shape of `normalized`, bf16. Without it, `rounded` is its own input.
    pub d_out: Matrix,
    /// Optional, replaced by the result: the same shape, f32. Without it, 0.
    pub d_input: Matrix,
    /// Optional output: the result in bf16, for the GEMMs that follow.
    pub rounded: Matrix,
    /// Added to the gain, as in the forward pass.
    pub offset: f32,
    /// Whether the forward pass took out the mean.
    pub centers: bool,
}

per_row_entry!(norm_backward: NormBackward);

impl PerRow for NormBackward {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.normalized.rows * self.scales.cols, self.gain.cols)
    }

    #[inline(always)]
    unsafe fn row<T: RowReducer>(&self, index: u64) {
        let (width, place) = (self.gain.cols, place_of_run(index, self.normalized.cols, self.gain.cols));
        let [normalized, d_out, rounded] =
            [self.normalized, if self.d_out.is_present() { self.d_out } else { self.rounded }, self.rounded]
                .map(|all| Matrix { cols: width, ..run_of(all.known(DType::Bf16), place, width) });
        let d_input = run_of(self.d_input.known(DType::F32), place, width);
        let d_unit = |col| {
            let (d_out, gain) = (d_out.load(0, col), self.gain.known(DType::F32).load(0, col));
            chunk_of(|i| d_out[i] * (gain[i] + self.offset))
        };
        let [along, mean] = T::sum(width, |col, [alongs, means]| {
            let (x, y) = (normalized.load(0, col), d_unit(col));
            add_inside(&normalized, col, alongs, |i, sum| fma(y[i], x[i], sum));
            add_inside(&normalized, col, means, |i, sum| sum + y[i]);
        })
        .map(|sum| sum / width as f32);
        let (mean, scale) =
            (if self.centers { mean } else { 0.0 }, self.scales.known(DType::F32).get(place.row, place.run));
        T::for_chunks(width, |col| {
            let old = if d_input.is_present() { d_input.load(0, col) } else { [0.0; crate::CHUNK] };
            let (x, y) = (normalized.load(0, col), d_unit(col));
            let new = chunk_of(|i| fma(scale, fma(-x[i], along, y[i] - mean), old[i]));
            if d_input.is_present() {
                d_input.store(0, col, new);
            }
            if rounded.is_present() {
                rounded.store(0, col, new);
            }
        });
    }
}
