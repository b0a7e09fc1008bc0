//! What a running stage works with, and how it writes its weights.

use std::path::{Path, PathBuf};

use tb_kernels::ops::Convert;

use super::selection::Selection;
use crate::calibration::{Split, TextSampler, Windows};
use crate::device::{Engine, View};
use crate::formats::{Checkpoint, HfWriter, Quantized, Tensor, values};
use crate::journal::Journal;
use crate::model::{Block, Transfer};
use crate::solvers::Codes;
use crate::types::{DType, Matrix, Precision, Result};

/// How a stage records its progress, so that a killed job goes on from the middle of it.
pub trait ResumePoints {
    /// The job's hidden folder, in which a stage may keep files of its own.
    fn folder(&self) -> &Path;

    /// The blocks that the stage has finished.
    fn finished_blocks(&self) -> u64;

    /// Counts so many blocks as finished. Gives the path and the contents of a file that says so, which must be written
    /// only after those blocks are on disk.
    fn finish_blocks(&mut self, count: u64, journal: &Journal) -> Result<(PathBuf, Vec<u8>)>;
}

/// The surroundings of one run of a stage.
pub struct StageContext<'a, 'b> {
    pub engine: &'a Engine,
    pub selection: &'a Selection<'a>,
    pub text: &'a Split<Windows>,
    /// It is there for a stage that needs [`TextNeed::Sampled`](super::TextNeed::Sampled).
    pub text_sampler: Option<&'a TextSampler>,
    pub journal: &'a mut Journal<'b>,
    pub resume: &'a mut dyn ResumePoints,
    /// Writes the stage's output, in which every tensor that the stage leaves alone is copied from its input.
    pub writer: HfWriter<'a>,
    /// That output as an earlier job left it, if that job finished some of its blocks.
    pub partial_output: Option<&'a Checkpoint>,
    /// The tensors whose new rows are on the device, and are still to be written.
    pub deferred: Vec<(Tensor, Matrix)>,
}

impl StageContext<'_, '_> {
    /// Writes a tensor's new rows, as [`HfWriter::write`] does. A value beyond f16's range becomes the nearest inside.
    pub fn write(&mut self, tensor: &Tensor, fill: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<()> {
        self.write_and_show(tensor, fill, |_| Ok(()))
    }

    fn write_and_show(
        &mut self,
        tensor: &Tensor,
        fill: impl FnOnce(&mut Vec<u8>) -> Result<()>,
        look: impl FnOnce(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.writer.write(tensor, |bytes| {
            fill(bytes)?;
            if tensor.dtype() == Some(DType::F16) && values::first_non_finite(tensor.stored, bytes).is_some() {
                let count = values::saturate_f16(bytes);
                self.journal.fall_back(
                    &tensor.name,
                    format!("{count} of its new values were too large for f16, and were cut to ±65504"),
                );
            }
            look(bytes)
        })
    }

    /// Writes a tensor's new values from `source`, and leaves in `place` what loading them back would. A job that is
    /// resumed then computes what an unbroken one does.
    pub fn store(&mut self, transfer: Transfer, tensor: &Tensor, mut source: Matrix, place: Matrix) -> Result<()> {
        let (engine, other_type) = (self.engine, tensor.dtype().filter(|&stored| stored != place.dtype));
        if other_type.is_none() && source.address != place.address {
            engine.run(Convert { source, out: place, reverse: false })?;
            source = place;
        }
        let reload = |bytes: &[u8]| other_type.map_or(Ok(()), |stored| transfer.upload(engine, bytes, stored, place));
        self.write_and_show(tensor, |bytes| transfer.download(engine, source, tensor, bytes), reload)
    }

    /// [`Self::store`], but rows that need no conversion wait in `place` for [`Self::write_deferred`].
    pub fn store_later(&mut self, transfer: Transfer, tensor: &Tensor, source: Matrix, place: Matrix) -> Result<()> {
        if tensor.dtype() != Some(place.dtype) {
            return self.store(transfer, tensor, source, place);
        }
        self.deferred.push((tensor.clone(), place));
        if source.address != place.address {
            self.engine.run(Convert { source, out: place, reverse: false })?;
        }
        self.engine.synchronize()
    }

    /// Writes those rows while the device goes on with its work, which must not change them.
    pub fn write_deferred(&mut self) -> Result<()> {
        let engine = self.engine;
        std::mem::take(&mut self.deferred).into_iter().try_for_each(|(tensor, place)| {
            self.write(&tensor, |bytes| {
                bytes.resize(place.bytes(), 0);
                engine.download_early(place, bytes)
            })
        })
    }

    /// Writes a quantized tensor's next rows, and leaves in `place` what loading them back would.
    pub fn store_quantized(&mut self, transfer: Transfer, tensor: &Tensor, source: Codes, place: Matrix) -> Result<()> {
        let (engine, room) = (self.engine, transfer.byte_rows(place.cols));
        let runs = (0..place.rows).step_by(room.rows as usize).map(|top| {
            let rows = top..place.rows.min(top + room.rows);
            let (source, place, bytes) =
                (source.rows_in(rows.clone()), place.rows_in(rows.clone()), room.top(rows.end - top));
            source.expand(engine, place, bytes)?;
            let run =
                Quantized { grid: source.grid, codes: engine.fetch(bytes)?, scales: engine.fetch(source.scales)? };
            // Only an f16 tensor is rounded twice on its way to the device.
            if tensor.dtype() == Some(DType::F16) {
                transfer.upload(engine, &run.expand(Precision::F16), DType::F16, place)?;
            }
            Ok(run)
        });
        self.writer.write_quantized(tensor, runs)
    }

    /// If an earlier job finished the block with this index, loads its result and gives true.
    pub fn load_finished(&mut self, transfer: Transfer, block: &Block, index: u64) -> Result<bool> {
        let Some(output) = self.partial_output.filter(|_| index < self.resume.finished_blocks()) else {
            return Ok(false);
        };
        block.tensors().iter().for_each(|(name, _)| self.writer.skip(name));
        block.load(self.engine, transfer, output).map(|()| true)
    }

    /// Ends the block with this index. Its tensors that were not written are copied from `input`, and a later job can
    /// go on after it.
    pub fn finish_block(&mut self, block: &Block, input: &Checkpoint, index: u64) -> Result<()> {
        self.write_deferred()?;
        for (name, _) in block.tensors() {
            self.writer.keep(input.require(&name)?)?;
        }
        self.journal.lap("write");
        let (path, contents) = self.resume.finish_blocks(index + 1, self.journal)?;
        self.writer.mark(path, contents)
    }
}
