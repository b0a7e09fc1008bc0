//! Judges each stage on held-out text, so that one that harms the model is dropped and a collapse is never quiet.
//!
//! A few long windows have only a few first tokens. Yet a model builds its attention sink on the first token, and
//! tuning can break that for just some of them. So many short windows with different first tokens are scored too.

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::{Evaluation, Evaluator, Journal, Span, Windows};
use crate::device::{Arena, DeviceInfo, Engine};
use crate::model::{Model, Spec};
use crate::types::{Effort, Level, Result};

const OPENING_TOKENS: u64 = 64;
/// A perplexity so many times the dense one is a collapse.
const COLLAPSE: f64 = 10.0;
/// So is a window that has lost so many more nats a token than the median one.
const OUTLIER: f64 = 2.0;

/// How the model scored after one stage.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StageReport {
    /// The effort that ends with this stage.
    pub effort: Effort,
    /// On the held-out windows, unless the arithmetic broke down.
    pub perplexity: Option<f64>,
    /// On short windows of the same text that open anywhere.
    pub opening_perplexity: Option<f64>,
    /// The share of all those windows that lost far more than the others.
    pub broken_share: f64,
    /// Whether it helped, and so is in the result.
    pub kept: bool,
}

/// The plan for scoring, and the scores so far.
pub struct Guard {
    evaluators: [Evaluator; 2],
    texts: [Windows; 2],
    dense: Vec<Evaluation>,
    best: Option<StageReport>,
}

/// A quarter of the held-out tokens, or at least one window.
fn openings(held_out: Span) -> Span {
    let window = OPENING_TOKENS.min(held_out.window);
    Span { tokens: (held_out.tokens / 4 / window).max(1) * window, window }
}

impl Guard {
    pub fn new(arena: &mut Arena, device: &DeviceInfo, spec: &Spec, held_out: Span) -> Self {
        let evaluators = [held_out, openings(held_out)]
            .map(|span| arena.phase(|arena| Evaluator::new(arena, device, spec, span, false)));
        Self { evaluators, texts: Default::default(), dense: Vec::new(), best: None }
    }

    /// Scores the dense model.
    pub fn start(&mut self, engine: &Engine, dense: &Model, held_out: &Windows, journal: &mut Journal) -> Result<()> {
        let (span, mut rng, mut tokens) = (openings(held_out.span()), Rng::with_seed(0), Vec::new());
        for number in 0..span.tokens / span.window {
            let (first, start) = (tokens.len(), rng.usize(..=held_out.tokens.len() - span.window as usize));
            tokens.extend(&held_out.tokens[start..][..span.window as usize]);
            // Text alone would seldom put a rare token first.
            if number % 2 == 1 {
                tokens[first] = rng.u32(..dense.spec.vocabulary as u32);
            }
        }
        self.texts = [held_out.clone(), Windows { tokens, length: span.window }];
        self.dense = self
            .score(engine, dense, journal)?
            .into_iter()
            .map(|score| score.finite("the dense model"))
            .collect::<Result<_>>()?;
        Ok(())
    }

    fn score(&self, engine: &Engine, model: &Model, journal: &mut Journal) -> Result<Vec<Evaluation>> {
        let score =
            |(evaluator, text): (&Evaluator, _)| evaluator.score(engine, &[model], text, "scoring", journal.observer);
        let scores = self.evaluators.iter().zip(&self.texts).map(score).collect();
        journal.lap("score");
        scores
    }

    /// Whether a stage's result is better than the best so far. The first always is.
    pub fn approves(&mut self, engine: &Engine, effort: Effort, model: &Model, journal: &mut Journal) -> Result<bool> {
        let scores = self.score(engine, model, journal)?;
        let [perplexity, opening_perplexity] =
            [0, 1].map(|text| Some(scores[text].perplexity).filter(|value| value.is_finite()));
        let losses =
            scores.iter().zip(&self.dense).map(|(score, dense)| [&score.window_losses[..], &dense.window_losses]);
        let mut stage =
            StageReport { effort, perplexity, opening_perplexity, broken_share: broken_share(losses), kept: true };
        stage.kept = self.best.as_ref().is_none_or(|best| stage.improves_on(best));
        let [long, short] = [0, 1].map(|text| scores[text].perplexity);
        let figures = format!(
            "held-out perplexity {long:.2}, and {short:.2} on short windows, {:.1}% of them broken",
            100.0 * stage.broken_share
        );
        match stage.kept {
            true => journal.observer.say(Level::Info, format!("after {effort}: {figures}")),
            false => journal.fall_back(
                &format!("effort {effort}"),
                format!("its stage was dropped, because it did not help: {figures}"),
            ),
        }
        self.best = if stage.kept { Some(stage.clone()) } else { self.best.take() };
        journal.stages.push(stage.clone());
        Ok(stage.kept)
    }

    /// The dense and the final perplexity. A collapse is reported as loudly as the log allows.
    pub fn conclude(&self, journal: &mut Journal) -> [Option<f64>; 2] {
        let (Some(best), Some(dense)) = (&self.best, self.dense.first()) else { return [None; 2] };
        let ratio = best.perplexity.unwrap_or(f64::INFINITY) / dense.perplexity;
        if ratio > COLLAPSE || best.broken_share > 0.02 {
            let broken = 100.0 * best.broken_share;
            let found = format!(
                "the pruned model has {ratio:.1} times the dense perplexity, and is broken on {broken:.0}% of the held-out windows"
            );
            journal.record(
                Level::Error,
                "COLLAPSE",
                format!("{found}; try the default --method, a higher --effort or a milder --sparsity"),
            );
        }
        [Some(dense.perplexity), best.perplexity]
    }
}

impl StageReport {
    fn improves_on(&self, other: &Self) -> bool {
        let figures =
            |stage: &Self| [stage.perplexity, stage.opening_perplexity].map(|value| value.unwrap_or(f64::INFINITY));
        let ([long, short], [other_long, other_short]) = (figures(self), figures(other));
        long < other_long && short < 1.05 * other_short && self.broken_share <= other.broken_share + 0.01
    }
}

/// From the windows' losses in a model and in the dense one, for each text.
fn broken_share<'a>(texts: impl Iterator<Item = [&'a [f64]; 2]>) -> f64 {
    let (mut broken, mut windows) = (0, 0);
    for [losses, dense] in texts {
        let mut lost: Vec<f64> = losses
            .iter()
            .zip(dense)
            .map(|(loss, dense)| if loss.is_finite() { loss - dense } else { f64::MAX })
            .collect();
        lost.sort_by(f64::total_cmp);
        broken += lost.iter().filter(|&&own| own > lost[(lost.len() - 1) / 2] + OUTLIER).count();
        windows += lost.len();
    }
    broken as f64 / windows as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_better_mean_does_not_excuse_broken_windows() {
        let stage = |perplexity, opening, losses: &[f64]| StageReport {
            effort: Effort::Balanced,
            perplexity,
            opening_perplexity: Some(opening),
            broken_share: broken_share([[losses, &[3.0; 4]]].into_iter()),
            kept: true,
        };
        let before = stage(Some(60.0), 90.0, &[4.0, 4.2, 3.9, 4.5]);
        assert!(stage(Some(40.0), 70.0, &[3.5, 3.6, 3.4, 3.9]).improves_on(&before));
        assert!(!stage(Some(40.0), 70.0, &[3.2, 3.1, 3.2, 7.0]).improves_on(&before));
        assert!(!stage(Some(40.0), 200.0, &[3.5; 4]).improves_on(&before));
        assert!(!stage(Some(61.0), 70.0, &[3.5; 4]).improves_on(&before));
        assert!(!stage(None, 70.0, &[f64::NAN; 4]).improves_on(&before));
    }
}
