//! One stored tensor, and the order of its values.

use std::ops::Range;

use rayon::prelude::*;
use safetensors::Dtype;

use super::gguf::GgufParts;
use super::quantized::QuantizedParts;
use super::scaled_fp8::Fp8Scales;
use crate::types::{DType, Grid, Pattern, Precision};

/// The endings of the names under which a block's experts are stacked: their gate and up layers, and their down layers.
pub const EXPERT_STACKS: [[&str; 2]; 2] =
    [["experts.gate_up_proj", "experts.down_proj"], ["input_linear.weight", "output_linear.weight"]];

/// One stored tensor.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// Its name.
    pub name: String,
    /// Its element type as stored, or for a quantized tensor the type that it is expanded to.
    pub stored: Dtype,
    /// Its dimensions.
    pub shape: Vec<u64>,
    /// The pattern that its file claims for it.
    pub pattern: Option<Pattern>,
    /// Whether its last two dimensions are inputs by outputs, as in GPT-2. Its values are handed over turned back.
    pub is_transposed: bool,
    pub(super) encoding: Encoding,
    pub(super) shard: usize,
    pub(super) range: Range<usize>,
    /// The mask of that pattern, if it is stored.
    pub(super) mask: Option<Range<usize>>,
}

/// How a tensor's values lie in its file.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Encoding {
    /// In the order of its shape.
    Plain,
    /// In rows along its inputs, whatever its shape.
    Rows,
    /// Only the kept values of each row. Their indices are in this range of the file.
    Packed(Range<usize>),
    /// As a bit stream of codes, in rows along its inputs.
    Quantized(QuantizedParts),
    /// As rows of one or more of a GGUF file's tensors.
    Gguf(GgufParts),
    /// As fp8 numbers in the order of its shape. It has no grid, since it is only ever read as floats.
    ScaledFp8(Fp8Scales),
}

/// A tensor's bytes in the form that its file holds them in. Values have the tensor's [stored](Tensor::stored) type.
pub enum StoredWeight<'a> {
    /// Every value, in rows along the inputs.
    Dense(&'a [u8]),
    /// Every value, in rows along the outputs.
    Transposed(&'a [u8]),
    /// The kept values of an N:M layer.
    Sparse(SparseWeight<'a>),
    /// A form that no kernel reads, so that it must be expanded.
    Encoded,
}

/// An N:M layer in the packed format.
pub struct SparseWeight<'a> {
    /// N and M.
    pub pattern: Pattern,
    /// The kept values of each row along the inputs, in order.
    pub values: &'a [u8],
    /// Each value's place in its group, in `ceil(log2 M)` bits. A row is filled up to a whole byte.
    pub indices: &'a [u8],
}

impl Tensor {
    pub(super) fn plain(name: String, stored: Dtype, shape: Vec<u64>, shard: usize, range: Range<usize>) -> Self {
        Self {
            name,
            stored,
            shape,
            pattern: None,
            is_transposed: false,
            encoding: Encoding::Plain,
            shard,
            range,
            mask: None,
        }
    }

    /// Its type, if devices compute with it.
    pub fn dtype(&self) -> Option<DType> {
        match self.stored {
            Dtype::F32 => Some(DType::F32),
            Dtype::F16 => Some(DType::F16),
            Dtype::BF16 => Some(DType::Bf16),
            _ => None,
        }
    }

    /// Its type, if it is a float that can be converted.
    pub fn precision(&self) -> Option<Precision> {
        [Precision::F32, Precision::F16, Precision::Bf16, Precision::F64]
            .into_iter()
            .find(|precision| precision.stored() == self.stored)
    }

    /// Its type in a copy whose floats get this precision, if one is given.
    pub(super) fn stored_as(&self, precision: Option<Precision>) -> Dtype {
        precision.filter(|_| self.precision().is_some()).map_or(self.stored, Precision::stored)
    }

    /// The number of its values.
    pub fn count(&self) -> u64 {
        self.shape.iter().product()
    }

    /// The length of its rows, along which groups run: the inputs of a layer.
    pub fn width(&self) -> u64 {
        self.shape.iter().rev().nth(self.is_transposed.into()).copied().unwrap_or(1)
    }

    /// Whether it holds one layer of every expert of a block.
    pub fn is_stack_of_experts(&self) -> bool {
        self.shape.len() == 3 && EXPERT_STACKS.as_flattened().iter().any(|end| self.name.ends_with(end))
    }

    /// Whether it holds the weights of linear layers, by its type and shape.
    pub fn is_weight_matrix(&self) -> bool {
        (self.shape.len() == 2 || self.is_stack_of_experts()) && self.count() > 0 && self.precision().is_some()
    }

    /// The number of the block that it is in, by the names that models give their lists of blocks.
    pub fn block_index(&self) -> Option<u64> {
        let words = || self.name.split('.');
        let is_list = |word| ["layers", "layer", "h", "blocks", "block"].contains(&word);
        words().zip(words().skip(1)).find_map(|(list, index)| index.parse().ok().filter(|_| is_list(list)))
    }

    /// Whether it is the weight of a linear layer in a numbered block of a language model. A router is not: it is
    /// tiny, and a small change in it sends tokens to other experts. Nor are the layers of a DeltaNet's gates, or those
    /// of Gemma 4's per-layer inputs.
    pub fn is_block_linear(&self) -> bool {
        let words: Vec<&str> = self.name.split('.').collect();
        let is_linear = match words[..] {
            _ if words.iter().any(|word| ["router", "gating", "gating_network"].contains(word)) => false,
            [.., "gate", "wg", "weight"] | [.., "in_proj_a" | "in_proj_b" | "in_proj_ba", "weight"] => false,
            [.., "per_layer_projection", "weight"] => false,
            [.., layer, "weight"] => {
                !layer.ends_with("gate") && !["norm", "embed", "attention_bias"].iter().any(|own| layer.contains(own))
            }
            _ => self.is_stack_of_experts(),
        };
        let is_in_tower =
            words.iter().any(|word| word.starts_with("vision_") || ["visual", "audio_tower"].contains(word));
        self.is_weight_matrix() && self.block_index().is_some() && is_linear && !is_in_tower
    }

    /// Whether it looks like a stack of experts in a layout that is not known, so that its inputs' axis is not either.
    pub fn is_unknown_stack(&self) -> bool {
        let names_experts = ["expert", "moe"].iter().any(|word| self.name.contains(word));
        self.shape.len() == 3 && names_experts && self.precision().is_some() && !self.is_stack_of_experts()
    }

    /// Its grid, if it is quantized.
    pub fn grid(&self) -> Option<Grid> {
        match &self.encoding {
            Encoding::Quantized(parts) => Some(parts.grid),
            Encoding::Gguf(parts) => parts.grid,
            _ => None,
        }
    }

    /// The number of its rows along the inputs.
    pub fn rows(&self) -> u64 {
        self.count() / self.width().max(1)
    }

    /// Its bytes in its file, with any indices and scales.
    pub fn stored_bytes(&self) -> u64 {
        let bytes = match &self.encoding {
            Encoding::Plain | Encoding::Rows => self.range.len(),
            Encoding::Packed(indices) => self.range.len() + indices.len(),
            Encoding::Quantized(parts) => {
                self.range.len() + parts.scales.len() + parts.indices.as_ref().map_or(0, Range::len)
            }
            Encoding::ScaledFp8(scales) => self.range.len() + scales.range.len(),
            Encoding::Gguf(parts) => parts.pieces.iter().map(Range::len).sum(),
        };
        bytes as u64
    }

    /// The values of a transposed tensor, from the order of its shape into rows or back.
    pub(super) fn turned(&self, bytes: &[u8], into_rows: bool) -> Vec<u8> {
        let [inputs, outputs] = self.shape.last_chunk().map_or([1; 2], |sides| sides.map(|side| side as usize));
        let (rows, cols) = if into_rows { (inputs, outputs) } else { (outputs, inputs) };
        transposed(bytes, rows, cols, self.stored.bitsize() / 8)
    }
}

/// Finds the layers that are stored with their inputs along the columns, by shapes that no other layout has.
pub(super) fn mark_transposed(tensors: &mut [Tensor]) {
    let shape_of =
        |end: &str| tensors.iter().find(|tensor| tensor.name.ends_with(end)).map_or(&[][..], |tensor| &tensor.shape);
    let is_gpt2 =
        matches!(shape_of("attn.c_attn.weight"), &[inputs, outputs] if inputs.checked_mul(3) == Some(outputs));
    let stacks = (shape_of("experts.gate_up_proj"), shape_of("experts.down_proj"));
    let stacks_turn = matches!(stacks, (&[_, _, both], &[_, inner, _]) if inner.checked_mul(2) == Some(both));
    for tensor in tensors.iter_mut() {
        let is_conv1d = tensor.shape.len() == 2
            && ["c_attn.weight", "c_proj.weight", "c_fc.weight"].iter().any(|end| tensor.name.ends_with(end));
        if tensor.precision().is_some() && ((is_gpt2 && is_conv1d) || (stacks_turn && tensor.is_stack_of_experts())) {
            tensor.is_transposed = true;
        }
    }
}

/// Transposes each of some matrices of so many rows and columns, whose elements have `size` bytes.
fn transposed(bytes: &[u8], rows: usize, cols: usize, size: usize) -> Vec<u8> {
    /// Columns that are read together, so that each cache line of the source is fetched once.
    const BAND: usize = 32;
    fn turn<const SIZE: usize>(source: &[u8], out: &mut [u8], rows: usize, cols: usize) {
        out.as_chunks_mut::<SIZE>().0.par_chunks_mut(BAND * rows).enumerate().for_each(|(band, out)| {
            for (row, values) in source.as_chunks().0.chunks(cols).enumerate() {
                out.chunks_mut(rows).zip(&values[band * BAND..]).for_each(|(line, &value)| line[row] = value);
            }
        });
    }
    let (mut turned, one) = (vec![0; bytes.len()], (rows * cols * size).max(1));
    let turn = if size == 2 {
        turn::<2>
    } else if size == 4 {
        turn::<4>
    } else {
        turn::<8>
    };
    bytes.chunks(one).zip(turned.chunks_mut(one)).for_each(|(source, out)| turn(source, out, rows, cols));
    turned
}
