//! One vector register of each instruction set, so that a micro-kernel is written once.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use super::array::array_of;
use super::convert::widen;

/// A SIMD register of f32.
pub trait Vector: Copy {
    /// 32-bit lanes in the register.
    const LANES: usize;

    /// Puts one value in every lane.
    ///
    /// # Safety
    ///
    /// The CPU has this type's instructions.
    unsafe fn splat(value: f32) -> Self;

    /// Loads the `index`-th vector of a slice.
    ///
    /// # Safety
    ///
    /// The CPU has this type's instructions.
    unsafe fn load(values: &[f32], index: usize) -> Self;

    /// Stores the `index`-th vector of a slice.
    ///
    /// # Safety
    ///
    /// The CPU has this type's instructions.
    unsafe fn store(self, values: &mut [f32], index: usize);

    /// Computes `a b + self` as an FMA.
    ///
    /// # Safety
    ///
    /// The CPU has this type's instructions.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;

    /// Loads the `index`-th vector of a slice of bf16.
    ///
    /// # Safety
    ///
    /// The CPU has this type's instructions.
    unsafe fn widen(values: &[u16], index: usize) -> Self;

    /// Adds the upper half of the lanes to the lower, until one is left.
    ///
    /// # Safety
    ///
    /// The CPU has this type's instructions.
    unsafe fn total(self) -> f32;
}

macro_rules! vector {
    ($type:ty, $lanes:literal: $splat:expr, $load:expr, $store:expr, $fma:expr,
        |$at:ident| $widen:expr, |$all:ident| $total:expr) => {
        #[allow(unused_unsafe, reason = "plain floats need none")]
        impl Vector for $type {
            const LANES: usize = $lanes;

            #[inline(always)]
            unsafe fn splat(value: f32) -> Self {
                // SAFETY: the caller guarantees the instructions.
                unsafe { $splat(value) }
            }

            #[inline(always)]
            unsafe fn load(values: &[f32], index: usize) -> Self {
                // SAFETY: the caller guarantees the instructions, and the pointer is to a slice of one vector.
                unsafe { $load(values[index * $lanes..][..$lanes].as_ptr()) }
            }

            #[inline(always)]
            unsafe fn store(self, values: &mut [f32], index: usize) {
                // SAFETY: the caller guarantees the instructions, and the pointer is to a slice of one vector.
                unsafe { $store(values[index * $lanes..][..$lanes].as_mut_ptr(), self) }
            }

            #[inline(always)]
            unsafe fn add_product(self, a: Self, b: Self) -> Self {
                // SAFETY: the caller guarantees the instructions.
                unsafe { $fma(a, b, self) }
            }

            #[inline(always)]
            unsafe fn widen(values: &[u16], index: usize) -> Self {
                let $at = values[index * $lanes..][..$lanes].as_ptr();
                // SAFETY: the caller guarantees the instructions, and the pointer is to a slice of one vector.
                unsafe { $widen }
            }

            #[inline(always)]
            unsafe fn total(self) -> f32 {
                let $all = self;
                // SAFETY: the caller guarantees the instructions.
                unsafe { $total }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
vector!(
    __m512, 16: _mm512_set1_ps, _mm512_loadu_ps, _mm512_storeu_ps, _mm512_fmadd_ps,
    |at| _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(at.cast())))),
    |all| _mm256_add_ps(_mm512_castps512_ps256(all), _mm512_extractf32x8_ps::<1>(all)).total()
);
#[cfg(target_arch = "x86_64")]
vector!(
    __m256, 8: _mm256_set1_ps, _mm256_loadu_ps, _mm256_storeu_ps, _mm256_fmadd_ps,
    |at| _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(at.cast())))),
    |all| {
        let four = _mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all));
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
    }
);
#[cfg(target_arch = "aarch64")]
vector!(
    float32x4_t, 4: vdupq_n_f32, vld1q_f32, vst1q_f32, |a, b, sum| vfmaq_f32(sum, a, b),
    |at| vreinterpretq_f32_u32(vshlq_n_u32::<16>(vmovl_u16(vld1_u16(at)))),
    |all| vaddv_f32(vadd_f32(vget_low_f32(all), vget_high_f32(all)))
);
vector!(f32, 1: f32::from, std::ptr::read, std::ptr::write, f32::mul_add, |at| widen(at.read()), |all| all);

/// Prefetches the cache line at an address, which need not be valid.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "only x86 has the hint in stable Rust"))]
pub fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a hint reads nothing, so its address may lie anywhere.
    unsafe {
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address))
    }
}

/// A SIMD register of i32 sums, or of as many pairs of i16.
pub trait Int16Vector: Copy {
    /// 32-bit lanes in the register.
    const LANES: usize;

    /// Puts one pair in every lane.
    ///
    /// # Safety
    ///
    /// The CPU has this type's instructions.
    unsafe fn splat(pair: [u16; 2]) -> Self;

    /// Loads the `index`-th vector of a slice.
    ///
    /// # Safety
    ///
    /// The CPU has this type's instructions.
    unsafe fn load(pairs: &[[u16; 2]], index: usize) -> Self;

    /// Adds the dot product of each lane's pairs, as `vpdpwssd` does.
    ///
    /// # Safety
    ///
    /// The CPU has this type's instructions.
    unsafe fn add_products(self, a: Self, b: Self) -> Self;

    /// Computes `sums = fma(self * scale, scales, sums)` for the first lanes of both slices.
    ///
    /// # Safety
    ///
    /// The CPU has this type's instructions.
    unsafe fn add_scaled(self, scale: f32, scales: &[f32], sums: &mut [f32]);
}

#[cfg(target_arch = "x86_64")]
macro_rules! int16_vector {
    ($type:ty, $floats:ty: $splat:expr, $load:expr, $add_products:expr, $convert:expr, $multiply:expr) => {
        impl Int16Vector for $type {
            const LANES: usize = <$floats>::LANES;

            #[inline(always)]
            unsafe fn splat(pair: [u16; 2]) -> Self {
                // SAFETY: the caller guarantees the instructions.
                unsafe { $splat(bytemuck::cast(pair)) }
            }

            #[inline(always)]
            unsafe fn load(pairs: &[[u16; 2]], index: usize) -> Self {
                // SAFETY: the caller guarantees the instructions, and the pointer is to a slice of one vector.
                unsafe { $load(pairs[index * Self::LANES..][..Self::LANES].as_ptr().cast()) }
            }

            #[inline(always)]
            unsafe fn add_products(self, a: Self, b: Self) -> Self {
                // SAFETY: the caller guarantees the instructions.
                unsafe { $add_products(self, a, b) }
            }

            #[inline(always)]
            unsafe fn add_scaled(self, scale: f32, scales: &[f32], sums: &mut [f32]) {
                // SAFETY: the caller guarantees the instructions.
                unsafe {
                    let own = $multiply($convert(self), <$floats>::splat(scale));
                    <$floats>::load(sums, 0).add_product(own, <$floats>::load(scales, 0)).store(sums, 0);
                }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
int16_vector!(
    __m512i, __m512: _mm512_set1_epi32, _mm512_loadu_si512, _mm512_dpwssd_epi32, _mm512_cvtepi32_ps, _mm512_mul_ps
);
#[cfg(target_arch = "x86_64")]
int16_vector!(
    __m256i, __m256: _mm256_set1_epi32, _mm256_loadu_si256, add_products_avx2, _mm256_cvtepi32_ps, _mm256_mul_ps
);

/// Computes `vpdpwssd` in two instructions.
///
/// # Safety
///
/// The CPU has AVX2.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn add_products_avx2(sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: the caller guarantees the instructions.
    unsafe { _mm256_add_epi32(sums, _mm256_madd_epi16(a, b)) }
}

/// An [`Int16Vector`] for any CPU. A pair's members keep their own sums until the end, which suits a widening
/// multiply-add.
#[derive(Clone, Copy)]
pub struct PortableInt16([i32; 16]);

impl Int16Vector for PortableInt16 {
    const LANES: usize = 8;

    #[inline(always)]
    unsafe fn splat(pair: [u16; 2]) -> Self {
        Self(array_of(|index| (pair[index % 2] as i16).into()))
    }

    #[inline(always)]
    unsafe fn load(pairs: &[[u16; 2]], index: usize) -> Self {
        let members = &pairs.as_flattened()[16 * index..][..16];
        Self(array_of(|index| (members[index] as i16).into()))
    }

    #[inline(always)]
    unsafe fn add_products(self, a: Self, b: Self) -> Self {
        Self(array_of(|index| self.0[index].wrapping_add(a.0[index] * b.0[index])))
    }

    #[inline(always)]
    unsafe fn add_scaled(self, scale: f32, scales: &[f32], sums: &mut [f32]) {
        for (([even, odd], other), sum) in self.0.as_chunks().0.iter().zip(scales).zip(sums) {
            *sum = (even.wrapping_add(*odd) as f32 * scale).mul_add(*other, *sum);
        }
    }
}
