use crate::PerItem;
use crate::matrix::{CHUNK, DType, Matrix};

/// Looks up each token's row of a table. A token that the table lacks gives NaN.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Embed {
    /// vocabulary x width, any float.
    pub table: Matrix,
    /// tokens x 1, u32.
    pub tokens: Matrix,
    /// Output: tokens x width, any float.
    pub out: Matrix,
}

per_item_entry!(embed: Embed);

impl PerItem for Embed {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.out.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let col = index * CHUNK as u64;
        let token = u64::from(self.tokens.known(DType::U32).bits(row, 0));
        self.out.store(row, col, if token < self.table.rows { self.table.load(token, col) } else { [f32::NAN; CHUNK] });
    }
}
