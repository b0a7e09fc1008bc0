use super::Linear;
use crate::PerItem;
use crate::intrinsics::fma;
use crate::levels::Levels;
use crate::matrix::{DType, Matrix};

/// A linear layer whose inputs and weights are both e4m3: `sum(input * weight) * (token's scale * feature's scale)`.
///
/// It is meant for Hopper's tensor cores, whose fp8 sums keep about 14 bits: they may err by
/// [`Self::tolerance`] times the sum of their terms' magnitudes. Every other device has only a plain loop for it, and
/// is better off with a [`QuantizedLinear`](super::QuantizedLinear). No code is NaN, [`Linear::STEP`] divides K, and the
/// rows of codes and indices start on 16 bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Fp8Linear {
    /// tokens x K/4, u32, as [`RoundToFp8`](super::RoundToFp8) writes them.
    pub input: Matrix,
    /// tokens x 1, f32.
    pub input_scales: Matrix,
    /// u32, a row for each feature: a byte for each weight, or with indices for each kept one.
    pub codes: Matrix,
    /// Optional: the 2:4 indices, as a [`Linear`] has them.
    pub indices: Matrix,
    /// features x 1, bf16.
    pub scales: Matrix,
    /// Output: tokens x features, bf16 or f32.
    pub out: Matrix,
    /// Whether the result is added to an f32 output.
    pub accumulate: bool,
}

per_item_entry!(fp8_linear: Fp8Linear);

impl Fp8Linear {
    /// The share of the sum of its terms' magnitudes by which a sum may err.
    #[inline]
    pub fn tolerance(&self) -> f64 {
        (self.input.cols / 4 + 32) as f64 / 8192.0
    }

    /// Its codes in the places of a [`Linear`]'s values.
    #[inline(always)]
    pub fn codes_as_linear(&self) -> Linear {
        let Self { input, codes, indices, out, accumulate, .. } = *self;
        Linear { input, weights: codes, indices, out, accumulate }
    }
}

impl PerItem for Fp8Linear {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.out.rows, self.out.cols)
    }

    #[inline(always)]
    unsafe fn item(&self, token: u64, feature: u64) {
        let number = |codes: Matrix, row: u64, col: u64| {
            Levels::Fp8.level_of_field(codes.known(DType::U32).bits(row, col / 4) >> (col % 4 * 8))
        };
        let sum = (0..4 * self.codes.cols).fold(0.0, |sum, stored| {
            let place = || u64::from(self.indices.known(DType::U16).bits(feature, stored / 8) >> (stored % 8 * 2) & 3);
            let col = if self.indices.is_present() { stored / 2 * 4 + place() } else { stored };
            fma(number(self.input, token, col), number(self.codes, feature, stored), sum)
        });
        let scale = self.input_scales.known(DType::F32).get(token, 0) * self.scales.known(DType::Bf16).get(feature, 0);
        self.codes_as_linear().put(token, feature, sum * scale);
    }
}
