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
    /// N and M. With 1:1, the mask is a byte for each weight.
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
        let kept = self.pattern.kept_from(&self.mask, col);
        let ones = |bit: usize| 0u32.wrapping_sub(kept >> bit & 1);
        if self.weights.dtype == DType::F32 {
            (0..CHUNK).for_each(|i| words[i] &= ones(i));
        } else {
            (0..CHUNK / 2).for_each(|i| words[i] &= ones(2 * i) & 0xffff | ones(2 * i + 1) << 16);
        }
        self.weights.store_words(0, col, words);
    }
}
