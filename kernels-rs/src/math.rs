//! Elementary functions from IEEE operations alone, so that every device gives the same bits.

use core::f32::consts::{LOG2_E, SQRT_2};

use crate::intrinsics::fma;

/// ln 2 in two parts; the first is short enough that its products with exponents are exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (core::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

#[inline(always)]
fn polynomial<const N: usize>(x: f32, highest_first: [f32; N]) -> f32 {
    let mut value = highest_first[0];
    for index in 1..N {
        value = fma(value, x, highest_first[index]);
    }
    value
}

/// e^x as a factor near 1 and a power of two.
#[inline(always)]
fn exp_in_parts(x: f32) -> (f32, i32) {
    // Adding 1.5 x 2^23 rounds to an integer and leaves it in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let shifted = fma(x, LOG2_E, ROUNDER);
    let whole = shifted - ROUNDER;
    let rest = fma(whole, -LN_2_LOW, fma(whole, -LN_2_HIGH, x));
    let series = polynomial(rest, [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
    (series, shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32)
}

/// 2^exponent, from -126 to 127.
#[inline(always)]
pub fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) as u32) << 23)
}

/// e^x, within 2 ulp.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Beyond these the result is 0 or infinite anyway. NaN passes through.
    let x = if x < -105.0 { -105.0 } else { x };
    let (series, exponent) = exp_in_parts(if x > 89.0 { 89.0 } else { x });
    // Two factors, because the power itself may be subnormal or infinite.
    series * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1))
}

/// [`exp`] in fewer steps, for x from -87 to 88 and for NaN.
#[inline(always)]
pub fn exp_of_normal(x: f32) -> f32 {
    let (series, exponent) = exp_in_parts(x);
    series * power_of_two(exponent)
}

/// The natural logarithm of a positive normal number, within 2 ulp. Infinity and NaN pass through.
#[inline(always)]
pub fn ln(x: f32) -> f32 {
    let mantissa = f32::from_bits(x.to_bits() & 0x007f_ffff | 0x3f80_0000);
    let halve = mantissa > SQRT_2;
    let mantissa = if halve { 0.5 * mantissa } else { mantissa };
    let exponent = ((x.to_bits() >> 23) as i32 - 127 + i32::from(halve)) as f32;
    // ln m = 2 atanh(s), with s = (m - 1) / (m + 1).
    let s = (mantissa - 1.0) / (mantissa + 1.0);
    let tail = s * s * polynomial(s * s, [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0]);
    let result = fma(exponent, LN_2_HIGH, fma(exponent, LN_2_LOW, fma(s, tail, 2.0 * s)));
    if x.is_finite() { result } else { x }
}

/// The logistic function.
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// The hyperbolic tangent, within 2^-22.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    1.0 - 2.0 / (exp(2.0 * x) + 1.0)
}

/// The standard normal distribution function, within 2^-21 (Abramowitz and Stegun, 26.2.17).
#[inline(always)]
pub fn normal_below(x: f32) -> f32 {
    let t = 1.0 / fma(0.231_641_9, x.abs(), 1.0);
    let tail =
        normal_density(x) * t * polynomial(t, [1.330_274_4, -1.821_255_9, 1.781_477_9, -0.356_563_78, 0.319_381_53]);
    if x < 0.0 { tail } else { 1.0 - tail }
}

/// The standard normal density.
#[inline(always)]
pub fn normal_density(x: f32) -> f32 {
    0.398_942_3 * exp(-0.5 * x * x)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ulps(actual: f32, exact: f64) -> u32 {
        actual.to_bits().abs_diff((exact as f32).to_bits())
    }

    #[test]
    fn exp_is_within_two_ulp_from_underflow_to_overflow() {
        for x in (-1_100_000..950_000).map(|step| step as f32 * 1e-4) {
            assert!(ulps(exp(x), f64::from(x).exp()) <= 2, "exp({x}) = {}", exp(x));
            assert!(!(-87.0..=88.0).contains(&x) || exp_of_normal(x) == exp(x), "exp_of_normal({x})");
        }
        assert_eq!([exp(f32::NEG_INFINITY), exp(0.0), exp(f32::INFINITY)], [0.0, 1.0, f32::INFINITY]);
        assert!(exp(f32::NAN).is_nan() && exp_of_normal(f32::NAN).is_nan());
    }

    #[test]
    fn tanh_and_the_normal_distribution_are_within_their_bounds() {
        let (mut integral, density) = (0.0, |x: f64| (-0.5 * x * x).exp() / core::f64::consts::TAU.sqrt());
        for x in (-12_000..12_000).map(|step| f64::from(step) / 1024.0) {
            assert!((f64::from(tanh(x as f32)) - x.tanh()).abs() < 0.5f64.powi(22), "tanh({x})");
            assert!((f64::from(normal_below(x as f32)) - integral).abs() < 0.5f64.powi(21), "normal_below({x})");
            integral += density(x + 0.5 / 1024.0) / 1024.0;
        }
    }

    #[test]
    fn ln_is_within_two_ulp() {
        for x in (f32::MIN_POSITIVE.to_bits()..f32::MAX.to_bits()).step_by(1013).map(f32::from_bits) {
            assert!(ulps(ln(x), f64::from(x).ln()) <= 2, "ln({x}) = {}", ln(x));
        }
        assert_eq!([ln(1.0), ln(f32::INFINITY)], [0.0, f32::INFINITY]);
        assert!(ln(f32::NAN).is_nan());
    }
}
