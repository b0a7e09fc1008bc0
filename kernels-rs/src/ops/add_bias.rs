use crate::PerItem;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// Adds one row to every row.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AddBias {
    /// One row of f32.
    pub bias: Matrix,
    /// Updated: any float.
    pub out: Matrix,
}

per_item_entry!(add_bias: AddBias);

impl PerItem for AddBias {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.out.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let col = index * CHUNK as u64;
        let (old, bias) = (self.out.load(row, col), self.bias.known(DType::F32).load(0, col));
        self.out.store(row, col, chunk_of(|i| old[i] + bias[i]));
    }
}
