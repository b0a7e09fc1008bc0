use crate::PerItem;
use crate::intrinsics::fma;
use crate::math::tanh;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// Bounds logits smoothly: `logit = cap * tanh(logit / cap)`.
///
/// With a gradient it is the backward pass instead: the logits are bounded already and stay as they are, and with
/// `t = logit / cap` the gradient is multiplied by `fma(-t, t, 1)`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SoftCap {
    /// Updated: f32.
    pub logits: Matrix,
    /// Optional, updated: the same shape, bf16.
    pub gradient: Matrix,
    /// The bound.
    pub cap: f32,
}

per_item_entry!(soft_cap: SoftCap);

impl PerItem for SoftCap {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.logits.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let (col, logits, gradient) =
            (index * CHUNK as u64, self.logits.known(DType::F32), self.gradient.known(DType::Bf16));
        let values = logits.load(row, col);
        let t = chunk_of(|i| values[i] / self.cap);
        if gradient.is_present() {
            let d_out = gradient.load(row, col);
            gradient.store(row, col, chunk_of(|i| d_out[i] * fma(-t[i], t[i], 1.0)));
        } else {
            logits.store(row, col, chunk_of(|i| self.cap * tanh(t[i])));
        }
    }
}
