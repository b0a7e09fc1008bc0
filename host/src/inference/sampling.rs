//! Draws a token from logits on the host: greedily, or with a temperature and top-p.

use fastrand::Rng;

use crate::device::rows::first_largest;
use crate::types::{Error, Result};

/// How a token is drawn.
#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// Divides the logits. With 0, the likeliest token is taken.
    pub temperature: f64,
    /// Only the likeliest tokens that have this share together are drawn from.
    pub top_p: f64,
    /// Decides the draws.
    pub seed: u64,
}

impl Sampling {
    /// Always takes the likeliest token.
    pub const GREEDY: Self = Self { temperature: 0.0, top_p: 1.0, seed: 0 };

    pub(super) fn draw(self, logits: &[f32], rng: &mut Rng) -> Result<u32> {
        let likeliest = argmax(logits)?;
        if self.temperature == 0.0 {
            return Ok(likeliest);
        }
        let weight = |logit: f32| {
            f64::from(tb_kernels::math::exp(
                (logit - logits[likeliest as usize]) / (self.temperature as f32).max(1e-20),
            ))
        };
        let mut tokens: Vec<(f64, u32)> = logits.iter().zip(0..).map(|(&logit, id)| (weight(logit), id)).collect();
        let total = |tokens: &[(f64, u32)]| tokens.iter().map(|token| token.0).sum::<f64>();
        let reaching = |tokens: &[(f64, u32)], mut goal: f64| {
            tokens
                .iter()
                .position(|token| {
                    goal -= token.0;
                    goal <= 0.0
                })
                .unwrap_or(tokens.len() - 1)
        };
        if self.top_p < 1.0 {
            // The tokens below this bound weigh less together than what top-p leaves out, so they need no sorting.
            let (all, count) = (total(&tokens), tokens.len() as f64);
            tokens.retain(|token| token.0 >= all * (1.0 - self.top_p) / count || token.1 == likeliest);
            tokens.sort_by(|a, b| b.0.total_cmp(&a.0));
            tokens.truncate(reaching(&tokens, self.top_p * all) + 1);
        }
        Ok(tokens[reaching(&tokens, (1.0 - rng.f64()) * total(&tokens))].1)
    }
}

/// The index of the first of the largest logits.
fn argmax(logits: &[f32]) -> Result<u32> {
    Some(first_largest(logits))
        .filter(|&place| logits[place].is_finite())
        .map(|place| place as u32)
        .ok_or_else(overflow)
}

pub(super) fn overflow() -> Error {
    Error::Numerical("the model's output overflows on this prompt; try another".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_the_temperature_and_the_nucleus() {
        let shares = |temperature, top_p| {
            let (mut counts, mut rng) = ([0.0; 4], Rng::with_seed(3));
            for _ in 0..40_000 {
                let token =
                    Sampling { temperature, top_p, seed: 0 }.draw(&[0.1f32, 0.5, 0.1, 0.3].map(f32::ln), &mut rng);
                counts[token.unwrap() as usize] += 1.0 / 40_000.0;
            }
            counts
        };
        for (found, wanted) in [
            (shares(0.0, 1.0), [0.0, 1.0, 0.0, 0.0]),
            (shares(1.0, 1.0), [0.1, 0.5, 0.1, 0.3]),
            (shares(0.5, 1.0), [1.0 / 36.0, 25.0 / 36.0, 1.0 / 36.0, 9.0 / 36.0]),
            (shares(1.0, 0.7), [0.0, 0.625, 0.0, 0.375]),
            (shares(1.0, 1e-9), [0.0, 1.0, 0.0, 0.0]),
        ] {
            assert!(
                found.iter().zip(wanted).all(|(found, wanted): (&f64, f64)| (found - wanted).abs() < 0.01),
                "{found:?}"
            );
        }
        assert!(argmax(&[1.0, f32::NAN]).is_err());
    }
}
