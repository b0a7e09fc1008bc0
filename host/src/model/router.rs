//! Top-k softmax routing on the host, and its gradient.
//!
//! A slot is one token in one of its experts. Slots are sorted by expert, so that each expert takes one GEMM.

use tb_kernels::math::exp;

use super::spec::MoeSpec;

/// Where the tokens of a batch go.
pub(super) struct Routing {
    experts: usize,
    top_k: usize,
    normalizes_top_k: bool,
    /// For each token, the weight that each expert has or would have had.
    probabilities: Vec<f32>,
    /// For each token, its experts from the likeliest down.
    choices: Vec<Choice>,
    /// Where each expert's slots end.
    pub expert_ends: Vec<u64>,
}

#[derive(Clone, Copy)]
struct Choice {
    expert: usize,
    slot: u32,
}

impl Routing {
    /// Routes tokens by their logits. Ties go to the lower expert.
    pub fn new(spec: &MoeSpec, mut logits: Vec<f32>) -> Self {
        let (experts, top_k) = (spec.experts.down.experts as usize, spec.top_k as usize);
        let (mut choices, mut counts, mut ranking) = (Vec::new(), vec![0; experts], Vec::new());
        for row in logits.chunks_mut(experts) {
            ranking.clear();
            ranking.extend(0..experts);
            let by_logit = |&a: &usize, &b: &usize| row[b].total_cmp(&row[a]).then(a.cmp(&b));
            ranking.select_nth_unstable_by(top_k - 1, by_logit);
            let chosen = &mut ranking[..top_k];
            chosen.sort_unstable_by(by_logit);
            let top = row[chosen[0]];
            row.iter_mut().for_each(|logit| *logit = exp(*logit - top));
            let total: f32 =
                if spec.normalizes_top_k { chosen.iter().map(|&expert| row[expert]).sum() } else { row.iter().sum() };
            row.iter_mut().for_each(|probability| *probability /= total);
            for &expert in &*chosen {
                choices.push(Choice { expert, slot: counts[expert] });
                counts[expert] += 1;
            }
        }
        let expert_ends: Vec<u64> =
            counts.iter().scan(0, |end, &count| Some(*end + u64::from(count)).inspect(|&next| *end = next)).collect();
        for Choice { expert, slot } in &mut choices {
            *slot += expert_ends[*expert] as u32 - counts[*expert];
        }
        Self { experts, top_k, normalizes_top_k: spec.normalizes_top_k, probabilities: logits, choices, expert_ends }
    }

    /// For each token, its slots.
    pub fn slots_by_token(&self) -> Vec<u32> {
        self.choices.iter().map(|choice| choice.slot).collect()
    }

    /// For each token, the weights of its slots.
    pub fn weights_by_token(&self) -> Vec<f32> {
        let weight =
            |(number, choice): (usize, &Choice)| self.probabilities[number / self.top_k * self.experts + choice.expert];
        self.choices.iter().enumerate().map(weight).collect()
    }

    /// For each slot, its token.
    pub fn tokens_by_slot(&self) -> Vec<u32> {
        self.by_slot((0..self.choices.len()).map(|number| (number / self.top_k) as u32))
    }

    /// For each slot, its weight.
    pub fn weights_by_slot(&self) -> Vec<f32> {
        self.by_slot(self.weights_by_token())
    }

    fn by_slot<T: Copy + Default>(&self, by_token: impl IntoIterator<Item = T>) -> Vec<T> {
        let mut sorted = vec![T::default(); self.choices.len()];
        self.choices.iter().zip(by_token).for_each(|(choice, value)| sorted[choice.slot as usize] = value);
        sorted
    }

    /// The gradient of the logits. `weighted` has, for each slot, its weight times that weight's gradient.
    pub fn backward(&self, weighted: &[f32]) -> Vec<f32> {
        let mut d_logits = Vec::new();
        for (choices, probabilities) in self.choices.chunks(self.top_k).zip(self.probabilities.chunks(self.experts)) {
            let total: f32 = choices.iter().map(|choice| weighted[choice.slot as usize]).sum();
            let first = d_logits.len();
            // A softmax over the chosen experts alone does not depend on the others' logits.
            d_logits.extend(probabilities.iter().map(|own| if self.normalizes_top_k { 0.0 } else { -own * total }));
            for &Choice { expert, slot } in choices {
                d_logits[first + expert] = weighted[slot as usize] - probabilities[expert] * total;
            }
        }
        d_logits
    }
}
