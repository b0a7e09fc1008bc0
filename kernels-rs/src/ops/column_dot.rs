use crate::PerItem;
use crate::intrinsics::fma;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// Sums down columns, a slice of [`Self::SLICE`] rows at a time: from +0, `fma(a, b, sum)` over rising rows.
///
/// Applied again to its own output, it sums any number of rows in a fixed order.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ColumnDot {
    /// Any float.
    pub a: Matrix,
    /// Optional: the same shape, any float. Without it, ones.
    pub b: Matrix,
    /// Output: a row for each slice, f32.
    pub out: Matrix,
}

impl ColumnDot {
    /// Rows that become one.
    pub const SLICE: u64 = 16;
}

per_item_entry!(column_dot: ColumnDot);

impl PerItem for ColumnDot {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.out.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, slice: u64, index: u64) {
        let (col, mut row, mut sums) = (index * CHUNK as u64, slice * Self::SLICE, [0.0; CHUNK]);
        while row < self.a.rows && row / Self::SLICE == slice {
            let (a, b) =
                (self.a.load(row, col), if self.b.is_present() { self.b.load(row, col) } else { [1.0; CHUNK] });
            sums = chunk_of(|i| fma(a[i], b[i], sums[i]));
            row += 1;
        }
        self.out.known(DType::F32).store(slice, col, sums);
    }
}
