use super::DeltaGates;
use crate::PerItem;
use crate::math::{exp, sigmoid};
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// The gradient of the logits of [`DeltaGates`].
///
/// That of `ln α` is `c`, which sums a head's terms from +0, from a sequence's last token back to this one. Then `a` gets
/// `c * (-exp(log_rate) * sigmoid(a + bias))`, and `b` gets `d_beta * (β * (1 - β))`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DeltaGatesBackward {
    /// As the forward pass read them.
    pub logits: Matrix,
    /// As it read them.
    pub log_rates: Matrix,
    /// As it read it.
    pub bias: Matrix,
    /// As a [`DeltaRuleBackward`](super::DeltaRuleBackward) writes them.
    pub d_gates: Matrix,
    /// Output: the shape of `logits`, bf16.
    pub d_logits: Matrix,
    /// The heads in a group.
    pub group: u32,
    /// The tokens of a sequence.
    pub window: u32,
}

per_item_entry!(delta_gates_backward: DeltaGatesBackward, threads = 32, resident = 4);

impl PerItem for DeltaGatesBackward {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.logits.rows / u64::from(self.window).max(1), self.bias.cols)
    }

    #[inline(always)]
    unsafe fn item(&self, sequence: u64, head: u64) {
        let [logits, rates, bias, d_gates] =
            [self.logits, self.log_rates, self.bias, self.d_gates].map(|own| own.known(DType::F32));
        let ([b, a], out, first) = (
            DeltaGates::logits_of(head, self.group),
            self.d_logits.known(DType::Bf16),
            sequence * u64::from(self.window),
        );
        let (rate, bias, mut left, mut sum) =
            (-exp(rates.get(0, head)), bias.get(0, head), u64::from(self.window), 0.0);
        while left > 0 {
            // Several tokens are loaded together, because the sum waits for each.
            let row = |back: usize| first + (left - 1).saturating_sub(back as u64);
            let column = |all: Matrix, col| chunk_of(|back| all.get(row(back), col));
            let (terms, d_betas, bs, rates) =
                (column(d_gates, 2 * head), column(d_gates, 2 * head + 1), column(logits, b), column(logits, a));
            for back in 0..CHUNK {
                if (back as u64) < left {
                    sum += terms[back];
                    out.set(row(back), a, sum * (rate * sigmoid(rates[back] + bias)));
                    out.set(row(back), b, d_betas[back] * (sigmoid(bs[back]) * (1.0 - sigmoid(bs[back]))));
                }
            }
            left = left.saturating_sub(CHUNK as u64);
        }
    }
}
