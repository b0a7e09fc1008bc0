//! Judges each stage on held-out text, so that one that harms the model is dropped and a collapse is never quiet.
//!
//! The measure is the divergence from the dense model. Unlike perplexity, it does not depend on which tokens the text
//! happens to have next, so a little text is enough.
//!
//! A few long windows have only a few first tokens. Yet a model builds its attention sink on the first token, and
//! tuning can break that for just some of them. So many short windows with different first tokens are scored too.

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::{Evaluator, Journal, Span, Windows};
use crate::device::{Arena, DeviceInfo, Engine};
use crate::model::{Model, Spec};
use crate::types::{Effort, Level, Result};

const OPENING_TOKENS: u64 = 64;
/// A perplexity so many times the dense one is a collapse.
const COLLAPSE: f64 = 10.0;
/// A window is broken if its divergence is so many nats above the median one's.
const OUTLIER: f64 = 2.0;

/// How the model scored after one stage. A figure is missing if the arithmetic broke down.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StageReport {
    /// The effort that ends with this stage.
    pub effort: Effort,
    /// On the held-out windows.
    pub perplexity: Option<f64>,
    /// From the dense model on the same windows, in nats a token.
    pub kl_divergence: Option<f64>,
    /// The same on short windows that open anywhere, which only jobs that tune are scored on.
    pub opening_kl_divergence: Option<f64>,
    /// The share of all those windows that diverge far more than the others.
    pub broken_share: f64,
    /// Whether it helped, and so is in the result.
    pub kept: bool,
}

/// The plan for scoring.
pub struct Guard {
    /// For the held-out windows, then for the short ones.
    evaluators: Vec<Evaluator>,
}

/// A quarter of the held-out tokens, or at least one window.
fn opening_span(held_out: Span) -> Span {
    let window = OPENING_TOKENS.min(held_out.window);
    Span { tokens: (held_out.tokens / 4 / window).max(1) * window, window }
}

fn openings(held_out: &Windows, spec: &Spec) -> Windows {
    let (span, mut rng, mut tokens) = (opening_span(held_out.span()), Rng::with_seed(0), Vec::new());
    for number in 0..span.tokens / span.window {
        let (first, start) = (tokens.len(), rng.usize(..=held_out.tokens.len() - span.window as usize));
        tokens.extend(&held_out.tokens[start..][..span.window as usize]);
        // Text alone would seldom put a rare token first.
        if number % 2 == 1 {
            tokens[first] = rng.u32(..spec.vocabulary as u32);
        }
    }
    Windows { tokens, length: span.window }
}

impl Guard {
    pub fn new(arena: &mut Arena, device: &DeviceInfo, spec: &Spec, held_out: Span, effort: Effort) -> Self {
        let spans = [held_out].into_iter().chain((effort > Effort::Fast).then(|| opening_span(held_out)));
        let evaluators =
            spans.map(|span| arena.phase(|arena| Evaluator::new(arena, device, spec, span, true))).collect();
        Self { evaluators }
    }

    /// Whether a stage's result is better than the best so far. The first always is.
    pub fn approves(
        &self,
        engine: &Engine,
        effort: Effort,
        [sparse, dense]: [&Model; 2],
        held_out: &Windows,
        journal: &mut Journal,
    ) -> Result<bool> {
        let mut scores = Vec::new();
        for (evaluator, text) in self.evaluators.iter().zip([held_out, &openings(held_out, &dense.spec)]) {
            scores.push(evaluator.score(engine, &[sparse, dense], text, journal.observer)?);
        }
        journal.lap("score");
        let finite = |figure: Option<f64>| figure.filter(|value| value.is_finite());
        journal.found.dense_perplexity = finite(scores[0].reference_perplexity);
        if journal.found.dense_perplexity.is_none() {
            let message = "the dense model's output overflows on this text, so nothing is scored and no repair is kept";
            journal.fall_back(&format!("effort {effort}"), message);
            return Ok(effort == Effort::Fast);
        }
        let [kl_divergence, opening_kl_divergence] = [0, 1].map(|text| finite(scores.get(text)?.kl_divergence));
        let broken_share = broken_share(scores.iter().map(|score| &score.window_divergences[..]));
        let perplexity = finite(Some(scores[0].perplexity));
        let mut stage =
            StageReport { effort, perplexity, kl_divergence, opening_kl_divergence, broken_share, kept: true };
        stage.kept = best_stage(journal).is_none_or(|best| stage.improves_on(best));
        let figures = format!(
            "held-out perplexity {:.2}, KL divergence {:.3}, {:.1}% of windows broken",
            scores[0].perplexity,
            kl_divergence.unwrap_or(f64::NAN),
            100.0 * broken_share
        );
        if stage.kept {
            journal.observer.say(Level::Info, format!("after {effort}: {figures}"));
        } else {
            journal.fall_back(
                &format!("effort {effort}"),
                format!("its stage was dropped, because it did not help: {figures}"),
            );
        }
        journal.found.stages.push(stage.clone());
        Ok(stage.kept)
    }

    /// The dense and the final perplexity. A collapse is reported as loudly as the log allows.
    pub fn conclude(journal: &mut Journal) -> [Option<f64>; 2] {
        let (Some(best), Some(dense)) = (best_stage(journal).cloned(), journal.found.dense_perplexity) else {
            return [None; 2];
        };
        let (ratio, broken) = (best.perplexity.unwrap_or(f64::INFINITY) / dense, 100.0 * best.broken_share);
        if ratio > COLLAPSE || broken > 2.0 {
            let found = format!(
                "the pruned model has {ratio:.1} times the dense perplexity, and is broken on {broken:.0}% of the held-out windows"
            );
            let remedy = "try the default --method, a higher --effort or a milder --sparsity";
            journal.record(Level::Error, "COLLAPSE", format!("{found}; {remedy}"));
        }
        [Some(dense), best.perplexity]
    }
}

fn best_stage<'a>(journal: &'a Journal) -> Option<&'a StageReport> {
    journal.found.stages.iter().rfind(|stage| stage.kept)
}

impl StageReport {
    fn improves_on(&self, other: &Self) -> bool {
        let figures = |stage: &Self| {
            [stage.kl_divergence, stage.opening_kl_divergence].map(|value| value.unwrap_or(f64::INFINITY))
        };
        let ([long, short], [other_long, other_short]) = (figures(self), figures(other));
        long < other_long && short < other_short + 0.05 && self.broken_share <= other.broken_share + 0.01
    }
}

/// From the windows' divergences in each text.
fn broken_share<'a>(texts: impl Iterator<Item = &'a [f64]>) -> f64 {
    let (mut broken, mut windows) = (0, 0);
    for divergences in texts {
        let mut sorted = divergences.to_vec();
        sorted.sort_by(|a, b| a.abs().total_cmp(&b.abs()));
        broken +=
            sorted.iter().filter(|&&own| !own.is_finite() || own > sorted[(sorted.len() - 1) / 2] + OUTLIER).count();
        windows += sorted.len();
    }
    broken as f64 / windows as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_better_mean_does_not_excuse_broken_windows() {
        let stage = |kl_divergence, opening, windows: &[f64]| StageReport {
            effort: Effort::Balanced,
            perplexity: None,
            kl_divergence,
            opening_kl_divergence: Some(opening),
            broken_share: broken_share([windows].into_iter()),
            kept: true,
        };
        let before = stage(Some(1.2), 1.3, &[1.0, 1.2, 0.9, 1.5]);
        assert!(stage(Some(0.6), 0.7, &[0.5, 0.6, 0.4, 0.9]).improves_on(&before));
        assert!(!stage(Some(0.6), 0.7, &[0.2, 0.1, 0.2, 4.0]).improves_on(&before));
        assert!(!stage(Some(0.6), 0.7, &[0.2, 0.1, 0.2, -f64::NAN]).improves_on(&before));
        assert!(!stage(Some(0.6), 2.0, &[0.5; 4]).improves_on(&before));
        assert!(!stage(Some(1.3), 0.7, &[0.5; 4]).improves_on(&before));
        assert!(!stage(None, 0.7, &[0.5; 4]).improves_on(&before));
    }
}
