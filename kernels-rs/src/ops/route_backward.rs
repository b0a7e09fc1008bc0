use super::Router;
use crate::PerItem;
use crate::math::{exp, sigmoid};
use crate::matrix::{DType, Matrix};

/// The gradient of a [`Route`](super::Route)'s logits.
///
/// For a token, `total` sums `weighted` over its routed choices in turn. For an expert, `own` and `share` are `weighted`
/// and `weight / scale` of its last choice, or else 0. In a softmax over all experts, `share` is instead
/// `exp(logit - first choice's) * (its weight / scale)`, and for sigmoids that are not normalized it is 0. The gradient
/// is `own - share * total`, for sigmoids times `1 - sigmoid(logit)`. That of a gate is `weighted * (1 - weight)`. An expert or
/// a slot that is out of range stands for the last one.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RouteBackward {
    /// As the forward pass read them.
    pub logits: Matrix,
    /// As it wrote them.
    pub choices: Matrix,
    /// As it wrote them.
    pub weights: Matrix,
    /// The shape of `choices`, u32, from [`SortSlots`](super::SortSlots).
    pub slots: Matrix,
    /// slots x 1, f32: each one's weight times that weight's gradient.
    pub weighted: Matrix,
    /// Output: the shape of `logits`, bf16.
    pub d_logits: Matrix,
    /// The arithmetic.
    pub router: Router,
}

per_item_entry!(route_backward: RouteBackward);

impl PerItem for RouteBackward {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.logits.rows, self.logits.cols)
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, col: u64) {
        let Router { experts, top_k, is_sigmoid, normalizes, scale } = self.router;
        let [logits, weights, by_slot] = [self.logits, self.weights, self.weighted].map(|own| own.known(DType::F32));
        let word = |all: Matrix, choice: u32| u64::from(all.known(DType::U32).bits(row, choice.into()));
        let expert = |choice| word(self.choices, choice).min(u64::from(experts) - 1);
        let weighted = |choice| by_slot.get(word(self.slots, choice).min(by_slot.rows - 1), 0);
        let out = self.d_logits.known(DType::Bf16);
        if col == experts.into() {
            return out.set(row, col, weighted(top_k) * (1.0 - weights.get(row, top_k.into())));
        }
        let (logit, [mut total, mut own, mut share]) = (logits.get(row, col), [0.0; 3]);
        for choice in 0..top_k {
            total += weighted(choice);
            if expert(choice) == col {
                (own, share) = (weighted(choice), weights.get(row, choice.into()) / scale);
            }
        }
        if !normalizes {
            share =
                if is_sigmoid { 0.0 } else { exp(logit - logits.get(row, expert(0))) * (weights.get(row, 0) / scale) };
        }
        out.set(row, col, (own - share * total) * if is_sigmoid { 1.0 - sigmoid(logit) } else { 1.0 });
    }
}
