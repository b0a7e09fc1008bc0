use crate::intrinsics::fma;
use crate::matrix::{DType, Matrix};
use crate::reduce::add_inside;
use crate::{PerRow, RowReducer};

/// The dot product of each row of `a` with the same row of `b`: `fma(a, b, sum)` in the order of
/// [`SLOTS`](crate::SLOTS).
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RowDot {
    /// Any float.
    pub a: Matrix,
    /// The same shape, any float.
    pub b: Matrix,
    /// Output: rows x 1, f32.
    pub out: Matrix,
}

per_row_entry!(row_dot: RowDot);

impl PerRow for RowDot {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.a.rows, self.a.cols)
    }

    #[inline(always)]
    unsafe fn row<T: RowReducer>(&self, row: u64) {
        let [sum] = T::sum(self.a.cols, |col, [sums]| {
            let (a, b) = (self.a.load(row, col), self.b.load(row, col));
            add_inside(&self.a, col, sums, |i, sum| fma(a[i], b[i], sum));
        });
        if T::is_leader() {
            self.out.known(DType::F32).set(row, 0, sum);
        }
    }
}
