//! What the page and the model card both say.

use super::Report;
use super::figures::{duration, percent, short};
use crate::evaluation::TaskScore;
use crate::types::{Effort, Embeddings, Method, Quantization, Sparsity};

impl Report {
    /// Such as `SmolLM2-135M pruned to 2:4`.
    pub(super) fn title(&self) -> String {
        let model = self.hub_model.as_ref().or(self.plan.teacher.as_ref()).unwrap_or(&self.plan.model);
        let name = model.rsplit(['/', '\\']).find(|word| !word.is_empty()).unwrap_or(model);
        let pruned = self.is_pruned().then(|| format!("pruned to {}", self.plan.sparsity));
        let quantized = self
            .plan
            .quantization
            .map(|own| format!("quantized to {}{}", own.size.map_or("", |_| "mostly "), own.weights));
        format!("{name} {}", Vec::from_iter(pruned.into_iter().chain(quantized)).join(" and "))
    }

    pub(super) fn is_pruned(&self) -> bool {
        self.plan.sparsity != Sparsity::Dense
    }

    /// What the result is called beside the dense model.
    pub(super) fn label(&self) -> &'static str {
        match (self.is_pruned(), self.plan.quantization) {
            (true, None) => "Pruned",
            (true, Some(_)) => "Compressed",
            (false, _) => "Quantized",
        }
    }

    /// How the model was made, as labels and their values.
    pub(super) fn recipe(&self) -> Vec<[String; 2]> {
        let (plan, count) = (&self.plan, |count: u64| short(count as f64));
        let [pruned, all] = [plan.parameters_to_prune, plan.parameters].map(count);
        let sparsity = plan.sparsity.pattern().map_or(format!("a share of {} removed", plan.sparsity), |pattern| {
            format!("{} of every {} weights kept", pattern.kept(), pattern.group())
        });
        let text = match (plan.calibration_tokens, plan.own_text) {
            (0, _) => "none".into(),
            (tokens, true) => format!("{} tokens that the model wrote itself", count(tokens)),
            (tokens, false) => format!("{} tokens", count(tokens)),
        };
        let effort = self.applied_effort.unwrap_or(plan.effort);
        let weights = |own: Quantization| match own.method {
            Method::Recover => own.to_string(),
            method => format!("{own}, rounded by {method}"),
        };
        let rows = [
            ("Source", Some(plan.model.clone())),
            ("Teacher", plan.teacher.clone()),
            ("Sparsity", self.is_pruned().then_some(sparsity)),
            ("Weights", plan.quantization.map(weights)),
            ("Embeddings", plan.quantization.filter(|own| own.embeddings == Embeddings::Int8).map(|_| "int8".into())),
            (self.label(), Some(format!("{} layers, with {pruned} of {all} parameters", self.layers.len()))),
            ("Left dense", Some(plan.layers_left_dense.len()).filter(|&n| n > 0).map(|n| format!("{n} linear layers"))),
            ("Method", Some(format!("{}, effort {effort}, seed {}", plan.method, plan.seed))),
            ("Dropped", self.dropped_stages()),
            ("Channels", plan.reorders_channels.then(|| "reordered, so adapters of the source do not fit".into())),
            ("Calibration", Some(text)),
            (
                "Distillation",
                (self.distilled_tokens > 0 && effort == Effort::Max)
                    .then(|| format!("{} tokens", count(self.distilled_tokens))),
            ),
            ("Device", Some(format!("{} ({})", plan.device, plan.device_name))),
            ("Time", self.seconds.get("total").map(|&seconds| duration(seconds))),
            ("Format", Some(plan.format.to_string())),
        ];
        rows.into_iter().filter_map(|(label, value)| Some([label.into(), value?])).collect()
    }

    /// The repairs that were asked for and are not in the result, as a phrase. An older report does not tell.
    fn dropped_stages(&self) -> Option<String> {
        let is_kept = |effort| self.stages.iter().any(|stage| stage.effort == effort && stage.kept);
        let repairs = [(Effort::Balanced, "block tuning"), (Effort::Max, "distillation")];
        let skips_tuning =
            self.plan.method == Method::Recover && self.plan.tuning.is_some_and(|own| own.epochs.is_none());
        let asked = repairs.into_iter().skip(skips_tuning.into()).filter(|&(effort, _)| effort <= self.plan.effort);
        let dropped = asked.filter(|&(effort, _)| !is_kept(effort));
        let names: Vec<_> = dropped.map(|(_, name)| name).collect();
        (self.applied_effort.is_some() && !names.is_empty())
            .then(|| format!("{} (effort {} was asked for)", names.join(" and "), self.plan.effort))
    }

    /// What the perplexities were measured on, or why there are none.
    pub(super) fn about_scores(&self) -> String {
        let tokens = short(self.plan.held_out_tokens as f64);
        match (self.plan.held_out_tokens, self.plan.own_text) {
            (0, _) => "The job had no text, so the result was not scored.".into(),
            (_, false) => {
                format!("Perplexity is on {tokens} held-out tokens of the calibration text. Lower is better.")
            }
            (_, true) => format!(
                "Perplexity is on {tokens} held-out tokens that the dense model sampled, so compare the two figures \
                 with each other only. Lower is better."
            ),
        }
    }

    pub(super) fn about_gate(&self) -> Option<String> {
        self.gate
            .map(|gate| format!("It {} --max-kl {}.", if gate.passed { "meets" } else { "does not meet" }, gate.max_kl))
    }

    /// For each task: its name, the dense model's accuracy, the result's, and the share that flipped.
    pub(super) fn task_rows(&self) -> Vec<[String; 4]> {
        let plain = |share: Option<f64>| share.map_or(String::new(), |share| percent(share, None));
        let row = |own: &TaskScore| {
            [
                own.name.clone(),
                plain(own.reference_accuracy),
                percent(own.accuracy, Some(own.standard_error)),
                plain(own.flipped),
            ]
        };
        self.task_scores.iter().map(row).collect()
    }

    /// What the guard said, if the result is probably useless.
    pub(crate) fn collapse(&self) -> Option<&str> {
        self.fallbacks.iter().find(|fallback| fallback.subject == "COLLAPSE").map(|collapse| collapse.message.as_str())
    }
}
