//! Judges each stage on held-out text, so that one that harms the model is dropped and a collapse is never quiet.
//!
//! The measure is the KL divergence from the dense model. Unlike perplexity, it does not depend on which tokens the text
//! happens to have next, so a little text is enough.
//!
//! A few long windows have only a few first tokens. Yet a model builds its attention sink on the first token, and
//! tuning can break that for just some of them. So many short windows with different first tokens are scored too.

use fastrand::Rng;

use crate::calibration::{TextSize, Windows};
use crate::device::{Arena, DeviceInfo, Engine};
use crate::evaluation::{Evaluation, Evaluator, broken_share, has_collapsed};
use crate::formats::Checkpoint;
use crate::journal::{Journal, StageReport};
use crate::model::{ExpertRoom, Model, Spec};
use crate::stages::StageInfo;
use crate::types::{Level, Observer, Result};

/// The length of the short windows.
const OPENING_TOKENS: u64 = 64;

/// The memory to score drafts against the dense model.
pub struct Guard<'a> {
    dense: &'a Model<'a>,
    /// One for the held-out windows, and in a job with repairs one for the short windows.
    evaluators: Vec<Evaluator<'a>>,
}

/// The short windows have a quarter of the held-out tokens, or at least one window.
fn opening_size(held_out: TextSize) -> TextSize {
    let seq_len = OPENING_TOKENS.min(held_out.seq_len);
    TextSize { tokens: (held_out.tokens / 4 / seq_len).max(1) * seq_len, seq_len }
}

/// Short windows from anywhere in the held-out text.
fn openings(held_out: &Windows, spec: &Spec) -> Windows {
    let (size, mut rng, mut tokens) = (opening_size(held_out.size()), Rng::with_seed(0), Vec::new());
    for number in 0..size.tokens / size.seq_len {
        let (first, start) = (tokens.len(), rng.usize(..=held_out.tokens.len() - size.seq_len as usize));
        tokens.extend(&held_out.tokens[start..][..size.seq_len as usize]);
        // Text alone would seldom put a rare token first.
        if number % 2 == 1 {
            tokens[first] = rng.u32(..spec.vocab_size as u32);
        }
    }
    Windows { tokens, seq_len: size.seq_len }.opened_for(spec)
}

impl<'a> Guard<'a> {
    pub fn new(
        arena: &mut Arena,
        device: &DeviceInfo,
        dense: &'a Model,
        held_out: TextSize,
        has_repairs: bool,
        experts: ExpertRoom,
    ) -> Self {
        let sizes = [held_out].into_iter().chain(has_repairs.then(|| opening_size(held_out)));
        let plan =
            |size| arena.phase(|arena| Evaluator::new(arena, device, &dense.spec, Some(&dense.spec), size, experts));
        Self { dense, evaluators: sizes.map(plan).collect() }
    }

    /// Scores a draft on the held-out windows, and then on any short ones.
    pub fn score(
        &self,
        engine: &Engine,
        draft: &Checkpoint,
        held_out: &Windows,
        observer: &dyn Observer,
    ) -> Result<Vec<Evaluation>> {
        let (models, openings) = ([draft, self.dense.checkpoint], openings(held_out, &self.dense.spec));
        let texts = self.evaluators.iter().zip([held_out, &openings]);
        texts.map(|(evaluator, text)| evaluator.score(engine, &models, text, observer)).collect()
    }

    /// Records those scores of a stage's draft, and says whether it replaces the best one so far. Only a repair can be turned down.
    pub fn approves(info: StageInfo, scores: &[Evaluation], journal: &mut Journal) -> bool {
        let StageInfo { name, effort, is_repair, .. } = info;
        let finite = |figure: Option<f64>| figure.filter(|value| value.is_finite());
        journal.results.dense_perplexity = finite(scores[0].reference_perplexity);
        if journal.results.dense_perplexity.is_none() {
            let message = "the dense model's output overflows on this text, so nothing is scored and no repair is kept";
            journal.fall_back(&format!("effort {effort}"), message);
            return !is_repair;
        }
        let [kl_divergence, opening_kl_divergence] = [0, 1].map(|text| finite(scores.get(text)?.kl_divergence));
        let broken_share = broken_share(scores.iter().map(|score| &score.window_divergences[..]));
        let perplexity = finite(Some(scores[0].perplexity));
        let mut stage = StageReport {
            name: name.into(),
            effort,
            perplexity,
            kl_divergence,
            kl_p99: finite(scores[0].kl_p99),
            opening_kl_divergence,
            broken_share,
            kept: true,
        };
        stage.kept = !is_repair || journal.results.best_stage().is_none_or(|best| stage.improves_on(best));
        let figures = format!(
            "held-out perplexity {:.2}, KL divergence {:.4} (99th percentile {:.3}), {:.1}% of windows broken",
            scores[0].perplexity,
            kl_divergence.unwrap_or(f64::NAN),
            stage.kl_p99.unwrap_or(f64::NAN),
            100.0 * broken_share
        );
        if stage.kept {
            journal.observer.say(Level::Info, format!("{}: {figures}", info.moment()));
        } else {
            journal.fall_back(
                &format!("effort {effort}"),
                format!("its stage was dropped, because it did not help: {figures}"),
            );
        }
        journal.results.stages.push(stage.clone());
        stage.kept
    }

    /// If the result has collapsed, says so as loudly as the log allows.
    pub fn report_collapse(journal: &mut Journal) {
        let (Some(best), Some(dense)) = (journal.results.best_stage(), journal.results.dense_perplexity) else {
            return;
        };
        let (ratio, broken) = (best.perplexity.unwrap_or(f64::INFINITY) / dense, 100.0 * best.broken_share);
        if has_collapsed(ratio, best.broken_share) {
            let found = format!(
                "the result has {ratio:.1} times the dense perplexity, and is broken on {broken:.0}% of the held-out windows"
            );
            let remedy = "try the default --method, a higher --effort, a milder --sparsity or wider --weights";
            journal.record(Level::Error, "COLLAPSE", format!("{found}; {remedy}"));
        }
    }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::Effort;

    #[test]
    fn a_better_mean_does_not_excuse_broken_windows() {
        let stage = |kl_divergence, opening, windows: &[f64]| StageReport {
            name: "tune".into(),
            effort: Effort::Balanced,
            perplexity: None,
            kl_divergence,
            kl_p99: None,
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
