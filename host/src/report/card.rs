//! The model card, in the Markdown that the hub shows.

use super::Report;
use super::figures::figure;
use crate::types::human_bytes;

/// Text that stays text, on one line and in one cell.
fn escaped(text: &str) -> String {
    let plain = |letter: char| match letter {
        '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '#' | '$' | '<' | '>' | '&' => format!("&#{};", letter as u32),
        _ if letter.is_control() => " ".into(),
        _ => letter.into(),
    };
    text.chars().map(plain).collect()
}

fn fenced(command: &str) -> String {
    let longest_run = command.split(|letter| letter != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(3.max(longest_run + 1));
    format!("{fence}sh\n{command}\n{fence}")
}

pub fn card(report: &Report) -> String {
    let base = report.hub_model.as_ref().map(|name| format!("base_model: {}\n", serde_json::json!(name)));
    let mut table = vec![format!("| | Dense | {} |\n|---|---|---|", report.label())];
    if report.plan.held_out_tokens > 0 {
        table.push(format!(
            "| Perplexity | {} | {} |",
            figure(report.dense_perplexity),
            figure(report.pruned_perplexity)
        ));
    }
    let task_row = |[name, dense, own, _]: [String; 4]| format!("| {} | {dense} | {own} |", escaped(&name));
    table.extend(report.task_rows().into_iter().map(task_row));
    table.extend(report.sizes.map(|sizes| {
        let [source, output, packed] = [sizes.source_bytes, sizes.output_bytes, sizes.packed_bytes].map(human_bytes);
        format!("| Weights | {source} | {output} stored, {packed} if packed |")
    }));
    let recipe = report.recipe().into_iter().map(|[label, value]| format!("- **{label}:** {}", escaped(&value)));
    let pruned = if report.is_pruned() { "- pruned\n- sparse\n" } else { "" };
    let quantized = if report.plan.quantization.is_some() { "- quantized\n" } else { "" };
    let fallbacks = report.fallbacks.len();
    let paragraphs = [
        Some(format!("---\n{}tags:\n{pruned}{quantized}- tb-prune\n---", base.unwrap_or_default())),
        Some(format!("# {}", escaped(&report.title()))),
        Some(format!(
            "Made by {}. The source model's licence and limits apply. [report.html](report.html) and \
             [report.json](report.json) have the details.",
            escaped(&report.generator)
        )),
        report.verdict.as_ref().map(|own| {
            let (headline, reasons) = (own.grade.headline(), escaped(own.reasons()));
            format!("**{headline}.** {reasons}\n\n{}\n\n{}", escaped(&own.advice), fenced(&own.command))
        }),
        report
            .collapse()
            .filter(|_| report.verdict.is_none())
            .map(|message| format!("**This model has collapsed:** {}", escaped(message))),
        (table.len() > 1).then(|| table.join("\n")),
        Some(report.about_scores()),
        Some(format!("## How it was made\n\n{}", Vec::from_iter(recipe).join("\n"))),
        (fallbacks > 0).then(|| format!("The report lists what did not go as asked (fallbacks: {fallbacks}).")),
        report.command.as_ref().map(|command| format!("To repeat the run:\n\n{}", fenced(command))),
    ];
    paragraphs.into_iter().flatten().collect::<Vec<_>>().join("\n\n") + "\n"
}
