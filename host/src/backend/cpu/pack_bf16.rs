//! The B operand of a bf16 GEMM, packed once in the VNNI layout that dot-product instructions read.
//!
//! Columns are cut into panels of 16. A panel has a line of 64 bytes for each pair of depths, in which a column's two
//! values are neighbours. K is padded with zeros to a multiple of 32, and N to a multiple of 64.

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use super::convert::widen_pairs;
use super::simd::prefetch;
use super::tier::Tier;
use super::tile::{PANEL, Panels};
use crate::device::rows::row;
use crate::types::Matrix;

/// Two depths of one panel.
#[repr(C, align(64))]
#[derive(Clone, Copy)]
pub(super) struct Line(pub [[u16; 2]; PANEL]);
const _: () = assert!(size_of::<Line>() == 4 * PANEL, "a line must have no padding");

// SAFETY: it is 64 bytes of integers, with no padding.
unsafe impl Zeroable for Line {}
// SAFETY: it is 64 bytes of integers, with no padding.
unsafe impl Pod for Line {}

/// A K x N (depth x columns) matrix of bf16 bits.
#[derive(Clone, Default)]
pub struct PackedB {
    depth: usize,
    cols: usize,
    lines: Vec<Line>,
}

impl PackedB {
    /// A matrix of zeros.
    pub fn new(depth: usize, cols: usize) -> Self {
        let mut packed = Self { depth, cols, lines: Vec::new() };
        packed.lines.resize(packed.line_count(), Line::zeroed());
        packed
    }

    /// Its depth and its columns.
    pub fn shape(&self) -> (usize, usize) {
        (self.depth, self.cols)
    }

    fn lines_in_panel(&self) -> usize {
        self.depth.div_ceil(32) * 16
    }

    fn line_count(&self) -> usize {
        self.lines_in_panel() * self.cols.div_ceil(4 * PANEL) * 4
    }

    /// Where an element lies in [`Self::values_mut`].
    pub fn index(&self, depth: usize, col: usize) -> usize {
        assert!(depth < self.depth && col < self.cols, "({depth}, {col}) of {:?}", self.shape());
        ((col / PANEL * self.lines_in_panel() + depth / 2) * PANEL + col % PANEL) * 2 + depth % 2
    }

    /// All stored values, padding included. The padding must stay zero.
    pub fn values_mut(&mut self) -> &mut [u16] {
        bytemuck::cast_slice_mut(&mut self.lines)
    }

    /// Serializes the depth and the columns as u64, and then all stored values, little-endian.
    pub fn to_le_bytes(&self) -> Vec<u8> {
        let values = bytemuck::cast_slice::<_, u16>(&self.lines).iter().flat_map(|value| value.to_le_bytes());
        [self.depth, self.cols].into_iter().flat_map(|size| (size as u64).to_le_bytes()).chain(values).collect()
    }

    /// Reads what [`Self::to_le_bytes`] wrote, or returns `None` if the length does not fit the shape.
    pub fn from_le_bytes(bytes: &[u8]) -> Option<Self> {
        let (shape, values) = bytes.split_first_chunk::<16>()?;
        let size =
            |at: usize| u32::try_from(u64::from_le_bytes(shape.as_chunks().0[at])).ok().map(|size| size as usize);
        let (depth, cols) = (size(0)?, size(1)?);
        (Self { depth, cols, lines: Vec::new() }.line_count().checked_mul(size_of::<Line>())? == values.len()).then(
            || {
                let mut packed = Self::new(depth, cols);
                packed
                    .values_mut()
                    .iter_mut()
                    .zip(values.as_chunks().0)
                    .for_each(|(value, &pair)| *value = u16::from_le_bytes(pair));
                packed
            },
        )
    }

    /// The lines of the panel that contains `col`, from an even depth on.
    #[inline(always)]
    pub(super) fn panel(&self, depth: usize, col: usize) -> &[Line] {
        &self.lines[col / PANEL * self.lines_in_panel()..][depth / 2..self.lines_in_panel()]
    }

    /// Packs `source`, which is K x N if it `is_mn_major` and N x K otherwise. Memory is reused where it suffices.
    ///
    /// # Safety
    ///
    /// `source` is a bf16 matrix in host memory that nothing writes during the call.
    pub(super) unsafe fn pack(&mut self, source: &Matrix, is_mn_major: bool) {
        let (rows, width) = (source.rows as usize, source.cols as usize);
        (self.depth, self.cols) = if is_mn_major { (rows, width) } else { (width, rows) };
        self.lines.resize(self.line_count(), Line::zeroed());
        let length = self.lines_in_panel().max(1);
        // SAFETY: the caller guarantees that `source` is readable, and the row exists.
        let line_of = |index: usize| if index < rows { unsafe { row::<u16>(source, index as u64) } } else { &[] };
        // Four panels at a time take whole cache lines from the rows of a K x N source.
        self.lines.par_chunks_mut(4 * length).with_max_len(1).enumerate().for_each(|(four, lines)| {
            lines.fill(Line::zeroed());
            if is_mn_major {
                for pair in 0..rows.div_ceil(2) {
                    let [mut even, mut odd] = [[0; 4 * PANEL]; 2];
                    for (index, out) in (2 * pair..).zip([&mut even, &mut odd]) {
                        (0..2).for_each(|line| {
                            prefetch(source.at(index as u64 + 16, 64 * four as u64) as usize + 64 * line)
                        });
                        let values = line_of(index).get(64 * four..).unwrap_or_default();
                        match values.first_chunk() {
                            Some(whole) => *out = *whole,
                            None => out[..values.len()].copy_from_slice(values),
                        }
                    }
                    let mut pairs = [[0; 2]; 4 * PANEL];
                    (0..4 * PANEL).for_each(|col| pairs[col] = [even[col], odd[col]]);
                    for (panel, &pairs) in pairs.as_chunks().0.iter().enumerate() {
                        lines[panel * length + pair].0 = pairs;
                    }
                }
                return;
            }
            for col in 0..4 * PANEL {
                let ((pairs, odd), lines) = (line_of(64 * four + col).as_chunks(), &mut lines[col / PANEL * length..]);
                lines.iter_mut().zip(pairs).for_each(|(line, &pair)| line.0[col % PANEL] = pair);
                odd.iter().for_each(|&value| lines[pairs.len()].0[col % PANEL] = [value, 0]);
            }
        });
    }

    /// Widens a block for the tiers that compute in f32. It starts at the even depth `first`, and at column `left`,
    /// which [`PANEL`] divides.
    #[inline(always)]
    pub(super) fn widen(&self, tier: Tier, first: usize, left: usize, depth: usize, cols: usize, out: &mut Panels) {
        for (col, panel) in (left..left + cols).step_by(PANEL).zip(out) {
            let lines = &self.panel(first, col)[..depth.div_ceil(2)];
            for ([even, odd], line) in panel.as_chunks_mut().0.iter_mut().zip(lines) {
                // This prefetches the same line of the next panel, which need not exist.
                prefetch(std::ptr::from_ref(line).wrapping_add(self.lines_in_panel()).addr());
                for (half, &words) in bytemuck::cast_ref::<_, [[u32; 8]; 2]>(line).iter().enumerate() {
                    [even.as_chunks_mut().0[half], odd.as_chunks_mut().0[half]] = widen_pairs(tier, words);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::PackedB;

    #[test]
    fn each_element_has_its_own_place_and_the_bytes_round_trip() {
        let mut packed = PackedB::new(33, 17);
        assert_eq!(
            [(0, 0), (1, 0), (0, 1), (2, 0), (0, 16)].map(|(depth, col)| packed.index(depth, col)),
            [0, 1, 2, 32, 1024]
        );
        for number in 0..33 * 17 {
            let index = packed.index(number / 17, number % 17);
            assert_eq!(std::mem::replace(&mut packed.values_mut()[index], 0x100 + number as u16), 0);
        }
        let bytes = packed.to_le_bytes();
        assert_eq!([bytes[0], bytes[8], bytes[18], bytes[19]], [33, 17, 17, 1]);
        assert!(PackedB::from_le_bytes(&bytes).unwrap().values_mut() == packed.values_mut());
        assert!(
            [&bytes[..15], &bytes[..bytes.len() - 2], &[0xff; 16]]
                .iter()
                .all(|bytes| PackedB::from_le_bytes(bytes).is_none())
        );
    }
}
