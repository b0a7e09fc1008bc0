use crate::PerItem;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// How much each two columns of a band would compete in one group: from +0, the sum over rising rows of the smaller of
/// their magnitudes. NaN counts as the largest.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Overlap {
    /// Any float. Its columns are cut into bands, and the last is filled up with zeros.
    pub scores: Matrix,
    /// Output: a row for each of those columns, and a column for each member of its band, f32. 8 divides that width.
    pub out: Matrix,
}

per_item_entry!(overlap: Overlap, resident = 1);

impl PerItem for Overlap {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.scores.chunks().1, self.out.chunks().1)
    }

    /// A chunk of columns against another.
    #[inline(always)]
    unsafe fn item(&self, own: u64, other: u64) {
        let (own, other) = (own * CHUNK as u64, other * CHUNK as u64);
        let other_col = own - own % self.out.cols.max(1) + other;
        let mut sums = [[0.0; CHUNK]; CHUNK];
        for row in 0..if other_col < self.scores.cols { self.scores.rows } else { 0 } {
            let (a, b) = (self.scores.load(row, own), self.scores.load(row, other_col));
            for i in 0..CHUNK {
                sums[i] = chunk_of(|j| sums[i][j] + f32::from_bits(a[i].abs().to_bits().min(b[j].abs().to_bits())));
            }
        }
        for i in 0..CHUNK {
            if own + (i as u64) < self.out.rows {
                self.out.known(DType::F32).store(own + i as u64, other, sums[i]);
            }
        }
    }
}
