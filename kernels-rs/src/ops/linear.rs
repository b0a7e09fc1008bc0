use super::{Epilogue, Gemm};
use crate::expander::SHRUNK;
use crate::intrinsics::add_to_global;
use crate::levels::Levels;
use crate::matrix::{DType, Matrix};

/// A layer's GEMM for inference, `input weightsᵀ` with f32 sums, from dense or packed 2:4 weights.
///
/// Unlike a [`Gemm`], it picks its kernel by the number of tokens, so a token's bits depend on its batch. All rows
/// but the output's start on 16 bytes, and [`Self::STEP`] divides K.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    /// tokens x K, bf16.
    pub input: Matrix,
    /// bf16: features x K, or with indices the values of a [`Compress`](super::Compress).
    pub weights: Matrix,
    /// Optional: the 2:4 indices of packed weights.
    pub indices: Matrix,
    /// Output: tokens x features, bf16 or f32.
    pub out: Matrix,
    /// Whether the result is added to an f32 output.
    pub accumulate: bool,
}

impl Linear {
    /// The steps of K that the kernels take at once.
    pub const STEP: u64 = 64;
    /// The indices that stand for what lies outside the matrix: each of four groups keeps its first two weights.
    pub(crate) const PADDING_INDICES: u32 = 0x4444;

    /// The GEMM that computes it if the weights are dense.
    #[inline]
    pub fn as_gemm(&self) -> Gemm {
        let (a, b, epilogue) =
            (self.input, self.weights, if self.accumulate { Epilogue::Add } else { Epilogue::Assign });
        Gemm {
            a,
            b,
            out: self.out,
            a_mn_major: false,
            b_mn_major: false,
            epilogue,
            lower_only: false,
            allow_int16: false,
        }
    }

    /// Stores a sum, if the output has a place for it.
    ///
    /// # Safety
    ///
    /// The output is live, and no other thread stores this element.
    #[inline(always)]
    pub unsafe fn put(&self, token: u64, feature: u64, sum: f32) {
        if token >= self.out.rows || feature >= self.out.cols {
            return;
        }
        if self.out.dtype == DType::Bf16 {
            return self.out.known(DType::Bf16).set(token, feature, sum);
        }
        let out = self.out.known(DType::F32);
        if self.accumulate { add_to_global(out.at(token, feature), sum) } else { out.set(token, feature, sum) }
    }
}

/// A [`Linear`] or a [`QuantizedLinear`](super::QuantizedLinear), for the kernels that take both.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AnyLinear {
    /// With scales, its weights are the codes.
    pub linear: Linear,
    /// Optional.
    pub scales: Matrix,
    /// Unused without scales.
    pub levels: Levels,
}

impl AnyLinear {
    /// The bits of a stored weight, and whether only the kept ones of 2:4 are stored.
    #[inline]
    pub fn format(&self) -> (u32, bool) {
        (if self.scales.is_present() { self.levels.field_bits() } else { 16 }, self.linear.indices.is_present())
    }

    /// What the sums of the tensor cores are multiplied by.
    #[inline(always)]
    pub(crate) fn factor(&self) -> f32 {
        if self.scales.is_present() { SHRUNK } else { 1.0 }
    }
}

impl From<Linear> for AnyLinear {
    #[inline]
    fn from(linear: Linear) -> Self {
        Self { linear, scales: Matrix::ABSENT, levels: Levels::Int8 }
    }
}
