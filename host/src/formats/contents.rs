//! The contents of a checkpoint's tensors, however they are stored.

use std::borrow::Cow;
use std::ops::Range;

use super::quantized::{BitStream, Quantized, QuantizedParts};
use super::tensor::{Encoding, SparseWeight, StoredWeight};
use super::{Checkpoint, Tensor, packed, values};
use crate::types::{Grid, Pattern, Precision};

/// The weights that are unpacked at once. The allocator reuses buffers of this size, whereas it maps larger ones anew,
/// and their page faults cost far more than the unpacking.
const RUN_WEIGHTS: u64 = 1 << 21;

/// A quantized tensor whose codes lie in its file as a plain bit stream, which other formats and devices can copy.
pub struct StoredCodes<'a> {
    /// Its type and group size.
    pub grid: Grid,
    /// A code for each weight, in rows that may be padded.
    pub bytes: &'a [u8],
    scales: &'a [u8],
    scale_type: Precision,
}

impl StoredCodes<'_> {
    /// Its scales in a float type, if that holds every one exactly.
    pub fn scales_as(&self, precision: Precision) -> Option<Cow<'_, [u8]>> {
        let converted = values::convert(self.scale_type, self.scales, precision);
        (values::convert(precision, &converted, self.scale_type) == self.scales).then_some(converted)
    }

    /// Whether another holds the same codes in the same bytes, and the same scales.
    pub fn equals(&self, other: &Self) -> bool {
        let has_same_scales = || other.scales_as(self.scale_type).is_some_and(|scales| scales == self.scales);
        self.grid == other.grid && self.bytes == other.bytes && has_same_scales()
    }
}

/// A tensor's rows, so many at a time, or at least one.
fn row_runs(tensor: &Tensor, step: u64) -> impl Iterator<Item = Range<u64>> + use<> {
    let (rows, step) = (tensor.rows(), step.max(1));
    (0..rows).step_by(step as usize).map(move |top| top..rows.min(top + step))
}

impl Checkpoint {
    /// The values of one of its tensors, zeros included, in rows of its [width](Tensor::width).
    pub fn bytes(&self, tensor: &Tensor) -> Cow<'_, [u8]> {
        match self.stored_weight(tensor) {
            StoredWeight::Sparse(SparseWeight { pattern, values, indices }) => {
                packed::Layout::of(tensor, pattern).unpack(values, indices).into()
            }
            StoredWeight::Transposed(bytes) => tensor.turned(bytes, true).into(),
            StoredWeight::Dense(bytes) => bytes.into(),
            StoredWeight::Encoded => {
                let precision = tensor.precision().unwrap_or(Precision::F32);
                match (self.quantized(tensor), &tensor.encoding) {
                    (None, Encoding::Gguf(parts)) => parts.floats(&self.shards[tensor.shard].map, tensor, precision),
                    (_, Encoding::ScaledFp8(scales)) if tensor.is_transposed => {
                        let rows = tensor.count() / tensor.shape[tensor.shape.len() - 1];
                        tensor.turned(&scales.expand(&self.shards, tensor, 0..rows), true)
                    }
                    (_, Encoding::ScaledFp8(scales)) => scales.expand(&self.shards, tensor, 0..tensor.rows()),
                    (quantized, _) => quantized.map(|own| own.expand(precision)).unwrap_or_default(),
                }
                .into()
            }
        }
    }

    /// Shows `visit` the same values in runs of whole rows, each with the index of its first value. Only a quantized
    /// or fp8 tensor has more than one.
    pub fn try_runs<E>(&self, tensor: &Tensor, mut visit: impl FnMut(u64, &[u8]) -> Result<(), E>) -> Result<(), E> {
        if let (Encoding::ScaledFp8(scales), false) = (&tensor.encoding, tensor.is_transposed) {
            let mut runs = row_runs(tensor, RUN_WEIGHTS / tensor.width());
            return runs
                .try_for_each(|rows| visit(rows.start * tensor.width(), &scales.expand(&self.shards, tensor, rows)));
        }
        if tensor.grid().is_none() {
            return visit(0, &self.bytes(tensor));
        }
        let (precision, mut first, mut bytes) = (tensor.precision().unwrap_or(Precision::F32), 0, Vec::new());
        self.quantized_runs(tensor).try_for_each(|run| {
            run.expand_into(precision, &mut bytes);
            visit(first, &bytes).map(|()| first += run.codes.len() as u64)
        })
    }

    /// The first index that `find` gives in a tensor's [runs](Self::try_runs), counted from the tensor's start.
    pub fn position(&self, tensor: &Tensor, find: impl Fn(&[u8]) -> Option<u64>) -> Option<u64> {
        self.try_runs(tensor, |first, run| find(run).map_or(Ok(()), |index| Err(first + index))).err()
    }

    /// The codes and scales of one of its tensors, if that is quantized.
    pub fn quantized(&self, tensor: &Tensor) -> Option<Quantized> {
        self.quantized_rows(tensor, 0..tensor.rows())
    }

    /// The same in runs of whole rows, of which a tensor that is not quantized has none, and one in a GGUF file one.
    pub fn quantized_runs(&self, tensor: &Tensor) -> impl Iterator<Item = Quantized> {
        let (rows, is_split) = (tensor.rows(), matches!(tensor.encoding, Encoding::Quantized(_)));
        let step = if is_split { RUN_WEIGHTS / tensor.width().max(1) } else { rows };
        row_runs(tensor, step).map_while(move |rows| self.quantized_rows(tensor, rows))
    }

    /// One of its tensors as it is stored, if that is quantized and keeps the codes of its zeros.
    pub fn stored_codes(&self, tensor: &Tensor) -> Option<StoredCodes<'_>> {
        let Encoding::Quantized(parts @ QuantizedParts { indices: None, .. }) = &tensor.encoding else { return None };
        let bytes = &self.shards[tensor.shard].map[tensor.range.clone()];
        Some(StoredCodes { grid: parts.grid, bytes, scales: self.scales(tensor, parts), scale_type: parts.scale_type })
    }

    fn scales(&self, tensor: &Tensor, parts: &QuantizedParts) -> &[u8] {
        &self.shards[parts.scale_shard.unwrap_or(tensor.shard)].map[parts.scales.clone()]
    }

    /// Whether a tensor is quantized, and every one of its scales passes a test. It reads no codes that lie apart.
    pub fn all_scales(&self, tensor: &Tensor, test: impl Fn(f32) -> bool) -> bool {
        let scales = match &tensor.encoding {
            Encoding::Quantized(parts) => Some(values::decode(parts.scale_type, self.scales(tensor, parts))),
            Encoding::Gguf(parts) => parts.unordered_scales(&self.shards[tensor.shard].map),
            _ => None,
        };
        scales.is_some_and(|scales| scales.into_iter().all(test))
    }

    fn quantized_rows(&self, tensor: &Tensor, rows: Range<u64>) -> Option<Quantized> {
        let map = &self.shards[tensor.shard].map;
        let parts = match &tensor.encoding {
            Encoding::Quantized(parts) => parts,
            Encoding::Gguf(parts) => return parts.quantized(map, tensor),
            _ => return None,
        };
        let row_bytes = |part: &Range<usize>| part.len() / tensor.rows() as usize;
        let of_rows = |part: &Range<usize>| {
            let [start, end] = [rows.start, rows.end].map(|row| part.start + row as usize * row_bytes(part));
            start..end
        };
        let (grid, sparse) = (parts.grid, parts.indices.as_ref().zip(tensor.pattern));
        let width = sparse.as_ref().map_or(tensor.width(), |&(_, pattern)| pattern.kept_of(tensor.width())) as usize;
        let stream = BitStream { weights: grid.weights, width, row_bytes: row_bytes(&tensor.range) };
        let mut codes = stream.unpack(&map[of_rows(&tensor.range)]);
        if let Some((indices, pattern)) = sparse {
            let layout = packed::Layout::of_codes(tensor, pattern);
            codes = bytemuck::cast_vec(layout.unpack(bytemuck::cast_slice(&codes), &map[of_rows(indices)]));
        }
        let scales = &self.shards[parts.scale_shard.unwrap_or(tensor.shard)].map[of_rows(&parts.scales)];
        Some(Quantized { grid, codes, scales: values::decode(parts.scale_type, scales) })
    }

    /// One of its tensors in the form that its file holds it in.
    pub fn stored_weight(&self, tensor: &Tensor) -> StoredWeight<'_> {
        let values = &self.shards[tensor.shard].map[tensor.range.clone()];
        match (&tensor.encoding, tensor.pattern) {
            (Encoding::Packed(indices), Some(pattern)) => {
                let indices = &self.shards[tensor.shard].map[indices.clone()];
                StoredWeight::Sparse(SparseWeight { pattern, values, indices })
            }
            (Encoding::Quantized(_) | Encoding::Gguf(_) | Encoding::ScaledFp8(_), _) => StoredWeight::Encoded,
            (Encoding::Plain, _) if tensor.is_transposed => StoredWeight::Transposed(values),
            _ => StoredWeight::Dense(values),
        }
    }

    /// The values of one of its tensors in the order of its file, which may leave out zeros.
    pub fn as_stored(&self, tensor: &Tensor) -> Cow<'_, [u8]> {
        match self.stored_weight(tensor) {
            StoredWeight::Encoded => self.bytes(tensor),
            _ => self.shards[tensor.shard].map[tensor.range.clone()].into(),
        }
    }

    /// Whether two of its tensors are copies of one another, as tied tables that are stored twice are.
    pub fn are_copies(&self, a: &Tensor, b: &Tensor) -> bool {
        a.shape == b.shape && (self.is_outline || self.as_stored(a) == self.as_stored(b))
    }

    /// Whether a tensor's zeros have a pattern.
    pub fn has_pattern(&self, tensor: &Tensor, pattern: Pattern) -> bool {
        let overfull = |run: &[u8]| values::first_overfull_group(tensor.stored, run, pattern.kept(), pattern.group());
        let fits = || self.position(tensor, overfull).is_none();
        let is_packed_so =
            matches!(tensor.encoding, Encoding::Packed(_) | Encoding::Quantized(_)) && tensor.pattern == Some(pattern);
        is_packed_so || (!self.is_outline && tensor.precision().is_some() && pattern.divides(tensor.width()) && fits())
    }

    /// The mask that is stored with one of its tensors.
    pub fn mask(&self, tensor: &Tensor) -> Option<&[u8]> {
        Some(&self.shards[tensor.shard].map[tensor.mask.clone()?])
    }
}
