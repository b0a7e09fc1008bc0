use crate::PerItem;
use crate::intrinsics::pack_bf16;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// An f32 matrix as the sum of two in bf16, which hold 16 of its bits: `high = bf16(x)` and `low = bf16(x - high)`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Split {
    /// f32.
    pub source: Matrix,
    /// Output: the same shape, bf16.
    pub high: Matrix,
    /// Output: the same shape, bf16.
    pub low: Matrix,
    /// Whether `x` is the source's negative.
    pub negate: bool,
}

per_item_entry!(split: Split);

impl PerItem for Split {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.source.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let col = index * CHUNK as u64;
        let source = self.source.known(DType::F32).load(row, col);
        let x = chunk_of(|i| if self.negate { -source[i] } else { source[i] });
        self.high.known(DType::Bf16).store(row, col, x);
        self.low.known(DType::Bf16).store(row, col, chunk_of(|i| x[i] - f32::from_bits(pack_bf16(x[i], 0.0) << 16)));
    }
}
