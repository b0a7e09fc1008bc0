//! An N:M layer as its kept values, and the place of each in its group.

use rayon::prelude::*;

use crate::formats::Tensor;
use crate::types::Pattern;

/// The sizes of one packed tensor.
#[derive(Clone, Copy)]
pub struct Layout {
    rows: usize,
    groups: usize,
    kept: usize,
    group: usize,
    /// Of a value in bytes, and of an index in bits.
    size: usize,
    bits: usize,
}

impl Layout {
    pub fn of(tensor: &Tensor, pattern: Pattern) -> Self {
        let (width, group) = (tensor.width() as usize, pattern.group() as usize);
        let (size, bits) = (tensor.stored.bitsize() / 8, group.next_power_of_two().ilog2() as usize);
        Self {
            rows: tensor.count() as usize / width.max(1),
            groups: width / group,
            kept: pattern.kept() as usize,
            group,
            size,
            bits,
        }
    }

    /// That of a quantized tensor's codes, which take a byte each until they are stored.
    pub fn of_codes(tensor: &Tensor, pattern: Pattern) -> Self {
        Self { size: 1, ..Self::of(tensor, pattern) }
    }

    /// The bytes of a row: dense, of its values, and of its indices.
    fn row_bytes(self) -> [usize; 3] {
        let values = self.groups * self.kept;
        [self.groups * self.group * self.size, values * self.size, (values * self.bits).div_ceil(8)]
    }

    /// The bytes of a row's indices.
    pub(super) fn index_bytes(self) -> u64 {
        self.row_bytes()[2] as u64
    }

    /// Calls `work` with sizes that the compiler knows if they are the usual ones.
    #[inline(always)]
    fn specialized<T>(self, mut work: impl FnMut(Self) -> T) -> T {
        match self {
            Self { kept: 2, group: 4, size: 2, .. } => work(Self { kept: 2, group: 4, size: 2, bits: 2, ..self }),
            _ => work(self),
        }
    }

    #[inline(always)]
    fn index(self, indices: &[u8], slot: usize) -> usize {
        let (byte, shift) = (slot * self.bits / 8, slot * self.bits % 8);
        let next = if 8 % self.bits == 0 { 0 } else { indices.get(byte + 1).copied().unwrap_or(0) };
        (usize::from(indices[byte]) | usize::from(next) << 8) >> shift & ((1 << self.bits) - 1)
    }

    /// Whether the indices of every group rise, and stay inside it.
    pub(super) fn is_sound(self, indices: &[u8]) -> bool {
        indices.par_chunks(self.row_bytes()[2]).all(|row| {
            self.specialized(
                #[inline(always)]
                |this| {
                    let bound = |slot: usize| {
                        if (slot + 1).is_multiple_of(this.kept) { this.group } else { this.index(row, slot + 1) }
                    };
                    (0..this.groups * this.kept)
                        .fold(true, |is_sound, slot| is_sound & (this.index(row, slot) < bound(slot)))
                },
            )
        })
    }

    pub(in crate::formats) fn unpack(self, values: &[u8], indices: &[u8]) -> Vec<u8> {
        let [dense_row, value_row, index_row] = self.row_bytes();
        let mut dense = vec![0; values.len() / value_row * dense_row];
        let rows = dense.par_chunks_mut(dense_row).zip(values.par_chunks(value_row).zip(indices.par_chunks(index_row)));
        rows.for_each(|(dense, (values, indices))| {
            self.specialized(
                #[inline(always)]
                |this| {
                    for (slot, value) in values.chunks_exact(this.size).enumerate() {
                        dense[(slot / this.kept * this.group + this.index(indices, slot)) * this.size..][..this.size]
                            .copy_from_slice(value);
                    }
                },
            );
        });
        dense
    }

    /// A group with too few non-zeros keeps its negative zeros, and then its first others.
    pub(super) fn pack(self, dense: &[u8]) -> [Vec<u8>; 2] {
        let [dense_row, value_row, index_row] = self.row_bytes();
        let (mut values, mut indices) = (vec![0; self.rows * value_row], vec![0; self.rows * index_row]);
        let rows =
            dense.par_chunks(dense_row).zip(values.par_chunks_mut(value_row).zip(indices.par_chunks_mut(index_row)));
        rows.for_each(|(dense, (values, indices))| {
            self.specialized(
                #[inline(always)]
                |this| {
                    for (number, group) in dense.chunks_exact(this.group * this.size).enumerate() {
                        let mut mask = this.choose(group);
                        for slot in number * this.kept..(number + 1) * this.kept {
                            let (member, bit) = (mask.trailing_zeros() as usize, slot * this.bits);
                            mask &= mask - 1;
                            values[slot * this.size..][..this.size]
                                .copy_from_slice(&group[member * this.size..][..this.size]);
                            let pair = ((member << (bit % 8)) as u16).to_le_bytes();
                            indices[bit / 8..].iter_mut().zip(pair).for_each(|(byte, bits)| *byte |= bits);
                        }
                    }
                },
            );
        });
        [values, indices]
    }

    #[inline(always)]
    fn choose(self, group: &[u8]) -> u32 {
        let members = |top_bits: u8| {
            let is_set = |value: &[u8]| {
                value[..self.size - 1].iter().fold(value[self.size - 1] & top_bits, |any, byte| any | byte) != 0
            };
            group.chunks_exact(self.size).rfold(0u32, |mask, value| mask << 1 | u32::from(is_set(value)))
        };
        let mut mask = members(0x7f);
        while (mask.count_ones() as usize) < self.kept {
            let free = Some(members(0xff) & !mask).filter(|&signed| signed != 0).unwrap_or(!mask);
            mask |= 1 << free.trailing_zeros();
        }
        mask
    }
}

#[cfg(test)]
mod tests {
    use safetensors::Dtype;

    use super::*;

    #[test]
    fn every_pattern_and_type_comes_back_bit_for_bit() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (group, dtype) in
            (2..=32).flat_map(|group| [Dtype::BF16, Dtype::F32, Dtype::F64].map(|dtype| (group, dtype)))
        {
            let (pattern, size) = (Pattern::new(rng.u32(1..group), group).unwrap(), dtype.bitsize() / 8);
            let mut dense = vec![0; 9 * group as usize * size];
            for members in dense.chunks_mut(group as usize * size) {
                let count = rng.usize(..=pattern.kept() as usize);
                // Ordinary values, and negative zeros.
                rng.choose_multiple(members.chunks_mut(size), count)
                    .into_iter()
                    .for_each(|value| value[size - 1] = [0x3f, 0x80][rng.usize(..2)]);
            }
            let layout =
                Layout::of(&Tensor::plain(String::new(), dtype, vec![3, 3 * u64::from(group)], 0, 0..0), pattern);
            let [values, indices] = layout.pack(&dense);
            assert!(layout.is_sound(&indices) && layout.unpack(&values, &indices) == dense, "{pattern} {dtype:?}");
        }
    }

    #[test]
    fn two_of_four_has_the_indices_of_the_tensor_cores() {
        let layout = Layout::of(&Tensor::plain(String::new(), Dtype::BF16, vec![1, 8], 0, 0..0), Pattern::TWO_OF_FOUR);
        assert_eq!(
            layout.pack(bytemuck::cast_slice(&[1u16, 0, 2, 0, 0, 3, 0, 4])),
            [vec![1, 0, 2, 0, 3, 0, 4, 0], vec![0b1101_1000]]
        );
        assert_eq!((layout.index_bytes(), layout.is_sound(&[0b1101_0010])), (1, false));
    }
}
