use crate::matrix::{CHUNK, DType, Matrix, chunk_of};
use crate::{Activation, PerItem};

/// `d_up = d_out * f(gate)` and `d_gate = (d_out * up) * f'(gate)`. All five have one shape, and are bf16.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ActivateBackward {
    /// The `gate` of the forward pass.
    pub gate: Matrix,
    /// Optional: the `up` of the forward pass.
    pub up: Matrix,
    /// The gradient of the forward output.
    pub d_out: Matrix,
    /// Output: the gradient of `gate`.
    pub d_gate: Matrix,
    /// Output, if there is an `up`: its gradient.
    pub d_up: Matrix,
    /// `f`.
    pub function: Activation,
}

per_item_entry!(activate_backward: ActivateBackward);

impl PerItem for ActivateBackward {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.gate.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let (col, bf16) = (index * CHUNK as u64, |matrix: Matrix| matrix.known(DType::Bf16));
        let (gate, d_out, mut up) = (bf16(self.gate).load(row, col), bf16(self.d_out).load(row, col), [1.0; CHUNK]);
        if self.up.is_present() {
            up = bf16(self.up).load(row, col);
            let values = self.function.values(gate);
            bf16(self.d_up).store(row, col, chunk_of(|i| d_out[i] * values[i]));
        }
        let derivatives = self.function.derivatives(gate);
        bf16(self.d_gate).store(row, col, chunk_of(|i| d_out[i] * up[i] * derivatives[i]));
    }
}
