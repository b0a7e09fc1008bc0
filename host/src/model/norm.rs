//! A norm's weights, and what it leaves for the backward pass.

use tb_kernels::ops::{Norm, NormBackward};

use super::Spec;
use crate::device::{Arena, View};
use crate::types::{DType, Matrix};

/// A norm's weights, or their gradients. Both are absent for a norm that the model lacks.
#[derive(Clone, Copy)]
pub struct NormWeights {
    /// One row of f32.
    pub gain: Matrix,
    /// Optional: the same.
    pub bias: Matrix,
}

/// Optional: a norm's result before its gain, and its scales.
#[derive(Clone, Copy)]
pub(super) struct Trace([Matrix; 2]);

impl NormWeights {
    pub(super) fn new(arena: &mut Arena, spec: &Spec, is_there: bool, width: u64) -> Self {
        let [gain, bias] =
            [is_there, is_there && spec.family.centers].map(|is_there| arena.optional(is_there, DType::F32, 1, width));
        Self { gain, bias }
    }

    /// Its tensors, given the name of its gain.
    pub(super) fn tensors(self, gain: String) -> impl Iterator<Item = (String, Matrix)> {
        let bias = format!("{}bias", gain.trim_end_matches("weight"));
        [(gain, self.gain), (bias, self.bias)].into_iter().filter(|(_, matrix)| matrix.is_present())
    }

    pub(super) fn forward(self, spec: &Spec, input: Matrix, out: Matrix, trace: Trace) -> Norm {
        let (Self { gain, bias }, [normalized, scales]) = (self, trace.0.map(|all| all.top(out.rows)));
        Norm {
            input,
            gain,
            bias,
            out,
            normalized,
            scales,
            epsilon: spec.norm_epsilon,
            offset: spec.family.is_gemma.into(),
            centers: spec.family.centers,
        }
    }

    /// Takes the gradient in `rounded` back in place; the caller may set other places.
    pub(super) fn backward(self, spec: &Spec, rounded: Matrix, trace: Trace) -> NormBackward {
        let Norm { normalized, scales, gain, offset, centers, .. } = self.forward(spec, Matrix::ABSENT, rounded, trace);
        NormBackward {
            normalized,
            scales,
            gain,
            d_out: Matrix::ABSENT,
            d_input: Matrix::ABSENT,
            rounded,
            offset,
            centers,
        }
    }
}

impl Trace {
    pub const NONE: Self = Self([Matrix::ABSENT; 2]);

    /// Plans for tokens of so many runs of this width.
    pub fn new(arena: &mut Arena, is_wanted: bool, tokens: u64, [runs, width]: [u64; 2]) -> Self {
        Self([
            arena.optional(is_wanted, DType::Bf16, tokens, runs * width),
            arena.optional(is_wanted, DType::F32, tokens, runs),
        ])
    }
}
