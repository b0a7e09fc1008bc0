use crate::PerItem;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// `out = (source - minus) * scales`, with one scale for each column.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ScaleColumns {
    /// Any float.
    pub source: Matrix,
    /// Optional: the same shape, any float.
    pub minus: Matrix,
    /// One row of f32.
    pub scales: Matrix,
    /// Output: the shape of `source`, any float.
    pub out: Matrix,
}

per_item_entry!(scale_columns: ScaleColumns);

impl PerItem for ScaleColumns {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.out.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let col = index * CHUNK as u64;
        let mut values = self.source.load(row, col);
        if self.minus.is_present() {
            let minus = self.minus.load(row, col);
            values = chunk_of(|i| values[i] - minus[i]);
        }
        let scales = self.scales.known(DType::F32).load(0, col);
        self.out.store(row, col, chunk_of(|i| values[i] * scales[i]));
    }
}
