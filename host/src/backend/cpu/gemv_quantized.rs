//! Quantized linear layers on a few tokens: a GEMV for each token, which expands the weights in registers.

use std::array::from_fn;

use tb_kernels::ops::QuantizedLinear;
use tb_kernels::{Levels, group_shift};

use super::convert::widen_pair;
use super::gemv::{LANES, Lanes, deinterleave, for_each_output, total};
use super::simd::prefetch;
use super::tier::Tier;
use crate::device::rows::row;
use crate::types::Matrix;

/// Computes a linear layer with quantized weights.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn run(tier: Tier, op: &QuantizedLinear, deinterleaved: &mut Vec<f32>) {
    let table: [f32; 16] = from_fn(|field| op.levels.level_of_field(field as u32));
    // SAFETY: the caller guarantees the contract, and `for_each_output` gives only features that the layer has.
    unsafe {
        deinterleave(&op.input, 32 / op.levels.field_bits() as usize, deinterleaved);
        for_each_output(
            tier,
            &op.expanded(Matrix::ABSENT),
            deinterleaved,
            #[inline(always)]
            |feature, token| {
                let (words, scales) = (bytemuck::cast_slice(row::<u32>(&op.codes, feature)), row(&op.scales, feature));
                // A closure that is not inlined is compiled without the tier's instructions.
                match op.levels {
                    Levels::Int8 => dot(
                        words,
                        scales,
                        token,
                        #[inline(always)]
                        |words, inputs| add_bytes(Levels::Int8, words, inputs),
                    ),
                    Levels::Fp8 => dot(
                        words,
                        scales,
                        token,
                        #[inline(always)]
                        |words, inputs| add_bytes(Levels::Fp8, words, inputs),
                    ),
                    _ => dot(
                        words,
                        scales,
                        token,
                        #[inline(always)]
                        |words, inputs| add_nibbles(tier, &table, words, inputs),
                    ),
                }
            },
        );
    }
}

/// The dot product of one row of weights with one token. `unscaled` gives that of each word's levels alone.
#[inline(always)]
fn dot<const FIELDS: usize>(
    words: &[[u32; LANES]],
    scales: &[u16],
    token: &[Lanes],
    unscaled: impl Fn(&[u32; LANES], &[Lanes; FIELDS]) -> Lanes,
) -> f32 {
    let (shift, mut sums) = (group_shift((token.len() * LANES) as u64, scales.len() as u64), [0.0; LANES]);
    for (step, (words, inputs)) in words.iter().zip(token.as_chunks().0).enumerate() {
        prefetch(words.as_ptr().addr() + 2048);
        let scale_of = |lane: usize| widen_pair(scales[((step * LANES + lane) * FIELDS) >> shift].into())[0];
        let factors: Lanes = match (LANES * FIELDS) >> shift {
            0 | 1 => [scale_of(0); LANES],
            2 => from_fn(|lane| scale_of(lane / 4 * 4)),
            _ => from_fn(|lane| scale_of(lane / 2 * 2)),
        };
        let products = unscaled(words, inputs);
        for lane in 0..LANES {
            sums[lane] = products[lane].mul_add(factors[lane], sums[lane]);
        }
    }
    total(sums)
}

#[inline(always)]
fn add_bytes(levels: Levels, words: &[u32; LANES], inputs: &[Lanes; 4]) -> Lanes {
    let mut sums = [0.0; LANES];
    for (field, inputs) in inputs.iter().enumerate() {
        for lane in 0..LANES {
            sums[lane] = levels.level_of_field(words[lane] >> (8 * field)).mul_add(inputs[lane], sums[lane]);
        }
    }
    sums
}

#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "only x86 has a faster way"))]
fn add_nibbles(tier: Tier, table: &[f32; 16], words: &[u32; LANES], inputs: &[Lanes; 8]) -> Lanes {
    let mut sums = [0.0; LANES];
    #[cfg(target_arch = "x86_64")]
    if tier.instructions() != super::tier::Instructions::Scalar {
        use std::arch::x86_64::*;

        use super::simd::Vector;
        // SAFETY: both vector tiers have AVX2 and FMA, and each load takes eight values.
        unsafe {
            let (mut fields, mut sum) = (_mm256_loadu_si256(words.as_ptr().cast()), _mm256_setzero_ps());
            let (first, second) = (__m256::load(table, 0), __m256::load(table, 1));
            for inputs in inputs {
                // A lookup goes by a field's three low bits, and the blend by its fourth.
                let (low, high) = (_mm256_permutevar8x32_ps(first, fields), _mm256_permutevar8x32_ps(second, fields));
                let levels = _mm256_blendv_ps(low, high, _mm256_castsi256_ps(_mm256_slli_epi32::<28>(fields)));
                (sum, fields) = (sum.add_product(levels, __m256::load(inputs, 0)), _mm256_srli_epi32::<4>(fields));
            }
            sum.store(&mut sums, 0);
        }
        return sums;
    }
    for (field, inputs) in inputs.iter().enumerate() {
        for lane in 0..LANES {
            sums[lane] = table[words[lane] as usize >> (4 * field) & 15].mul_add(inputs[lane], sums[lane]);
        }
    }
    sums
}
