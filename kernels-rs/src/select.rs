//! Choosing N of M.

use crate::matrix::{CHUNK, DType, Matrix};

/// The largest M: a group's mask is one word.
pub const MAX_GROUP: u32 = 32;
const _: () = assert!(MAX_GROUP <= u32::BITS, "a mask has a bit for each member of its group");

/// Keep `n` of every `m` neighbours, with 0 < n < m ≤ [`MAX_GROUP`]. Bit `i` of a group's mask keeps element `i`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nm {
    /// Elements kept in a group.
    pub n: u32,
    /// Elements in a group.
    pub m: u32,
}

impl Nm {
    /// The pattern of sparse tensor cores.
    pub const TWO_OF_FOUR: Self = Self { n: 2, m: 4 };

    /// Groups of one: the mask of an unstructured selection.
    pub const EACH: Self = Self { n: 1, m: 1 };

    /// The narrowest type that holds a group's mask.
    #[inline]
    pub const fn mask_dtype(self) -> DType {
        match self.m {
            ..=8 => DType::U8,
            9..=16 => DType::U16,
            _ => DType::U32,
        }
    }

    /// One bit for each weight of the chunk at `col`, from a row of masks. Higher bits are unspecified.
    ///
    /// # Safety
    ///
    /// `mask` is a live row of this pattern's mask type.
    #[inline(always)]
    pub(crate) unsafe fn kept_from(self, mask: &Matrix, col: u64) -> u32 {
        let group_mask = |mask: Matrix, group| if group < mask.cols { mask.bits(0, group) } else { u32::MAX };
        let m = self.m;
        if m == 4 {
            let mask = mask.known(DType::U8);
            return group_mask(mask, col / 4) & 15 | group_mask(mask, col / 4 + 1) << 4;
        }
        if m >= CHUNK as u32 && m.is_power_of_two() {
            return group_mask(*mask, col >> m.trailing_zeros()) >> (col as u32 & (m - 1));
        }
        let mut group = col / u64::from(m).max(1);
        let mut skipped = (col - group * u64::from(m)) as u32;
        let (mut kept, mut filled) = (0, 0);
        while filled < CHUNK as u32 {
            kept |= (group_mask(*mask, group) & (u32::MAX >> (32 - m))) >> skipped << filled;
            (group, filled, skipped) = (group + 1, filled + m - skipped, 0);
        }
        kept
    }

    /// The mask of the `n` highest of `key(0)` to `key(m - 1)`; ties keep the lower index.
    #[inline(always)]
    pub fn highest(self, key: impl Fn(u32) -> u32) -> u32 {
        match self.m {
            ..=8 => self.highest_in_registers::<8>(key),
            9..=16 => self.highest_in_registers::<16>(key),
            _ => self.highest_in_registers::<32>(key),
        }
    }

    #[inline(always)]
    fn highest_in_registers<const ROOM: usize>(self, key: impl Fn(u32) -> u32) -> u32 {
        // Padding has the lowest key and the highest indices, so it loses every comparison.
        let mut keys = [0; ROOM];
        for index in 0..ROOM {
            if (index as u32) < self.m {
                keys[index] = key(index as u32);
            }
        }
        let mut mask = 0;
        for index in 0..self.m {
            let own = key(index);
            let mut rank = 0;
            for other in 0..ROOM {
                rank += u32::from(outranks(keys[other], other as u32, own, index));
            }
            mask |= u32::from(rank < self.n) << index;
        }
        mask
    }
}

/// Whether one member of a group is kept before another.
#[inline(always)]
pub(crate) fn outranks(key: u32, index: u32, other_key: u32, other_index: u32) -> bool {
    (key > other_key) | ((key == other_key) & (index < other_index))
}

/// An integer that sorts as the score does, with both zeros equal and every NaN above infinity.
#[inline(always)]
pub fn score_key(score: f32) -> u32 {
    let magnitude = score.abs().to_bits();
    let signed = if score < 0.0 { 0x8000_0000 - magnitude } else { 0x8000_0000 + magnitude };
    if score.is_nan() { u32::MAX } else { signed }
}

/// The mask of the two highest of four keys; ties keep the lower index.
#[inline(always)]
pub fn highest_two([a, b, c, d]: [u32; 4]) -> u32 {
    let (ab, ac, ad, bc, bd, cd) = (a >= b, a >= c, a >= d, b >= c, b >= d, c >= d);
    let two_of = |x: bool, y: bool, z: bool| u32::from((x & y) | (z & (x | y)));
    two_of(ab, ac, ad) | two_of(!ab, bc, bd) << 1 | two_of(!ac, !bc, cd) << 2 | two_of(!ad, !bd, !cd) << 3
}
