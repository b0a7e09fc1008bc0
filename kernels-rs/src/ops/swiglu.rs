use crate::PerItem;
use crate::math::exp;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// The gated activation: `out = gate / (1 + exp(-gate)) * up`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SwiGlu {
    /// bf16.
    pub gate: Matrix,
    /// The same shape, bf16.
    pub up: Matrix,
    /// Output: the same shape, bf16.
    pub out: Matrix,
}

per_item_entry!(swiglu: SwiGlu);

impl PerItem for SwiGlu {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.out.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let col = index * CHUNK as u64;
        let (gate, up) = (self.gate.known(DType::Bf16).load(row, col), self.up.known(DType::Bf16).load(row, col));
        self.out.known(DType::Bf16).store(row, col, chunk_of(|i| gate[i] / (1.0 + exp(-gate[i])) * up[i]));
    }
}
