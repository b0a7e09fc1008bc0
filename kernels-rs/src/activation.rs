//! The functions in the middle of an MLP.

use crate::intrinsics::fma;
use crate::math::{exp, normal_below, normal_density, sigmoid};
use crate::matrix::{CHUNK, chunk_of};

/// A function `f`, and its derivative `f'`.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x / (1 + exp(-x))`. With `s = 1 / (1 + exp(-x))`, the derivative is `s * fma(x, 1 - s, 1)`.
    Silu,
    /// `x * s`, where `s = 1 / (1 + exp(-x * fma(B, x * x, A)))` for the two of [`Self::CUBIC`]. The derivative is
    /// `s * fma(x * fma(3 B, x * x, A), 1 - s, 1)`.
    GeluTanh,
    /// `x * normal_below(x)`. The derivative is `fma(x, normal_density(x), normal_below(x))`.
    Gelu,
    /// 0 where `x < 0`, else `x`. The derivative is 1 where `x > 0`, else 0.
    Relu,
    /// `s = 1 / (1 + exp(-x))`. The derivative is `s * (1 - s)`.
    Sigmoid,
}

const A: f32 = 1.595_769;
const B: f32 = 0.044_715 * A;

impl Activation {
    /// Every activation function.
    pub const ALL: [Self; 5] = [Self::Silu, Self::GeluTanh, Self::Gelu, Self::Relu, Self::Sigmoid];
    /// `A`, which is `2 sqrt(2 / π)`, and `B`.
    pub const CUBIC: [f32; 2] = [A, B];

    /// `f(x)`.
    #[inline(always)]
    pub fn value(self, x: f32) -> f32 {
        match self {
            Self::Silu => x / (1.0 + exp(-x)),
            Self::GeluTanh => x / (1.0 + exp(-(x * fma(B, x * x, A)))),
            Self::Gelu => x * normal_below(x),
            Self::Relu if x < 0.0 => 0.0,
            Self::Relu => x,
            Self::Sigmoid => sigmoid(x),
        }
    }

    /// `f` of each element, with one branch for the whole chunk.
    #[inline(always)]
    pub(crate) fn values(self, x: [f32; CHUNK]) -> [f32; CHUNK] {
        match self {
            Self::Silu => chunk_of(|i| Self::Silu.value(x[i])),
            Self::GeluTanh => chunk_of(|i| Self::GeluTanh.value(x[i])),
            Self::Gelu => chunk_of(|i| Self::Gelu.value(x[i])),
            Self::Relu => chunk_of(|i| Self::Relu.value(x[i])),
            Self::Sigmoid => chunk_of(|i| sigmoid(x[i])),
        }
    }

    /// `f'` of each element.
    #[inline(always)]
    pub(crate) fn derivatives(self, x: [f32; CHUNK]) -> [f32; CHUNK] {
        match self {
            Self::Silu => chunk_of(|i| gated_derivative(x[i], x[i])),
            Self::GeluTanh => {
                chunk_of(|i| gated_derivative(x[i] * fma(B, x[i] * x[i], A), x[i] * fma(3.0 * B, x[i] * x[i], A)))
            }
            Self::Gelu => chunk_of(|i| fma(x[i], normal_density(x[i]), normal_below(x[i]))),
            Self::Relu => chunk_of(|i| f32::from(x[i] > 0.0)),
            Self::Sigmoid => chunk_of(|i| sigmoid(x[i]) * (1.0 - sigmoid(x[i]))),
        }
    }
}

#[inline(always)]
fn gated_derivative(exponent: f32, factor: f32) -> f32 {
    let s = sigmoid(exponent);
    s * fma(factor, 1.0 - s, 1.0)
}
