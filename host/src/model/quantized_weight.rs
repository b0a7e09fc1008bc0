//! Weights that stay quantized on the device.

use half::bf16;
use rayon::prelude::*;
use tb_kernels::ops::{Decompress, Fp8Linear, QuantizedLinear, RoundToFp8};
use tb_kernels::{Levels, highest_two};

use super::transfer::Transfer;
use crate::device::{Arena, Engine, View};
use crate::formats::{Checkpoint, Quantized, Tensor, values};
use crate::types::{DType, Grid, Matrix, Precision, Result, WeightType};

/// The weights that a thread rounds at once, few enough to stay in its cache, and those that are then uploaded together.
const ROUNDED_WEIGHTS: [u64; 2] = [1 << 15, 1 << 24];

/// Codes and scales, and for 2:4 the indices, as [`QuantizedLinear`] takes them.
#[derive(Clone, Copy)]
pub struct QuantizedWeight {
    pub(crate) grid: Grid,
    pub(crate) codes: Matrix,
    pub(crate) indices: Matrix,
    pub(crate) scales: Matrix,
}

/// The bytes of a [`QuantizedWeight`]'s codes, indices and scales for some rows. Only 2:4 has indices.
pub(crate) fn device_bytes(mut rows: Quantized, is_sparse: bool) -> [Vec<u8>; 3] {
    let indices = if is_sparse { keep_two_of_four(&mut rows.codes) } else { Vec::new() };
    [rows.fields(), indices, values::encode(Precision::Bf16, &rows.scales)]
}

impl QuantizedWeight {
    /// Whether the kernels take a layer of so many inputs on this grid.
    pub(super) fn supports(grid: Grid, is_sparse: bool, inputs: u64) -> bool {
        // No level of iq4 is 0.
        QuantizedLinear::takes_groups(inputs, grid.group_size, is_sparse)
            && !(is_sparse && grid.weights == WeightType::Iq4)
    }

    /// Whether a tensor is on this grid, with scales that the kernels take. Those of another quantizer may need more bits.
    pub(super) fn holds(grid: Grid, checkpoint: &Checkpoint, tensor: &Tensor) -> bool {
        let fits = |scale: f32| bf16::from_f32(scale).to_f32() == scale && scale.abs() < Levels::SCALE_LIMIT;
        tensor.grid() == Some(grid) && checkpoint.all_scales(tensor, fits)
    }

    pub(super) fn new(arena: &mut Arena, grid: Grid, is_sparse: bool, outputs: u64, inputs: u64) -> Self {
        let words = (inputs >> u32::from(is_sparse)) * u64::from(grid.weights.levels().field_bits()) / 32;
        let mut padded = |dtype, cols: u64| arena.matrix(dtype, outputs, cols.next_multiple_of(8)).cols_in(0..cols);
        let indices = if is_sparse { padded(DType::U16, inputs / 16) } else { Matrix::ABSENT };
        let scales = padded(DType::Bf16, inputs / grid.group_size);
        Self { grid, codes: arena.matrix(DType::U32, outputs, words), indices, scales }
    }

    pub(super) fn rows_in(self, rows: std::ops::Range<u64>) -> Self {
        let [codes, indices, scales] = [self.codes, self.indices, self.scales].map(|all| all.rows_if_any(rows.clone()));
        Self { codes, indices, scales, ..self }
    }

    /// The fields in a row.
    pub(super) fn fields(self) -> u64 {
        self.codes.cols * 32 / u64::from(self.grid.weights.levels().field_bits())
    }

    /// Fills it from a tensor. One on another grid, or on none, is rounded to the nearest levels. For 2:4,
    /// the two largest codes of every four are kept.
    pub(super) fn load(
        self,
        engine: &Engine,
        transfer: Transfer,
        checkpoint: &Checkpoint,
        tensor: &Tensor,
    ) -> Result<()> {
        let (mut top, is_sparse) = (0, self.indices.is_present());
        let mut upload = |[codes, indices, scales]: [Vec<u8>; 3]| {
            let own = self.rows_in(top..top + scales.len() as u64 / (2 * self.scales.cols));
            top += own.codes.rows;
            if is_sparse {
                transfer.upload_strided(engine, &indices, own.indices)?;
            }
            transfer.upload(engine, &codes, DType::U32, own.codes)?;
            transfer.upload_strided(engine, &scales, own.scales)
        };
        if tensor.grid() == Some(self.grid) {
            return checkpoint.quantized_runs(tensor).try_for_each(|run| upload(device_bytes(run, is_sparse)));
        }
        let precision = tensor.precision().unwrap_or(Precision::F32);
        let [piece, batch] =
            ROUNDED_WEIGHTS.map(|count| count.next_multiple_of(tensor.width()) as usize * precision.bytes());
        let round =
            |rows: &[u8]| device_bytes(Quantized::nearest(self.grid, &values::decode(precision, rows)), is_sparse);
        checkpoint.try_runs(tensor, |_, run| {
            run.chunks(batch).try_for_each(|rows| {
                let pieces: Vec<_> = rows.par_chunks(piece).map(round).collect();
                upload([0, 1, 2].map(|part| pieces.iter().map(|own| &own[part][..]).collect::<Vec<_>>().concat()))
            })
        })
    }

    /// The most tokens for which expanding weights in registers is faster than expanding them once for a GEMM.
    pub(super) fn few_tokens(self, engine: &Engine) -> u64 {
        // A CPU has no integers for fp8.
        if self.grid.weights == WeightType::Fp8 && !engine.info().is_gpu { 64 } else { engine.info().expands_above }
    }

    pub(super) fn multiply(self, engine: &Engine, input: Matrix, out: Matrix, accumulate: bool) -> Result<()> {
        let Self { grid, codes, indices, scales } = self;
        engine.run(QuantizedLinear { input, codes, indices, scales, out, levels: grid.weights.levels(), accumulate })
    }

    /// Whether so many tokens are multiplied faster once they are fp8 too. Fewer wait for the weights in any case.
    pub(super) fn takes_fp8_inputs(self, engine: &Engine, input: Matrix, out: Matrix) -> bool {
        let is_fp8 = self.grid.weights == WeightType::Fp8 && self.scales.cols == 1;
        engine.info().has_fp8 && is_fp8 && input.rows > 256 && out.has_aligned_rows() && out.cols.is_multiple_of(8)
    }

    /// Rounds the tokens to fp8 and multiplies them, as many at a time as fit in `staging`.
    pub(super) fn multiply_in_fp8(
        self,
        engine: &Engine,
        tokens: Matrix,
        out: Matrix,
        accumulate: bool,
        staging: Matrix,
    ) -> Result<()> {
        let (Self { codes, indices, scales, .. }, words) = (self, tokens.cols / 4);
        let step = in_whole_tiles(staging.bytes() as u64 / (4 * (words + 1)), tokens.rows);
        (0..tokens.rows).step_by(step as usize).try_for_each(|top| {
            let [tokens, out] = [tokens, out].map(|all| all.rows_in(top..all.rows.min(top + step)));
            let input = staging.reused(DType::U32, tokens.rows, words);
            let rest = staging.cols_in(2 * tokens.rows * words..staging.cols);
            let input_scales = rest.reused(DType::F32, tokens.rows, 1);
            engine.run(RoundToFp8 { input: tokens, codes: input, scales: input_scales })?;
            engine.run(Fp8Linear { input, input_scales, codes, indices, scales, out, accumulate })
        })
    }

    /// Writes the fields in bf16.
    pub(crate) fn expand(self, engine: &Engine, weights: Matrix) -> Result<()> {
        let Self { grid, codes, scales, .. } = self;
        engine.run(Decompress { codes, scales, weights, levels: grid.weights.levels() })
    }
}

/// How many of `all` rows to take at once, if so many fit: whole tiles of a GEMM, if there is room for one.
pub(super) fn in_whole_tiles(fitting: u64, all: u64) -> u64 {
    if (256..all).contains(&fitting) { fitting / 256 * 256 } else { fitting }
}

/// Leaves the two largest of every four codes, and gives their indices. Eight divides their number.
fn keep_two_of_four(codes: &mut Vec<i8>) -> Vec<u8> {
    let of_group = |group: &[i8; 4]| {
        let mask = highest_two(group.map(|code| code.unsigned_abs().into()));
        let [first, second] = [mask.trailing_zeros(), mask.ilog2()];
        ([group[first as usize], group[second as usize]], (first | second << 2) as u8)
    };
    let of_two_groups = |groups: &[[i8; 4]; 2]| {
        let [(first, low), (second, high)] = groups.each_ref().map(of_group);
        ([first, second], low | high << 4)
    };
    let eights = codes.as_chunks().0.as_chunks().0.par_iter().with_min_len(1024);
    let (kept, indices): (Vec<_>, _) = eights.map(of_two_groups).unzip();
    *codes = kept.into_flattened().into_flattened();
    indices
}
