//! The record of a finished job, which is saved beside its result.

mod card;
mod chart;
mod error_map;
mod figures;
mod page;
mod sizes;
mod summary;

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
pub use sizes::Sizes;

use crate::formats::{cannot_write, read_json};
use crate::journal::{Completion, Curve, Fallback, LayerReport, Results, StageReport};
use crate::types::{Effort, Error, Plan, Result};

/// What a job did, and how well.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The version of this layout. Keys are added without a new one.
    pub format_version: u32,
    /// The program and its version.
    pub generator: String,
    /// What was planned. In JSON its keys stand among the report's.
    #[serde(flatten)]
    pub plan: Plan,
    /// The perplexity of the source on the held-out windows, if there was text.
    pub dense_perplexity: Option<f64>,
    /// The perplexity of the written result on the same windows.
    pub pruned_perplexity: Option<f64>,
    /// The score after each stage.
    #[serde(default)]
    pub stages: Vec<StageReport>,
    /// Tokens that distillation trained on. As `--distill-tokens` they make a repeatable run of the same length.
    #[serde(default)]
    pub distilled_tokens: u64,
    /// The highest effort whose stage is in the result. It is below the plan's if the guard dropped that stage.
    #[serde(default)]
    pub applied_effort: Option<Effort>,
    /// A hash of the calibration and held-out tokens, if there were any.
    #[serde(default)]
    pub text_hash: Option<String>,
    /// A hash of the job's inputs and settings, by which `--resume` knows its own finished result.
    #[serde(default)]
    pub job_hash: Option<String>,
    /// The time of each stage, and their `total`.
    pub seconds: BTreeMap<String, f64>,
    /// All that did not go as asked.
    pub fallbacks: Vec<Fallback>,
    /// The source's name on the hub, if it came from there.
    #[serde(default)]
    pub hub_model: Option<String>,
    /// The command that repeats the job, quoted for a POSIX shell.
    #[serde(default)]
    pub command: Option<String>,
    /// The bytes of the weights, unless the result is the mock tensor.
    #[serde(default)]
    pub sizes: Option<Sizes>,
    /// The training curves of block tuning and distillation.
    #[serde(default)]
    pub curves: Vec<Curve>,
    /// What the source and the result write after the same prompts.
    #[serde(default)]
    pub completions: Vec<Completion>,
    /// Each pruned layer.
    pub layers: Vec<LayerReport>,
}

impl Report {
    const VERSION: u32 = 1;
    pub(crate) const FILE: &str = "report.json";
    pub(crate) const PAGE: &str = "report.html";
    pub(crate) const CARD: &str = "README.md";

    pub(crate) fn new(plan: Plan, results: Results) -> Self {
        let scored = results.best_stage().zip(results.dense_perplexity);
        Self {
            format_version: Self::VERSION,
            generator: concat!("tb-prune ", env!("CARGO_PKG_VERSION")).into(),
            plan,
            dense_perplexity: scored.map(|(_, dense)| dense),
            pruned_perplexity: scored.and_then(|(best, _)| best.perplexity),
            applied_effort: Some(results.best_stage().map_or(Effort::Fast, |best| best.effort)),
            stages: results.stages,
            text_hash: None,
            job_hash: None,
            distilled_tokens: results.distilled_tokens,
            seconds: results.seconds,
            fallbacks: results.fallbacks,
            hub_model: None,
            command: None,
            sizes: None,
            curves: results.curves,
            completions: results.completions,
            layers: results.layers,
        }
    }

    /// Reads the report.json in the folder of a result.
    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join(Self::FILE);
        let json: serde_json::Value = read_json(&path)?;
        let fail = |why: String| Error::Model(format!("{} {why}", path.display()));
        match json["format_version"].as_u64() {
            Some(version) if version > Self::VERSION.into() => {
                Err(fail(format!("has version {version}; upgrade tb-prune")))
            }
            _ => serde_json::from_value(json).map_err(|error| fail(format!("is not a report of tb-prune: {error}"))),
        }
    }

    /// Writes it as JSON, as a page and as a model card.
    pub(crate) fn save(&self, folder: &Path) -> Result<()> {
        let json = serde_json::to_string_pretty(self).map_err(|error| Error::Internal(error.to_string()))?;
        for (name, text) in [(Self::FILE, json + "\n"), (Self::PAGE, page::page(self)?), (Self::CARD, card::card(self))]
        {
            std::fs::write(folder.join(name), text).map_err(cannot_write(&folder.join(name)))?;
        }
        Ok(())
    }

    /// The model card in its folder, if someone has changed it.
    pub(crate) fn edited_card(&self, folder: &Path) -> Option<Vec<u8>> {
        std::fs::read(folder.join(Self::CARD)).ok().filter(|text| text != card::card(self).as_bytes())
    }
}
