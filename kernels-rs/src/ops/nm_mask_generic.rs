use crate::PerItem;
use crate::matrix::Matrix;
use crate::select::{Nm, score_key};

/// Keeps the N largest signed scores in every M. A partial last group is ignored.
///
/// Ties keep the lower index. NaN counts as larger than any number, so a mask always has exactly N bits.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NmMaskGeneric {
    /// 1 x n, any float.
    pub scores: Matrix,
    /// Output: 1 x n/M, of the pattern's mask type.
    pub mask: Matrix,
    /// N and M.
    pub pattern: Nm,
}

per_item_entry!(nm_mask_generic: NmMaskGeneric);

impl PerItem for NmMaskGeneric {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (1, self.mask.cols)
    }

    #[inline(always)]
    unsafe fn item(&self, _: u64, index: u64) {
        let first = index * u64::from(self.pattern.m);
        let mask = self.pattern.highest(|member| score_key(self.scores.get(0, first + u64::from(member))));
        self.mask.set_bits(0, index, mask);
    }
}
