//! A tensor on the device with its gradient, and the choices that decide where a block's tensors go.

use std::ops::Range;

use super::spec::{ProjectionSpec, Spec};
use super::weight::WeightFormat;
use crate::device::{Arena, View};
use crate::types::{DType, Matrix};

/// A tensor of a model. Matrices are bf16, and vectors are one row of f32.
#[derive(Clone, Copy)]
pub struct Parameter {
    /// Its values.
    pub value: Matrix,
    /// Optional: where a backward pass leaves its f32 gradient.
    pub gradient: Matrix,
}

impl Parameter {
    pub(super) const ABSENT: Self = Self { value: Matrix::ABSENT, gradient: Matrix::ABSENT };

    pub(super) fn rows_in(self, rows: Range<u64>) -> Self {
        Self { value: self.value.rows_if_any(rows.clone()), gradient: self.gradient.rows_if_any(rows) }
    }

    pub(super) fn cols_in(self, cols: Range<u64>) -> Self {
        let cut = |all: Matrix| if all.is_present() { all.cols_in(cols.clone()) } else { all };
        Self { value: cut(self.value), gradient: cut(self.gradient) }
    }
}

/// The formats in which a projection's weights are on the device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placement {
    /// Only in this format, whatever the checkpoint holds. A projection that the format does not support is dense.
    Fixed(WeightFormat),
    /// Only in the smallest format of bf16 weights that holds the loaded checkpoint's weights, with room for dense ones.
    Smallest,
    /// Dense, for solvers and optimizers to change. Forward passes read a copy in this format while it holds them.
    /// A backward pass overwrites that copy.
    Editable(WeightFormat),
    /// The same for experts that stay on the host, and come to the device a few at a time. It has no backward pass.
    Offloaded(WeightFormat),
}

/// How much of a mixture's block is on the device at once. It changes the time that work takes, and not its result.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum ExpertRoom {
    /// All of it.
    Whole,
    /// The weights of all experts, and the Hessians of a few.
    FewHessians,
    /// The weights and the Hessians of a few.
    FewWeights,
}

impl ExpertRoom {
    /// A few experts are this many times fewer than all.
    pub const PARTS: u64 = 16;

    /// For work that has no Hessians, the fastest first.
    pub fn choices(spec: &Spec, can_offload: bool) -> impl Iterator<Item = Self> + use<> {
        [Self::Whole].into_iter().chain((can_offload && spec.has_experts()).then_some(Self::FewWeights))
    }

    /// The placement of a projection whose forward passes read this format where that holds it, or else the usual one.
    pub fn placement(self, spec: &ProjectionSpec, format: WeightFormat, usual: Placement) -> Placement {
        if self == Self::FewWeights && spec.experts > 1 && spec.is_grouped() {
            Placement::Offloaded(format)
        } else {
            usual
        }
    }

    /// The most bytes that a block's experts then take on the host.
    pub fn offloaded_bytes(self, spec: &Spec) -> u64 {
        let stacked = |own: &ProjectionSpec| if own.experts > 1 { 2 * own.rows() * own.inputs } else { 0 };
        let most = spec.blocks.iter().map(|block| block.projections().map(stacked).sum()).fold(0, u64::max);
        if self == Self::FewWeights { most } else { 0 }
    }
}

impl Placement {
    /// Dense weights alone.
    pub const DENSE: Self = Self::Fixed(WeightFormat::Dense);
}

/// Gives the parts of a sublayer their places.
pub(super) struct Placer<'a> {
    pub values: &'a mut Arena,
    pub gradients: Option<&'a mut Arena>,
    pub placement: &'a dyn Fn(&ProjectionSpec) -> Placement,
    /// Optional: one row of bf16, through which dense tensors pass on their way into or out of a compressed format.
    pub staging: Matrix,
}

impl Placer<'_> {
    pub fn matrix(&mut self, rows: u64, cols: u64) -> Parameter {
        Parameter { value: self.values.matrix(DType::Bf16, rows, cols), gradient: self.gradient(rows, cols) }
    }

    pub fn vector(&mut self, is_there: bool, size: u64) -> Parameter {
        if !is_there {
            return Parameter::ABSENT;
        }
        Parameter { value: self.values.matrix(DType::F32, 1, size), gradient: self.gradient(1, size) }
    }

    /// A tensor that no job trains.
    pub fn constant(&mut self, dtype: DType, rows: u64, cols: u64) -> Parameter {
        Parameter { value: self.values.matrix(dtype, rows, cols), gradient: Matrix::ABSENT }
    }

    fn gradient(&mut self, rows: u64, cols: u64) -> Matrix {
        self.gradients.as_mut().map_or(Matrix::ABSENT, |arena| arena.matrix(DType::F32, rows, cols))
    }
}
