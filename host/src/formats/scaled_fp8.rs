//! Checkpoints that were published in fp8, with a scale for each tensor, row or block. Their layers read as floats, so
//! that they are pruned and quantized like any other.

use std::ops::Range;

use half::f16;
use rayon::prelude::*;
use safetensors::Dtype;
use serde_json::Value;

use super::compressed_tensors::{KEY, has_only_weights_in_fp8};
use super::shard::Shard;
use super::tensor::Encoding;
use super::{Checkpoint, Tensor, values};
use crate::types::Precision;

/// What follows a weight's name in that of its scales. Despite its name, the first multiplies as the second does.
const SCALE_ENDINGS: [&str; 2] = ["_scale_inv", "_scale"];
/// Scales by which other runtimes round activations and the KV cache. Ours stay in bf16.
const UNUSED_ENDINGS: [&str; 7] =
    ["activation_scale", ".input_scale", ".input_scale_ub", ".q_scale", ".k_scale", ".v_scale", ".kv_scale"];

/// Where the scales of an fp8 tensor are.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Fp8Scales {
    pub range: Range<usize>,
    shard: usize,
    precision: Precision,
    /// The rows and the columns that share one. The last blocks of a matrix may be smaller.
    block: [u64; 2],
}

/// A checkpoint's tensors with each fp8 layer joined to its scales, if its config tells of such and all layers fit that.
pub(super) fn read(source: &Checkpoint) -> Option<Vec<Tensor>> {
    let config = source.config.as_ref()?.get(KEY)?;
    let is_plain_fp8 = ["fp8", "fbgemm_fp8"].iter().any(|own| config["quant_method"] == *own);
    if !is_plain_fp8 && !has_only_weights_in_fp8(config) {
        return None;
    }
    let is_fp8 = |tensor: &Tensor| tensor.stored == Dtype::F8_E4M3;
    let is_scale = |tensor: &Tensor| {
        let mut owners = SCALE_ENDINGS.iter().filter_map(|end| source.get(tensor.name.strip_suffix(end)?));
        owners.any(is_fp8) || UNUSED_ENDINGS.iter().any(|end| tensor.name.ends_with(end))
    };
    let kept = || source.tensors().iter().filter(|tensor| !is_scale(tensor));
    // The largest float is the token table, which has the type of the model's 16-bit original.
    let table = kept().filter(|tensor| tensor.dtype().is_some()).max_by_key(|tensor| tensor.count());
    let (stored, blocks) = (table.map_or(Dtype::BF16, |table| table.stored), declared_blocks(config));
    let join = |tensor: &Tensor| {
        let scales = SCALE_ENDINGS.iter().find_map(|end| source.get(&format!("{}{end}", tensor.name)))?;
        let (range, shard, block) = (scales.range.clone(), scales.shard, block_of(tensor, scales, &blocks)?);
        let encoding = Encoding::ScaledFp8(Fp8Scales { range, shard, precision: scales.precision()?, block });
        Some(Tensor { stored, encoding, ..tensor.clone() })
    };
    kept().find(|tensor| is_fp8(tensor))?;
    kept().map(|tensor| if is_fp8(tensor) { join(tensor) } else { Some(tensor.clone()) }).collect()
}

fn declared_blocks(config: &Value) -> Vec<[u64; 2]> {
    let groups = config["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
    let named = groups.map(|group| &group["weights"]["block_structure"]).chain([&config["weight_block_size"]]);
    let block = |sides: &Value| Some([sides[0].as_u64()?, sides[1].as_u64()?]).filter(|sides| !sides.contains(&0));
    named.filter_map(block).collect()
}

/// The block that explains the shape of a tensor's scales: a declared one, a row, or a whole matrix.
fn block_of(tensor: &Tensor, scales: &Tensor, declared: &[[u64; 2]]) -> Option<[u64; 2]> {
    let (stack, &[rows, cols]) = tensor.shape.split_last_chunk().filter(|_| tensor.count() > 0)?;
    let without_ones = |shape: &[u64]| Vec::from_iter(shape.iter().copied().filter(|&side| side != 1));
    declared.iter().copied().chain([[1, cols], [rows, cols]]).find(|&[height, width]| {
        without_ones(&[stack, &[rows.div_ceil(height), cols.div_ceil(width)]].concat()) == without_ones(&scales.shape)
    })
}

fn from_e4m3(byte: u8) -> f32 {
    // With its fields in an f16's places, only the exponent's bias differs, by 8.
    let bits = u16::from(byte & 0x80) << 8 | u16::from(byte & 0x7f) << 7;
    if byte & 0x7f == 0x7f { f32::NAN } else { 256.0 * f16::from_bits(bits).to_f32() }
}

impl Fp8Scales {
    /// Some rows of a tensor, counted in the order of its shape, in the type that it reads as.
    pub fn expand(&self, shards: &[Shard], tensor: &Tensor, rows: Range<u64>) -> Vec<u8> {
        let [matrix_rows, cols] = tensor.shape.last_chunk().map_or([1; 2], |sides| sides.map(|side| side as usize));
        let ([height, width], precision) =
            (self.block.map(|side| side as usize), tensor.precision().unwrap_or(Precision::F32));
        let (codes, scales) =
            (&shards[tensor.shard].map[tensor.range.clone()], &shards[self.shard].map[self.range.clone()]);
        let (levels, scale_bytes): ([f32; 256], _) =
            (std::array::from_fn(|byte| from_e4m3(byte as u8)), cols.div_ceil(width) * self.precision.bytes());
        let mut bytes = vec![0; (rows.end - rows.start) as usize * cols * precision.bytes()];
        bytes.par_chunks_mut(cols * precision.bytes()).zip(rows.start as usize..rows.end as usize).for_each(
            |(out, row)| {
                let band = row / matrix_rows * matrix_rows.div_ceil(height) + row % matrix_rows / height;
                let scales: Vec<f32> = values::decode(self.precision, &scales[band * scale_bytes..][..scale_bytes]);
                let mut weights = Vec::with_capacity(cols);
                for (codes, scale) in codes[row * cols..][..cols].chunks(width).zip(scales) {
                    weights.extend(codes.iter().map(|&code| levels[usize::from(code)] * scale));
                }
                out.copy_from_slice(&values::encode(precision, &weights));
            },
        );
        bytes
    }
}
