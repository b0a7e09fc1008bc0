//! Continuing a prompt with a whole model on the device. The host draws each token.

use fastrand::Rng;

use crate::device::{Arena, Engine};
use crate::model::{Decoder, Model, Network, Spec, Transfer};
use crate::types::{Error, Result};

/// How a token is drawn.
#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// 0 takes the likeliest.
    pub temperature: f64,
    /// Only the likeliest tokens that have this share together are drawn from.
    pub top_p: f64,
    pub seed: u64,
}

impl Sampling {
    pub const GREEDY: Self = Self { temperature: 0.0, top_p: 1.0, seed: 0 };

    fn draw(self, logits: &[f32], rng: &mut Rng) -> Result<u32> {
        let likeliest = likeliest(logits)?;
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
            // All the tokens below this are together less than what is left out, so they need no sorting.
            let (all, count) = (total(&tokens), tokens.len() as f64);
            tokens.retain(|token| token.0 >= all * (1.0 - self.top_p) / count || token.1 == likeliest);
            tokens.sort_by(|a, b| b.0.total_cmp(&a.0));
            tokens.truncate(reaching(&tokens, self.top_p * all) + 1);
        }
        Ok(tokens[reaching(&tokens, (1.0 - rng.f64()) * total(&tokens))].1)
    }
}

/// The first of the largest logits.
pub(super) fn likeliest(logits: &[f32]) -> Result<u32> {
    // Integers that sort as the numbers do, with NaN on top, whose maximum is found by vectors.
    let key = |logit: &f32| tb_kernels::score_key(*logit) as i32 ^ i32::MIN;
    let tops = logits.chunks(256).map(|run| run.iter().map(key).fold(i32::MIN, i32::max));
    let (run, top) = tops.enumerate().fold((0, i32::MIN), |best, next| if next.1 > best.1 { next } else { best });
    let place = (256 * run..logits.len()).find(|&place| key(&logits[place]) == top && logits[place].is_finite());
    place
        .map(|place| place as u32)
        .ok_or_else(|| Error::Numerical("the model's output overflows on this prompt; try another".into()))
}

/// The memory to continue one prompt at a time.
pub struct Continuer {
    transfer: Transfer,
    network: Network,
    decoder: Decoder,
}

impl Continuer {
    /// Plans for prompts of up to so many tokens, and for that length with what follows.
    pub fn new(arena: &mut Arena, spec: &Spec, network: Network, [prompt, length]: [u64; 2]) -> Self {
        Self {
            transfer: Transfer::new(arena),
            network,
            decoder: Decoder::for_prompts(arena, spec, [1, length], prompt),
        }
    }

    pub fn load(&self, engine: &Engine, model: &Model) -> Result<()> {
        self.network.load(engine, self.transfer, model)
    }

    /// Shows `take` each new token, until that gives false or there are `most`.
    pub fn run(
        &self,
        engine: &Engine,
        spec: &Spec,
        (prompt, most): (&[u32], u64),
        sampling: Sampling,
        mut take: impl FnMut(u32) -> Result<bool>,
    ) -> Result<()> {
        let (decoding, mut rng, mut logits) =
            (self.decoder.start(engine, (spec, &self.network), 1)?, Rng::with_seed(sampling.seed), Vec::new());
        decoding.read_prompt(0, prompt)?;
        for written in 0..most {
            decoding.fetch_logits(&mut logits)?;
            let token = sampling.draw(&logits[..spec.vocabulary as usize], &mut rng)?;
            // A GPU works on the next token while this one is shown.
            if written + 1 < most {
                decoding.append(&[token], prompt.len() as u64 + written)?;
            }
            if !take(token)? {
                break;
            }
        }
        engine.synchronize()
    }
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
        assert!(likeliest(&[1.0, f32::NAN]).is_err());
    }
}
