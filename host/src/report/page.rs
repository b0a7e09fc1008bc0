//! report.html: one file, with no script and nothing from outside.

use minijinja::Environment;
use serde_json::{Value, json};

use super::Report;
use super::chart::chart;
use super::error_map::error_map;
use super::figures::{duration, figure};
use crate::journal::Curve;
use crate::types::{Error, Method, Result, human_bytes};

pub fn page(report: &Report) -> Result<String> {
    let is_distillation = |curve: &&Curve| curve.name == "distillation";
    let stages = report.stages.iter().map(|stage| {
        let figures = [stage.perplexity, stage.kl_divergence].map(figure);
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
    let context = json!({
        "title": report.title(),
        "label": report.label(),
        "generator": report.generator,
        "collapse": report.collapse(),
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
    // The name makes the engine escape every value.
    Environment::new()
        .render_named_str("page.html", include_str!("page.html"), minijinja::value::Serde(&context))
        .map_err(|error| Error::Internal(format!("the report's page: {error}")))
}

fn bars(amounts: &[(&str, f64)], spell: fn(f64) -> String) -> Value {
    let most = amounts.iter().map(|&(_, amount)| amount).fold(f64::MIN_POSITIVE, f64::max);
    let bar =
        |&(label, amount): &(&str, f64)| json!({"label": label, "width": 100.0 * amount / most, "text": spell(amount)});
    amounts.iter().map(bar).collect()
}
