//! What every writer of a copy of a checkpoint needs: its index, its side files, and its values in another type.

use std::borrow::Cow;
use std::path::Path;

use serde_json::{Map, Value};

use super::shard::Shard;
use super::side_files::copy_side_files;
use super::{CONFIG, Checkpoint, Quantized, Tensor, compressed_tensors, config, read_json, values};
use crate::types::{Error, Precision, Result};

/// Writes a copy of the source's shard index, if it has one, with the shards named by `file_name` and each tensor
/// listed under its `keys`.
pub(super) fn write_index(
    source: &Checkpoint,
    path: &Path,
    total_bytes: u64,
    file_name: impl Fn(&Shard) -> String,
    keys: impl Fn(&Tensor) -> Vec<String>,
) -> Result<()> {
    let Some(original) = &source.index else { return Ok(()) };
    let mut index: Map<String, Value> = read_json(original)?;
    if let Some(Value::Object(metadata)) = index.get_mut("metadata") {
        metadata.insert("total_size".into(), total_bytes.into());
    }
    if let Some(Value::Object(files)) = index.get_mut("weight_map") {
        for tensor in std::mem::take(files).keys().filter_map(|name| source.owner(name)) {
            files.extend(keys(tensor).into_iter().map(|key| (key, file_name(&source.shards[tensor.shard]).into())));
        }
    }
    config::write(path, index)
}

/// Copies the files beside the weights. The config gets the copy's type, and any `quantization` of compressed-tensors.
pub(super) fn write_side_files(
    source: &Checkpoint,
    folder: &Path,
    precision: Option<Precision>,
    quantization: Option<Value>,
) -> Result<()> {
    copy_side_files(&source.folder, folder)?;
    let Some(original) = &source.config else { return Ok(()) };
    let mut config = original.clone();
    // Serving stacks refuse a model that has this key.
    config.shift_remove("sparsity_config");
    config.extend(quantization.map(|scheme| (compressed_tensors::KEY.into(), scheme)));
    let tensors = source.tensors();
    // A `.tbm` is usually wider than the config that came with it says.
    let stored = tensors.iter().find_map(Tensor::precision).filter(|_| source.is_tensorbit());
    for key in ["dtype", "torch_dtype"] {
        if let Some((value, precision)) = config.get_mut(key).zip(precision.or(stored)) {
            *value = precision.to_string().replace('f', "float").into();
        }
    }
    let path = folder.join(CONFIG);
    if config::read(&path).is_ok_and(|copied| copied == config) { Ok(()) } else { config::write(&path, config) }
}

/// Converts a tensor's bytes to `precision`, and fails if a value overflows it.
pub(super) fn convert<'b>(tensor: &Tensor, bytes: &'b [u8], precision: Option<Precision>) -> Result<Cow<'b, [u8]>> {
    let Some((from, to)) = tensor.precision().zip(precision) else { return Ok(bytes.into()) };
    let converted = values::convert(from, bytes, to);
    if from != to && values::first_non_finite(to.stored(), &converted) != values::first_non_finite(from.stored(), bytes)
    {
        return Err(Error::Numerical(format!(
            "{} has a value that is too large for {to}; choose a wider --dtype",
            tensor.name
        )));
    }
    Ok(converted)
}

/// A tensor's values in `precision` and in the order of its shape, as a plain safetensors file holds them.
pub(super) fn plain_bytes<'a>(
    source: &'a Checkpoint,
    tensor: &Tensor,
    precision: Option<Precision>,
) -> Result<Cow<'a, [u8]>> {
    let rows = source.bytes(tensor);
    let rows = if let Cow::Owned(converted) = convert(tensor, &rows, precision)? { converted.into() } else { rows };
    let copy = Tensor { stored: tensor.stored_as(precision), ..tensor.clone() };
    Ok(if tensor.is_transposed { copy.turned(&rows, false).into() } else { rows })
}

/// A tensor's scales in the type that a format stores them in. Ours are exact in every type; another tool's may not be.
pub(super) fn exact_scales(tensor: &Tensor, quantized: &Quantized, precision: Precision) -> Result<Vec<u8>> {
    quantized.scales_as(precision).ok_or_else(|| {
        Error::Model(format!(
            "this format stores scales in {precision}, which would round those of {}; expand the model with \
             --format hf --dtype bf16, or quantize its original",
            tensor.name
        ))
    })
}
