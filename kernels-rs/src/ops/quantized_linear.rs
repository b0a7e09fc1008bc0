use super::{AnyLinear, Linear};
use crate::levels::Levels;
use crate::matrix::Matrix;

/// A linear layer whose weights stay quantized in memory: `input weightsᵀ` with f32 sums, where a weight is
/// `level * scale`. The magnitudes of scales and inputs are below [`Levels::SCALE_LIMIT`].
///
/// A device may round each weight to bf16 or move its level by 2^-12, and lose weights and products below 2^-97. Or it may round the inputs to
/// int16, which moves each by at most 2^-15 of the largest in its aligned run of eight, or of 2^-112 if that is more.
/// An infinite input may then give NaN.
///
/// All rows but the output's start on 16 bytes, and [`Self::STEP`] divides K.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct QuantizedLinear {
    /// tokens x K, bf16.
    pub input: Matrix,
    /// u32, a row for each feature: a [field](Levels::level_of_field) for each weight, or with indices for each kept
    /// one. The first is in the lowest bits.
    pub codes: Matrix,
    /// Optional: the 2:4 indices, as a [`Linear`] has them.
    pub indices: Matrix,
    /// features x groups, bf16. A group is a whole row, or a power of two of fields from [`Self::SMALLEST_GROUP`] up.
    pub scales: Matrix,
    /// Output: tokens x features, bf16 or f32.
    pub out: Matrix,
    /// The levels that the codes name.
    pub levels: Levels,
    /// Whether the result is added to an f32 output.
    pub accumulate: bool,
}

impl QuantizedLinear {
    /// The steps of K that the kernels take at once.
    pub const STEP: u64 = Linear::STEP;
    /// The fewest fields that share a scale.
    pub const SMALLEST_GROUP: u64 = 16;

    /// Whether it takes a layer of so many inputs in groups of this size, with or without 2:4 indices.
    #[inline]
    pub fn takes_groups(inputs: u64, size: u64, is_sparse: bool) -> bool {
        let is_usual = size.is_power_of_two() && size >> u32::from(is_sparse) >= Self::SMALLEST_GROUP;
        inputs.is_multiple_of(Self::STEP) && (is_usual || size == inputs)
    }

    /// The layer that it equals, given its expanded fields.
    #[inline(always)]
    pub fn expanded(&self, weights: Matrix) -> Linear {
        Linear { input: self.input, weights, indices: self.indices, out: self.out, accumulate: self.accumulate }
    }
}

impl AnyLinear {
    /// The layer that it is if it has scales.
    #[inline]
    pub fn quantized(&self) -> Option<QuantizedLinear> {
        let (Linear { input, weights: codes, indices, out, accumulate }, scales) = (self.linear, self.scales);
        scales.is_present().then_some(QuantizedLinear {
            input,
            codes,
            indices,
            scales,
            out,
            levels: self.levels,
            accumulate,
        })
    }
}

impl From<QuantizedLinear> for AnyLinear {
    #[inline]
    fn from(op: QuantizedLinear) -> Self {
        Self { linear: op.expanded(op.codes), scales: op.scales, levels: op.levels }
    }
}
