use crate::PerItem;
use crate::math::{exp, ln, sigmoid};
use crate::matrix::{DType, Matrix};

/// The gates of a [`DeltaRule`](super::DeltaRule), from two logits `b` and `a` of each head: `β = sigmoid(b)`, and
/// `α = exp(-exp(log_rate) * softplus(a + bias))`. The softplus is `ln(1 + exp(x))`, or `x` above 20.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DeltaGates {
    /// tokens x (2 x heads), f32. For each group of heads, their `b` and then their `a`.
    pub logits: Matrix,
    /// 1 x heads, f32.
    pub log_rates: Matrix,
    /// 1 x heads, f32.
    pub bias: Matrix,
    /// Output: the shape of `logits`, f32. Each head's α and β.
    pub gates: Matrix,
    /// The heads in a group.
    pub group: u32,
}

per_item_entry!(delta_gates: DeltaGates);

impl DeltaGates {
    /// The columns of a head's `b` and `a`.
    #[inline(always)]
    pub(super) fn logits_of(head: u64, group: u32) -> [u64; 2] {
        let group = u64::from(group).max(1);
        let first = head / group * group + head;
        [first, first + group]
    }
}

impl PerItem for DeltaGates {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.logits.rows, self.bias.cols)
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, head: u64) {
        let [logits, rates, bias, gates] =
            [self.logits, self.log_rates, self.bias, self.gates].map(|own| own.known(DType::F32));
        let [b, a] = Self::logits_of(head, self.group);
        let x = logits.get(row, a) + bias.get(0, head);
        let softplus = if x > 20.0 { x } else { ln(1.0 + exp(x)) };
        gates.set(row, 2 * head, exp(-exp(rates.get(0, head)) * softplus));
        gates.set(row, 2 * head + 1, sigmoid(logits.get(row, b)));
    }
}
