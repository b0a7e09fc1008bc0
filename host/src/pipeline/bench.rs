//! What a stage works with, and how it hands in its weights.

use tb_kernels::ops::Convert;

use super::{Bookmark, Journal, Selection};
use crate::device::Engine;
use crate::formats::{Checkpoint, HfWriter, Tensor, values};
use crate::model::{Block, Model, Transfer};
use crate::types::{DType, Matrix, Result};

pub struct Bench<'a, 'b> {
    pub engine: &'a Engine,
    pub selection: &'a Selection<'a>,
    pub writer: HfWriter<'a>,
    pub journal: &'a mut Journal<'b>,
    pub bookmark: &'a mut Bookmark,
    /// The draft as an earlier job left it, if that finished some of its blocks.
    pub earlier: Option<&'a Checkpoint>,
}

impl Bench<'_, '_> {
    /// Writes a tensor's new rows, as [`HfWriter::write`] does. A value beyond f16's range becomes the nearest inside.
    pub fn write(&mut self, tensor: &Tensor, fill: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<()> {
        self.write_and(tensor, fill, |_| Ok(()))
    }

    fn write_and(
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

    /// Writes a tensor's new values, and leaves in `place` what loading them from the draft would. A job that is resumed
    /// then computes what an unbroken one does.
    pub fn store(&mut self, transfer: Transfer, tensor: &Tensor, mut source: Matrix, place: Matrix) -> Result<()> {
        let (engine, other_type) = (self.engine, tensor.dtype().filter(|&stored| stored != place.dtype));
        if other_type.is_none() && source.address != place.address {
            engine.run(Convert { source, out: place, reverse: false })?;
            source = place;
        }
        let reload = |bytes: &[u8]| other_type.map_or(Ok(()), |stored| transfer.upload(engine, bytes, stored, place));
        self.write_and(tensor, |bytes| transfer.download(engine, source, tensor, bytes), reload)
    }

    /// If an earlier job finished the block with this number, loads its result.
    pub fn recall(&mut self, transfer: Transfer, block: &Block, model: &Model, index: u64) -> Result<bool> {
        let Some(draft) = self.earlier.filter(|_| index < self.bookmark.blocks) else { return Ok(false) };
        block.tensors(&model.spec, index).iter().for_each(|(name, _)| self.writer.skip(name));
        block.load(self.engine, transfer, &model.with(draft), index).map(|()| true)
    }

    /// Ends a block: what was not stored stays as it is in `model`, and a later job can go on after it.
    pub fn finish_block(&mut self, block: &Block, model: &Model, index: u64) -> Result<()> {
        for (name, _) in block.tensors(&model.spec, index) {
            self.writer.keep(model.checkpoint.require(&name)?)?;
        }
        self.journal.lap("write");
        self.bookmark.blocks = index + 1;
        let (path, contents) = self.bookmark.update_file(self.journal)?;
        self.writer.mark(path, contents)
    }
}
