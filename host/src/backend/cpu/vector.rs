//! One vector register of each instruction set, so that a register kernel is written once.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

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
