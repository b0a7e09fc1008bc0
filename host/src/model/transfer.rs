//! Moves tensors between a checkpoint's types and the device's.

use tb_kernels::ops::Convert;

use crate::device::{Arena, Engine, View};
use crate::formats::{Checkpoint, Tensor};
use crate::types::{DType, Error, Matrix, Result};

pub(super) fn dtype_of(tensor: &Tensor) -> Result<DType> {
    let Tensor { name, stored, .. } = tensor;
    tensor
        .dtype()
        .ok_or_else(|| Error::Model(format!("{name} is stored as {stored:?}; give a model in f32, f16 or bf16")))
}

/// A buffer through which values pass in their stored type.
#[derive(Clone, Copy)]
pub struct Transfer(Matrix);

impl Transfer {
    /// Plans it; any tensor passes through in pieces.
    pub fn new(arena: &mut Arena) -> Self {
        Self(arena.matrix(DType::F32, 1, 2 << 20))
    }

    /// Fills a gapless matrix with a tensor's values.
    pub fn load(&self, engine: &Engine, checkpoint: &Checkpoint, name: &str, out: Matrix) -> Result<()> {
        let tensor = checkpoint.require(name)?;
        self.upload(engine, &checkpoint.bytes(tensor), dtype_of(tensor)?, out)
    }

    pub(super) fn load_all(
        &self,
        engine: &Engine,
        checkpoint: &Checkpoint,
        tensors: &[(String, Matrix)],
    ) -> Result<()> {
        tensors.iter().try_for_each(|(name, matrix)| self.load(engine, checkpoint, name, *matrix))
    }

    /// Likewise with a tensor's rows from `first` on.
    pub fn load_rows(
        &self,
        engine: &Engine,
        checkpoint: &Checkpoint,
        (tensor, first): (&Tensor, u64),
        out: Matrix,
    ) -> Result<()> {
        let (dtype, bytes) = (dtype_of(tensor)?, checkpoint.bytes(tensor));
        let [start, end] = [first, first + out.rows].map(|row| (row * out.cols * dtype.bytes()) as usize);
        self.upload(engine, &bytes[start..end], dtype, out)
    }

    /// Fills a gapless matrix with values stored as `dtype`.
    pub fn upload(&self, engine: &Engine, bytes: &[u8], dtype: DType, out: Matrix) -> Result<()> {
        if dtype == out.dtype {
            return engine.upload(out, bytes);
        }
        for ((source, out), bytes) in self.pieces(out, dtype).zip(bytes.chunks(self.piece_bytes(dtype))) {
            engine.upload(source, bytes)?;
            engine.run(Convert { source, out, reverse: false })?;
        }
        Ok(())
    }

    /// Replaces `bytes` with the values of a gapless matrix, in the type of `tensor`.
    pub fn download(&self, engine: &Engine, source: Matrix, tensor: &Tensor, bytes: &mut Vec<u8>) -> Result<()> {
        let dtype = dtype_of(tensor)?;
        bytes.resize((source.rows * source.cols * dtype.bytes()) as usize, 0);
        if dtype == source.dtype {
            return engine.download(source, bytes);
        }
        for ((out, source), bytes) in self.pieces(source, dtype).zip(bytes.chunks_mut(self.piece_bytes(dtype))) {
            engine.run(Convert { source, out, reverse: false })?;
            engine.download(out, bytes)?;
        }
        Ok(())
    }

    fn piece_bytes(&self, dtype: DType) -> usize {
        (self.0.cols * dtype.bytes()) as usize
    }

    /// The buffer beside each piece of a matrix.
    fn pieces(&self, matrix: Matrix, dtype: DType) -> impl Iterator<Item = (Matrix, Matrix)> {
        let (buffer, flat) = (self.0, matrix.flat());
        (0..flat.cols).step_by(buffer.cols as usize).map(move |first| {
            let piece = flat.cols_in(first..flat.cols.min(first + buffer.cols));
            (buffer.reused(dtype, 1, piece.cols), piece)
        })
    }
}
