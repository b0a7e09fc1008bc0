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
    /// What becomes of the token table and the LM head.
    pub embeddings: Embeddings,
    /// Whether no scale is negative.
    pub positive_scales: bool,
    /// How the weights are rounded: `gptq` or `rtn`.
    pub method: Method,
}

impl fmt::Display for Quantization {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.group_size {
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
}

impl Grid {
    /// The group sizes that a job can ask for.
    pub const GROUP_SIZES: [u64; 3] = [32, 64, 128];
    /// That of int8 embeddings, which is GGUF's Q8_0.
    pub const EMBEDDINGS: Self = Self { weights: WeightType::Int8, group_size: 32 };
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
