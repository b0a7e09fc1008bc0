use crate::PerItem;
use crate::intrinsics::fma;
use crate::math::exp;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// With `s = 1 / (1 + exp(-gate))`: `d_up = d_out * (gate * s)` and `d_gate = (d_out * up) * (s * fma(gate, 1 - s, 1))`.
///
/// All five have one shape, and are bf16.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SwiGluBackward {
    /// As in the forward pass.
    pub gate: Matrix,
    /// As in the forward pass.
    pub up: Matrix,
    /// The gradient of its output.
    pub d_out: Matrix,
    /// Output.
    pub d_gate: Matrix,
    /// Output.
    pub d_up: Matrix,
}

per_item_entry!(swiglu_backward: SwiGluBackward);

impl PerItem for SwiGluBackward {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.gate.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let (col, bf16) = (index * CHUNK as u64, |matrix: Matrix| matrix.known(DType::Bf16));
        let (gate, up, d_out) =
            (bf16(self.gate).load(row, col), bf16(self.up).load(row, col), bf16(self.d_out).load(row, col));
        let s = chunk_of(|i| 1.0 / (1.0 + exp(-gate[i])));
        bf16(self.d_up).store(row, col, chunk_of(|i| d_out[i] * (gate[i] * s[i])));
        bf16(self.d_gate).store(row, col, chunk_of(|i| d_out[i] * up[i] * (s[i] * fma(gate[i], 1.0 - s[i], 1.0))));
    }
}
