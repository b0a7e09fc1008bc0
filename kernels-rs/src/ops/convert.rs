use crate::PerItem;
use crate::matrix::{CHUNK, Matrix};

/// Copies a matrix, rounding to the type of its destination.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Convert {
    /// Any float.
    pub source: Matrix,
    /// Output: the same shape, any float.
    pub out: Matrix,
    /// Whether to reverse the order of both the rows and the columns.
    pub reverse: bool,
}

per_item_entry!(convert: Convert);

impl PerItem for Convert {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.out.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let col = index * CHUNK as u64;
        if self.reverse {
            for col in col..self.out.cols.min(col + CHUNK as u64) {
                self.out.set(row, col, self.source.get(self.out.rows - 1 - row, self.out.cols - 1 - col));
            }
        } else {
            self.out.store(row, col, self.source.load(row, col));
        }
    }
}
