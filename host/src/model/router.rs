//! Top-k routing on the host, by a softmax or by sigmoids, and its gradient.
//!
//! A slot is one token in one of its experts. Slots are sorted by expert, so that each expert takes one GEMM. A shared
//! expert counts as the last one, which every token chooses.

use tb_kernels::math::exp;

use super::spec::{MoeSpec, SigmoidSpec};

/// Where the tokens of a batch go.
pub(super) struct Routing<'a> {
    spec: &'a MoeSpec,
    /// The shape of the logits: each one's sigmoid, or the weight that a softmax gives or would have given its expert.
    scores: Vec<f32>,
    /// For each token, its experts from the likeliest down, and then any shared one.
    choices: Vec<Choice>,
    /// Where each routed expert's slots end.
    pub expert_ends: Vec<u64>,
}

#[derive(Clone, Copy)]
struct Choice {
    expert: usize,
    slot: u32,
    weight: f32,
}

fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + exp(-logit))
}

/// The indices of the highest keys, from the top down. Ties go to the lower index.
fn highest<'a>(count: usize, keys: &[f32], ranking: &'a mut Vec<usize>) -> &'a [usize] {
    ranking.clear();
    ranking.extend(0..keys.len());
    let by_key = |&a: &usize, &b: &usize| keys[b].total_cmp(&keys[a]).then(a.cmp(&b));
    ranking.select_nth_unstable_by(count - 1, by_key);
    ranking[..count].sort_unstable_by(by_key);
    &ranking[..count]
}

/// What a sigmoid router chooses by: each score plus its bias, or -∞ outside the best groups.
fn selection_keys(spec: &SigmoidSpec, scores: &[f32], bias: &[f32], ranking: &mut Vec<usize>) -> Vec<f32> {
    let mut keys = Vec::from_iter(scores.iter().zip(bias).map(|(score, bias)| score + bias));
    let size = keys.len() / spec.groups as usize;
    let best_two = |group: &[f32]| highest(2, group, ranking).iter().map(|&expert| group[expert]).sum();
    let sums: Vec<f32> = keys.chunks(size).map(best_two).collect();
    for &group in &highest(sums.len(), &sums, ranking)[spec.top_groups as usize..] {
        keys[group * size..][..size].fill(f32::NEG_INFINITY);
    }
    keys
}

/// Turns one token's logits into scores, and gives its experts with the factor from their scores to their weights.
fn choose<'a>(spec: &MoeSpec, row: &mut [f32], bias: &[f32], ranking: &'a mut Vec<usize>) -> (&'a [usize], f32) {
    let sum_of = |row: &[f32], chosen: &[usize]| chosen.iter().map(|&expert| row[expert]).sum::<f32>();
    if let Some(router) = &spec.sigmoid {
        row.iter_mut().for_each(|logit| *logit = sigmoid(*logit));
        let keys = selection_keys(router, row, bias, ranking);
        let chosen = highest(spec.top_k as usize, &keys, ranking);
        return (chosen, router.scale / if spec.normalizes_top_k { sum_of(row, chosen) + 1e-20 } else { 1.0 });
    }
    let chosen = highest(spec.top_k as usize, row, ranking);
    let top = row[chosen[0]];
    row.iter_mut().for_each(|logit| *logit = exp(*logit - top));
    let total = if spec.normalizes_top_k { sum_of(row, chosen) } else { row.iter().sum() };
    row.iter_mut().for_each(|probability| *probability /= total);
    (chosen, 1.0)
}

impl<'a> Routing<'a> {
    /// Routes tokens by their logits. Only a sigmoid router has a `bias`.
    pub fn new(spec: &'a MoeSpec, mut logits: Vec<f32>, bias: &[f32]) -> Self {
        let experts = spec.experts.down.experts as usize;
        let (mut choices, mut counts, mut ranking) = (Vec::new(), vec![0; experts + 1], Vec::new());
        for row in logits.chunks_mut(spec.router_rows() as usize) {
            let (row, gate) = row.split_at_mut(experts);
            let (chosen, factor) = choose(spec, row, bias, &mut ranking);
            gate.iter_mut().for_each(|logit| *logit = sigmoid(*logit));
            let shared = spec.shared.as_ref().map(|_| (experts, gate.first().copied().unwrap_or(1.0)));
            for (expert, weight) in chosen.iter().map(|&expert| (expert, factor * row[expert])).chain(shared) {
                choices.push(Choice { expert, slot: counts[expert], weight });
                counts[expert] += 1;
            }
        }
        let mut expert_ends: Vec<u64> =
            counts.iter().scan(0, |end, &count| Some(*end + u64::from(count)).inspect(|&next| *end = next)).collect();
        for Choice { expert, slot, .. } in &mut choices {
            *slot += expert_ends[*expert] as u32 - counts[*expert];
        }
        expert_ends.truncate(experts);
        Self { spec, scores: logits, choices, expert_ends }
    }

    /// For each token, its slots.
    pub fn slots_by_token(&self) -> Vec<u32> {
        self.choices.iter().map(|choice| choice.slot).collect()
    }

    /// For each token, the weights of its slots.
    pub fn weights_by_token(&self) -> Vec<f32> {
        self.choices.iter().map(|choice| choice.weight).collect()
    }

    /// For each slot, its token.
    pub fn tokens_by_slot(&self) -> Vec<u32> {
        self.by_slot((0..self.choices.len() as u64).map(|number| (number / self.spec.slots_per_token()) as u32))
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
        let (spec, mut d_logits) = (self.spec, vec![0.0; self.scores.len()]);
        let (width, experts) = (spec.router_rows() as usize, self.expert_ends.len());
        let rows = self.scores.chunks(width).zip(d_logits.chunks_mut(width));
        for (choices, (scores, d_logits)) in self.choices.chunks(spec.slots_per_token() as usize).zip(rows) {
            let (routed, shared) = choices.split_at(spec.top_k as usize);
            let total: f32 = routed.iter().map(|choice| weighted[choice.slot as usize]).sum();
            // Only a softmax over all experts depends on the logits of those that were not chosen.
            if spec.sigmoid.is_none() && !spec.normalizes_top_k {
                d_logits.iter_mut().zip(&scores[..experts]).for_each(|(d_logit, score)| *d_logit = -score * total);
            }
            for &Choice { expert, slot, weight } in routed {
                let own = weighted[slot as usize];
                d_logits[expert] = match &spec.sigmoid {
                    None => own - weight * total,
                    Some(router) if spec.normalizes_top_k => {
                        (1.0 - scores[expert]) * (own - weight / router.scale * total)
                    }
                    Some(_) => (1.0 - scores[expert]) * own,
                };
            }
            if let ([d_gate], [Choice { slot, weight, .. }]) = (&mut d_logits[experts..], shared) {
                *d_gate = (1.0 - weight) * weighted[*slot as usize];
            }
        }
        d_logits
    }
}
