//! The host's part of sampling: edits of the logits before the device draws from them, and log-probabilities.

use std::collections::{HashMap, HashSet};

use tb_kernels::ops::Sample;

/// How a sequence's tokens are drawn.
#[derive(Clone, Debug)]
pub struct Sampling {
    /// Divides the logits. With 0, the likeliest token is taken.
    pub temperature: f64,
    /// Only the likeliest tokens that have this share together are drawn from.
    pub top_p: f64,
    /// Only so many of the likeliest tokens are drawn from.
    pub top_k: Option<usize>,
    /// Subtracted from the logit of each token that has been written.
    pub presence_penalty: f32,
    /// The same, for each time that it was.
    pub frequency_penalty: f32,
    /// Divides the positive logits of the tokens so far, the prompt's included, and multiplies the negative ones.
    pub repetition_penalty: f32,
    /// Added to the logits of some tokens.
    pub logit_bias: Vec<(u32, f32)>,
    /// Decides the draws.
    pub seed: u64,
}

impl Sampling {
    /// Always takes the likeliest token.
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_p: 1.0,
        top_k: None,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        repetition_penalty: 1.0,
        logit_bias: Vec::new(),
        seed: 0,
    };

    /// What decides the draw of the token at a position.
    pub(super) fn stream(&self, position: usize) -> u32 {
        Sample::stream((self.seed ^ self.seed >> 32) as u32, position as u32)
    }

    /// Whether [`Self::edit`] can change what is drawn.
    pub(super) fn edits(&self) -> bool {
        let penalties = [self.presence_penalty, self.frequency_penalty, self.repetition_penalty - 1.0];
        penalties != [0.0; 3] || !self.logit_bias.is_empty() || self.truncates()
    }

    fn truncates(&self) -> bool {
        self.temperature > 0.0 && (self.top_p < 1.0 || self.top_k.is_some())
    }

    /// Applies the biases and penalties, and gives -∞ to the tokens that top-k and top-p leave out.
    pub(super) fn edit(&self, logits: &mut [f32], prompt: &[u32], written: &[u32]) {
        self.logit_bias.iter().for_each(|&(token, bias)| logits[token as usize] += bias);
        if self.repetition_penalty != 1.0 {
            for &token in HashSet::<&u32>::from_iter(prompt.iter().chain(written)) {
                let logit = &mut logits[token as usize];
                *logit = if *logit > 0.0 { *logit / self.repetition_penalty } else { *logit * self.repetition_penalty };
            }
        }
        if self.presence_penalty != 0.0 || self.frequency_penalty != 0.0 {
            let mut penalties = HashMap::new();
            for &token in written {
                *penalties.entry(token).or_insert(self.presence_penalty) += self.frequency_penalty;
            }
            penalties.into_iter().for_each(|(token, penalty)| logits[token as usize] -= penalty);
        }
        // Logits that overflowed stay as they are, so that the draw reports them.
        if let Some(top) = self.truncates().then(|| largest(logits)).filter(|top| top.is_finite()) {
            let kept = self.nucleus(logits, top);
            logits.fill(f32::NEG_INFINITY);
            kept.into_iter().for_each(|(token, logit)| logits[token as usize] = logit);
        }
    }

    /// The tokens that top-k and then top-p keep, with their logits. `top` is the largest.
    fn nucleus(&self, logits: &[f32], top: f32) -> Vec<(u32, f32)> {
        let temperature = (self.temperature as f32).max(f32::MIN_POSITIVE);
        let weight = |logit: f32| f64::from(((logit - top) / temperature).exp());
        let mut tokens = likeliest(logits, self.top_k.unwrap_or(usize::MAX));
        if self.top_p < 1.0 {
            let total: f64 = tokens.iter().map(|&(_, logit)| weight(logit)).sum();
            // The tokens below this bound weigh less together than what top-p leaves out, so they need no sorting.
            let bound = top + temperature * (total * (1.0 - self.top_p) / tokens.len() as f64).ln().min(0.0) as f32;
            tokens.retain(|&(_, logit)| logit >= bound);
            tokens.sort_unstable_by(by_likelihood);
            let mut missing = self.top_p * total;
            let last = tokens.iter().position(|&(_, logit)| {
                missing -= weight(logit);
                missing <= 0.0
            });
            tokens.truncate(last.map_or(usize::MAX, |last| last + 1));
        }
        tokens
    }
}

/// The largest logit, or NaN if there is one.
fn largest(logits: &[f32]) -> f32 {
    let (top, has_nan) =
        logits.iter().fold((f32::NEG_INFINITY, false), |(top, nan), &own| (top.max(own), nan | own.is_nan()));
    if has_nan { f32::NAN } else { top }
}

fn by_likelihood(a: &(u32, f32), b: &(u32, f32)) -> std::cmp::Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// So many of the likeliest tokens, with their logits, in no order.
fn likeliest(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    let mut tokens: Vec<_> = (0..).zip(logits.iter().copied()).collect();
    if count < tokens.len() {
        tokens.select_nth_unstable_by(count, by_likelihood);
        tokens.truncate(count);
    }
    tokens
}

/// The model's own log-probabilities at one position, before any temperature or edit.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// That of the token that stands there.
    pub own: f32,
    /// The likeliest tokens with theirs, in order.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    pub(super) fn new(logits: &[f32], token: u32, top: usize) -> Self {
        let max = largest(logits);
        let log_total = logits.iter().map(|logit| f64::from((logit - max).exp())).sum::<f64>().ln() as f32;
        let logprob = |logit: f32| logit - max - log_total;
        let mut top = likeliest(logits, top);
        top.sort_unstable_by(by_likelihood);
        Self { own: logprob(logits[token as usize]), top: top.iter().map(|&(id, own)| (id, logprob(own))).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHARES: [f32; 4] = [0.1, 0.5, 0.1, 0.3];

    #[test]
    fn draws_follow_the_temperature_and_the_nucleus() {
        for (temperature, top_p, top_k, wanted) in [
            (0.0, 1.0, None, [0.0, 1.0, 0.0, 0.0]),
            (1.0, 1.0, None, SHARES),
            (0.5, 1.0, None, [1.0 / 36.0, 25.0 / 36.0, 1.0 / 36.0, 9.0 / 36.0]),
            (1.0, 0.7, None, [0.0, 0.625, 0.0, 0.375]),
            (0.5, 0.6, None, [0.0, 1.0, 0.0, 0.0]),
            (1.0, 1e-9, None, [0.0, 1.0, 0.0, 0.0]),
            (1e-300, 0.9, None, [0.0, 1.0, 0.0, 0.0]),
            (1.0, 1.0, Some(3), [1.0 / 9.0, 5.0 / 9.0, 0.0, 3.0 / 9.0]),
            (1.0, 0.6, Some(2), [0.0, 1.0, 0.0, 0.0]),
        ] {
            let (sampling, mut logits) =
                (Sampling { temperature, top_p, top_k, ..Sampling::GREEDY }, SHARES.map(f32::ln));
            sampling.edit(&mut logits, &[], &[]);
            let mut found = [0.0; 4];
            for stream in (0..40_000).map(|position| sampling.stream(position)) {
                let noisy = |&token: &usize| logits[token] + temperature as f32 * Sample::noise(stream, token as u32);
                found[(0..4).max_by(|a, b| noisy(a).total_cmp(&noisy(b))).unwrap()] += 1.0 / 40_000.0;
            }
            assert!(found.iter().zip(wanted).all(|(found, wanted)| (found - wanted).abs() < 0.01), "{found:?}");
        }
    }

    #[test]
    fn only_the_repetition_penalty_counts_the_prompt() {
        let (presence_penalty, frequency_penalty, repetition_penalty) = (0.5, 0.25, 2.0);
        let penalties = Sampling { presence_penalty, frequency_penalty, repetition_penalty, ..Sampling::GREEDY };
        let mut logits = [4.0, -4.0, 4.0, 4.0, 4.0];
        Sampling { logit_bias: vec![(4, -1.0)], ..penalties }.edit(&mut logits, &[0, 0, 1], &[2, 3, 3]);
        assert_eq!(logits, [2.0, -8.0, 1.25, 1.0, 3.0]);
    }

    #[test]
    fn top_k_hides_no_overflow() {
        let mut logits = [1.0, -f32::NAN, 2.0];
        Sampling { temperature: 1.0, top_k: Some(1), ..Sampling::GREEDY }.edit(&mut logits, &[], &[]);
        assert!(logits[1].is_nan());
    }

    #[test]
    fn logprobs_are_those_of_the_softmax() {
        let Logprobs { own, top } = Logprobs::new(&SHARES.map(|share| share.ln() + 100.0), 3, 3);
        assert!(top.iter().map(|&(token, _)| token).eq([1, 3, 0]) && own == top[1].1);
        assert!(top.iter().all(|&(token, logprob)| (logprob.exp() - SHARES[token as usize]).abs() < 1e-5));
    }
}
