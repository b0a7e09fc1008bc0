//! Writes a checkpoint as a GGUF file.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;

use flate2::Compression;
use flate2::read::GzEncoder;

use super::blocks::GgmlType;
use super::container::{ALIGNMENT, Entry, Record, header};
use super::placement::{Placed, Placement, ordered_rows};
use super::{FILE_PREFIX, TENSORS_KEY, VERSION, VERSION_KEY};
use crate::formats::copy::convert;
use crate::formats::{Checkpoint, SIDE_FILES, Tensor, cannot_write, values};
use crate::types::{Error, Grid, Precision, Result};

/// Side files that hold again what tokenizer.json does.
const SECOND_VOCABULARIES: [&str; 4] = ["vocab.json", "merges.txt", "tokenizer.model", "tekken.json"];

/// A model in llama.cpp's terms.
pub struct Description {
    /// The architecture, its sizes and the vocabulary.
    pub metadata: Vec<(String, Entry)>,
    /// The tensors that go into the file.
    pub placements: Vec<Placement>,
    /// Vectors that the checkpoint does not have, by their names.
    pub computed: Vec<(String, Vec<f32>)>,
}

/// A tensor of the file, while the checkpoint's tensors are being added to it.
struct Target {
    record: Record,
    kind: GgmlType,
    count: u64,
}

/// All of a file but its tensors' bytes.
struct Outline<'a> {
    tensors: Vec<(&'a Tensor, Placed, GgmlType)>,
    records: Vec<Record>,
    header: Vec<u8>,
    data_bytes: u64,
}

fn outline<'a>(
    source: &'a Checkpoint,
    description: &Description,
    precision: Option<Precision>,
    grid_of: impl Fn(&Tensor) -> Option<Grid>,
) -> Result<Outline<'a>> {
    let mut tensors = Vec::new();
    for placement in &description.placements {
        let tensor = source.require(&placement.name)?;
        let dtype = precision.or(tensor.precision()).unwrap_or(Precision::F32);
        let (placement, shape) = (placement.clone(), tensor.shape.clone());
        let placed = Placed { placement, shape, dtype, transposed: tensor.is_transposed, grid: grid_of(tensor) };
        let kind = placed.kind().ok_or_else(|| {
            Error::Model(format!("GGUF has no type that holds {}; choose --format packed", tensor.name))
        })?;
        if !placed.placement.has_whole_heads(kind, tensor.width()) {
            return Err(Error::Model(format!(
                "llama.cpp wants the heads of {} in another order, which would cut its blocks of {} weights; choose \
                 --format packed",
                tensor.name,
                kind.block()
            )));
        }
        tensors.push((tensor, placed, kind));
    }
    let (records, data_bytes) = lay_out(&tensors, &description.computed)?;
    let mut metadata = description.metadata.clone();
    let layers = tensors.iter().filter(|(tensor, ..)| tensor.is_block_linear()).map(|&(.., kind)| kind);
    let usual = layers.min_by_key(|kind| kind.bytes(Grid::SUPER_BLOCK)).map_or(0, |kind| kind.numbers()[1]);
    let placed = serde_json::json!(Vec::from_iter(tensors.iter().map(|(_, placed, _)| placed)));
    metadata.extend([
        ("general.file_type".into(), Entry::Count(usual)),
        ("general.quantization_version".into(), Entry::Count(2)),
        (VERSION_KEY.into(), Entry::Count(VERSION)),
        (TENSORS_KEY.into(), Entry::Bytes(gzip(placed.to_string().as_bytes())?)),
    ]);
    for name in SIDE_FILES.into_iter().filter(|name| !SECOND_VOCABULARIES.contains(name)) {
        if let Some(bytes) = side_file(source, name)? {
            metadata.push((format!("{FILE_PREFIX}{name}"), Entry::Bytes(gzip(&bytes)?)));
        }
    }
    Ok(Outline { header: header(&metadata, &records), tensors, records, data_bytes })
}

/// The size that the file would have with its tensors on these grids.
pub fn file_bytes(
    source: &Checkpoint,
    description: &Description,
    precision: Option<Precision>,
    grid_of: impl Fn(&Tensor) -> Option<Grid>,
) -> Result<u64> {
    outline(source, description, precision, grid_of).map(|own| own.header.len() as u64 + own.data_bytes)
}

/// The bytes of one tensor on a grid, if GGUF has a type for that.
pub fn tensor_bytes(tensor: &Tensor, grid: Grid) -> Option<u64> {
    GgmlType::of(Some(grid), Precision::F32).map(|kind| kind.bytes(tensor.count()))
}

/// Writes the file. Floats that need not be f32 keep their types, unless a precision is given.
pub fn write(source: &Checkpoint, description: &Description, precision: Option<Precision>, path: &Path) -> Result<()> {
    let Outline { tensors, records, header, data_bytes } = outline(source, description, precision, Tensor::grid)?;
    let mut file = File::create(path).map_err(cannot_write(path))?;
    file.write_all(&header)
        .and_then(|()| file.set_len(header.len() as u64 + data_bytes))
        .map_err(cannot_write(path))?;
    let mut ends: HashMap<_, _> = records.iter().map(|own| (&own.name, header.len() as u64 + own.offset)).collect();
    let mut append = |target, bytes: &[u8]| {
        let end = ends.entry(target).or_default();
        file.seek(SeekFrom::Start(*end)).and_then(|_| file.write_all(bytes)).map_err(cannot_write(path))?;
        *end += bytes.len() as u64;
        Ok(())
    };
    for (tensor, placed, kind) in &tensors {
        let (bytes, targets) = (encode(source, tensor, placed, *kind)?, &placed.placement.targets);
        targets
            .iter()
            .zip(bytes.chunks(bytes.len() / targets.len()))
            .try_for_each(|(name, part)| append(name, part))?;
    }
    description.computed.iter().try_for_each(|(name, numbers)| append(name, bytemuck::cast_slice(numbers)))
}

/// The record of each of the file's tensors, and the bytes of them all.
fn lay_out(tensors: &[(&Tensor, Placed, GgmlType)], computed: &[(String, Vec<f32>)]) -> Result<(Vec<Record>, u64)> {
    let target = |name: &String, kind: GgmlType, count, dimensions| Target {
        record: Record { name: name.clone(), dimensions, kind: kind.numbers()[0], offset: 0 },
        kind,
        count,
    };
    let (mut targets, mut numbers) = (Vec::new(), HashMap::new());
    for (tensor, Placed { placement, .. }, kind) in tensors {
        for name in &placement.targets {
            let number = *numbers.entry(name).or_insert(targets.len());
            targets.extend((number == targets.len()).then(|| target(name, *kind, 0, Vec::new())));
            let own = &mut targets[number];
            if own.kind != *kind {
                let why = "has another type than the experts that GGUF stacks it with";
                return Err(Error::Model(format!("{} {why}; choose --format packed", tensor.name)));
            }
            own.count += tensor.count() / placement.targets.len() as u64;
            let rows = (tensor.shape.len() > 1).then(|| own.count / tensor.width() / placement.experts.unwrap_or(1));
            own.record.dimensions = [Some(tensor.width()), rows, placement.experts].into_iter().flatten().collect();
        }
    }
    for (name, numbers) in computed {
        let count = numbers.len() as u64;
        targets.push(target(name, GgmlType::Float(Precision::F32), count, vec![count]));
    }
    let mut end = 0;
    let place = |Target { record, kind, count }| {
        let next = (end + kind.bytes(count)).next_multiple_of(ALIGNMENT);
        Record { offset: std::mem::replace(&mut end, next), ..record }
    };
    Ok((targets.into_iter().map(place).collect(), end))
}

/// A tensor's rows, in the type and the order that the file has them in.
fn encode(source: &Checkpoint, tensor: &Tensor, placed: &Placed, kind: GgmlType) -> Result<Vec<u8>> {
    let bytes = match source.quantized(tensor) {
        Some(rows) => kind.encode(tensor, &rows)?,
        None => {
            let mut bytes = convert(tensor, &source.bytes(tensor), Some(placed.dtype))?.into_owned();
            if placed.placement.needs_f32 {
                let mut numbers: Vec<f32> = values::decode(placed.dtype, &bytes);
                numbers.iter_mut().for_each(|own| *own = placed.placement.restate(*own, false));
                bytes = values::encode(Precision::F32, &numbers);
            }
            bytes
        }
    };
    Ok(placed.placement.reorder(&bytes, ordered_rows(&tensor.shape, tensor.width()), false))
}

/// The config is the one that was read, which no longer describes another format's way to store quantized layers.
fn side_file(source: &Checkpoint, name: &str) -> Result<Option<Vec<u8>>> {
    let path = source.folder.join(name);
    if name == crate::formats::CONFIG {
        return Ok(source.config.clone().map(|config| crate::formats::config::to_text(&config.into(), true).into()));
    }
    let read =
        || std::fs::read(&path).map_err(|error| Error::Model(format!("cannot read {}: {error}", path.display())));
    path.is_file().then(read).transpose()
}

fn gzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut packed = Vec::new();
    let outcome = GzEncoder::new(bytes, Compression::best()).read_to_end(&mut packed);
    outcome.map(|_| packed).map_err(|error| Error::Internal(error.to_string()))
}
