//! The two GEMMs of a projection's backward pass in fp8, which tensor cores multiply twice as fast as bf16.
//!
//! Each operand has a scale for each of its rows along K. The rounding adds a few percent of noise to a gradient, which is
//! far less than that of a batch.

use tb_kernels::ops::{ColumnMax, Fp8Linear, RoundToFp8, TransposeToFp8};

use super::spec::{ProjectionSpec, Spec};
use crate::device::{Arena, DeviceInfo, Engine, View};
use crate::types::{DType, Matrix, Result};

/// From this hidden size on, the GEMMs gain more than rounding their operands costs.
const PAYS_FROM: u64 = 2048;
/// The rows that each [`ColumnMax`] leaves in turn. The first has enough threads to fill a GPU, and no thread of a later
/// one waits for more than two rounds of loads.
const MAXIMA_ROWS: [u64; 3] = [256, 16, 1];

/// Room for one GEMM's operands.
#[derive(Clone, Copy)]
pub struct Fp8Gradients {
    /// One row for each operand.
    codes: [Matrix; 2],
    scales: [Matrix; 2],
    maxima: [Matrix; 3],
}

/// An operand in fp8.
struct Rounded {
    codes: Matrix,
    scales: Matrix,
}

impl Fp8Gradients {
    /// Plans for batches of up to so many tokens.
    pub fn new(arena: &mut Arena, spec: &Spec, tokens: u64) -> Self {
        let most = |size: &dyn Fn(&ProjectionSpec) -> u64| {
            spec.projections().filter(|own| Self::takes(own)).map(size).fold(0, u64::max)
        };
        let (depth, widest) = (tokens.next_multiple_of(TransposeToFp8::TILE), most(&|own| own.inputs.max(own.outputs)));
        let bytes = [most(&|own| own.outputs * depth), most(&|own| own.inputs * own.outputs.max(depth))];
        Self {
            codes: bytes.map(|bytes| arena.matrix(DType::U8, 1, bytes)),
            scales: [DType::F32, DType::Bf16].map(|dtype| arena.matrix(dtype, widest.max(tokens), 1)),
            maxima: MAXIMA_ROWS.map(|rows| arena.matrix(DType::Bf16, rows, widest)),
        }
    }

    /// The same if a device trains this model faster so.
    pub fn if_faster(arena: &mut Arena, device: &DeviceInfo, spec: &Spec, tokens: u64) -> Option<Self> {
        (device.has_fp8 && spec.hidden_size >= PAYS_FROM).then(|| Self::new(arena, spec, tokens))
    }

    /// Whether it takes a projection. An expert has too few tokens to gain.
    pub(super) fn takes(spec: &ProjectionSpec) -> bool {
        spec.experts == 1 && [spec.inputs, spec.outputs].iter().all(|size| size.is_multiple_of(TransposeToFp8::TILE))
    }

    /// `out = d_outᵀ input`.
    pub(super) fn of_weights(&self, engine: &Engine, d_out: Matrix, input: Matrix, out: Matrix) -> Result<()> {
        multiply(engine, self.transposed(engine, 0, d_out)?, self.transposed(engine, 1, input)?, out, false)
    }

    /// `d_out weights`, which replaces a bf16 `out` and is added to an f32 one.
    pub(super) fn of_input(&self, engine: &Engine, d_out: Matrix, weights: Matrix, out: Matrix) -> Result<()> {
        let left = self.operand(0, d_out.rows, d_out.cols);
        engine.run(RoundToFp8 { input: d_out, codes: left.codes, scales: left.scales })?;
        multiply(engine, left, self.transposed(engine, 1, weights)?, out, out.dtype == DType::F32)
    }

    fn operand(&self, side: usize, rows: u64, depth: u64) -> Rounded {
        let words = depth.next_multiple_of(TransposeToFp8::TILE) / 4;
        Rounded { codes: self.codes[side].reused(DType::U32, rows, words), scales: self.scales[side].top(rows) }
    }

    fn transposed(&self, engine: &Engine, side: usize, input: Matrix) -> Result<Rounded> {
        let levels = self.maxima.map(|all| all.cols_in(0..input.cols));
        let largest =
            levels.into_iter().try_fold(input, |input, out| engine.run(ColumnMax { input, out }).map(|()| out))?;
        let own @ Rounded { codes, scales } = self.operand(side, input.cols, input.rows);
        engine.run(TransposeToFp8 { input, largest, codes, scales }).map(|()| own)
    }
}

fn multiply(engine: &Engine, left: Rounded, right: Rounded, out: Matrix, accumulate: bool) -> Result<()> {
    let (Rounded { codes: input, scales: input_scales }, Rounded { codes, scales }) = (left, right);
    engine.run(Fp8Linear { input, input_scales, codes, indices: Matrix::ABSENT, scales, out, accumulate })
}
