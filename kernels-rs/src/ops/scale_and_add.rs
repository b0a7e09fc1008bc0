use crate::PerItem;
use crate::intrinsics::fma;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// `out = fma(factor, out, addend)`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ScaleAndAdd {
    /// Optional: 1 x 1, f32. Without it, 1.
    pub factor: Matrix,
    /// Optional: the shape of `out`, any float. Without it, +0.
    pub addend: Matrix,
    /// Updated: any float.
    pub out: Matrix,
}

per_item_entry!(scale_and_add: ScaleAndAdd);

impl PerItem for ScaleAndAdd {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.out.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let col = index * CHUNK as u64;
        let factor = if self.factor.is_present() { self.factor.known(DType::F32).get(0, 0) } else { 1.0 };
        let addend = if self.addend.is_present() { self.addend.load(row, col) } else { [0.0; CHUNK] };
        let old = self.out.load(row, col);
        self.out.store(row, col, chunk_of(|i| fma(factor, old[i], addend[i])));
    }
}
