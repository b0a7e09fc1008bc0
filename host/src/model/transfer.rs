//! Copies between a checkpoint and the device, which converts the values' type on the way.

use tb_kernels::ops::{Convert, Decompress, QuantizedLinear};

use crate::device::{Arena, Engine, View};
use crate::formats::{Checkpoint, StoredCodes, Tensor};
use crate::types::{DType, Error, Matrix, Precision, Result, WeightType};

/// A tensor's type, if a device can compute with it.
pub(super) fn dtype_of(tensor: &Tensor) -> Result<DType> {
    let Tensor { name, stored, .. } = tensor;
    tensor
        .dtype()
        .ok_or_else(|| Error::Model(format!("{name} is stored as {stored:?}; give a model in f32, f16 or bf16")))
}

/// A device buffer through which values pass in their stored type, a piece at a time.
#[derive(Clone, Copy)]
pub struct Transfer {
    buffer: Matrix,
    prefetches: bool,
}

impl Transfer {
    /// Plans the buffer, whose size does not depend on the model.
    pub fn new(arena: &mut Arena) -> Self {
        Self { buffer: arena.matrix(DType::F32, 1, 2 << 20), prefetches: false }
    }

    /// Makes uploads that need no conversion overlap the work since the engine was last synchronized. That work must
    /// not use their destinations.
    pub fn prefetching(self) -> Self {
        Self { prefetches: true, ..self }
    }

    /// Undoes [`Self::prefetching`], for a destination that is used again and again.
    pub(super) fn in_order(self) -> Self {
        Self { prefetches: false, ..self }
    }

    /// Fills a gapless matrix with a tensor's values.
    pub fn load(&self, engine: &Engine, checkpoint: &Checkpoint, name: &str, out: Matrix) -> Result<()> {
        let tensor = checkpoint.require(name)?;
        let dtype = dtype_of(tensor)?;
        // An f16 tensor's weights are rounded to f16 first.
        let stored = checkpoint.stored_codes(tensor).filter(|_| out.dtype == DType::Bf16 && dtype != DType::F16);
        if let Some(expanded) =
            stored.and_then(|own| self.expand(engine, &own, out.reused(out.dtype, tensor.rows(), tensor.width())))
        {
            return expanded;
        }
        checkpoint.try_runs(tensor, |first, run| {
            self.upload(engine, run, dtype, out.flat().cols_in(first..first + run.len() as u64 / dtype.bytes()))
        })
    }

    /// Uploads integer codes as they are and expands them on the device, or returns `None` if its kernel cannot.
    fn expand(&self, engine: &Engine, stored: &StoredCodes, out: Matrix) -> Option<Result<()>> {
        let StoredCodes { grid, bytes, .. } = *stored;
        let (levels, groups) = (grid.weights.levels(), out.cols / grid.group_size);
        let words = out.cols * u64::from(levels.field_bits()) / 32;
        let is_integer = !matches!(grid.weights, WeightType::Int3 | WeightType::Fp8);
        let step = self.buffer.cols / (words + groups).max(1);
        if !is_integer || !QuantizedLinear::takes_groups(out.cols, grid.group_size, false) || step == 0 {
            return None;
        }
        let scales = stored.scales_as(Precision::Bf16)?;
        let pieces = bytes.chunks((4 * step * words) as usize).zip(scales.chunks((2 * step * groups) as usize));
        Some((0..).step_by(step as usize).zip(pieces).try_for_each(|(top, (code_bytes, scale_bytes))| {
            let weights = out.rows_in(top..out.rows.min(top + step));
            let codes = self.buffer.reused(DType::U32, weights.rows, words);
            let scales = self.buffer.cols_in(step * words..self.buffer.cols).reused(DType::Bf16, weights.rows, groups);
            engine.upload(codes, code_bytes)?;
            engine.upload(scales, scale_bytes)?;
            engine.run(Decompress { codes, scales, weights, levels })
        }))
    }

    /// Fills a gapless matrix with a tensor's rows from `first` on.
    pub fn load_rows(
        &self,
        engine: &Engine,
        checkpoint: &Checkpoint,
        tensor: &Tensor,
        first: u64,
        out: Matrix,
    ) -> Result<()> {
        let (dtype, bytes) = (dtype_of(tensor)?, checkpoint.bytes(tensor));
        let [start, end] = [first, first + out.rows].map(|row| (row * out.cols * dtype.bytes()) as usize);
        self.upload(engine, &bytes[start..end], dtype, out)
    }

    /// Fills a gapless matrix with values that are stored as `dtype`.
    pub fn upload(&self, engine: &Engine, bytes: &[u8], dtype: DType, out: Matrix) -> Result<()> {
        if dtype == out.dtype {
            return if self.prefetches { engine.upload_early(out, bytes) } else { engine.upload(out, bytes) };
        }
        for ((source, out), bytes) in self.pieces(out, dtype).zip(bytes.chunks(self.piece_bytes(dtype))) {
            engine.upload(source, bytes)?;
            engine.run(Convert { source, out, reverse: false })?;
        }
        Ok(())
    }

    /// Fills a matrix whose rows may be padded, and its padding, from gapless rows of its own type.
    pub(super) fn upload_strided(&self, engine: &Engine, bytes: &[u8], out: Matrix) -> Result<()> {
        if out.stride == out.cols {
            return self.upload(engine, bytes, out.dtype, out);
        }
        let whole = Matrix { cols: out.stride, ..out };
        let [width, stride] = [out.cols, out.stride].map(|count| (count * out.dtype.bytes()) as usize);
        let mut padded = vec![0; whole.bytes()];
        padded.chunks_mut(stride).zip(bytes.chunks(width)).for_each(|(to, from)| to[..width].copy_from_slice(from));
        self.upload(engine, &padded, out.dtype, whole)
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

    /// Room for some rows of bytes, of this width.
    pub fn byte_rows(&self, width: u64) -> Matrix {
        self.buffer.reused(DType::U8, self.buffer.bytes() as u64 / width, width)
    }

    fn piece_bytes(&self, dtype: DType) -> usize {
        (self.buffer.cols * dtype.bytes()) as usize
    }

    /// Cuts a matrix into pieces that fit the buffer, and pairs each with the buffer as `dtype`.
    fn pieces(&self, matrix: Matrix, dtype: DType) -> impl Iterator<Item = (Matrix, Matrix)> {
        let (buffer, flat) = (self.buffer, matrix.flat());
        (0..flat.cols).step_by(buffer.cols as usize).map(move |first| {
            let piece = flat.cols_in(first..flat.cols.min(first + buffer.cols));
            (buffer.reused(dtype, 1, piece.cols), piece)
        })
    }
}
