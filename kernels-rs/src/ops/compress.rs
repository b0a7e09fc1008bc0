use crate::PerItem;
use crate::matrix::{CHUNK, DType, Matrix};
use crate::select::highest_two;

/// Packs 2:4 weights for [`Linear`](super::Linear). Each group keeps its two largest magnitudes, by their bits, with
/// ties to the lower index.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Compress {
    /// rows x K, bf16. 16 divides K.
    pub dense: Matrix,
    /// Output: rows x K/2, bf16. The kept weights in their order.
    pub values: Matrix,
    /// Output: rows x K/16, u16. Two bits for each kept weight's place in its group, the first lowest.
    pub indices: Matrix,
}

per_item_entry!(compress: Compress);

impl PerItem for Compress {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.indices.rows, self.indices.cols)
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let (mut kept, mut indices) = ([0; CHUNK], 0);
        let chunks = [0, 8].map(|col| self.dense.known(DType::Bf16).load_words(row, 16 * index + col));
        for group in 0..4 {
            let [low, high] = [0, 1].map(|half| chunks[group / 2][group % 2 * 2 + half]);
            let mask = highest_two([low, low >> 16, high, high >> 16].map(|bits| bits & 0x7fff));
            let (first, second) = (mask.trailing_zeros() & 3, (31 - (mask | 1).leading_zeros()) & 3);
            let member = |place: u32| ((u64::from(high) << 32 | u64::from(low)) >> (16 * place)) as u32 & 0xffff;
            kept[group] = member(first) | member(second) << 16;
            indices |= (first | second << 2) << (4 * group);
        }
        self.values.known(DType::Bf16).store_words(row, index * CHUNK as u64, kept);
        self.indices.known(DType::U16).set_bits(row, index, indices);
    }
}
