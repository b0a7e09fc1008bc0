//! ggml's types of tensors. A quantized one is super-blocks, or blocks of an f16 scale and the codes of 32 weights.

use half::f16;
use rayon::prelude::*;

use super::super_blocks::SuperBlock;
use crate::formats::copy::exact_scales;
use crate::formats::{Quantized, Tensor};
use crate::types::{Error, Grid, Precision, Result, WeightType};

const BLOCK: usize = 32;

/// The types that hold our grids with nothing rounded twice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GgmlType {
    Float(Precision),
    /// It holds int3 with free scales too, at 4 bits.
    Q4_0,
    Q8_0,
    Iq4Nl,
    Super(SuperBlock),
}

impl GgmlType {
    /// The type of a tensor with this grid, or else of floats, if ggml has one.
    pub fn of(grid: Option<Grid>, floats: Precision) -> Option<Self> {
        let Some(Grid { weights, group_size, super_blocks }) = grid else {
            return (floats != Precision::F64).then_some(Self::Float(floats));
        };
        match weights {
            WeightType::Iq4 if super_blocks => Some(Self::Super(SuperBlock::Iq4Xs)),
            WeightType::Int3 if super_blocks => Some(Self::Super(SuperBlock::Q3K)),
            _ if group_size == 0 || !group_size.is_multiple_of(BLOCK as u64) => None,
            WeightType::Int3 | WeightType::Int4 => Some(Self::Q4_0),
            WeightType::Int8 => Some(Self::Q8_0),
            WeightType::Iq4 => Some(Self::Iq4Nl),
            WeightType::Fp8 => None,
        }
    }

    /// Its number in a tensor's record, and that of a file whose layers have it.
    pub fn numbers(self) -> [u32; 2] {
        match self {
            Self::Float(Precision::F16) => [1, 1],
            Self::Float(Precision::Bf16) => [30, 32],
            Self::Float(_) => [0, 0],
            Self::Q4_0 => [2, 2],
            Self::Q8_0 => [8, 7],
            Self::Iq4Nl => [20, 25],
            Self::Super(SuperBlock::Iq4Xs) => [23, 30],
            Self::Super(SuperBlock::Q3K) => [11, 11],
        }
    }

    /// The weights in one of its blocks.
    pub fn block(self) -> u64 {
        match self {
            Self::Float(_) => 1,
            Self::Super(_) => Grid::SUPER_BLOCK,
            _ => BLOCK as u64,
        }
    }

    /// The bytes of so many weights, which are whole blocks.
    pub fn bytes(self, count: u64) -> u64 {
        match self {
            Self::Float(precision) => count * precision.bytes() as u64,
            Self::Q4_0 | Self::Iq4Nl => count / 32 * 18,
            Self::Q8_0 => count / 32 * 34,
            Self::Super(layout) => count / Grid::SUPER_BLOCK * layout.bytes() as u64,
        }
    }

    /// The blocks of a quantized tensor. A longer group repeats its scale.
    pub fn encode(self, tensor: &Tensor, rows: &Quantized) -> Result<Vec<u8>> {
        if let Self::Super(layout) = self {
            let why = "is damaged: its scales do not fit its super-blocks; quantize its original again";
            return layout.encode(rows).ok_or_else(|| Error::Model(format!("{} {why}", tensor.name)));
        }
        let scales = exact_scales(tensor, rows, Precision::F16)?;
        let (mut bytes, repeats) = (vec![0; self.bytes(rows.codes.len() as u64) as usize], rows.grid.group_size / 32);
        let blocks = bytes.par_chunks_mut(self.bytes(32) as usize).zip(rows.codes.par_chunks(BLOCK)).enumerate();
        blocks.with_min_len(256).for_each(|(index, (block, codes))| {
            block[..2].copy_from_slice(&scales[index / repeats as usize * 2..][..2]);
            for (at, byte) in block[2..].iter_mut().enumerate() {
                let nibble = |at: usize| (codes[at] + 8) as u8;
                *byte = if self == Self::Q8_0 { codes[at] as u8 } else { nibble(at) | nibble(at + BLOCK / 2) << 4 };
            }
        });
        Ok(bytes)
    }

    /// The codes and scales of some blocks.
    pub fn decode(self, grid: Grid, bytes: &[u8]) -> Quantized {
        if let Self::Super(layout) = self {
            return layout.decode(grid, bytes);
        }
        let size = self.bytes(32) as usize;
        let mut codes = vec![0; bytes.len() / size * BLOCK];
        codes.par_chunks_mut(BLOCK).zip(bytes.par_chunks(size)).with_min_len(256).for_each(|(codes, block)| {
            for (at, code) in codes.iter_mut().enumerate() {
                let nibble = || (block[2 + at % 16] >> (at / 16 * 4) & 15) as i8 - 8;
                *code = if self == Self::Q8_0 { block[2 + at] as i8 } else { nibble() };
            }
        });
        Quantized { grid, codes, scales: self.scales(grid, bytes) }
    }

    /// The scales of some blocks. A group takes the scale of its first block.
    pub fn scales(self, grid: Grid, bytes: &[u8]) -> Vec<f32> {
        if let Self::Super(layout) = self {
            return layout.decode(grid, bytes).scales;
        }
        let groups = bytes.chunks(self.bytes(grid.group_size) as usize);
        groups.map(|group| f16::from_le_bytes([group[0], group[1]]).to_f32()).collect()
    }
}
