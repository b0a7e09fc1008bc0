use crate::PerItem;
use crate::intrinsics::fma;
use crate::matrix::{CHUNK, Matrix, chunk_of};

/// A moving average of squared gradients: `F = fma(alpha * g, g, decay * F)`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct FisherAccumulate {
    /// 1 x n, any float.
    pub gradients: Matrix,
    /// Updated: 1 x n, any float.
    pub fisher: Matrix,
    /// The weight of the new squares.
    pub alpha: f32,
    /// The weight of the old sum; 1 keeps it exactly.
    pub decay: f32,
}

per_item_entry!(fisher_accumulate: FisherAccumulate);

impl PerItem for FisherAccumulate {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.fisher.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, _: u64, index: u64) {
        let col = index * CHUNK as u64;
        let (gradients, fisher) = (self.gradients.load(0, col), self.fisher.load(0, col));
        self.fisher.store(0, col, chunk_of(|i| fma(self.alpha * gradients[i], gradients[i], self.decay * fisher[i])));
    }
}
