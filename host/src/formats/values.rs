//! Scans of stored floats, which may lie at any alignment.

use rayon::prelude::*;
use safetensors::Dtype;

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
// Signed, because every CPU has vector comparisons for those.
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

const RUN: usize = 1 << 14;

/// The index of the first NaN or infinity.
pub fn first_non_finite(dtype: Dtype, bytes: &[u8]) -> Option<u64> {
    with_floats!(dtype, bytes, |elements, infinity| {
        // Without an early exit, a run is scanned by vectors.
        let spoilt = |run: &[_]| run.iter().map(|&element| Magnitude::magnitude(element)).fold(0, Ord::max) >= infinity;
        let start = RUN * elements.par_chunks(RUN).position_first(spoilt)?;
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
