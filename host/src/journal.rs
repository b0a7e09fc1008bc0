//! What a job has done so far, on its way to the report.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::formats::Tensor;
use crate::types::{Effort, Level, Method, Observer};

/// One pruned or quantized layer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LayerReport {
    /// The name of its weight.
    pub name: String,
    /// The shape of its weight.
    pub shape: Vec<u64>,
    /// What pruned it, or if it was quantized, what rounded it.
    pub method: Method,
    /// The squared change of its output over its squared output, on the calibration text, as the solver left it.
    pub relative_error: Option<f64>,
}

/// Something that did not go as asked, and what was done instead.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fallback {
    /// The layer or setting.
    pub subject: String,
    /// What happened.
    pub message: String,
}

/// How the model scored after one stage. A figure is missing if the arithmetic broke down.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StageReport {
    /// `prune`, `tune`, `quantize`, `tune-quantized`, `distil`, or `start` for the model that `recover` was given. It is empty in a report of version 0.3.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// The effort that ends with this stage.
    pub effort: Effort,
    /// The perplexity on the held-out windows.
    pub perplexity: Option<f64>,
    /// The KL divergence from the dense model on the same windows, in nats a token.
    pub kl_divergence: Option<f64>,
    /// The 99th percentile of that divergence over the tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kl_p99: Option<f64>,
    /// The KL divergence on short windows that open anywhere, which only jobs that tune are scored on.
    pub opening_kl_divergence: Option<f64>,
    /// The share of all those windows that diverge far more than the others.
    pub broken_share: f64,
    /// Whether it helped, and so is in the result.
    pub kept: bool,
}

/// How an error fell in training.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Curve {
    /// Such as `block 3`, for the relative error by epoch; or `distillation`, for the KL divergence by tokens.
    pub name: String,
    /// As `[x, y]`. Those that are not finite are not saved.
    #[serde(serialize_with = "save_finite")]
    pub points: Vec<[f64; 2]>,
}

impl Curve {
    pub(crate) fn finite_points(&self) -> impl Iterator<Item = [f64; 2]> {
        self.points.iter().copied().filter(is_finite)
    }
}

fn is_finite(point: &[f64; 2]) -> bool {
    point.iter().all(|number| number.is_finite())
}

/// JSON would make a null of any other, which could not be read back.
fn save_finite<S: serde::Serializer>(points: &[[f64; 2]], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(points.iter().copied().filter(is_finite))
}

/// How the two models go on from one prompt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Completion {
    /// What both were given.
    pub prompt: String,
    /// What the source added.
    pub dense: String,
    /// What the result added.
    pub pruned: String,
}

/// What a job has measured and decided so far. The resume state holds it, and the report is made from it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Results {
    pub layers: Vec<LayerReport>,
    pub fallbacks: Vec<Fallback>,
    pub stages: Vec<StageReport>,
    pub curves: Vec<Curve>,
    pub completions: Vec<Completion>,
    pub dense_perplexity: Option<f64>,
    pub distilled_tokens: u64,
    pub seconds: BTreeMap<String, f64>,
}

impl Results {
    /// The score of the stage whose draft is the best so far.
    pub fn best_stage(&self) -> Option<&StageReport> {
        self.stages.iter().rfind(|stage| stage.kept)
    }
}

/// Collects a job's results, and tells its observer of them.
pub struct Journal<'a> {
    pub observer: &'a dyn Observer,
    pub results: Results,
    last_lap: Instant,
    /// Each kind of warning that has been logged, with how often it came and its last case.
    warned: BTreeMap<String, (u64, Fallback)>,
}

impl<'a> Journal<'a> {
    pub fn new(observer: &'a dyn Observer) -> Self {
        Self { observer, results: Results::default(), last_lap: Instant::now(), warned: BTreeMap::new() }
    }

    /// Charges the time since the last lap to a kind of work, and to the total.
    pub fn lap(&mut self, work: &str) {
        let elapsed = std::mem::replace(&mut self.last_lap, Instant::now()).elapsed().as_secs_f64();
        self.observer.say(Level::Trace, format!("{work}: {elapsed:.4} s"));
        for key in [work, "total"] {
            *self.results.seconds.entry(key.into()).or_default() += elapsed;
        }
    }

    /// Warns that something did not go as asked, and records it for the report. Only the first warning of a kind is
    /// logged as one, and [`Self::count_repeats`] sums up the others.
    pub fn fall_back(&mut self, subject: &str, message: impl Into<String>) {
        let fallback = Fallback { subject: subject.into(), message: message.into() };
        // Warnings that differ only in their figures are of one kind.
        let kind = fallback.message.replace(|letter: char| letter.is_ascii_digit(), "");
        let count = self.warned.get(&kind).map_or(1, |(count, _)| count + 1);
        self.warned.insert(kind, (count, fallback.clone()));
        self.record(if count == 1 { Level::Warn } else { Level::Debug }, subject, fallback.message);
    }

    /// Says how often each kind of warning since the last call was repeated.
    pub fn count_repeats(&mut self) {
        for (count, last) in std::mem::take(&mut self.warned).into_values().filter(|(count, _)| *count > 1) {
            let Fallback { subject, message } = last;
            let gist = message.split([',', ';', ':']).next().unwrap_or_default();
            let line = format!("{count} warnings of the kind \"{gist}\", the last for {subject}; -v shows all");
            self.observer.say(Level::Warn, line);
        }
    }

    pub fn record(&mut self, level: Level, subject: &str, message: String) {
        let fallback = Fallback { subject: subject.into(), message };
        self.observer.say(level, format!("{subject}: {}", fallback.message));
        self.results.fallbacks.push(fallback);
    }

    /// Records a pruned or quantized layer, in place of any earlier record of it.
    pub fn solved(&mut self, tensor: &Tensor, method: Method, relative_error: Option<f64>) {
        let error = relative_error.map_or(String::new(), |error| format!(", relative error {error:.4}"));
        self.observer.say(Level::Debug, format!("{}: {method}{error}", tensor.name));
        // An iterative strategy prunes a layer once in each round.
        self.results.layers.retain(|layer| layer.name != tensor.name);
        self.results.layers.push(LayerReport {
            name: tensor.name.clone(),
            shape: tensor.shape.clone(),
            method,
            relative_error,
        });
    }
}
