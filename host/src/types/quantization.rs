//! How weights are quantized.

use std::fmt;

use serde::{Deserialize, Serialize};
use tb_kernels::Levels;

use super::{Embeddings, Method, WeightType};

/// How a job quantizes, with every default resolved.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Quantization {
    /// The type of the blocks' linear layers.
    pub weights: WeightType,
    /// The inputs that share a scale. fp8 has none, because it has one scale for each row.
    pub group_size: Option<u64>,
    /// Whether the layers whose width 256 divides are GGUF's IQ4_XS or Q3_K, which have groups of their own.
    pub super_blocks: bool,
    /// What becomes of the token table and the LM head.
    pub embeddings: Embeddings,
    /// Whether no scale is negative.
    pub positive_scales: bool,
    /// How the weights are rounded: `gptq` or `rtn`.
    pub method: Method,
    /// The bytes of `--size`. The layers then have different types, and `weights` is the commonest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
}

impl fmt::Display for Quantization {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.group_size {
            _ if self.size.is_some() => write!(formatter, "a mix of types, mostly {}", self.weights),
            _ if self.super_blocks => write!(formatter, "{} in super-blocks where they fit", self.weights),
            Some(size) => write!(formatter, "{} in groups of {size}", self.weights),
            None => write!(formatter, "{} with a scale for each row", self.weights),
        }
    }
}

/// The values that the weights of one tensor can take: a level of its type, times the scale of their group.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grid {
    /// The type of the weights.
    pub weights: WeightType,
    /// The inputs that share a scale. It divides the tensor's width.
    pub group_size: u64,
    /// Whether the scales of each [`Self::SUPER_BLOCK`] inputs are small multiples of one unit.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub super_blocks: bool,
}

impl Grid {
    /// The group sizes that a job can ask for.
    pub const GROUP_SIZES: [u64; 3] = [32, 64, 128];
    /// The group size of a job that names none, if it divides every layer.
    pub const USUAL_GROUP_SIZE: u64 = 64;
    /// That of int8 embeddings, which is GGUF's Q8_0.
    pub const EMBEDDINGS: Self = Self::new(WeightType::Int8, 32);
    /// The inputs of a super-block.
    pub const SUPER_BLOCK: u64 = 256;

    /// The grid on which every group has a free scale.
    pub const fn new(weights: WeightType, group_size: u64) -> Self {
        Self { weights, group_size, super_blocks: false }
    }

    /// The grid of a layer of so many inputs, in a job that names no group size and does not write GGUF.
    pub fn usual(weights: WeightType, width: u64) -> Self {
        let group_size = match weights {
            WeightType::Fp8 => width,
            WeightType::Iq4 => Self::GROUP_SIZES[0],
            _ => Self::USUAL_GROUP_SIZE,
        };
        Self::new(weights, group_size)
    }

    /// That of GGUF's IQ4_XS for iq4, and of its Q3_K for int3.
    pub fn in_super_blocks(weights: WeightType) -> Option<Self> {
        let group_size = match weights {
            WeightType::Iq4 => 32,
            WeightType::Int3 => 16,
            _ => return None,
        };
        Some(Self { weights, group_size, super_blocks: true })
    }

    /// It is 0 without super-blocks.
    pub fn groups_in_super_block(self) -> u64 {
        if self.super_blocks { Self::SUPER_BLOCK / self.group_size } else { 0 }
    }

    /// Whether a tensor with so many inputs can be on it.
    pub fn fits(self, width: u64) -> bool {
        match self.super_blocks {
            true => Self::in_super_blocks(self.weights) == Some(self) && width.is_multiple_of(Self::SUPER_BLOCK),
            false => width.is_multiple_of(self.group_size),
        }
    }
}

impl WeightType {
    pub(crate) fn levels(self) -> Levels {
        match self {
            Self::Int4 => Levels::Int4,
            Self::Iq4 => Levels::Iq4,
            Self::Int3 => Levels::Int3,
            Self::Int8 => Levels::Int8,
            Self::Fp8 => Levels::Fp8,
        }
    }

    /// The bits of one code.
    pub(crate) fn bits(self) -> usize {
        match self {
            Self::Int3 => 3,
            Self::Int4 | Self::Iq4 => 4,
            Self::Int8 | Self::Fp8 => 8,
        }
    }
}
