//! Weights on a grid on the device, and the search for their scales.

use std::ops::Range;

use tb_kernels::ops::{Dequantize, ScaleSearch};

use crate::device::{Arena, Engine, View};
use crate::types::{DType, Grid, Matrix, Result, WeightType};

/// Quantized weights, in the form that solvers and optimizers change.
#[derive(Clone, Copy)]
pub struct Codes {
    /// The type of the weights, and their group size.
    pub grid: Grid,
    /// One f32 for each weight, which need not be whole.
    pub codes: Matrix,
    /// One f32 for each group.
    pub scales: Matrix,
}

/// How the scales are chosen.
#[derive(Clone, Copy)]
pub struct ScaleRule {
    /// Whether a scale may clip a group's largest weights, or leave room beyond them, where that lowers the error.
    pub searches: bool,
    /// Whether it may be negative, so that the longer side of the grid meets the largest weight.
    pub is_signed: bool,
}

impl Codes {
    /// Plans for weights of this shape, whose width is whole groups.
    pub fn new(arena: &mut Arena, grid: Grid, rows: u64, width: u64) -> Self {
        let (codes, scales) =
            (arena.matrix(DType::F32, rows, width), arena.matrix(DType::F32, rows, width / grid.group_size));
        Self { grid, codes, scales }
    }

    /// Those of some outputs.
    pub fn rows_in(self, rows: Range<u64>) -> Self {
        Self { codes: self.codes.rows_in(rows.clone()), scales: self.scales.rows_in(rows), ..self }
    }

    /// Chooses the scales for f32 `weights`, and rounds each to its nearest level. `importance` is one row of f32.
    pub fn round(&self, engine: &Engine, weights: Matrix, importance: Matrix, rule: ScaleRule) -> Result<()> {
        // The fewer the levels, the more clipping pays.
        let (first, last, tries) = match self.grid.weights {
            _ if !rule.searches => (1.0, 1.0, 1),
            WeightType::Int3 => (0.55, 1.1, 16),
            WeightType::Int4 => (0.72, 1.1, 16),
            WeightType::Iq4 => (0.82, 1.2, 16),
            WeightType::Int8 => (0.99, 1.02, 4),
            WeightType::Fp8 => (1.0, 1.1, 4),
        };
        let (Self { grid, codes, scales }, ratios) = (*self, [first, (last - first) / (tries - 1).max(1) as f32]);
        // The levels of fp8 are symmetric, so a sign gains nothing.
        let is_signed = rule.is_signed && grid.weights != WeightType::Fp8;
        engine.run(ScaleSearch {
            weights,
            importance,
            scales,
            codes,
            levels: grid.weights.levels(),
            ratios,
            tries,
            super_block: grid.groups_in_super_block() as u32,
            is_signed,
        })
    }

    /// Writes the values that they stand for, and if `bytes` is present their whole codes.
    pub fn expand(&self, engine: &Engine, weights: Matrix, bytes: Matrix) -> Result<()> {
        let Self { grid, codes, scales } = *self;
        engine.run(Dequantize { codes, scales, weights, bytes, levels: grid.weights.levels() })
    }
}
