use super::Gemm;
use crate::PerItem;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// The reduction of a split-K [`Gemm`], which adds the results of the splits in order.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SplitKReduce {
    /// The whole GEMM, whose output is f32.
    pub gemm: Gemm,
    /// The results of each split, f32, with the output's columns.
    pub partials: Matrix,
    /// Rows of `partials` from one split to the next.
    pub split_rows: u64,
}

per_item_entry!(gemm_split_k_reduce: SplitKReduce);

impl PerItem for SplitKReduce {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.gemm.out.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let (out, col) = (self.gemm.out.known(DType::F32), index * CHUNK as u64);
        if self.gemm.lower_only && col > row {
            return;
        }
        let (mut sums, mut own) =
            (if self.gemm.epilogue.accumulates() { out.load(row, col) } else { [0.0; CHUNK] }, row);
        while own < self.partials.rows {
            let partial = self.partials.known(DType::F32).load(own, col);
            (sums, own) = (chunk_of(|i| sums[i] + partial[i]), own + self.split_rows);
        }
        out.store(row, col, sums);
    }
}
