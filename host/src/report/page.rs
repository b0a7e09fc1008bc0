//! report.html.

use serde_json::{Value, json};

use super::Report;
use super::chart::chart;
use super::error_map::error_map;
use super::figures::{divergences, duration, figure};
use super::html::render;
use crate::evaluation::Grade;
use crate::journal::Curve;
use crate::types::{Effort, Method, Result, human_bytes};

pub fn page(report: &Report) -> Result<String> {
    let is_distillation = |curve: &&Curve| curve.name == "distillation";
    let stages = report.stages.iter().map(|stage| {
        let [mean, p99] = divergences(stage.kl_divergence, stage.kl_p99);
        let figures = [figure(stage.perplexity), mean, p99];
        // In a job that prunes and quantizes, two stages have each of the lower efforts.
        let is_named = report.plan.quantization.is_some() || report.plan.method == Method::Recover;
        let name = if is_named { format!(" ({})", stage.name) } else { String::new() };
        json!({ "effort": format!("{}{name}", stage.effort), "figures": figures, "kept": stage.kept })
    });
    let ratio = report.pruned_perplexity.zip(report.dense_perplexity).map(|(pruned, dense)| figure(pruned / dense));
    let sizes = report.sizes.map(|sizes| {
        let bytes = [("Source", sizes.source_bytes), ("Output", sizes.output_bytes), ("If packed", sizes.packed_bytes)];
        bars(&bytes.map(|(label, bytes)| (label, bytes as f64)), |bytes| human_bytes(bytes as u64))
    });
    let mut times: Vec<_> = report.seconds.iter().map(|(stage, &seconds)| (stage.as_str(), seconds)).collect();
    times.retain(|&(stage, _)| stage != "total");
    times.sort_by(|a, b| b.1.total_cmp(&a.1));
    let is_dropped = |effort| report.stages.iter().filter(|own| own.effort == effort).all(|own| !own.kept);
    let context = json!({
        "title": report.title(),
        "label": report.label(),
        "generator": report.generator,
        "verdict": verdict(report),
        "gate": report.about_gate(),
        "headline_figures": headline_figures(report),
        "tasks": report.task_rows(),
        "dropped": { "balanced": is_dropped(Effort::Balanced), "max": is_dropped(Effort::Max) },
        "dense": figure(report.dense_perplexity),
        "pruned": figure(report.pruned_perplexity),
        "ratio": ratio,
        "about_scores": report.about_scores(),
        "stages": Vec::from_iter(stages),
        "sizes": sizes,
        "times": bars(&times, duration),
        "recipe": report.recipe(),
        "map": error_map(&report.layers),
        "tuning": chart(report.curves.iter().filter(|curve| !is_distillation(curve))),
        "distillation": chart(report.curves.iter().filter(is_distillation)),
        "completions": report.completions,
        "fallbacks": report.fallbacks,
        "command": report.command,
    });
    render(include_str!("page.html"), &context)
}

/// A report of version 0.3 has none, but may tell of a collapse.
fn verdict(report: &Report) -> Option<Value> {
    let Some(own) = &report.verdict else {
        let grade = Grade::Collapsed;
        return report.collapse().map(|why| json!({ "grade": grade, "headline": grade.headline(), "reasons": why }));
    };
    let (headline, reasons) = (own.grade.headline(), own.reasons());
    Some(
        json!({ "grade": own.grade, "headline": headline, "reasons": reasons, "advice": own.advice, "command": own.command }),
    )
}

/// Each has a label, the result's figure, and how that compares with the dense model.
fn headline_figures(report: &Report) -> Vec<[String; 3]> {
    let size = report.sizes.map(|own| {
        let share = 100.0 * own.output_bytes as f64 / own.source_bytes.max(1) as f64;
        ["Size".into(), human_bytes(own.output_bytes), format!("{share:.0}% of dense")]
    });
    let speed = report.tokens_per_second.map(|own| {
        let label = format!("Decoding on {}", report.plan.device);
        [label, format!("{:.0} tokens/s", own.result), format!("{:.2}× dense", own.result / own.dense)]
    });
    let [mean, p99] = divergences(report.kl, report.kl_p99);
    let kl = report.kl.map(|_| ["KL divergence".into(), mean, format!("p99 {p99}")]);
    [kl, size, speed].into_iter().flatten().collect()
}

fn bars(amounts: &[(&str, f64)], spell: fn(f64) -> String) -> Value {
    let most = amounts.iter().map(|&(_, amount)| amount).fold(f64::MIN_POSITIVE, f64::max);
    let bar =
        |&(label, amount): &(&str, f64)| json!({"label": label, "width": 100.0 * amount / most, "text": spell(amount)});
    amounts.iter().map(bar).collect()
}
