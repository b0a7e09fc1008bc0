//! Reads back a GGUF file that was written here.

use std::collections::HashMap;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use flate2::read::GzDecoder;
use memmap2::Mmap;
use tempfile::TempDir;

use super::blocks::GgmlType;
use super::container::{Header, parse};
use super::placement::{Placed, Placement, ordered_rows};
use super::{FILE_PREFIX, TENSORS_KEY, VERSION, VERSION_KEY};
use crate::formats::shard::map_file;
use crate::formats::tensor::Encoding;
use crate::formats::{MAX_JSON_BYTES, Quantized, SIDE_FILES, Tensor, values};
use crate::types::{Error, Grid, Precision, Result};

/// A file, mapped, as the checkpoint that it was made from.
pub struct Contents {
    pub map: Mmap,
    pub tensors: Vec<Tensor>,
    /// A temporary folder with its config and tokenizer.
    pub side_files: TempDir,
}

/// Where and how a file holds one of those tensors.
#[derive(Clone, Debug, PartialEq)]
pub struct GgufParts {
    pub grid: Option<Grid>,
    pub pieces: Vec<Range<usize>>,
    kind: GgmlType,
    placement: Box<Placement>,
}

impl GgufParts {
    fn rows(&self, file: &[u8], tensor: &Tensor) -> Vec<u8> {
        let pieces = Vec::from_iter(self.pieces.iter().map(|piece| &file[piece.clone()])).concat();
        self.placement.reorder(&pieces, ordered_rows(&tensor.shape, tensor.width()), true)
    }

    pub fn quantized(&self, file: &[u8], tensor: &Tensor) -> Option<Quantized> {
        self.grid.map(|grid| self.kind.decode(grid, &self.rows(file, tensor)))
    }

    /// The scales of a quantized tensor, in the order of the file's rows.
    pub fn unordered_scales(&self, file: &[u8]) -> Option<Vec<f32>> {
        self.grid
            .map(|grid| self.pieces.iter().flat_map(|piece| self.kind.scales(grid, &file[piece.clone()])).collect())
    }

    /// The values of a tensor that is not quantized.
    pub fn floats(&self, file: &[u8], tensor: &Tensor, precision: Precision) -> Vec<u8> {
        let rows = self.rows(file, tensor);
        match self.kind {
            GgmlType::Float(stored) if stored != precision || self.placement.needs_f32 => {
                let mut numbers: Vec<f32> = values::decode(stored, &rows);
                numbers.iter_mut().for_each(|own| *own = self.placement.restate(*own, true));
                values::encode(precision, &numbers)
            }
            _ => rows,
        }
    }
}

pub fn read(path: &Path) -> Result<Contents> {
    let (map, fail) = (map_file(path)?, |why: &str| Error::Model(format!("{} {why}", path.display())));
    let damaged = || fail("is truncated or damaged, or is not a GGUF file of version 3; fetch or write it again");
    let header = parse(&map).ok_or_else(damaged)?;
    match header.values.get(VERSION_KEY) {
        None => return Err(fail("is a GGUF file that tb-prune did not write; use the model's safetensors release")),
        Some(version) if *version != VERSION.to_le_bytes() => return Err(fail("is from a later tb-prune; upgrade")),
        Some(_) => {}
    }
    let tensors = tensors(&header, map.len() as u64).ok_or_else(damaged)?;
    let no_room = |error| Error::Output(format!("cannot fill a temporary folder: {error}; set TMPDIR"));
    let side_files = TempDir::with_prefix("tb-prune-").map_err(no_room)?;
    for name in SIDE_FILES {
        if let Some(packed) = header.values.get(format!("{FILE_PREFIX}{name}").as_str()) {
            std::fs::write(side_files.path().join(name), gunzip(packed).ok_or_else(damaged)?).map_err(no_room)?;
        }
    }
    Ok(Contents { map, tensors, side_files })
}

/// Follows the writer's placements, unless one does not fit the file.
fn tensors(header: &Header, file_bytes: u64) -> Option<Vec<Tensor>> {
    let all: Vec<Placed> = serde_json::from_slice(&gunzip(header.values.get(TENSORS_KEY)?)?).ok()?;
    let mut ends: HashMap<_, _> = header.records.iter().map(|own| (own.name.clone(), (own.kind, own.offset))).collect();
    let tensor = |placed: Placed| {
        let (kind, Placed { placement, shape, dtype, transposed, grid }) = (placed.kind()?, placed);
        let count = shape.iter().try_fold(1u64, |count, &side| count.checked_mul(side))?;
        let tensor = Tensor {
            is_transposed: transposed,
            ..Tensor::plain(placement.name.clone(), dtype.stored(), shape, 0, 0..0)
        };
        let is_matrix = tensor.shape.len() > 1;
        if !(1..1 << 48).contains(&count) || (transposed && !is_matrix) {
            return None;
        }
        let (rows, parts) = (ordered_rows(&tensor.shape, tensor.width()), placement.targets.len() as u64);
        let has_groups = grid.is_none_or(|grid| is_matrix && grid.fits(tensor.width()));
        let has_heads = placement.input_heads.is_none() || is_matrix && placement.has_whole_heads(kind, tensor.width());
        if !(has_groups && has_heads && rows.is_multiple_of(parts) && placement.order.fits(rows)) {
            return None;
        }
        let piece = |target: &String| {
            let (_, end) = ends.get_mut(target).filter(|(number, _)| *number == kind.numbers()[0])?;
            let (start, bytes) = (header.data.checked_add(*end)?, kind.bytes(count / parts));
            let stop = start.checked_add(bytes).filter(|&stop| stop <= file_bytes)?;
            *end += bytes;
            Some(start as usize..stop as usize)
        };
        let pieces = placement.targets.iter().map(piece).collect::<Option<_>>()?;
        Some(Tensor {
            encoding: Encoding::Gguf(GgufParts { grid, pieces, kind, placement: placement.into() }),
            ..tensor
        })
    };
    all.into_iter().map(tensor).collect()
}

fn gunzip(packed: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    let length = GzDecoder::new(packed).take(MAX_JSON_BYTES + 1).read_to_end(&mut bytes).ok()?;
    (length as u64 <= MAX_JSON_BYTES).then_some(bytes)
}
