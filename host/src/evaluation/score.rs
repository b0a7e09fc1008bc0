//! All that was measured of one model.

use std::collections::BTreeMap;

use serde::Serialize;

use super::tasks::TaskScore;
use super::verdict::{Gate, Verdict};
use crate::types::{Error, Result};

/// A model's score on a text, and on any tasks.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// e to the mean loss of each window's tokens but its first. If only tasks were scored it is NaN, and null in JSON.
    pub perplexity: f64,
    /// Tokens in all windows.
    pub tokens: u64,
    /// Windows.
    pub windows: u64,
    /// Tokens in a window.
    pub seq_len: u64,
    /// Whether the text is the reference model's own, as a job holds it out.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub own_text: bool,
    /// `cpu` or `cuda:N`.
    pub device: String,
    /// The mean Kullback-Leibler divergence from a reference model's predictions, in nats.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kl_divergence: Option<f64>,
    /// The 99th percentile of that divergence over the tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kl_p99: Option<f64>,
    /// The share of tokens after which both models favour the same next one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top1_agreement: Option<f64>,
    /// The reference model's own perplexity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reference_perplexity: Option<f64>,
    /// The accuracy on each task, from 0 to 1.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub tasks: BTreeMap<String, f64>,
    /// The same in the order of their files, with standard errors and flips.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub task_scores: Vec<TaskScore>,
    /// How much was lost against a reference.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
    /// The outcome of `--max-kl`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gate: Option<Gate>,
    /// The mean divergence in each window.
    #[serde(skip)]
    pub(crate) window_divergences: Vec<f64>,
}

impl Evaluation {
    /// Refuses the score of a model whose arithmetic broke down.
    pub(crate) fn finite(self) -> Result<Self> {
        match self.perplexity.is_finite() && self.kl_divergence.is_none_or(f64::is_finite) {
            true => Ok(self),
            false => Err(Error::Numerical("a model's output overflows on this text, so it has no perplexity".into())),
        }
    }
}

/// Each task's accuracy by its name.
pub fn accuracies(scores: &[TaskScore]) -> BTreeMap<String, f64> {
    scores.iter().map(|score| (score.name.clone(), score.accuracy)).collect()
}

/// A window is broken if its divergence is so many nats above the median one's.
const OUTLIER: f64 = 2.0;

/// The share of windows that are outliers in their text, from each window's KL divergence.
pub fn broken_share<'a>(texts: impl Iterator<Item = &'a [f64]>) -> f64 {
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
