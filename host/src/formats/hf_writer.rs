//! Writes a Hugging Face folder with the tensors and shards of its source, a tensor at a time and in any order.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::shard::{Shard, lay_out};
use super::side_files::copy_side_files;
use super::write_behind::{Task, WriteBehind};
use super::{CONFIG, Checkpoint, INDEX, Tensor, cannot_write, config, read_json, values};
use crate::types::{Error, Precision, Result};

/// A copy of a checkpoint that is being written.
pub struct HfWriter<'a> {
    source: &'a Checkpoint,
    precision: Option<Precision>,
    shards: WriteBehind,
    /// Where each tensor that is still to be written goes in its shard.
    missing: HashMap<&'a str, Range<u64>>,
}

impl<'a> HfWriter<'a> {
    /// Starts the copy in an existing folder, or resumes one that was started there. Floats keep their types unless a
    /// precision is given.
    pub fn create(source: &'a Checkpoint, folder: &Path, precision: Option<Precision>) -> Result<Self> {
        let (mut files, mut missing) = (Vec::new(), HashMap::new());
        for (number, shard) in source.shards.iter().enumerate() {
            let tensors: Vec<&Tensor> = source.tensors().iter().filter(|tensor| tensor.shard == number).collect();
            let parts: Vec<_> = tensors
                .iter()
                .map(|tensor| (tensor.name.clone(), tensor.stored_as(precision), tensor.shape.clone()))
                .collect();
            let ((header, places), path) = (lay_out(&shard.metadata, &parts), folder.join(&shard.name));
            let mut file =
                File::options().write(true).create(true).truncate(false).open(&path).map_err(cannot_write(&path))?;
            file.set_len(places.iter().map(|place| place.end).fold(header.len() as u64, u64::max))
                .map_err(cannot_write(&path))?;
            file.write_all(&header).map_err(cannot_write(&path))?;
            files.push((path, file));
            missing.extend(tensors.into_iter().map(|tensor| tensor.name.as_str()).zip(places));
        }
        let total_bytes = missing.values().map(|place| place.end - place.start).sum();
        write_index(source, &folder.join(INDEX), total_bytes, |shard| shard.name.clone())?;
        write_side_files(source, folder, precision)?;
        Ok(Self { source, precision, shards: WriteBehind::new(files), missing })
    }

    /// Gives a tensor of the source new rows, in the type that it has there: all of them, or those of its next expert.
    /// `fill` gets a buffer of any length.
    pub fn write(&mut self, tensor: &Tensor, fill: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<()> {
        let mut bytes = self.shards.buffer();
        fill(&mut bytes)?;
        if tensor.is_transposed {
            bytes = tensor.turned(&bytes, false);
        }
        if let Cow::Owned(converted) = convert(tensor, &bytes, self.precision)? {
            bytes = converted;
        }
        let place =
            self.missing.get_mut(tensor.name.as_str()).filter(|place| place.end - place.start >= bytes.len() as u64);
        let place = place
            .ok_or_else(|| Error::Internal(format!("no place is left for {} bytes of {tensor:?}", bytes.len())))?;
        let start = place.start;
        place.start += bytes.len() as u64;
        if place.is_empty() {
            self.skip(&tensor.name);
        }
        self.shards.push(Task::Write(tensor.shard, start, bytes))
    }

    /// Copies a tensor as it is, unless it has been written.
    pub fn keep(&mut self, tensor: &Tensor) -> Result<()> {
        if !self.missing.contains_key(tensor.name.as_str()) {
            return Ok(());
        }
        let unchanged = self.source.bytes(tensor);
        self.write(tensor, |bytes| {
            (*unchanged).clone_into(bytes);
            Ok(())
        })
    }

    /// Marks a tensor as already written, as when a job is resumed.
    pub fn skip(&mut self, name: &str) {
        self.missing.remove(name);
    }

    /// Writes a file, once all the tensors so far are on disk.
    pub fn mark(&mut self, path: PathBuf, contents: Vec<u8>) -> Result<()> {
        self.shards.push(Task::Mark((path, contents)))
    }

    /// Copies the other tensors. The copy can then be read, while it goes on to the disk.
    pub fn finish(mut self) -> Result<WriteBehind> {
        self.source.tensors().iter().try_for_each(|tensor| self.keep(tensor))?;
        self.shards.written().map(|()| self.shards)
    }
}

/// Writes a copy of the source's shard index, if it has one, with the shards named by `file_name`.
pub(super) fn write_index(
    source: &Checkpoint,
    path: &Path,
    total_bytes: u64,
    file_name: impl Fn(&Shard) -> String,
) -> Result<()> {
    let Some(original) = &source.index else { return Ok(()) };
    let mut index: Map<String, Value> = read_json(original)?;
    if let Some(Value::Object(metadata)) = index.get_mut("metadata") {
        metadata.insert("total_size".into(), total_bytes.into());
    }
    for (name, file) in index.get_mut("weight_map").and_then(Value::as_object_mut).into_iter().flatten() {
        *file = file_name(&source.shards[source.require(name)?.shard]).into();
    }
    config::write(path, index)
}

pub(super) fn write_side_files(source: &Checkpoint, folder: &Path, precision: Option<Precision>) -> Result<()> {
    copy_side_files(&source.folder, folder)?;
    let Some(original) = &source.config else { return Ok(()) };
    let mut config = original.clone();
    // Serving stacks refuse a model that has this key.
    config.shift_remove("sparsity_config");
    let tensors = source.tensors();
    // A `.tbm` is usually wider than the config that came with it says.
    let stored = tensors.iter().find_map(Tensor::precision).filter(|_| source.is_tensorbit());
    for key in ["dtype", "torch_dtype"] {
        if let Some((value, precision)) = config.get_mut(key).zip(precision.or(stored)) {
            *value = precision.to_string().replace('f', "float").into();
        }
    }
    let path = folder.join(CONFIG);
    if config == *original && path.exists() { Ok(()) } else { config::write(&path, config) }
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
