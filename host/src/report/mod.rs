//! The record of a finished job, which is saved beside its result.

mod card;
mod chart;
mod comparison;
mod error_map;
mod figures;
mod html;
mod page;
mod sizes;
mod summary;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub use comparison::{ComparedModel, Comparison};
use serde::{Deserialize, Serialize};
pub use sizes::Sizes;

use crate::evaluation::{Gate, TaskScore, Verdict};
use crate::formats::{Checkpoint, Staged, Tensor, cannot_write, has_extension, read_json};
use crate::journal::{Completion, Curve, Fallback, LayerReport, Results, StageReport};
use crate::types::{Effort, Error, Level, Observer, Pattern, Plan, Result};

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
    /// The perplexity of the teacher, or else of the source, on the held-out windows, if there was text.
    pub dense_perplexity: Option<f64>,
    /// The perplexity of the written result on the same windows.
    pub pruned_perplexity: Option<f64>,
    /// The KL divergence of the written result from that model on the same windows, in nats a token.
    #[serde(default)]
    pub kl: Option<f64>,
    /// The 99th percentile of that divergence over the tokens.
    #[serde(default)]
    pub kl_p99: Option<f64>,
    /// How good the result is, and what to try next. The mock tensor and a report of version 0.3 have none.
    #[serde(default)]
    pub verdict: Option<Verdict>,
    /// The outcome of `--max-kl`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gate: Option<Gate>,
    /// The result's accuracy on each of `--tasks`, from 0 to 1.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tasks: BTreeMap<String, f64>,
    /// The same with standard errors, beside the dense model's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub task_scores: Vec<TaskScore>,
    /// How fast both models decode one sequence on the job's device, if each fits whole in the job's memory.
    #[serde(default)]
    pub tokens_per_second: Option<Speeds>,
    /// The bits that a weight of the pruned or quantized layers takes as it is stored, with its scales and indices.
    #[serde(default)]
    pub bits_per_weight: Option<f64>,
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
    /// That model's name on the hub, if it came from there.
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
    /// Each pruned or quantized layer.
    pub layers: Vec<LayerReport>,
}

/// Tokens a second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Speeds {
    /// Of the dense model.
    pub dense: f64,
    /// Of the result.
    pub result: f64,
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
            kl: scored.and_then(|(best, _)| best.kl_divergence),
            kl_p99: scored.and_then(|(best, _)| best.kl_p99),
            verdict: None,
            gate: None,
            tasks: BTreeMap::new(),
            task_scores: Vec::new(),
            tokens_per_second: None,
            bits_per_weight: None,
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

    /// Reads the report.json in the folder of a result, or the one beside a GGUF file.
    pub fn load(folder: &Path) -> Result<Self> {
        let path = Self::path_of(folder, Self::FILE);
        let json: serde_json::Value = read_json(&path)?;
        let fail = |why: String| Error::Model(format!("{} {why}", path.display()));
        match json["format_version"].as_u64() {
            Some(version) if version > Self::VERSION.into() => {
                Err(fail(format!("has version {version}; upgrade tb-prune")))
            }
            _ => serde_json::from_value(json).map_err(|error| fail(format!("is not a report of tb-prune: {error}"))),
        }
    }

    /// Where a result has one of the report's files: in its folder, or for `NAME.gguf` beside it as `NAME.gguf.FILE`.
    fn path_of(result: &Path, name: &str) -> PathBuf {
        if is_one_file(result) { result.with_added_extension(name) } else { result.join(name) }
    }

    /// Writes it as JSON and as a page, and into a folder also as a model card.
    fn save(&self, result: &Path) -> Result<()> {
        let json = serde_json::to_string_pretty(self).map_err(|error| Error::Internal(error.to_string()))?;
        let card = (!is_one_file(result)).then(|| (Self::CARD, card::card(self)));
        for (name, text) in [(Self::FILE, json + "\n"), (Self::PAGE, page::page(self)?)].into_iter().chain(card) {
            let path = Self::path_of(result, name);
            std::fs::write(&path, text).map_err(cannot_write(&path))?;
        }
        Ok(())
    }

    /// Saves it with a finished result, and gives that its name. A folder gets `card` in place of a new model card.
    /// Beside a GGUF file, only an earlier report is replaced.
    pub(crate) fn commit(
        &self,
        staged: &mut Staged,
        result: &Path,
        card: Option<Vec<u8>>,
        observer: &dyn Observer,
    ) -> Result<()> {
        if !is_one_file(result) {
            self.save(result)?;
            card.map_or(Ok(()), |text| std::fs::write(result.join(Self::CARD), text)).map_err(cannot_write(result))?;
            return staged.commit(result);
        }
        staged.commit(result)?;
        let (file, is_ours) = (staged.destination(), Self::load(staged.destination()).is_ok());
        let is_taken = |path: &PathBuf| path.symlink_metadata().is_ok_and(|about| !is_ours || !about.is_file());
        let outcome = match [Self::FILE, Self::PAGE].map(|name| Self::path_of(file, name)).into_iter().find(is_taken) {
            Some(path) => Err(Error::Output(format!("{} is not a report of tb-prune", path.display()))),
            None => self.save(file),
        };
        outcome.unwrap_or_else(|error| observer.say(Level::Warn, format!("the report is not saved: {error}")));
        Ok(())
    }

    /// Fills in the sizes of a written result, whose N:M layers `pattern_of` tells.
    pub(crate) fn measure(
        &mut self,
        source_bytes: u64,
        output: &Checkpoint,
        pattern_of: impl Fn(&Tensor) -> Option<Pattern>,
    ) {
        let layers = || self.layers.iter().filter_map(|layer| output.get(&layer.name));
        let [bytes, count] = [Tensor::stored_bytes, Tensor::count].map(|figure| layers().map(figure).sum::<u64>());
        self.bits_per_weight = (count > 0).then(|| 8.0 * bytes as f64 / count as f64);
        self.sizes = Some(Sizes::new(source_bytes, output, pattern_of));
    }

    /// The model card in its folder, if someone has changed it.
    pub(crate) fn edited_card(&self, folder: &Path) -> Option<Vec<u8>> {
        std::fs::read(folder.join(Self::CARD)).ok().filter(|text| text != card::card(self).as_bytes())
    }
}

fn is_one_file(result: &Path) -> bool {
    has_extension(result, "gguf") && !result.is_dir()
}
