use crate::Kernel;
use crate::intrinsics::{WARP, fma, lane};
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};
use crate::reduce::{ROWS_IN_BLOCK, fold, for_own_chunks, own_row};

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

entry!(row_dot: RowDot, threads = ROWS_IN_BLOCK * WARP, resident = 8, shared = 0,
    blocks = |this| this.out.rows.div_ceil(ROWS_IN_BLOCK.into()));

impl Kernel for RowDot {
    #[inline(always)]
    unsafe fn run(&self) {
        let row = own_row();
        if row >= self.out.rows {
            return;
        }
        let mut sums = [0.0; CHUNK];
        for_own_chunks(self.a.cols, |col| {
            let (a, b, count) = (self.a.load(row, col), self.b.load(row, col), self.a.count_from(col));
            // Adding the padding would turn a sum of -0 into +0.
            sums = chunk_of(|i| if i < count { fma(a[i], b[i], sums[i]) } else { sums[i] });
        });
        let sum = fold(sums, |a, b| a + b);
        if lane() == 0 {
            self.out.known(DType::F32).set(row, 0, sum);
        }
    }
}
