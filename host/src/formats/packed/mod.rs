//! The packed format: safetensors in which an N:M layer is its kept values with the place of each in its group, and a
//! quantized layer is its codes and scales.

mod layout;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::layout::Layout;
use super::copy::{convert, exact_scales, plain_bytes, write_index, write_side_files};
use super::quantized::{BitStream, QuantizedParts};
use super::shard::{Part, Shard, write_shard};
use super::tensor::Encoding;
use super::{Checkpoint, Quantized, Tensor};
use crate::types::{Error, Grid, Pattern, Precision, Result};

/// Version 2 added quantized tensors. A file without any is still version 1, which earlier releases read.
const VERSION: u64 = 2;
/// In a file's metadata.
const KEY: &str = "tb_prune_packed";
/// Other tools must not take such a file for a model with some weights missing, so it has another name.
pub(super) const ENDINGS: [&str; 2] = [".safetensors", ".packed.safetensors"];
pub const INDEX: &str = "model.packed.safetensors.index.json";
const SCALE_TYPE: Precision = Precision::Bf16;

#[derive(Serialize, Deserialize)]
struct Description {
    version: u64,
    tensors: BTreeMap<String, Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    shape: Vec<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pattern: Option<Pattern>,
    transposed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    grid: Option<Grid>,
    /// The type that a quantized tensor is expanded to.
    #[serde(skip_serializing_if = "Option::is_none")]
    dtype: Option<Precision>,
}

/// How one tensor is stored. With neither a pattern nor a grid, it is as in a plain file.
#[derive(Clone, Copy)]
pub struct Packing<'a> {
    /// The tensor, in the checkpoint that it comes from.
    pub tensor: &'a Tensor,
    /// Its new type, if it gets one.
    pub precision: Option<Precision>,
    /// The pattern whose zeros are left out.
    pub pattern: Option<Pattern>,
    /// The grid of its codes.
    pub grid: Option<Grid>,
}

impl<'a> Packing<'a> {
    /// The smallest way to store a tensor that has this pattern.
    pub fn smallest(tensor: &'a Tensor, precision: Option<Precision>, pattern: Option<Pattern>) -> Self {
        Self::smallest_on(tensor.grid(), tensor, precision, pattern)
    }

    /// The same for a tensor that is yet to be put on its grid.
    pub fn smallest_on(
        grid: Option<Grid>,
        tensor: &'a Tensor,
        precision: Option<Precision>,
        pattern: Option<Pattern>,
    ) -> Self {
        let with = |pattern| Self { tensor, precision, pattern, grid };
        with(pattern.filter(|_| with(pattern).bytes() < with(None).bytes()))
    }

    /// The bytes of all its parts.
    pub fn bytes(&self) -> u64 {
        self.parts().iter().map(|(_, dtype, shape)| shape.iter().product::<u64>() * dtype.bitsize() as u64 / 8).sum()
    }

    fn copy(&self) -> Tensor {
        Tensor { stored: self.tensor.stored_as(self.precision), ..self.tensor.clone() }
    }

    /// Its tensors in the file: its values or its codes and scales, and then any indices.
    pub(super) fn parts(&self) -> Vec<Part> {
        let copy = self.copy();
        let (rows, width) = (copy.rows(), copy.width());
        let kept = self.pattern.map_or(width, |pattern| pattern.kept_of(width));
        let part = |end: &str, dtype, cols| (format!("{}.{end}", copy.name), dtype, vec![rows, cols]);
        let mut parts = match (self.grid, self.pattern) {
            (Some(Grid { weights, group_size, .. }), _) => vec![
                part("codes", Dtype::U8, BitStream::new(weights, kept as usize, 1).row_bytes as u64),
                part("scales", SCALE_TYPE.stored(), width / group_size),
            ],
            (None, Some(_)) => vec![part("values", copy.stored, kept)],
            (None, None) => vec![(copy.name.clone(), copy.stored, copy.shape.clone())],
        };
        parts.extend(self.pattern.map(|own| part("indices", Dtype::U8, Layout::of(&copy, own).index_bytes())));
        parts
    }

    /// Passes the bytes of each of its parts to `put`.
    fn write(&self, source: &Checkpoint, put: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let Self { tensor, precision, pattern, .. } = *self;
        let parts = match (source.quantized(tensor), pattern) {
            (None, None) => return put(&plain_bytes(source, tensor, precision)?),
            (None, Some(pattern)) => {
                Layout::of(&self.copy(), pattern).pack(&convert(tensor, &source.bytes(tensor), precision)?).into()
            }
            (Some(rows), None) => encode_quantized(tensor, &rows, &rows.codes, tensor.width())?.into(),
            (Some(rows), Some(pattern)) => {
                let [kept, indices] = Layout::of_codes(tensor, pattern).pack(bytemuck::cast_slice(&rows.codes));
                let width = pattern.kept_of(tensor.width());
                let [codes, scales] = encode_quantized(tensor, &rows, bytemuck::cast_slice(&kept), width)?;
                vec![codes, scales, indices]
            }
        };
        parts.iter().try_for_each(|part| put(part))
    }
}

/// The bytes of some codes in rows of `width`, and those of the scales of `rows`.
pub(super) fn encode_quantized(tensor: &Tensor, rows: &Quantized, codes: &[i8], width: u64) -> Result<[Vec<u8>; 2]> {
    Ok([BitStream::new(rows.grid.weights, width as usize, 1).pack(codes), exact_scales(tensor, rows, SCALE_TYPE)?])
}

/// The key and the value that tell a reader of a file's metadata how its tensors are stored.
pub(super) fn describe(packings: &[Packing]) -> (String, String) {
    let entry = |packing: &Packing| {
        let (copy, Packing { pattern, grid, .. }) = (packing.copy(), *packing);
        let dtype = grid.and(copy.precision());
        (copy.name, Entry { shape: copy.shape, pattern, transposed: copy.is_transposed, grid, dtype })
    };
    let tensors = packings.iter().filter(|own| own.pattern.is_some() || own.grid.is_some()).map(entry).collect();
    let version = if packings.iter().any(|own| own.grid.is_some()) { VERSION } else { 1 };
    (KEY.into(), json!(Description { version, tensors }).to_string())
}

/// If a shard is packed, gives the tensors that its own stand for, and makes it describe their plain copy.
pub(super) fn read(shard: &mut Shard, tensors: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let Some(description) = shard.metadata.remove(KEY) else { return Ok(tensors) };
    let damaged = |why: String| Error::Model(format!("{} is damaged: {why}; write it again", shard.path.display()));
    let description: serde_json::Value =
        serde_json::from_str(&description).map_err(|error| damaged(error.to_string()))?;
    if let Some(version) = description["version"].as_u64().filter(|&version| version > VERSION) {
        return Err(Error::Model(format!("{} is packed in version {version}; upgrade tb-prune", shard.path.display())));
    }
    let description: Description = serde_json::from_value(description).map_err(|error| damaged(error.to_string()))?;
    let mut by_name: HashMap<_, _> = tensors.into_iter().map(|tensor| (tensor.name.clone(), tensor)).collect();
    let entries = description.tensors.into_iter();
    let joined = entries.map(|(name, entry)| join(name, entry, &mut by_name, &shard.map).map_err(damaged));
    let mut tensors = joined.collect::<Result<Vec<_>>>()?;
    tensors.extend(by_name.into_values());
    tensors.sort_by(|a, b| (a.range.start, &a.name).cmp(&(b.range.start, &b.name)));
    shard.name = shard.name.replace(ENDINGS[1], ENDINGS[0]);
    Ok(tensors)
}

/// Takes the parts of one tensor out of those of a file, and checks them.
fn join(name: String, entry: Entry, parts: &mut HashMap<String, Tensor>, file: &[u8]) -> Result<Tensor, String> {
    let Entry { shape, pattern, transposed, grid, dtype } = entry;
    let mut take = |end: &str| parts.remove(&format!("{name}.{end}")).ok_or(format!("{name} lacks its {end}"));
    let first = take(if grid.is_some() { "codes" } else { "values" })?;
    let (scales, indices) = (grid.map(|_| take("scales")).transpose()?, pattern.map(|_| take("indices")).transpose()?);
    let places = indices.as_ref().map(|part| part.range.clone());
    let encoding = match grid.zip(scales.as_ref()) {
        Some((grid, scales)) => {
            let (scales, indices) = (scales.range.clone(), places.clone());
            Encoding::Quantized(QuantizedParts { grid, scales, scale_shard: None, scale_type: SCALE_TYPE, indices })
        }
        None => Encoding::Packed(places.clone().unwrap_or_default()),
    };
    let count = shape.iter().try_fold(1u64, |count, &side| count.checked_mul(side));
    let stored = dtype.filter(|_| grid.is_some()).map_or(first.stored, Precision::stored);
    let tensor = Tensor { name, shape, stored, pattern, is_transposed: transposed, encoding, ..first.clone() };
    let found = [Some(first), scales, indices].into_iter().flatten().map(|part| (part.name, part.stored, part.shape));
    let fits = count.is_some_and(|count| (1..1 << 48).contains(&count))
        && tensor.shape.len() >= 2
        && tensor.precision().is_some()
        && pattern.is_none_or(|pattern| pattern.divides(tensor.width()))
        && grid.is_none_or(|grid| grid.fits(tensor.width()))
        && found.eq(Packing { tensor: &tensor, precision: None, pattern, grid }.parts());
    if !fits {
        return Err(format!("the parts of {} do not fit its shape and pattern", tensor.name));
    }
    if pattern.zip(places).is_some_and(|(pattern, places)| !Layout::of(&tensor, pattern).is_sound(&file[places])) {
        return Err(format!("the indices of {} do not rise within their groups", tensor.name));
    }
    Ok(tensor)
}

/// A close upper bound of the bytes of the shards that would hold a checkpoint's tensors, stored in these ways.
pub fn file_bytes(source: &Checkpoint, all: &[Packing]) -> u64 {
    let shard_bytes = |(number, shard): (usize, &Shard)| {
        let packings = Vec::from_iter(all.iter().filter(|own| own.tensor.shard == number).copied());
        let (mut metadata, data) = (shard.metadata.clone(), packings.iter().map(Packing::bytes).sum::<u64>());
        metadata.extend([describe(&packings)]);
        let entry =
            |(name, dtype, shape)| (name, json!({ "dtype": dtype, "shape": shape, "data_offsets": [data, data] }));
        let entries = packings.iter().flat_map(Packing::parts).map(entry);
        let header = Value::from_iter(entries.chain([("__metadata__".into(), json!(metadata))]));
        8 + (header.to_string().len() as u64).next_multiple_of(8) + data
    };
    source.shards.iter().enumerate().map(shard_bytes).sum()
}

/// Fills a folder with the shards of a checkpoint, and gives the number of tensors that were packed. `pattern_of`
/// tells which are N:M.
pub fn write<'a>(
    source: &'a Checkpoint,
    folder: &Path,
    precision: Option<Precision>,
    pattern_of: impl Fn(&Tensor) -> Option<Pattern>,
) -> Result<usize> {
    let (mut packed, mut total_bytes, file_name) = (0, 0, |shard: &Shard| shard.name.replace(ENDINGS[0], ENDINGS[1]));
    let plan = |tensor: &'a Tensor| {
        let is_free = |end| source.get(&format!("{}.{end}", tensor.name)).is_none();
        let may_pack = tensor.is_weight_matrix() && is_free("values") && is_free("indices");
        let pattern = may_pack.then(|| pattern_of(tensor)).flatten();
        Packing::smallest(tensor, precision, pattern.filter(|&pattern| source.has_pattern(tensor, pattern)))
    };
    for (number, shard) in source.shards.iter().enumerate() {
        let packings: Vec<_> = source.tensors().iter().filter(|tensor| tensor.shard == number).map(plan).collect();
        let (mut metadata, parts) = (shard.metadata.clone(), Vec::from_iter(packings.iter().flat_map(Packing::parts)));
        metadata.extend([describe(&packings)]);
        packed += packings.iter().filter(|own| own.pattern.is_some() || own.grid.is_some()).count();
        total_bytes += write_shard(&folder.join(file_name(shard)), &metadata, &parts, |put| {
            packings.iter().try_for_each(|packing| packing.write(source, put))
        })?;
    }
    write_index(source, &folder.join(INDEX), total_bytes, file_name, |tensor| vec![tensor.name.clone()])?;
    write_side_files(source, folder, precision, None).map(|()| packed)
}
