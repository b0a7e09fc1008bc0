//! Several models side by side, and their page.

use std::io::Read;
use std::path::Path;

use serde::Serialize;
use serde_json::json;

use super::chart::scatter;
use super::figures::{divergences, figure, percent};
use super::html::render;
use crate::evaluation::Evaluation;
use crate::types::{Result, human_bytes};

/// What the page's head has, and no other.
const MARK: &str = r#"<meta name="generator" content="tb-prune compare">"#;

/// A dense model and its results, measured in the same way.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The card and its kernels, or the CPU's instruction set and threads.
    pub device_name: String,
    /// What each model was asked.
    pub prompts: Vec<String>,
    /// The dense model, and then the others as they were named.
    pub models: Vec<ComparedModel>,
    /// The page, if one was written.
    pub output: Option<String>,
}

/// One model of a comparison.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ComparedModel {
    /// As it was named.
    pub name: String,
    /// The bytes of its tensors as they are stored.
    pub bytes: u64,
    /// Its scores. In JSON their keys stand among the model's.
    #[serde(flatten)]
    pub evaluation: Evaluation,
    /// The speed of decoding one sequence, if the model fits on the device.
    pub tokens_per_second: Option<f64>,
    /// Its answer to each prompt, if it fits.
    pub answers: Vec<String>,
}

impl Comparison {
    /// The figures as rows of cells: the names of the columns, and then a row for each model.
    pub fn table(&self) -> Vec<Vec<String>> {
        let tasks = self.models.iter().take(1).flat_map(|own| &own.evaluation.task_scores).map(|own| &own.name[..]);
        let heads =
            ["Model", "Size", "KL", "KL p99", "Perplexity"].into_iter().chain(tasks).chain(["Tokens/s", "Verdict"]);
        let row = |model: &ComparedModel| {
            let (score, mut cells) = (&model.evaluation, vec![model.name.clone(), human_bytes(model.bytes)]);
            cells.extend(divergences(score.kl_divergence, score.kl_p99));
            cells.push(figure(score.perplexity));
            cells.extend(score.task_scores.iter().map(|own| percent(own.accuracy, Some(own.standard_error))));
            cells.push(figure(model.tokens_per_second));
            cells.push(score.verdict.as_ref().map_or("The reference", |own| own.grade.headline()).into());
            cells
        };
        [heads.map(String::from).collect()].into_iter().chain(self.models.iter().map(row)).collect()
    }

    /// Whether a file is the page of a comparison.
    pub(crate) fn is_page(path: &Path) -> bool {
        let mut start = Vec::new();
        let read = |start| std::fs::File::open(path)?.take(1024).read_to_end(start);
        path.is_file() && read(&mut start).is_ok() && String::from_utf8_lossy(&start).contains(MARK)
    }

    pub(crate) fn page(&self) -> Result<String> {
        let models = self
            .models
            .iter()
            .map(|own| json!({ "name": own.name, "verdict": own.evaluation.verdict, "answers": own.answers }));
        let point = |own: &ComparedModel| [own.bytes as f64, own.evaluation.kl_divergence.unwrap_or(0.0).max(0.0)];
        let context = json!({
            "title": format!("{} models compared", self.models.len()),
            "generator": "tb-prune compare",
            "device": self.device_name,
            "text": self.models.first().map(|own| &own.evaluation),
            "table": self.table(),
            "plot": scatter(&Vec::from_iter(self.models.iter().map(point))),
            "models": Vec::from_iter(models),
            "prompts": self.prompts,
        });
        render(include_str!("comparison.html"), &context)
    }
}
