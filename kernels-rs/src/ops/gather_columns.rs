use crate::PerItem;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// `out[r][c] = source[r][order[c]]`. A column that the source lacks gives NaN.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct GatherColumns {
    /// f32.
    pub source: Matrix,
    /// One row of u32.
    pub order: Matrix,
    /// Output: the rows of `source` and the columns of `order`, f32.
    pub out: Matrix,
}

per_item_entry!(gather_columns: GatherColumns);

impl PerItem for GatherColumns {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.out.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let col = index * CHUNK as u64;
        let order = self.order.known(DType::F32).load_words(0, col);
        let value =
            |from: u64| if from < self.source.cols { self.source.known(DType::F32).get(row, from) } else { f32::NAN };
        self.out.known(DType::F32).store(row, col, chunk_of(|i| value(order[i].into())));
    }
}
