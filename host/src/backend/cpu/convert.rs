//! Conversions between f32 and the 16-bit floats, written so that loops over them vectorize.

use half::f16;

#[cfg(target_arch = "x86_64")]
use super::tier::Instructions;
use super::tier::Tier;
use crate::device::rows::{row, row_mut};
use crate::types::{DType, Matrix};

/// The bits of the nearest bf16, without branches.
#[inline(always)]
pub fn narrow(value: f32) -> u16 {
    let rounded = value.to_bits().wrapping_add(0x7fff + (value.to_bits() >> 16 & 1)) >> 16;
    if value.is_nan() { 0x7fff } else { rounded as u16 }
}

/// The value of a bf16.
#[inline(always)]
pub fn widen(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// The values of a word's low and high bf16.
#[inline(always)]
pub fn widen_pair(word: u32) -> [f32; 2] {
    [f32::from_bits(word << 16), f32::from_bits(word & 0xffff_0000)]
}

/// The values of the low bf16 of eight words, and those of the high bf16.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "only x86 has a faster way"))]
pub fn widen_pairs(tier: Tier, words: [u32; 8]) -> [[f32; 8]; 2] {
    #[cfg(target_arch = "x86_64")]
    if tier.instructions() != Instructions::Scalar {
        use std::arch::x86_64::*;
        // SAFETY: both vector tiers have AVX2.
        return bytemuck::cast(unsafe {
            let words = bytemuck::cast(words);
            [_mm256_slli_epi32::<16>(words), _mm256_and_si256(words, _mm256_set1_epi32(-1 << 16))]
        });
    }
    [0, 1].map(|half| words.map(|word| widen_pair(word)[half]))
}

/// Fills `out` with a row's elements from `col` on.
///
/// # Safety
///
/// `matrix` is a float matrix in host memory, row `index` exists, and nothing writes to it during the call.
#[inline(always)]
pub unsafe fn widen_row(matrix: &Matrix, index: u64, col: u64, out: &mut [f32]) {
    /// # Safety
    ///
    /// Row `index` is readable, and `T` has the size of its elements.
    #[inline(always)]
    unsafe fn convert<T: Copy>(matrix: &Matrix, index: u64, col: u64, out: &mut [f32], wide: impl Fn(T) -> f32) {
        // SAFETY: the caller guarantees the row and its type.
        for (out, &value) in out.iter_mut().zip(&unsafe { row(matrix, index) }[col as usize..]) {
            *out = wide(value);
        }
    }
    // SAFETY: the caller guarantees access to the row, and each type has the size of the elements.
    unsafe {
        match matrix.dtype {
            DType::Bf16 => convert(matrix, index, col, out, widen),
            DType::F16 => convert(matrix, index, col, out, f16::to_f32),
            _ => convert(matrix, index, col, out, |value: f32| value),
        }
    }
}

/// Stores the first of `values` as a whole row of `out`, rounded to its type.
///
/// # Safety
///
/// `out` is an f32 or bf16 matrix in host memory, row `index` exists, and nothing else uses it during the call.
#[inline(always)]
pub unsafe fn store_row(out: &Matrix, index: u64, values: &[f32]) {
    // SAFETY: the caller guarantees access to the row, and each type has the size of the elements.
    unsafe {
        match out.dtype {
            DType::Bf16 => row_mut(out, index).iter_mut().zip(values).for_each(|(out, &value)| *out = narrow(value)),
            _ => row_mut(out, index).copy_from_slice(&values[..out.cols as usize]),
        }
    }
}
