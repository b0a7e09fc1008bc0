use crate::PerItem;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// Adds to each row of a table's gradient the rows of `d_out` that looked it up, in rising order and without atomics.
///
/// Those rows form a chain: `firsts` names a token's first row, and `nexts` each row's next. A link that does not
/// lead to a later row ends the chain.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct EmbedBackward {
    /// tokens x width, f32.
    pub d_out: Matrix,
    /// vocabulary x 1, u32.
    pub firsts: Matrix,
    /// tokens x 1, u32.
    pub nexts: Matrix,
    /// Updated: vocabulary x width, f32.
    pub d_table: Matrix,
}

per_item_entry!(embed_backward: EmbedBackward);

impl PerItem for EmbedBackward {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.d_table.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, token: u64, index: u64) {
        let (col, d_table) = (index * CHUNK as u64, self.d_table.known(DType::F32));
        let (mut row, mut earliest) = (u64::from(self.firsts.known(DType::U32).bits(token, 0)), 0);
        if row >= self.d_out.rows {
            return;
        }
        let mut sums = d_table.load(token, col);
        while (earliest..self.d_out.rows).contains(&row) {
            let terms = self.d_out.known(DType::F32).load(row, col);
            sums = chunk_of(|i| sums[i] + terms[i]);
            (row, earliest) = (self.nexts.known(DType::U32).bits(row, 0).into(), row + 1);
        }
        d_table.store(token, col, sums);
    }
}
