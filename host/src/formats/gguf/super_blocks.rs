//! ggml's types with two levels of scales. A super-block of 256 weights has one f16 unit, and the scale of each of its
//! groups is a 6-bit multiple of that.

use half::f16;
use rayon::prelude::*;

use crate::formats::Quantized;
use crate::types::Grid;

const WEIGHTS: usize = Grid::SUPER_BLOCK as usize;
/// What is added to a multiple when it is stored.
const MULTIPLE_BIAS: i8 = 32;

/// The layout of a super-block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SuperBlock {
    Iq4Xs,
    Q3K,
}

/// Where some bits of a stored number are.
#[derive(Clone, Copy)]
struct Field {
    byte: usize,
    shift: usize,
    bits: usize,
}

/// The low bits of a number, and the rest.
type Place = [Field; 2];

impl SuperBlock {
    pub fn bytes(self) -> usize {
        match self {
            Self::Iq4Xs => 136,
            Self::Q3K => 110,
        }
    }

    /// The first byte of its unit, and what is added to a code when it is stored.
    fn unit_byte_and_code_bias(self) -> (usize, i8) {
        match self {
            Self::Iq4Xs => (0, 8),
            Self::Q3K => (108, 4),
        }
    }

    #[inline(always)]
    fn code(self, i: usize) -> Place {
        match self {
            Self::Iq4Xs => [
                Field { byte: 8 + i / 32 * 16 + i % 16, shift: i / 16 % 2 * 4, bits: 4 },
                Field { byte: 0, shift: 0, bits: 0 },
            ],
            Self::Q3K => [
                Field { byte: 32 + i / 128 * 32 + i % 32, shift: i / 32 % 4 * 2, bits: 2 },
                Field { byte: i % 32, shift: i / 32, bits: 1 },
            ],
        }
    }

    fn multiple(self, group: usize) -> Place {
        match self {
            Self::Iq4Xs => [
                Field { byte: 4 + group / 2, shift: group % 2 * 4, bits: 4 },
                Field { byte: 2 + group / 4, shift: group % 4 * 2, bits: 2 },
            ],
            Self::Q3K => [
                Field { byte: 96 + group % 8, shift: group / 8 * 4, bits: 4 },
                Field { byte: 104 + group % 4, shift: group / 4 * 2, bits: 2 },
            ],
        }
    }

    /// The super-blocks of a tensor, unless the scales of one are not multiples of a unit.
    pub fn encode(self, rows: &Quantized) -> Option<Vec<u8>> {
        let (units, (unit_byte, code_bias)) = (rows.units()?, self.unit_byte_and_code_bias());
        let mut bytes = vec![0; units.len() * self.bytes()];
        let scales = rows.scales.par_chunks(rows.grid.groups_in_super_block() as usize);
        let blocks = bytes.par_chunks_mut(self.bytes()).zip(rows.codes.par_chunks(WEIGHTS)).zip(scales).zip(units);
        blocks.with_min_len(32).for_each(|(((block, codes), scales), unit)| {
            block[unit_byte..][..2].copy_from_slice(&f16::from_f32(unit).to_le_bytes());
            for (group, scale) in scales.iter().enumerate() {
                put(block, self.multiple(group), (scale / unit) as i8 + MULTIPLE_BIAS);
            }
            codes.iter().enumerate().for_each(|(i, code)| put(block, self.code(i), code + code_bias));
        });
        Some(bytes)
    }

    pub fn decode(self, grid: Grid, bytes: &[u8]) -> Quantized {
        let ((unit_byte, code_bias), groups) = (self.unit_byte_and_code_bias(), grid.groups_in_super_block() as usize);
        let count = bytes.len() / self.bytes();
        let (mut codes, mut scales) = (vec![0; count * WEIGHTS], vec![0.0; count * groups]);
        let blocks = codes.par_chunks_mut(WEIGHTS).zip(scales.par_chunks_mut(groups));
        blocks.zip(bytes.par_chunks(self.bytes())).with_min_len(32).for_each(|((codes, scales), block)| {
            let unit = f16::from_le_bytes([block[unit_byte], block[unit_byte + 1]]).to_f32();
            for (group, scale) in scales.iter_mut().enumerate() {
                *scale = unit * f32::from(get(block, self.multiple(group)) - MULTIPLE_BIAS);
            }
            codes.iter_mut().enumerate().for_each(|(i, code)| *code = get(block, self.code(i)) - code_bias);
        });
        Quantized { grid, codes, scales }
    }
}

#[inline(always)]
fn put(block: &mut [u8], [low, high]: Place, number: i8) {
    for (Field { byte, shift, bits }, part) in [(low, number as u8), (high, number as u8 >> low.bits)] {
        block[byte] |= (part & ((1 << bits) - 1)) << shift;
    }
}

#[inline(always)]
fn get(block: &[u8], [low, high]: Place) -> i8 {
    let part = |Field { byte, shift, bits }| block[byte] >> shift & ((1u8 << bits) - 1);
    (part(low) | part(high) << low.bits) as i8
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::WeightType;

    #[test]
    fn multiples_of_a_unit_come_back_and_other_scales_are_refused() {
        let mut rng = fastrand::Rng::with_seed(2);
        for (kind, weights) in [(SuperBlock::Iq4Xs, WeightType::Iq4), (SuperBlock::Q3K, WeightType::Int3)] {
            let grid = Grid::in_super_blocks(weights).unwrap();
            let [lowest, highest] = weights.levels().codes().map(|code| code as i8);
            let mut scales = Vec::new();
            for _ in 0..200 {
                let unit = f32::from(rng.u8(4..8)) * 2f32.powi(rng.i32(-24..9));
                // A common factor of the multiples hides the unit that they were made from.
                let factor = rng.i8(1..=7);
                let mut multiple = || factor * rng.i8(1..=31 / factor) * if rng.bool() { 1 } else { -1 };
                scales.extend((0..grid.groups_in_super_block()).map(|_| unit * f32::from(multiple())));
            }
            let codes = (0..200 * WEIGHTS).map(|_| rng.i8(lowest..=highest)).collect();
            let mut rows = Quantized { grid, codes, scales };
            assert!(kind.decode(grid, &kind.encode(&rows).unwrap()) == rows, "{kind:?}");
            rows.scales[..2].copy_from_slice(&[1.0, 1.0 / 32.0]);
            assert!(kind.encode(&rows).is_none());
        }
    }
}
