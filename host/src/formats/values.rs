//! Scans and conversions of stored floats, which may lie at any alignment.

use std::borrow::Cow;

use half::{bf16, f16};
use rayon::prelude::*;
use safetensors::Dtype;

use crate::types::{Pattern, Precision, Real};

impl Precision {
    pub(crate) fn stored(self) -> Dtype {
        match self {
            Self::F32 => Dtype::F32,
            Self::F16 => Dtype::F16,
            Self::Bf16 => Dtype::BF16,
            Self::F64 => Dtype::F64,
        }
    }

    pub(crate) fn bytes(self) -> usize {
        self.stored().bitsize() / 8
    }
}

/// Decodes little-endian floats of the given precision.
pub fn decode<T: Real>(precision: Precision, bytes: &[u8]) -> Vec<T> {
    fn each<const SIZE: usize, T: Real>(bytes: &[u8], widen: impl Fn([u8; SIZE]) -> f64) -> Vec<T> {
        bytes.as_chunks().0.iter().map(|&element| T::of(widen(element))).collect()
    }
    match precision {
        Precision::F32 => each(bytes, |element| f32::from_le_bytes(element).into()),
        Precision::F16 => each(bytes, |element| f16::from_le_bytes(element).to_f32().into()),
        Precision::Bf16 => each(bytes, |element| bf16::from_le_bytes(element).to_f32().into()),
        Precision::F64 => each(bytes, f64::from_le_bytes),
    }
}

/// Encodes numbers as little-endian floats, rounding to nearest.
pub fn encode<T: Real>(precision: Precision, values: &[T]) -> Vec<u8> {
    fn each<const SIZE: usize, T: Real>(values: &[T], narrow: impl Fn(f64) -> [u8; SIZE]) -> Vec<u8> {
        values.iter().map(|value| narrow(value.wide())).collect::<Vec<_>>().into_flattened()
    }
    match precision {
        Precision::F32 => each(values, |value| (value as f32).to_le_bytes()),
        Precision::F16 => each(values, |value| f16::from_f32(value as f32).to_le_bytes()),
        Precision::Bf16 => each(values, |value| bf16::from_f32(value as f32).to_le_bytes()),
        Precision::F64 => each(values, f64::to_le_bytes),
    }
}

/// Converts stored floats to another precision.
pub fn convert(from: Precision, bytes: &[u8], to: Precision) -> Cow<'_, [u8]> {
    if from == to {
        return bytes.into();
    }
    let mut converted = vec![0; bytes.len() / from.bytes() * to.bytes()];
    let runs = converted.par_chunks_mut(RUN * to.bytes()).zip(bytes.par_chunks(RUN * from.bytes()));
    runs.for_each(|(out, run)| out.copy_from_slice(&encode(to, &decode::<f64>(from, run))));
    converted.into()
}

/// The mean magnitude of a tensor's values, from evenly spread runs of them.
pub fn typical_size(precision: Precision, bytes: &[u8]) -> f64 {
    let runs = bytes.chunks(256 * precision.bytes());
    let sample: Vec<f64> = runs.clone().step_by(runs.len() / 256 + 1).flat_map(|run| decode(precision, run)).collect();
    sample.iter().map(|value| value.abs()).sum::<f64>() / sample.len().max(1) as f64
}

/// Replaces each infinity of stored f16 values with the largest number of its sign, and gives their count.
pub fn saturate_f16(bytes: &mut [u8]) -> usize {
    let infinite = bytes.as_chunks_mut().0.iter_mut().filter(|pair| u16::from_le_bytes(**pair) & 0x7fff == 0x7c00);
    infinite.map(|pair| *pair = (u16::from_le_bytes(*pair) - 1).to_le_bytes()).count()
}

/// Whether two tensors of floats differ in nothing but the signs of their zeros.
pub fn are_equal(precision: Precision, a: &[u8], b: &[u8]) -> bool {
    let runs = a.par_chunks(RUN * precision.bytes()).zip(b.par_chunks(RUN * precision.bytes()));
    a.len() == b.len() && runs.all(|(a, b)| a == b || decode::<f64>(precision, a) == decode::<f64>(precision, b))
}

/// The bits of a float without its sign.
trait Magnitude: Copy + Sync {
    type Bits: Copy + Ord + Default + Sync;
    fn magnitude(self) -> Self::Bits;
}

macro_rules! magnitudes {
    ($($bits:ty),*) => {$(
        impl Magnitude for [u8; size_of::<$bits>()] {
            type Bits = $bits;

            #[inline(always)]
            fn magnitude(self) -> $bits {
                <$bits>::from_le_bytes(self) & <$bits>::MAX
            }
        }
    )*};
}
// The integers are signed because every CPU has SIMD comparisons for signed ones.
magnitudes!(i16, i32, i64);

/// Calls a function with the elements of a float tensor and the bits of its infinity; other types give `None`.
macro_rules! with_floats {
    ($dtype:expr, $bytes:expr, |$elements:ident, $infinity:pat_param| $body:expr) => {
        match $dtype {
            Dtype::F16 => with_floats!(@ 2, 0x7c00_i16, $bytes, $elements, $infinity, $body),
            Dtype::BF16 => with_floats!(@ 2, 0x7f80_i16, $bytes, $elements, $infinity, $body),
            Dtype::F32 => with_floats!(@ 4, 0x7f80_0000_i32, $bytes, $elements, $infinity, $body),
            Dtype::F64 => with_floats!(@ 8, 0x7ff0_i64 << 48, $bytes, $elements, $infinity, $body),
            _ => None,
        }
    };
    (@ $size:literal, $bits:expr, $bytes:expr, $elements:ident, $infinity:pat_param, $body:expr) => {{
        let ($elements, $infinity) = ($bytes.as_chunks::<$size>().0, $bits);
        $body
    }};
}

/// The number of elements that one parallel task scans.
const RUN: usize = 1 << 14;

/// The index of the first NaN or infinity.
pub fn first_non_finite(dtype: Dtype, bytes: &[u8]) -> Option<u64> {
    with_floats!(dtype, bytes, |elements, infinity| {
        // The scan of a run has no early exit, so that the compiler can vectorize it.
        let has_non_finite =
            |run: &[_]| run.iter().map(|&element| Magnitude::magnitude(element)).fold(0, Ord::max) >= infinity;
        let start = RUN * elements.par_chunks(RUN).position_first(has_non_finite)?;
        Some((start + elements[start..].iter().position(|element| element.magnitude() >= infinity)?) as u64)
    })
}

#[inline(always)]
fn non_zeros<T: Magnitude>(elements: &[T]) -> u32 {
    elements.iter().map(|element| u32::from(element.magnitude() != T::Bits::default())).sum()
}

/// The number of zeros of either sign.
pub fn zeros(dtype: Dtype, bytes: &[u8]) -> Option<u64> {
    with_floats!(dtype, bytes, |elements, _| {
        Some(elements.par_chunks(RUN).map(|run| run.len() as u64 - u64::from(non_zeros(run))).sum())
    })
}

fn fullest<T: Magnitude>(run: &[T], group: usize) -> u32 {
    match group {
        4 => run.as_chunks::<4>().0.iter().map(|group| non_zeros(group)).fold(0, Ord::max),
        _ => run.chunks(group).map(non_zeros).fold(0, Ord::max),
    }
}

/// The most non-zeros in any group of a tensor that is made of whole groups.
pub fn fullest_group(dtype: Dtype, bytes: &[u8], group: u32) -> Option<u32> {
    let group = group as usize;
    with_floats!(dtype, bytes, |elements, _| elements.par_chunks(RUN * group).map(|run| fullest(run, group)).max())
}

/// The index of the first element of the first group with more than `kept` non-zeros.
pub fn first_overfull_group(dtype: Dtype, bytes: &[u8], kept: u32, group: u32) -> Option<u64> {
    let group = group as usize;
    with_floats!(dtype, bytes, |elements, _| {
        let start = RUN * group * elements.par_chunks(RUN * group).position_first(|run| fullest(run, group) > kept)?;
        Some((start + group * elements[start..].chunks(group).position(|group| non_zeros(group) > kept)?) as u64)
    })
}

/// The `.tb` mask of a tensor that has a pattern: its non-zeros, and in a group with too few, its first zeros.
pub fn mask_of(dtype: Dtype, bytes: &[u8], pattern: Pattern) -> Option<Vec<u8>> {
    let (group, size) = (pattern.group() as usize, pattern.group().div_ceil(8) as usize);
    with_floats!(dtype, bytes, |elements, _| {
        let mut masks = vec![0; elements.len() / group * size];
        masks.par_chunks_mut(size).zip(elements.par_chunks(group)).with_min_len(RUN).for_each(|(bytes, members)| {
            let mut mask = members.iter().rfold(0u32, |mask, member| mask << 1 | u32::from(member.magnitude() != 0));
            while mask.count_ones() < pattern.kept() {
                mask |= mask + 1;
            }
            bytes.copy_from_slice(&mask.to_le_bytes()[..size]);
        });
        Some(masks)
    })
}

/// The index of the first non-zero that a `.tb` mask drops.
pub fn first_unmasked(dtype: Dtype, bytes: &[u8], mask: &[u8], group: u32) -> Option<u64> {
    let (group, size) = (group as usize, group.div_ceil(8) as usize);
    let is_kept = |index: usize| mask[index / group * size + index % group / 8] >> (index % group % 8) & 1 == 1;
    with_floats!(dtype, bytes, |elements, _| {
        (0..elements.len())
            .into_par_iter()
            .find_first(|&index| elements[index].magnitude() != 0 && !is_kept(index))
            .map(|index| index as u64)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn faults_are_found_at_their_index_beyond_the_first_run() {
        let mut values = [1.0f32, -0.0, 0.0, f32::MAX].repeat(3 * RUN);
        let scan = |values: &[f32]| {
            let bytes = bytemuck::cast_slice(values);
            (
                first_non_finite(Dtype::F32, bytes),
                first_overfull_group(Dtype::F32, bytes, 2, 4),
                zeros(Dtype::F32, bytes),
            )
        };
        assert_eq!(scan(&values), (None, None, Some(6 * RUN as u64)));
        values[5 * RUN + 6] = f32::NEG_INFINITY;
        assert_eq!(scan(&values), (Some(5 * RUN as u64 + 6), Some(5 * RUN as u64 + 4), Some(6 * RUN as u64 - 1)));
        // 65536 is infinite as f16, and ordinary as bf16.
        assert_eq!([Dtype::F16, Dtype::BF16].map(|dtype| first_non_finite(dtype, &[0, 0x7c])), [Some(0), None]);
    }
}
