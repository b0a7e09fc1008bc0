use crate::PerItem;
use crate::matrix::{CHUNK, DType, Matrix};
use crate::select::Nm;

/// Stores +0.0 where a mask bit is clear. Other weights, and a partial last group, keep their bits.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ApplyMask {
    /// Updated: 1 x n, any float.
    pub weights: Matrix,
    /// 1 x n/M, of the pattern's mask type.
    pub mask: Matrix,
    /// N and M.
    pub pattern: Nm,
}

per_item_entry!(apply_mask: ApplyMask);

impl PerItem for ApplyMask {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.weights.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, _: u64, index: u64) {
        let col = index * CHUNK as u64;
        // The weights first, so that they are on their way while the mask is fetched.
        let mut words = self.weights.load_words(0, col);
        let kept = self.kept_from(col);
        let ones = |bit: usize| 0u32.wrapping_sub(kept >> bit & 1);
        if self.weights.dtype == DType::F32 {
            (0..CHUNK).for_each(|i| words[i] &= ones(i));
        } else {
            (0..CHUNK / 2).for_each(|i| words[i] &= ones(2 * i) & 0xffff | ones(2 * i + 1) << 16);
        }
        self.weights.store_words(0, col, words);
    }
}

impl ApplyMask {
    /// One bit for each weight of the chunk at `col`.
    #[inline(always)]
    unsafe fn kept_from(&self, col: u64) -> u32 {
        let group_mask = |mask: Matrix, group| if group < mask.cols { mask.bits(0, group) } else { u32::MAX };
        let m = self.pattern.m;
        if m == 4 {
            let mask = self.mask.known(DType::U8);
            return group_mask(mask, col / 4) & 15 | group_mask(mask, col / 4 + 1) << 4;
        }
        if m >= CHUNK as u32 && m.is_power_of_two() {
            return group_mask(self.mask, col >> m.trailing_zeros()) >> (col as u32 & (m - 1));
        }
        let mut group = col / u64::from(m).max(1);
        let mut skipped = (col - group * u64::from(m)) as u32;
        let (mut kept, mut filled) = (0, 0);
        while filled < CHUNK as u32 {
            kept |= (group_mask(self.mask, group) & (u32::MAX >> (32 - m))) >> skipped << filled;
            (group, filled, skipped) = (group + 1, filled + m - skipped, 0);
        }
        kept
    }
}
