use crate::PerItem;
use crate::matrix::{DType, Matrix};

/// Completes a symmetric matrix from its lower triangle.
///
/// With `scales`, element (i, j) below the diagonal becomes `(lower[i][j] * scales[i]) * scales[j]`, and the diagonal
/// becomes `diagonal`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Correlation {
    /// n x n, f32. What lies above the diagonal is not read.
    pub lower: Matrix,
    /// Optional: 1 x n, f32.
    pub scales: Matrix,
    /// Output: n x n, any float.
    pub out: Matrix,
    /// With `scales`, the value of each diagonal element.
    pub diagonal: f32,
}

per_item_entry!(correlation: Correlation);

impl PerItem for Correlation {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.out.rows, self.out.cols)
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let (high, low) = (row.max(index), row.min(index));
        let mut value = self.lower.known(DType::F32).get(high, low);
        if self.scales.is_present() {
            let scales = self.scales.known(DType::F32);
            value = if high == low { self.diagonal } else { value * scales.get(0, high) * scales.get(0, low) };
        }
        self.out.set(row, index, value);
    }
}
