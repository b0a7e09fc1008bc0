//! Weights that stay quantized on the device.

use half::bf16;
use tb_kernels::ops::{Decompress, QuantizedLinear};

use super::transfer::Transfer;
use crate::device::{Arena, Engine, View};
use crate::formats::{Checkpoint, Quantized, Tensor, values};
use crate::types::{DType, Grid, Matrix, Precision, Result, WeightType};

/// The weights that are rounded at once, few enough for the allocator to reuse their buffers.
const ROUNDED_WEIGHTS: u64 = 1 << 21;

/// Codes and scales, as [`QuantizedLinear`] takes them.
#[derive(Clone, Copy)]
pub struct QuantizedWeight {
    pub(super) grid: Grid,
    pub(super) codes: Matrix,
    pub(super) scales: Matrix,
}

impl QuantizedWeight {
    /// Whether the kernels take a layer of so many inputs on this grid.
    pub(super) fn supports(grid: Grid, inputs: u64) -> bool {
        let is_usual_group = grid.group_size.is_power_of_two() && grid.group_size >= QuantizedLinear::SMALLEST_GROUP;
        inputs.is_multiple_of(QuantizedLinear::STEP) && (is_usual_group || grid.group_size == inputs)
    }

    /// Whether a tensor is on this grid, with scales that bf16 holds. Those of another quantizer may need more bits.
    pub(super) fn holds(grid: Grid, checkpoint: &Checkpoint, tensor: &Tensor) -> bool {
        tensor.grid() == Some(grid) && checkpoint.all_scales(tensor, |scale| bf16::from_f32(scale).to_f32() == scale)
    }

    pub(super) fn new(arena: &mut Arena, grid: Grid, outputs: u64, inputs: u64) -> Self {
        let words = inputs * u64::from(grid.weights.levels().field_bits()) / 32;
        let codes = arena.matrix(DType::U32, outputs, words);
        Self { grid, codes, scales: arena.matrix(DType::Bf16, outputs, inputs / grid.group_size) }
    }

    pub(super) fn rows_in(self, rows: std::ops::Range<u64>) -> Self {
        Self { codes: self.codes.rows_in(rows.clone()), scales: self.scales.rows_in(rows), ..self }
    }

    /// Fills it from a tensor. One on another grid, or on none, is rounded to the nearest levels.
    pub(super) fn load(
        self,
        engine: &Engine,
        transfer: Transfer,
        checkpoint: &Checkpoint,
        tensor: &Tensor,
    ) -> Result<()> {
        let mut top = 0;
        let mut upload = |run: Quantized| {
            let Self { codes, scales, .. } = self.rows_in(top..top + run.codes.len() as u64 / tensor.width());
            top += codes.rows;
            transfer.upload(engine, &run.fields(), DType::U32, codes)?;
            transfer.upload(engine, &values::encode(Precision::Bf16, &run.scales), DType::Bf16, scales)
        };
        if tensor.grid() == Some(self.grid) {
            return checkpoint.quantized_runs(tensor).try_for_each(upload);
        }
        let precision = tensor.precision().unwrap_or(Precision::F32);
        let step = ROUNDED_WEIGHTS.next_multiple_of(tensor.width()) as usize * precision.bytes();
        checkpoint.try_runs(tensor, |_, run| {
            run.chunks(step)
                .try_for_each(|rows| upload(Quantized::nearest(self.grid, &values::decode(precision, rows))))
        })
    }

    /// The most tokens for which expanding weights in registers is faster than expanding them once for a GEMM.
    pub(super) fn few_tokens(self, engine: &Engine) -> u64 {
        match self.grid.weights {
            _ if engine.info().is_gpu => 48,
            WeightType::Fp8 => 64,
            // A CPU multiplies the other types in integers, which keeps up with its GEMM.
            _ => u64::MAX,
        }
    }

    pub(super) fn multiply(self, engine: &Engine, input: Matrix, out: Matrix, accumulate: bool) -> Result<()> {
        let Self { grid, codes, scales } = self;
        engine.run(QuantizedLinear { input, codes, scales, out, levels: grid.weights.levels(), accumulate })
    }

    /// Writes the weights in bf16.
    pub(super) fn expand(self, engine: &Engine, weights: Matrix) -> Result<()> {
        let Self { grid, codes, scales } = self;
        engine.run(Decompress { codes, scales, weights, levels: grid.weights.levels() })
    }
}
