//! The values that a quantized weight can take, in units of its scale, and the values that a scale can take.

use crate::intrinsics::{pack_bf16, pack_f16, select, widen_f16};

/// A rising set of levels, which consecutive integer codes name. Code 0 is the level 0, except in [`Levels::Iq4`].
///
/// On a device a code is an f32, so that an optimizer can move it between the integers.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Levels {
    /// The integers from -4 to 3.
    Int3,
    /// The integers from -8 to 7.
    Int4,
    /// The integers from -128 to 127.
    Int8,
    /// [`Levels::IQ4`], with the codes -8 to 7.
    Iq4,
    /// The finite numbers of e4m3. A code has its number's sign, and its other seven bits as its magnitude.
    Fp8,
}

/// The difference between the exponent biases of f32 and e4m3, above three bits of mantissa.
const FP8_BIAS: u32 = (127 - 7) << 3;
/// The subnormal numbers of e4m3 are the first eight multiples of this.
const FP8_UNIT: f32 = 1.0 / 512.0;

/// Rounds a number below 2^22 to an integer, with ties to even.
#[inline(always)]
fn round(x: f32) -> f32 {
    const ROUNDER: f32 = 12_582_912.0;
    (x + ROUNDER) - ROUNDER
}

/// Lets NaN through.
#[inline(always)]
pub(crate) fn clamp(x: f32, low: f32, high: f32) -> f32 {
    select(x < low, low, select(x > high, high, x))
}

/// The shift from a column to its group, where a group is a whole row or has a power of two as its size.
#[inline(always)]
pub fn group_shift(width: u64, groups: u64) -> u32 {
    if groups > 1 { width.trailing_zeros() - groups.trailing_zeros() } else { 31 }
}

impl Levels {
    /// Every set.
    pub const ALL: [Self; 5] = [Self::Int3, Self::Int4, Self::Int8, Self::Iq4, Self::Fp8];
    /// The levels of GGUF's IQ4_NL, which are closer together where a bell curve has more weights.
    pub const IQ4: [f32; 16] =
        [-127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0, 89.0, 113.0];
    /// The smallest and the largest magnitude of a scale.
    pub const SCALES: [f32; 2] = [1.0 / 16_777_216.0, 65_280.0];
    /// A scale that a [`QuantizedLinear`](crate::ops::QuantizedLinear) takes has a magnitude below this.
    pub const SCALE_LIMIT: f32 = 16_777_216.0;
    /// The smallest and the largest unit of a super-block, whose scales are multiples of it.
    pub const UNITS: [f32; 2] = [4.0 / 16_777_216.0, 2048.0];
    /// The largest magnitude of such a multiple.
    pub const MAX_MULTIPLE: f32 = 31.0;

    /// The lowest and the highest code.
    #[inline(always)]
    pub fn codes(self) -> [f32; 2] {
        // Selects, because a `match` becomes a table in global memory.
        let half = select(self == Self::Int3, 4.0, select(self == Self::Int8, 128.0, 8.0));
        [select(self == Self::Fp8, -126.0, -half), select(self == Self::Fp8, 126.0, half - 1.0)]
    }

    /// Calls `work` in one branch for each kind of arithmetic, so that no loop inside it branches on the levels.
    #[inline(always)]
    pub fn specialized<T>(self, mut work: impl FnMut(Self) -> T) -> T {
        match self {
            Self::Iq4 => work(Self::Iq4),
            Self::Fp8 => work(Self::Fp8),
            _ => work(self),
        }
    }

    /// The code that is nearest to any number, with ties to even. NaN gives 0.
    #[inline(always)]
    pub fn whole_code(self, code: f32) -> f32 {
        let [lowest, highest] = self.codes();
        select(code.is_nan(), 0.0, round(clamp(code, lowest, highest)))
    }

    /// The level of a whole code.
    #[inline(always)]
    pub fn level(self, code: f32) -> f32 {
        match self {
            Self::Iq4 => {
                let mut level = Self::IQ4[0];
                for index in 1..16 {
                    level = select(code >= index as f32 - 8.0, Self::IQ4[index], level);
                }
                level
            }
            Self::Fp8 => {
                // Adding 2^23 leaves an integer in the low bits.
                let bits = (code.abs() + 8_388_608.0).to_bits() & 0x7f;
                select(bits < 8, code * FP8_UNIT, f32::from_bits((bits + FP8_BIAS) << 20).copysign(code))
            }
            _ => code,
        }
    }

    /// The bits of a code in a [`QuantizedLinear`](crate::ops::QuantizedLinear), where int3 is held as int4.
    #[inline(always)]
    pub fn field_bits(self) -> u32 {
        if self == Self::Int8 || self == Self::Fp8 { 8 } else { 4 }
    }

    /// The level of the field in a word's lowest [bits](Self::field_bits). A field is its code plus half its range, or
    /// for fp8 the byte of its number, with ±480 in place of NaN.
    #[inline(always)]
    pub fn level_of_field(self, word: u32) -> f32 {
        /// An integer that is put into its low bits is added to it.
        const BASE: f32 = 8_388_608.0;
        let half = 1 << (self.field_bits() - 1);
        match self {
            Self::Fp8 => f32::from_bits((word & 0x80) << 24 | (word & 0x7f) << 20) * f32::from_bits((127 + 120) << 23),
            _ => self.level(f32::from_bits(BASE.to_bits() | word & (2 * half - 1)) - (BASE + half as f32)),
        }
    }

    /// The code of the level that is nearest to `x`. A tie goes to the even code, or in [`Levels::Iq4`] to the lower.
    /// NaN gives 0.
    #[inline(always)]
    pub fn nearest(self, x: f32) -> f32 {
        match self {
            Self::Iq4 => {
                let mut code = select(x.is_nan(), 0.0, -8.0);
                for index in 1..16 {
                    code = select(x > 0.5 * (Self::IQ4[index - 1] + Self::IQ4[index]), index as f32 - 8.0, code);
                }
                code
            }
            Self::Fp8 => {
                let bits = x.abs().to_bits();
                let normal = ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20) as i32 - FP8_BIAS as i32;
                self.whole_code(select(x.abs() >= 8.0 * FP8_UNIT, (normal as f32).copysign(x), x * (1.0 / FP8_UNIT)))
            }
            _ => self.whole_code(x),
        }
    }

    /// Makes any number a scale, which both bf16 and f16 hold exactly and which is never 0.
    ///
    /// Its magnitude is clamped to [`Self::SCALES`], and it is rounded to bf16 and then to f16. NaN gives the smallest.
    #[inline(always)]
    pub fn storable(scale: f32) -> f32 {
        let [smallest, largest] = Self::SCALES;
        let size = select(scale.is_nan(), smallest, clamp(scale.abs(), smallest, largest));
        let size = widen_f16(pack_f16(f32::from_bits(pack_bf16(size, 0.0) << 16), 0.0));
        select(scale < 0.0, -size, size)
    }

    /// The smallest unit that is at least `size`, after clamping that to [`Self::UNITS`].
    ///
    /// A unit has 3 significant bits and a multiple has 5, so their product is [storable](Self::storable).
    #[inline(always)]
    pub fn unit_from(size: f32) -> f32 {
        const DROPPED: u32 = (1 << 21) - 1;
        let [smallest, largest] = Self::UNITS;
        f32::from_bits((select(size.is_nan(), smallest, clamp(size, smallest, largest)).to_bits() + DROPPED) & !DROPPED)
    }

    /// The multiple of `unit` that is nearest to `scale`, with ties to even. It is never 0, and NaN gives the unit.
    #[inline(always)]
    pub fn nearest_multiple(scale: f32, unit: f32) -> f32 {
        let exact = (scale / unit).abs();
        let multiple = select(exact.is_nan(), 1.0, round(clamp(exact, 1.0, Self::MAX_MULTIPLE)));
        select(scale < 0.0, -multiple, multiple) * unit
    }
}

/// Two finite numbers as bytes of e4m3.
#[inline(always)]
pub(crate) fn pack_e4m3(low: f32, high: f32) -> u32 {
    #[cfg(target_feature = "sm_90a")]
    return crate::intrinsics::hopper::pack_e4m3(low, high);
    #[cfg(not(target_feature = "sm_90a"))]
    {
        let byte = |x: f32| Levels::Fp8.nearest(x).abs() as u32 | x.to_bits() >> 31 << 7;
        byte(low) | byte(high) << 8
    }
}
