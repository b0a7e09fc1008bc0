//! Linear layers on a few tokens, as in decoding: a GEMV for each token, bound by memory bandwidth.

use std::array::from_fn;

use tb_kernels::ops::Linear;

use super::convert::widen_pair;
#[cfg(target_arch = "x86_64")]
use super::simd::Vector;
use super::simd::prefetch;
#[cfg(target_arch = "x86_64")]
use super::tier::Instructions;
use super::tier::Tier;
use crate::device::rows::row;
use crate::types::Matrix;

/// With more tokens than this, a GEMM is faster.
pub const MAX_TOKENS: u64 = 8;

/// Partial sums in each accumulator. The number is the same on every tier, so the order of additions is too.
pub const LANES: usize = 8;
const _: () = assert!(size_of::<Lanes>() == 32, "the x86 code loads an accumulator as one AVX2 vector");
const _: () = assert!(Linear::STEP.is_multiple_of(8 * LANES as u64), "`dot` takes 2 x LANES groups of four a step");

const FEATURES_IN_TASK: u64 = 32;

pub type Lanes = [f32; LANES];

/// Computes a linear layer with dense or packed 2:4 weights.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn run(tier: Tier, op: &Linear, deinterleaved: &mut Vec<f32>) {
    // SAFETY: the caller guarantees the contract, and `for_each_output` gives only features that the layer has.
    unsafe {
        deinterleave(&op.input, if op.indices.is_present() { 4 } else { 2 }, deinterleaved);
        for_each_output(
            tier,
            op,
            deinterleaved,
            #[inline(always)]
            |feature, token| dot(tier, op, feature, token),
        );
    }
}

/// Widens tokens for weights of which a 32-bit word covers `members` inputs. One vector then holds the same member of
/// eight such words.
///
/// # Safety
///
/// `input` is bf16, and allocated in host memory.
pub unsafe fn deinterleave(input: &Matrix, members: usize, deinterleaved: &mut Vec<f32>) {
    deinterleaved.resize((input.rows * input.cols) as usize, 0.0);
    for (token, deinterleaved) in (0..).zip(deinterleaved.chunks_mut(input.cols as usize)) {
        // SAFETY: the caller guarantees a bf16 input, and it has this row.
        let values = unsafe { row::<u16>(input, token) };
        for (deinterleaved, values) in
            deinterleaved.chunks_exact_mut(members * LANES).zip(values.chunks_exact(members * LANES))
        {
            for (member, lanes) in deinterleaved.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                *lanes = from_fn(|lane| widen_pair(values[lane * members + member].into())[0]);
            }
        }
    }
}

/// Stores what `dot` gives for each of a layer's features and each of its deinterleaved tokens, on all threads.
///
/// # Safety
///
/// The layer's output is allocated in host memory, has a row for each token, and overlaps nothing that `dot` reads.
#[inline(always)]
pub unsafe fn for_each_output(
    tier: Tier,
    op: &Linear,
    deinterleaved: &[f32],
    dot: impl Fn(u64, &[Lanes]) -> f32 + Sync,
) {
    tier.for_each(
        op.out.cols.div_ceil(FEATURES_IN_TASK),
        FEATURES_IN_TASK * op.input.cols / 4,
        #[inline(always)]
        |task| {
            for feature in task * FEATURES_IN_TASK..op.out.cols.min((task + 1) * FEATURES_IN_TASK) {
                for (token, deinterleaved) in (0..).zip(deinterleaved.chunks(op.input.cols as usize)) {
                    // SAFETY: the caller guarantees the output, and tasks have different features.
                    unsafe { op.put(token, feature, dot(feature, deinterleaved.as_chunks().0)) };
                }
            }
        },
    );
}

/// Adds a vector's lanes, in an order that is the same on every tier.
#[inline(always)]
pub fn total(lanes: Lanes) -> f32 {
    let four: [f32; 4] = from_fn(|lane| lanes[lane] + lanes[lane + 4]);
    (four[0] + four[2]) + (four[1] + four[3])
}

/// The dot product of one row of weights with one deinterleaved token.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
/// `feature` is a row of `op.weights`.
#[inline(always)]
unsafe fn dot(tier: Tier, op: &Linear, feature: u64, deinterleaved: &[Lanes]) -> f32 {
    // SAFETY: the caller guarantees this row of bf16 weights.
    let words = bytemuck::cast_slice::<_, [[u32; LANES]; 2]>(unsafe { row::<u16>(&op.weights, feature) });
    let mut sums = [[0.0; LANES]; 4];
    if op.indices.is_present() {
        // SAFETY: the indices are present, so they have a row of u16 for each row of weights.
        let indices = bytemuck::cast_slice::<_, [u32; 2]>(unsafe { row::<u16>(&op.indices, feature) });
        for ((words, indices), groups) in
            words.iter().zip(indices).zip(deinterleaved.as_chunks::<4>().0.as_chunks::<2>().0)
        {
            let ([a, b], [c, d]) =
                (gather_kept(tier, indices[0], &groups[0]), gather_kept(tier, indices[1], &groups[1]));
            add(tier, &mut sums, words, &[a, b, c, d]);
        }
    } else {
        for (words, inputs) in words.iter().zip(deinterleaved.as_chunks().0) {
            add(tier, &mut sums, words, inputs);
        }
    }
    total(from_fn(|lane| (sums[0][lane] + sums[1][lane]) + (sums[2][lane] + sums[3][lane])))
}

/// Adds the products of the low and then the high halves of two vectors of words.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "only x86 has a faster way"))]
fn add(tier: Tier, sums: &mut [Lanes; 4], words: &[[u32; LANES]; 2], inputs: &[Lanes; 4]) {
    prefetch(words.as_ptr().addr() + 2048);
    for (index, (sums, inputs)) in sums.iter_mut().zip(inputs).enumerate() {
        #[cfg(target_arch = "x86_64")]
        if tier.instructions() != Instructions::Scalar {
            use std::arch::x86_64::*;
            // SAFETY: both vector tiers have AVX2 and FMA, and each load takes eight values.
            unsafe {
                let words = _mm256_loadu_si256(words[index / 2].as_ptr().cast());
                let weights = if index % 2 == 0 {
                    _mm256_slli_epi32::<16>(words)
                } else {
                    _mm256_and_si256(words, _mm256_set1_epi32(-1 << 16))
                };
                __m256::load(sums, 0).add_product(_mm256_castsi256_ps(weights), __m256::load(inputs, 0)).store(sums, 0);
            }
            continue;
        }
        for (lane, sum) in sums.iter_mut().enumerate() {
            *sum = widen_pair(words[index / 2][lane])[index % 2].mul_add(inputs[lane], *sum);
        }
    }
}

/// The inputs of the first and of the second kept weight of eight groups.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "only x86 has a faster way"))]
fn gather_kept(tier: Tier, indices: u32, members: &[Lanes; 4]) -> [Lanes; 2] {
    #[cfg(target_arch = "x86_64")]
    if tier.instructions() != Instructions::Scalar {
        use std::arch::x86_64::*;
        // SAFETY: both vector tiers have AVX2, and both types are 32 bytes that may hold any bits.
        return unsafe {
            let [a, b, c, d] = std::mem::transmute::<[Lanes; 4], [__m256; 4]>(*members);
            // A blend goes by the highest bit, and the first kept weight is never the last member, nor the second the
            // first.
            let bit3 =
                _mm256_sllv_epi32(_mm256_set1_epi32(indices as i32), _mm256_setr_epi32(28, 24, 20, 16, 12, 8, 4, 0));
            let (bit2, bit1, bit0) =
                (_mm256_slli_epi32::<1>(bit3), _mm256_slli_epi32::<2>(bit3), _mm256_slli_epi32::<3>(bit3));
            let first =
                _mm256_blendv_ps(_mm256_blendv_ps(a, b, _mm256_castsi256_ps(bit0)), c, _mm256_castsi256_ps(bit1));
            let second =
                _mm256_blendv_ps(b, _mm256_blendv_ps(c, d, _mm256_castsi256_ps(bit2)), _mm256_castsi256_ps(bit3));
            std::mem::transmute::<[__m256; 2], [Lanes; 2]>([first, second])
        };
    }
    [0, 2].map(|shift| from_fn(|lane| members[indices as usize >> (4 * lane + shift) & 3][lane]))
}
