//! A matrix of weights on the device, in one of the formats that the GEMM kernels read.
//!
//! All that depends on the format is here: its layout, how it is loaded, and which kernel multiplies by it.

use std::ops::Range;

use tb_kernels::Levels;
use tb_kernels::ops::{Compress, Gemm, GroupedLinear, Linear};

use super::quantized_weight::{QuantizedWeight, in_whole_tiles};
use super::transfer::{Transfer, dtype_of};
use crate::device::{Arena, DeviceInfo, Engine, View};
use crate::formats::{Checkpoint, StoredWeight, Tensor};
use crate::types::{DType, Error, Grid, Matrix, Pattern, Result};

/// How weights lie in device memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WeightFormat {
    /// Every weight, in bf16.
    Dense,
    /// Two bf16 weights of every four, each with a 2-bit index, as the sparse tensor cores take them.
    Sparse24,
    /// Codes of 4 or 8 bits, and a bf16 scale for each group.
    Quantized(Grid),
    /// The same for two weights of every four, each with a 2-bit index.
    SparseQuantized(Grid),
}

/// Weights of outputs x inputs.
#[derive(Clone, Copy)]
pub enum Weight {
    /// In [`WeightFormat::Dense`].
    Dense(Matrix),
    /// In [`WeightFormat::Sparse24`], as [`Compress`] writes it.
    Sparse24 {
        /// The kept weights.
        values: Matrix,
        /// Their places in their groups.
        indices: Matrix,
    },
    /// In [`WeightFormat::Quantized`] or [`WeightFormat::SparseQuantized`].
    Quantized(QuantizedWeight),
}

/// What a caller allows when a kernel is chosen for dense weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KernelPolicy {
    /// A token's result has the same bits in any batch.
    #[default]
    BatchInvariant,
    /// The kernel is the fastest one for the number of tokens.
    LowLatency,
    /// The result only feeds statistics, so a CPU [may use int16](Gemm::allow_int16).
    Statistics,
}

impl WeightFormat {
    /// The formats that dense weights can be compressed into on the device, the smallest first.
    pub const COMPRESSED: [Self; 1] = [Self::Sparse24];

    /// The format for weights that are pruned to a pattern.
    pub fn for_pattern(pattern: Pattern) -> Self {
        if pattern == Pattern::TWO_OF_FOUR { Self::Sparse24 } else { Self::Dense }
    }

    /// Whether a device multiplies many tokens by compressed weights faster than by dense ones, in a model this wide.
    pub fn compression_pays(device: &DeviceInfo, hidden_size: u64) -> bool {
        hidden_size >= device.packs_from
    }

    /// Whether the format's kernels take so many input features.
    pub fn supports(self, inputs: u64) -> bool {
        match self {
            Self::Dense => true,
            Self::Sparse24 => inputs.is_multiple_of(Linear::STEP),
            Self::Quantized(grid) => QuantizedWeight::supports(grid, false, inputs),
            Self::SparseQuantized(grid) => QuantizedWeight::supports(grid, true, inputs),
        }
    }

    /// Whether a tensor loses no more in this format than it does in dense bf16.
    pub fn holds(self, checkpoint: &Checkpoint, tensor: &Tensor) -> bool {
        match self {
            Self::Dense => true,
            Self::Sparse24 => checkpoint.has_pattern(tensor, Pattern::TWO_OF_FOUR),
            Self::Quantized(grid) => QuantizedWeight::holds(grid, checkpoint, tensor),
            Self::SparseQuantized(grid) => {
                [Self::Quantized(grid), Self::Sparse24].iter().all(|own| own.holds(checkpoint, tensor))
            }
        }
    }
}

impl Weight {
    /// Plans weights of a shape that the format supports.
    pub fn new(arena: &mut Arena, format: WeightFormat, outputs: u64, inputs: u64) -> Self {
        match format {
            WeightFormat::Dense => Self::Dense(arena.matrix(DType::Bf16, outputs, inputs)),
            WeightFormat::Quantized(grid) => Self::Quantized(QuantizedWeight::new(arena, grid, false, outputs, inputs)),
            WeightFormat::SparseQuantized(grid) => {
                Self::Quantized(QuantizedWeight::new(arena, grid, true, outputs, inputs))
            }
            WeightFormat::Sparse24 => {
                // The kernels need each row of indices to start on 16 bytes.
                let (index_words, stride) = (inputs / 16, (inputs / 16).next_multiple_of(8));
                let value_bytes = outputs * inputs;
                let bytes = arena.matrix(DType::U8, 1, value_bytes + 2 * outputs * stride);
                let indices = bytes.cols_in(value_bytes..bytes.cols).reused(DType::U16, outputs, stride);
                Self::Sparse24 {
                    values: bytes.reused(DType::Bf16, outputs, inputs / 2),
                    indices: indices.cols_in(0..index_words),
                }
            }
        }
    }

    /// Its format.
    pub fn format(self) -> WeightFormat {
        match self {
            Self::Dense(_) => WeightFormat::Dense,
            Self::Sparse24 { .. } => WeightFormat::Sparse24,
            Self::Quantized(own) if own.indices.is_present() => WeightFormat::SparseQuantized(own.grid),
            Self::Quantized(own) => WeightFormat::Quantized(own.grid),
        }
    }

    /// The weights of some output features.
    pub fn rows_in(self, rows: Range<u64>) -> Self {
        match self {
            Self::Dense(weights) => Self::Dense(weights.rows_in(rows)),
            Self::Quantized(own) => Self::Quantized(own.rows_in(rows)),
            Self::Sparse24 { values, indices } => {
                Self::Sparse24 { values: values.rows_in(rows.clone()), indices: indices.rows_in(rows) }
            }
        }
    }

    /// The bytes that a GEMM reads of it.
    pub fn bytes(self) -> u64 {
        match self {
            Self::Dense(weights) => weights.bytes() as u64,
            Self::Sparse24 { values, indices } => (values.bytes() + indices.bytes()) as u64,
            Self::Quantized(own) => (own.codes.bytes() + own.indices.bytes() + own.scales.bytes()) as u64,
        }
    }

    /// Fills it from a tensor of its shape.
    ///
    /// A tensor that is stored in this format is copied as it is. Any other is rounded on the host, or pruned on the
    /// device as many rows at a time as fit in `staging`, which is bf16. What the format cannot hold is then lost.
    pub fn load(
        self,
        engine: &Engine,
        transfer: Transfer,
        checkpoint: &Checkpoint,
        tensor: &Tensor,
        staging: Matrix,
    ) -> Result<()> {
        let dtype = dtype_of(tensor)?;
        match (self, checkpoint.stored_weight(tensor)) {
            (Self::Dense(out), _) => transfer.load(engine, checkpoint, &tensor.name, out),
            (Self::Quantized(own), _) => own.load(engine, transfer, checkpoint, tensor),
            (Self::Sparse24 { values, indices }, StoredWeight::Sparse(stored))
                if stored.pattern == Pattern::TWO_OF_FOUR =>
            {
                transfer.upload(engine, stored.values, dtype, values)?;
                transfer.upload_strided(engine, stored.indices, indices)
            }
            _ => {
                let inputs = tensor.width();
                let (step, row_bytes) = (staging.cols / inputs, inputs * dtype.bytes());
                checkpoint.try_runs(tensor, |first, run| {
                    let tops = (first / inputs..).step_by(step as usize);
                    tops.zip(run.chunks((step * row_bytes) as usize)).try_for_each(|(top, bytes)| {
                        let dense = staging.reused(DType::Bf16, bytes.len() as u64 / row_bytes, inputs);
                        transfer.in_order().upload(engine, bytes, dtype, dense)?;
                        self.rows_in(top..top + dense.rows).compress(engine, dense)
                    })
                })
            }
        }
    }

    /// Fills compressed weights from dense ones on the device.
    pub fn compress(self, engine: &Engine, dense: Matrix) -> Result<()> {
        match self {
            Self::Dense(_) => Ok(()),
            Self::Quantized(_) => Err(Error::Internal("quantized weights come only from a file".into())),
            Self::Sparse24 { values, indices } => engine.run(Compress { dense, values, indices }),
        }
    }

    /// The grouped GEMM of runs of tokens with the weights of stacked experts.
    pub(super) fn grouped(self, policy: KernelPolicy, input: Matrix, runs: Matrix, out: Matrix) -> GroupedLinear {
        let (weights, indices, scales, levels) = match self {
            Self::Dense(weights) => (weights, Matrix::ABSENT, Matrix::ABSENT, Levels::Int8),
            Self::Sparse24 { values, indices } => (values, indices, Matrix::ABSENT, Levels::Int8),
            Self::Quantized(own) => (own.codes, own.indices, own.scales, own.grid.weights.levels()),
        };
        let [small_batch, allow_int16] = [KernelPolicy::LowLatency, KernelPolicy::Statistics].map(|own| policy == own);
        GroupedLinear { input, weights, indices, scales, runs, out, levels, small_batch, allow_int16 }
    }

    /// Computes `input weightsᵀ` into `out`, or with `accumulate` adds it to an f32 `out`.
    ///
    /// This is the one place where a forward pass chooses its GEMM kernel. For many tokens, quantized weights are
    /// expanded first, as many rows at a time as fit in `staging`, or fp8 inputs are put there. Other formats need no such room.
    pub fn apply(
        self,
        engine: &Engine,
        policy: KernelPolicy,
        input: Matrix,
        out: Matrix,
        accumulate: bool,
        staging: Matrix,
    ) -> Result<()> {
        match self {
            Self::Quantized(own) if policy == KernelPolicy::LowLatency && own.takes_fp8_inputs(engine, input, out) => {
                own.multiply_in_fp8(engine, input, out, accumulate, staging)
            }
            Self::Quantized(own) if policy == KernelPolicy::LowLatency && input.rows <= own.few_tokens(engine) => {
                own.multiply(engine, input, out, accumulate)
            }
            Self::Quantized(own) => {
                let step = in_whole_tiles(staging.cols / own.fields(), out.cols);
                (0..out.cols).step_by(step as usize).try_for_each(|top| {
                    let features = top..out.cols.min(top + step);
                    let (part, values) =
                        (own.rows_in(features.clone()), staging.reused(DType::Bf16, features.end - top, own.fields()));
                    part.expand(engine, values)?;
                    let indices = part.indices;
                    let expanded =
                        if indices.is_present() { Self::Sparse24 { values, indices } } else { Self::Dense(values) };
                    expanded.apply(engine, policy, input, out.cols_in(features), accumulate, Matrix::ABSENT)
                })
            }
            Self::Sparse24 { values, indices } => {
                engine.run(Linear { input, weights: values, indices, out, accumulate })
            }
            Self::Dense(weights) => {
                let linear = Linear { input, weights, indices: Matrix::ABSENT, out, accumulate };
                match policy {
                    KernelPolicy::LowLatency if input.cols.is_multiple_of(Linear::STEP) => engine.run(linear),
                    _ => engine.run(Gemm { allow_int16: policy == KernelPolicy::Statistics, ..linear.as_gemm() }),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_format_takes_more_memory_than_the_dense_one() {
        let peak = |format, outputs, inputs| {
            let mut arena = Arena::default();
            Weight::new(&mut arena, format, outputs, inputs);
            arena.peak()
        };
        for (format, outputs) in WeightFormat::COMPRESSED.into_iter().flat_map(|own| (1..9).map(move |n| (own, n))) {
            for inputs in (1..700).filter(|&inputs| format.supports(inputs)) {
                assert!(peak(format, outputs, inputs) <= peak(WeightFormat::Dense, outputs, inputs), "{format:?}");
            }
        }
    }
}
