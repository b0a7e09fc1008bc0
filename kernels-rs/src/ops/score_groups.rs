use crate::PerItem;
use crate::math::sigmoid;
use crate::matrix::{DType, Matrix};

/// Scores equal groups of experts for a [`Route`](super::Route), by the sum of the highest two of `sigmoid(logit) + bias`.
/// NaN is left out, and what is missing counts as -∞.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ScoreGroups {
    /// tokens x experts, f32.
    pub logits: Matrix,
    /// 1 x experts, f32.
    pub bias: Matrix,
    /// Output: tokens x groups, f32.
    pub groups: Matrix,
}

per_item_entry!(score_groups: ScoreGroups);

impl PerItem for ScoreGroups {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.groups.rows, self.groups.cols)
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, group: u64) {
        let [logits, bias, groups] = [self.logits, self.bias, self.groups].map(|own| own.known(DType::F32));
        let (size, [mut best, mut second]) = (logits.cols / groups.cols.max(1), [f32::NEG_INFINITY; 2]);
        for col in group * size..(group + 1) * size {
            let key = sigmoid(logits.get(row, col)) + bias.get(0, col);
            if key > best {
                (best, second) = (key, best);
            } else if key > second {
                second = key;
            }
        }
        groups.set(row, group, best + second);
    }
}
