//! Writes a Hugging Face folder with the tensors and shards of its source, a tensor at a time and in any order.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::copy::{convert, write_index, write_side_files};
use super::packed::{self, Packing};
use super::shard::lay_out;
use super::write_behind::{Task, WriteBehind};
use super::{Checkpoint, INDEX, Quantized, Tensor, cannot_write};
use crate::types::{Error, Grid, Precision, Result};

/// A copy of a checkpoint that is being written.
pub struct HfWriter<'a> {
    source: &'a Checkpoint,
    precision: Option<Precision>,
    /// It is absent in a writer that discards all.
    shards: Option<WriteBehind>,
    /// Where each part of each tensor that is still to be written goes in its shard: its values, or its codes and
    /// scales.
    missing: HashMap<&'a str, Vec<Range<u64>>>,
}

impl<'a> HfWriter<'a> {
    /// Starts the copy in an existing folder, or resumes one that was started there. Floats keep their types unless a
    /// precision is given, and quantized tensors are expanded.
    pub fn create(source: &'a Checkpoint, folder: &Path, precision: Option<Precision>) -> Result<Self> {
        Self::with_grids(source, folder, precision, |_| None)
    }

    /// Starts a copy in which the tensors that `grid_of` gives a grid are quantized. They are stored as in the packed
    /// format but under the shards' plain names, so such a folder is a draft for this program alone.
    pub fn with_grids(
        source: &'a Checkpoint,
        folder: &Path,
        precision: Option<Precision>,
        grid_of: impl Fn(&Tensor) -> Option<Grid>,
    ) -> Result<Self> {
        let (mut files, mut missing) = (Vec::new(), HashMap::new());
        for (number, shard) in source.shards.iter().enumerate() {
            let plan = |tensor| Packing { tensor, precision, pattern: None, grid: grid_of(tensor) };
            let packings: Vec<_> = source.tensors().iter().filter(|tensor| tensor.shard == number).map(plan).collect();
            let mut metadata = shard.metadata.clone();
            metadata.extend(packings.iter().any(|own| own.grid.is_some()).then(|| packed::describe(&packings)));
            let parts: Vec<_> = packings.iter().flat_map(Packing::parts).collect();
            let ((header, places), path) = (lay_out(&metadata, &parts), folder.join(&shard.name));
            let mut file =
                File::options().write(true).create(true).truncate(false).open(&path).map_err(cannot_write(&path))?;
            file.set_len(places.iter().map(|place| place.end).fold(header.len() as u64, u64::max))
                .map_err(cannot_write(&path))?;
            file.write_all(&header).map_err(cannot_write(&path))?;
            files.push((path, file));
            let mut places = places.into_iter();
            for packing in packings {
                missing
                    .insert(packing.tensor.name.as_str(), Vec::from_iter(places.by_ref().take(packing.parts().len())));
            }
        }
        let total_bytes = missing.values().flatten().map(|place| place.end - place.start).sum();
        write_index(
            source,
            &folder.join(INDEX),
            total_bytes,
            |shard| shard.name.clone(),
            |own| vec![own.name.clone()],
        )?;
        write_side_files(source, folder, precision, None)?;
        Ok(Self { source, precision, shards: Some(WriteBehind::new(files)), missing })
    }

    /// A writer that makes no copy, for a process that leaves that to another.
    pub fn discarding(source: &'a Checkpoint) -> Self {
        Self { source, precision: None, shards: None, missing: HashMap::new() }
    }

    fn buffer(&self) -> Vec<u8> {
        self.shards.as_ref().map(WriteBehind::buffer).unwrap_or_default()
    }

    /// Gives a tensor of the source new rows, in the type that it has there: all of them, or those of its next expert.
    /// `fill` gets a buffer of any length.
    pub fn write(&mut self, tensor: &Tensor, fill: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<()> {
        let mut bytes = self.buffer();
        fill(&mut bytes)?;
        if tensor.is_transposed {
            bytes = tensor.turned(&bytes, false);
        }
        if let Cow::Owned(converted) = convert(tensor, &bytes, self.precision)? {
            bytes = converted;
        }
        self.append(tensor, [bytes])
    }

    /// Gives a quantized tensor runs of new rows: all of them, or those of its next expert.
    pub fn write_quantized(&mut self, tensor: &Tensor, runs: impl Iterator<Item = Result<Quantized>>) -> Result<()> {
        let mut parts = [(); 2].map(|()| self.buffer());
        parts.iter_mut().for_each(Vec::clear);
        for run in runs {
            let run = run?;
            let encoded = packed::encode_quantized(tensor, &run, &run.codes, tensor.width())?;
            parts.iter_mut().zip(encoded).for_each(|(part, bytes)| part.extend(bytes));
        }
        self.append(tensor, parts)
    }

    /// Queues the next bytes of each part of a tensor.
    fn append<const PARTS: usize>(&mut self, tensor: &Tensor, parts: [Vec<u8>; PARTS]) -> Result<()> {
        let Some(shards) = &mut self.shards else { return Ok(()) };
        let has_room = |(place, bytes): (&Range<u64>, &Vec<u8>)| place.end - place.start >= bytes.len() as u64;
        let places = self.missing.get_mut(tensor.name.as_str());
        let places = places.filter(|places| places.len() == PARTS && places.iter().zip(&parts).all(has_room));
        let places = places.ok_or_else(|| Error::Internal(format!("no place is left for new rows of {tensor:?}")))?;
        for (place, bytes) in places.iter_mut().zip(parts) {
            let start = place.start;
            place.start += bytes.len() as u64;
            shards.push(Task::Write(tensor.shard, start, bytes))?;
        }
        if places[0].is_empty() {
            self.skip(&tensor.name);
        }
        Ok(())
    }

    /// Copies a tensor as it is, unless it has been written.
    pub fn keep(&mut self, tensor: &Tensor) -> Result<()> {
        let Some(places) = self.missing.get(tensor.name.as_str()) else { return Ok(()) };
        if places.len() > 1 && tensor.grid().is_some() {
            let source = self.source;
            return self.write_quantized(tensor, source.quantized_runs(tensor).map(Ok));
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
        self.shards.as_mut().map_or(Ok(()), |shards| shards.push(Task::Mark((path, contents))))
    }

    /// Copies the other tensors. The copy can then be read, while it goes on to the disk.
    pub fn finish(mut self) -> Result<WriteBehind> {
        self.source.tensors().iter().try_for_each(|tensor| self.keep(tensor))?;
        let mut shards = self.shards.unwrap_or_else(|| WriteBehind::new(Vec::new()));
        shards.written().map(|()| shards)
    }
}
