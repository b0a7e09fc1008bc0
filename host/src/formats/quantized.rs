//! A quantized tensor in memory, from which every format writes its own layout, and the bit stream that two of them use.

use std::ops::Range;

use half::{bf16, f16};
use rayon::prelude::*;
use tb_kernels::Levels;

use super::values;
use crate::types::{Grid, Precision, WeightType};

/// Rows of weights along their inputs, as codes and scales.
#[derive(Clone, Debug, PartialEq)]
pub struct Quantized {
    /// Its type and group size.
    pub grid: Grid,
    /// One for each weight, as [`Levels`] numbers them.
    pub codes: Vec<i8>,
    /// One for each group.
    pub scales: Vec<f32>,
}

/// Where the rest of a quantized tensor is in its file, beside the bit stream of its codes.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct QuantizedParts {
    pub grid: Grid,
    pub scales: Range<usize>,
    /// The shard of the scales, where that may not be the shard of the codes.
    pub scale_shard: Option<usize>,
    pub scale_type: Precision,
    /// If only the kept codes of an N:M layer are stored, their indices.
    pub indices: Option<Range<usize>>,
}

impl Quantized {
    /// Rounds whole groups of weights to their nearest levels, under scales that just reach the largest of each.
    pub fn nearest(grid: Grid, weights: &[f32]) -> Self {
        let (levels, size) = (grid.weights.levels(), grid.group_size as usize);
        let (mut codes, highest) = (vec![0; weights.len()], levels.level(levels.codes()[1]));
        let groups = codes.par_chunks_mut(size).zip(weights.par_chunks(size)).with_min_len(256);
        let round = |(codes, weights): (&mut [i8], &[f32])| {
            let scale = Levels::storable(weights.iter().fold(0.0, |top, weight| weight.abs().max(top)) / highest);
            codes.iter_mut().zip(weights).for_each(|(code, weight)| *code = levels.nearest(weight / scale) as i8);
            scale
        };
        let scales = groups.map(round).collect();
        Self { grid, codes, scales }
    }

    /// Each weight's level times its scale, rounded to a float type.
    pub fn expand(&self, precision: Precision) -> Vec<u8> {
        let mut bytes = vec![0; self.codes.len() * precision.bytes()];
        self.expand_into(precision, &mut bytes);
        bytes
    }

    pub(super) fn expand_into(&self, precision: Precision, bytes: &mut Vec<u8>) {
        bytes.resize(self.codes.len() * precision.bytes(), 0);
        match precision {
            Precision::Bf16 => self.expand_with(bytes, |weight| bf16::from_f32(weight).to_le_bytes()),
            // The grid's end may lie beyond the largest f16, though no weight did.
            Precision::F16 => {
                self.expand_with(bytes, |weight| f16::from_f32(weight.clamp(-65504.0, 65504.0)).to_le_bytes())
            }
            Precision::F32 => self.expand_with(bytes, f32::to_le_bytes),
            Precision::F64 => self.expand_with(bytes, |weight| f64::from(weight).to_le_bytes()),
        }
    }

    fn expand_with<const SIZE: usize>(&self, bytes: &mut [u8], encode: impl Fn(f32) -> [u8; SIZE] + Sync) {
        let (levels, size) = (self.grid.weights.levels(), self.grid.group_size as usize);
        // Only e4m3's NaN gives a code outside its set.
        let level_of: [f32; 256] = std::array::from_fn(|byte| {
            let code = f32::from(byte as i8);
            if levels.whole_code(code) == code { levels.level(code) } else { f32::NAN }
        });
        // Adding 0 keeps a pruned weight under a negative scale from becoming -0.
        let weight_of = |code: i8, scale: f32| encode(level_of[usize::from(code as u8)] * scale + 0.0);
        let has_few_levels = self.grid.weights.bits() <= 4;
        let groups = bytes.as_chunks_mut().0.par_chunks_mut(size).zip(self.codes.par_chunks(size)).zip(&self.scales);
        groups.with_min_len(256).for_each(|((weights, codes), &scale)| {
            let pairs = weights.iter_mut().zip(codes);
            if has_few_levels {
                let table: [_; 16] = std::array::from_fn(|index| weight_of(index as i8 - 8, scale));
                pairs.for_each(|(weight, &code)| *weight = table[(code + 8) as usize & 0xf]);
            } else {
                pairs.for_each(|(weight, &code)| *weight = weight_of(code, scale));
            }
        });
    }

    /// Its codes as the [fields](Levels::level_of_field) of a device's kernels.
    pub fn fields(&self) -> Vec<u8> {
        let weights = if self.grid.weights == WeightType::Int3 { WeightType::Int4 } else { self.grid.weights };
        // Fields are whole bytes or halves, so any even width that divides their number gives the same stream.
        BitStream::new(weights, 1 << self.codes.len().trailing_zeros().min(10), 1).pack(&self.codes)
    }

    /// The unit of each of its super-blocks, unless the scales of one have none.
    pub fn units(&self) -> Option<Vec<f32>> {
        match self.grid.groups_in_super_block() {
            0 => Some(Vec::new()),
            groups => self.scales.par_chunks(groups as usize).with_min_len(256).map(finest_unit).collect(),
        }
    }

    /// Its scales in a float type, if that holds every one exactly.
    pub fn scales_as(&self, precision: Precision) -> Option<Vec<u8>> {
        let bytes = values::encode(precision, &self.scales);
        (values::decode::<f32>(precision, &bytes) == self.scales).then_some(bytes)
    }
}

fn finest_unit(scales: &[f32]) -> Option<f32> {
    let largest = scales.iter().fold(0.0, |largest, scale| scale.abs().max(largest));
    let next = |unit: &f32| (*unit < Levels::UNITS[1]).then(|| Levels::unit_from(unit.next_up()));
    let mut units = std::iter::successors(Some(Levels::unit_from(largest / Levels::MAX_MULTIPLE)), next);
    units.find(|&unit| scales.iter().all(|&scale| Levels::nearest_multiple(scale, unit) == scale))
}

/// Rows of codes in which code `i` starts at bit `i * bits`, the lowest bit first.
///
/// An integer code has `2^(bits - 1)` added, and an fp8 one is the byte of its e4m3 number.
#[derive(Clone, Copy)]
pub(super) struct BitStream {
    pub weights: WeightType,
    /// The codes in a row.
    pub width: usize,
    /// The bytes of a row, with its padding.
    pub row_bytes: usize,
}

impl BitStream {
    /// Rows that are filled up to a multiple of so many bytes.
    pub fn new(weights: WeightType, width: usize, alignment: usize) -> Self {
        Self { weights, width, row_bytes: (width * weights.bits()).div_ceil(8).next_multiple_of(alignment) }
    }

    pub fn pack(self, codes: &[i8]) -> Vec<u8> {
        let (bits, is_fp8) = (self.weights.bits(), self.weights.levels() == Levels::Fp8);
        let stored = |code: i8| match is_fp8 {
            true => code.unsigned_abs() | (code as u8 & 0x80),
            false => (code as u8).wrapping_add(1 << (bits - 1)),
        };
        let mut bytes = vec![0; codes.len() / self.width * self.row_bytes];
        bytes.par_chunks_mut(self.row_bytes).zip(codes.par_chunks(self.width)).for_each(|(row, codes)| {
            let (pairs, rest) = codes.as_chunks();
            if bits == 4 && rest.is_empty() {
                // The usual case, in a form that the compiler vectorizes.
                return row.iter_mut().zip(pairs).for_each(|(byte, &[a, b])| *byte = (a & 0xf | b << 4) as u8 ^ 0x88);
            }
            // Eight codes are whole bytes.
            for (bytes, codes) in row.chunks_mut(bits).zip(codes.chunks(8)) {
                let word = codes.iter().rfold(0u64, |word, &code| word << bits | u64::from(stored(code)));
                bytes.iter_mut().zip(word.to_le_bytes()).for_each(|(byte, value)| *byte = value);
            }
        });
        bytes
    }

    pub fn unpack(self, bytes: &[u8]) -> Vec<i8> {
        let (bits, is_fp8) = (self.weights.bits(), self.weights.levels() == Levels::Fp8);
        let code_of = |stored: u8| match is_fp8 {
            true if stored >= 0x80 => -((stored & 0x7f) as i8),
            true => stored as i8,
            false => (stored & (0xff >> (8 - bits))).wrapping_sub(1 << (bits - 1)) as i8,
        };
        let mut codes = vec![0; bytes.len() / self.row_bytes * self.width];
        codes.par_chunks_mut(self.width).zip(bytes.par_chunks(self.row_bytes)).for_each(|(codes, row)| {
            if let (4, (pairs, [])) = (bits, codes.as_chunks_mut()) {
                let codes_of = |byte: u8| [(byte & 0xf) as i8 - 8, (byte >> 4) as i8 - 8];
                return pairs.iter_mut().zip(row).for_each(|(pair, &byte)| *pair = codes_of(byte));
            }
            for (codes, bytes) in codes.chunks_mut(8).zip(row.chunks(bits)) {
                let word = bytes.iter().rfold(0u64, |word, &byte| word << 8 | u64::from(byte));
                (0..).zip(codes).for_each(|(index, code)| *code = code_of((word >> (index * bits)) as u8));
            }
        });
        codes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use WeightType::*;

    #[test]
    fn every_type_and_width_comes_back() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (weights, width) in [Int3, Int4, Iq4, Int8, Fp8].into_iter().flat_map(|own| (1..40).map(move |n| (own, n)))
        {
            let [lowest, highest] = weights.levels().codes().map(|code| code as i8);
            let codes: Vec<_> = (0..3 * width).map(|_| rng.i8(lowest..=highest)).collect();
            for stream in [1, 4].map(|alignment| BitStream::new(weights, width, alignment)) {
                assert_eq!(stream.unpack(&stream.pack(&codes)), codes, "{weights} x {width}");
            }
        }
    }

    #[test]
    fn the_nearest_levels_reach_each_groups_largest_weight() {
        let found = Quantized::nearest(Grid::new(Int4, 4), &[3.5, -1.2, 0.3, 0.0, 0.0, -14.0, 5.1, 2.0]);
        assert_eq!((found.codes, found.scales), (vec![7, -2, 1, 0, 0, -7, 3, 1], vec![0.5, 2.0]));
    }

    #[test]
    fn codes_start_at_the_lowest_bit_and_straddle_bytes() {
        assert_eq!(BitStream::new(Int4, 3, 4).pack(&[-8, 7, 0]), [0xf0, 0x08, 0, 0]);
        assert_eq!(BitStream::new(Int3, 3, 1).pack(&[-3, -4, 3]), [0b1100_0001, 0b1]);
        // 1, -448 and the smallest subnormal of e4m3.
        let fp8 = Quantized { grid: Grid::new(Fp8, 3), codes: vec![56, -126, 1], scales: vec![2.0] };
        assert_eq!(BitStream::new(Fp8, 3, 1).pack(&fp8.codes), [0x38, 0xfe, 0x01]);
        assert_eq!(values::decode::<f32>(Precision::F32, &fp8.expand(Precision::F32)), [2.0, -896.0, 1.0 / 256.0]);
    }
}
