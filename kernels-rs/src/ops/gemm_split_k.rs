use super::Gemm;
use crate::PerItem;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// Finishes a [`Gemm`] whose depth was cut into slices, by adding their sums in order.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SumSlices {
    /// The whole product, whose output is f32.
    pub product: Gemm,
    /// The sums of each slice, f32, with the output's columns.
    pub partial: Matrix,
    /// Rows from those of one slice to those of the next.
    pub pitch: u64,
}

per_item_entry!(gemm_sum_slices: SumSlices);

impl PerItem for SumSlices {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.product.out.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let (out, col) = (self.product.out.known(DType::F32), index * CHUNK as u64);
        if self.product.lower_only && col > row {
            return;
        }
        let (mut sums, mut own) =
            (if self.product.epilogue.accumulates() { out.load(row, col) } else { [0.0; CHUNK] }, row);
        while own < self.partial.rows {
            let slice = self.partial.known(DType::F32).load(own, col);
            (sums, own) = (chunk_of(|i| sums[i] + slice[i]), own + self.pitch);
        }
        out.store(row, col, sums);
    }
}
