//! Quantized layers whose codes another library holds.

use super::borrowed::BorrowedCall;
use crate::formats::Checkpoint;
use crate::model::{KernelPolicy, QuantizedWeight, Weight, WeightFormat, device_bytes};
use crate::types::{DType, Grid, Matrix, Result, WeightType};

/// The weights that are expanded at once for many tokens.
const STAGED_WEIGHTS: u64 = 1 << 24;

/// A tensor's type, and the bytes of its codes, indices and scales as the kernels read them, if it is quantized and they
/// take it. It has indices if it is 2:4 and they `may_be_sparse`.
pub fn quantized_layer(checkpoint: &Checkpoint, name: &str, may_be_sparse: bool) -> Option<(WeightType, [Vec<u8>; 3])> {
    let tensor = checkpoint.get(name)?;
    let (grid, mut parts) = (tensor.grid()?, <[Vec<u8>; 3]>::default());
    let fits = |format: WeightFormat| format.supports(tensor.width()) && format.holds(checkpoint, tensor);
    let is_sparse = may_be_sparse && fits(WeightFormat::SparseQuantized(grid));
    (is_sparse || fits(WeightFormat::Quantized(grid))).then(|| {
        for run in checkpoint.quantized_runs(tensor) {
            parts.iter_mut().zip(device_bytes(run, is_sparse)).for_each(|(all, bytes)| all.extend(bytes));
        }
        (grid.weights, parts)
    })
}

fn borrowed_weight(weights: WeightType, inputs: u64, [codes, indices, scales]: [Matrix; 3]) -> QuantizedWeight {
    QuantizedWeight { grid: Grid::new(weights, inputs / scales.cols.max(1)), codes, indices, scales }
}

impl BorrowedCall<'_, 3> {
    /// Expands `[codes, scales, out]` to bf16. Of 2:4 weights, it gives the kept ones.
    pub fn decompress(self, weights: WeightType) -> Result<()> {
        self.with_scratch(
            |_, _| (),
            |engine, [codes, scales, out], ()| {
                borrowed_weight(weights, out.cols, [codes, Matrix::ABSENT, scales]).expand(engine, out)
            },
        )
    }
}

impl<const N: usize> BorrowedCall<'_, N> {
    /// Multiplies `[input, out, codes, scales]`, which the indices follow for 2:4, with the kernel that `generate` would.
    pub fn quantized_linear(self, weights: WeightType) -> Result<()> {
        const { assert!(N == 4 || N == 5) };
        let inputs = self.matrices()[0].cols;
        self.with_scratch(
            |arena, _| arena.matrix(DType::Bf16, 1, STAGED_WEIGHTS.max(inputs)),
            |engine, all, staging| {
                let weight = borrowed_weight(weights, inputs, [all[2], *all.get(4).unwrap_or(&Matrix::ABSENT), all[3]]);
                Weight::Quantized(weight).apply(engine, KernelPolicy::LowLatency, all[0], all[1], false, staging)
            },
        )
    }
}
