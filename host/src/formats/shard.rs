//! One safetensors file: mapping and checking it, and laying out a new one.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde_json::{Map, Value, json};

use super::{Tensor, cannot_write};
use crate::types::{Error, Result};

/// The size limit of a header, a config or an index. It allows some 200,000 tensors, far more than real models have.
pub const MOST_JSON_BYTES: u64 = 32 << 20;

pub struct Shard {
    /// The file name that this shard gets in a copy of the checkpoint.
    pub name: String,
    pub path: PathBuf,
    pub map: Mmap,
    pub metadata: BTreeMap<String, String>,
}

impl Shard {
    /// Maps a file and lists its tensors in the order of their bytes. `number` is the shard's index in its checkpoint.
    pub fn open(path: &Path, name: String, number: usize) -> Result<(Self, Vec<Tensor>)> {
        let map = map_file(path)?;
        let claimed = map.first_chunk().map_or(0, |&length| u64::from_le_bytes(length));
        if (MOST_JSON_BYTES + 1..map.len() as u64).contains(&claimed) {
            return Err(Error::Model(format!(
                "{} has a header of over 32 MiB; fetch it again, or save it in smaller shards",
                path.display()
            )));
        }
        let (length, header) = SafeTensors::read_metadata(&map).map_err(|error| explain(path, &map, &error))?;
        let (start, mut entries): (_, Vec<_>) = (size_of::<u64>() + length, header.tensors().into_iter().collect());
        entries.sort_by(|a, b| (a.1.data_offsets, &a.0).cmp(&(b.1.data_offsets, &b.0)));
        let mut tensors = Vec::new();
        for (name, info) in entries {
            // A tensor with one dimension of zero passes the crate's length check, however large the others are.
            if info.shape.iter().try_fold(1usize, |count, &side| count.checked_mul(side.max(1))).is_none() {
                return Err(Error::Model(format!(
                    "{} gives {name} an impossible shape; fetch it again",
                    path.display()
                )));
            }
            let shape = info.shape.iter().map(|&length| length as u64).collect();
            tensors.push(Tensor::plain(
                name,
                info.dtype,
                shape,
                number,
                start + info.data_offsets.0..start + info.data_offsets.1,
            ));
        }
        let metadata = header.metadata().iter().flatten().map(|(key, value)| (key.clone(), value.clone())).collect();
        Ok((Self { name, path: path.into(), map, metadata }, tensors))
    }
}

/// The name, the type and the shape of a tensor in a file.
pub type Part = (String, Dtype, Vec<u64>);

/// Writes a file, and gives the bytes of its tensors. `fill` passes each one's bytes in turn to its argument.
pub fn write_shard(
    path: &Path,
    metadata: &BTreeMap<String, String>,
    parts: &[Part],
    fill: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
) -> Result<u64> {
    let ((header, places), mut file) = (lay_out(metadata, parts), File::create(path).map_err(cannot_write(path))?);
    file.write_all(&header).map_err(cannot_write(path))?;
    let mut starts = places.iter().map(|place| place.start);
    fill(&mut |bytes| {
        let start = starts.next().ok_or_else(|| Error::Internal("a file got more tensors than it lists".into()))?;
        file.seek(SeekFrom::Start(start)).and_then(|_| file.write_all(bytes)).map_err(cannot_write(path))
    })?;
    Ok(places.iter().map(|place| place.end - place.start).sum())
}

/// Returns the header of a file with these tensors, and the byte range of each tensor in that file.
pub fn lay_out(metadata: &BTreeMap<String, String>, tensors: &[Part]) -> (Vec<u8>, Vec<Range<u64>>) {
    let (mut header, mut places, mut end) = (Map::new(), vec![0..0; tensors.len()], 0);
    header.extend((!metadata.is_empty()).then(|| ("__metadata__".into(), json!(metadata))));
    let mut order: Vec<_> = tensors.iter().zip(&mut places).collect();
    // The widest types come first, so that every tensor is aligned.
    order.sort_by_key(|((_, dtype, _), _)| std::cmp::Reverse(dtype.bitsize()));
    for ((name, dtype, shape), place) in order {
        *place = end..end + shape.iter().product::<u64>() * dtype.bitsize() as u64 / 8;
        end = place.end;
        header.insert(name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": [place.start, end]}));
    }
    let mut header = Value::Object(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    let start = 8 + header.len() as u64;
    (
        [&(start - 8).to_le_bytes(), &header[..]].concat(),
        places.into_iter().map(|place| start + place.start..start + place.end).collect(),
    )
}

pub fn map_file(path: &Path) -> Result<Mmap> {
    let fail = |cause: &dyn std::fmt::Display| {
        Error::Model(format!("cannot read {}: {cause}; is the model whole?", path.display()))
    };
    if !path.metadata().map_err(|error| fail(&error))?.is_file() {
        return Err(fail(&"it is not a file"));
    }
    // SAFETY: nothing here writes to an input. That no other program does is a documented limit.
    File::open(path).and_then(|file| unsafe { Mmap::map(&file) }).map_err(|error| fail(&error))
}

pub const PICKLE_REMEDY: &str = "load it in transformers and call save_pretrained, which writes safetensors";

fn explain(path: &Path, bytes: &[u8], error: &SafeTensorError) -> Error {
    use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
    let why = match error {
        _ if bytes.starts_with(b"version https://git-lfs") => "is a Git LFS pointer; run `git lfs pull`".into(),
        _ if bytes.starts_with(b"PK\x03\x04") => format!("is a pickle checkpoint; {PICKLE_REMEDY}"),
        _ if bytes.starts_with(b"GGUF") => {
            "is a GGUF file under another name; use the model's safetensors release".into()
        }
        HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer => {
            format!("is truncated or damaged: its {} bytes are not what its header says; fetch it again", bytes.len())
        }
        _ => format!("is not a valid safetensors file ({error}); fetch it again"),
    };
    Error::Model(format!("{} {why}", path.display()))
}
