//! One vector register of each instruction set, so that a register kernel is written once.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::array::from_fn;

/// Each method needs a CPU that has the type's instructions.
pub trait Vector: Copy {
    const LANES: usize;
    unsafe fn splat(value: f32) -> Self;
    /// The `index`-th vector of a slice.
    unsafe fn load(values: &[f32], index: usize) -> Self;
    unsafe fn store(self, values: &mut [f32], index: usize);
    /// `a b + self`, rounded once.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
}

macro_rules! vector {
    ($type:ty, $lanes:literal: $splat:expr, $load:expr, $store:expr, $fma:expr) => {
        #[allow(unused_unsafe, reason = "plain floats need none")]
        impl Vector for $type {
            const LANES: usize = $lanes;

            #[inline(always)]
            unsafe fn splat(value: f32) -> Self {
                // SAFETY: the caller's CPU.
                unsafe { $splat(value) }
            }

            #[inline(always)]
            unsafe fn load(values: &[f32], index: usize) -> Self {
                // SAFETY: the caller's CPU, and the pointer is to a slice of one vector.
                unsafe { $load(values[index * $lanes..][..$lanes].as_ptr()) }
            }

            #[inline(always)]
            unsafe fn store(self, values: &mut [f32], index: usize) {
                // SAFETY: as above.
                unsafe { $store(values[index * $lanes..][..$lanes].as_mut_ptr(), self) }
            }

            #[inline(always)]
            unsafe fn add_product(self, a: Self, b: Self) -> Self {
                // SAFETY: the caller's CPU.
                unsafe { $fma(a, b, self) }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
vector!(__m512, 16: _mm512_set1_ps, _mm512_loadu_ps, _mm512_storeu_ps, _mm512_fmadd_ps);
#[cfg(target_arch = "x86_64")]
vector!(__m256, 8: _mm256_set1_ps, _mm256_loadu_ps, _mm256_storeu_ps, _mm256_fmadd_ps);
#[cfg(target_arch = "aarch64")]
vector!(float32x4_t, 4: vdupq_n_f32, vld1q_f32, vst1q_f32, |a, b, sum| vfmaq_f32(sum, a, b));
vector!(f32, 1: f32::from, std::ptr::read, std::ptr::write, f32::mul_add);

/// Asks for the cache line at any address.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "only x86 has the hint in stable Rust"))]
pub fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a hint reads nothing, so its address may lie anywhere.
    unsafe {
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address))
    }
}

/// A register of i32 sums, or of as many pairs of i16. Each method needs a CPU that has the type's instructions.
pub trait Pairs: Copy {
    const LANES: usize;
    unsafe fn splat(pair: [u16; 2]) -> Self;
    /// The `index`-th vector of a slice.
    unsafe fn load(pairs: &[[u16; 2]], index: usize) -> Self;
    /// Adds the dot product of each lane's pairs.
    unsafe fn add_products(self, a: Self, b: Self) -> Self;
    /// `sums = fma(self * unit, units, sums)`, for the first lanes of both slices.
    unsafe fn add_scaled(self, unit: f32, units: &[f32], sums: &mut [f32]);
}

#[cfg(target_arch = "x86_64")]
macro_rules! pairs {
    ($type:ty, $floats:ty: $splat:expr, $load:expr, $add_products:expr, $convert:expr, $multiply:expr) => {
        impl Pairs for $type {
            const LANES: usize = <$floats>::LANES;

            #[inline(always)]
            unsafe fn splat(pair: [u16; 2]) -> Self {
                // SAFETY: the caller's CPU.
                unsafe { $splat(bytemuck::cast(pair)) }
            }

            #[inline(always)]
            unsafe fn load(pairs: &[[u16; 2]], index: usize) -> Self {
                // SAFETY: the caller's CPU, and the pointer is to a slice of one vector.
                unsafe { $load(pairs[index * Self::LANES..][..Self::LANES].as_ptr().cast()) }
            }

            #[inline(always)]
            unsafe fn add_products(self, a: Self, b: Self) -> Self {
                // SAFETY: the caller's CPU.
                unsafe { $add_products(self, a, b) }
            }

            #[inline(always)]
            unsafe fn add_scaled(self, unit: f32, units: &[f32], sums: &mut [f32]) {
                // SAFETY: the caller's CPU.
                unsafe {
                    let own = $multiply($convert(self), <$floats>::splat(unit));
                    <$floats>::load(sums, 0).add_product(own, <$floats>::load(units, 0)).store(sums, 0);
                }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
pairs!(__m512i, __m512: _mm512_set1_epi32, _mm512_loadu_si512, _mm512_dpwssd_epi32, _mm512_cvtepi32_ps, _mm512_mul_ps);
#[cfg(target_arch = "x86_64")]
pairs!(__m256i, __m256: _mm256_set1_epi32, _mm256_loadu_si256, add_products_avx2, _mm256_cvtepi32_ps, _mm256_mul_ps);

#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn add_products_avx2(sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: the caller's CPU.
    unsafe { _mm256_add_epi32(sums, _mm256_madd_epi16(a, b)) }
}

/// For any CPU. A pair's members keep their own sums until the end, which suits a widening multiply-add.
#[derive(Clone, Copy)]
pub struct Portable([i32; 16]);

impl Pairs for Portable {
    const LANES: usize = 8;

    #[inline(always)]
    unsafe fn splat(pair: [u16; 2]) -> Self {
        Self(from_fn(|index| (pair[index % 2] as i16).into()))
    }

    #[inline(always)]
    unsafe fn load(pairs: &[[u16; 2]], index: usize) -> Self {
        let members = &pairs.as_flattened()[16 * index..][..16];
        Self(from_fn(|index| (members[index] as i16).into()))
    }

    #[inline(always)]
    unsafe fn add_products(self, a: Self, b: Self) -> Self {
        Self(from_fn(|index| self.0[index].wrapping_add(a.0[index] * b.0[index])))
    }

    #[inline(always)]
    unsafe fn add_scaled(self, unit: f32, units: &[f32], sums: &mut [f32]) {
        for (([even, odd], other), sum) in self.0.as_chunks().0.iter().zip(units).zip(sums) {
            *sum = (even.wrapping_add(*odd) as f32 * unit).mul_add(*other, *sum);
        }
    }
}
