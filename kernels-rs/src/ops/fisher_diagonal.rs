use crate::PerItem;
use crate::intrinsics::fma;
use crate::matrix::{CHUNK, Matrix, chunk_of};

/// The sum of squared gradients: from +0, `s = fma(g, g, s)` down each column. Does nothing without rows.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct FisherDiagonal {
    /// B x n, any float.
    pub gradients: Matrix,
    /// Output: 1 x n, any float.
    pub fisher: Matrix,
}

per_item_entry!(fisher_diagonal: FisherDiagonal);

impl PerItem for FisherDiagonal {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        if self.gradients.rows == 0 { (0, 0) } else { self.fisher.chunks() }
    }

    #[inline(always)]
    unsafe fn item(&self, _: u64, index: u64) {
        let col = index * CHUNK as u64;
        let mut sums = [0.0; CHUNK];
        for row in 0..self.gradients.rows {
            let gradients = self.gradients.load(row, col);
            sums = chunk_of(|i| fma(gradients[i], gradients[i], sums[i]));
        }
        self.fisher.store(0, col, sums);
    }
}
