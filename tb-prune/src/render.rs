//! Results as lines for people.

use std::time::Duration;

use indicatif::{BinaryBytes, HumanCount, HumanDuration};
use serde_json::Value;
use tb_prune_host::{
    Benchmark, Comparison, Conversion, Diagnosis, Effort, Embeddings, Evaluation, Generation, Inspection, Method, Plan,
    Report, Sparsity, TaskScore, Verdict, Verification,
};

/// A dense model would otherwise fill the screen.
const MOST_PROBLEMS: usize = 10;

pub fn plan(plan: &Plan) -> Vec<String> {
    let windows = |tokens: u64| format!("{} x {} tokens", tokens / plan.seq_len.max(1), plan.seq_len);
    let text = match (plan.calibration_tokens, plan.held_out_tokens) {
        (0, 0) => "none, so the result is not scored".into(),
        (0, held_out) => format!("{} to score on", windows(held_out)),
        (calibration, held_out) => {
            let whose = if plan.own_text { ", written by the model" } else { "" };
            format!("{} to calibrate on, {} held out{whose}", windows(calibration), windows(held_out))
        }
    };
    let distillation = plan.tuning.filter(|_| plan.effort == Effort::Max).map_or(String::new(), |tuning| {
        tuning
            .distill_tokens
            .map_or(format!(" for {} minutes", tuning.minutes), |tokens| format!(" on {} tokens", HumanCount(tokens)))
    });
    let order = if plan.reorders_channels { ", in a new order of MLP channels" } else { "" };
    let (layers, effort) = (plan.layers_to_prune, format!("with effort {}{distillation}", plan.effort));
    let mut lines = vec![format!("model    {}, {} parameters", plan.model, HumanCount(plan.parameters))];
    lines.extend(plan.teacher.as_ref().map(|teacher| format!("teacher  {teacher}")));
    let recovers = plan.method == Method::Recover;
    if recovers {
        let tuning = if plan.tuning.is_some_and(|own| own.epochs.is_some()) { "tuning, and then " } else { "" };
        lines.push(format!("recover  {layers} layers of {}, by {tuning}distilling{distillation}", target(plan)));
    } else if plan.sparsity != Sparsity::Dense {
        lines.push(format!("prune    {layers} layers to {}, by {} {effort}{order}", plan.sparsity, plan.method));
    }
    lines.extend(plan.quantization.filter(|_| !recovers).map(|own| {
        let tables = if own.embeddings == Embeddings::Int8 { ", and the embeddings to int8" } else { "" };
        format!("quantize {layers} layers to {own}, by {} {effort}{tables}", own.method)
    }));
    lines.extend((plan.ranks > 1).then(|| format!("ranks    {}, each on a device like the first", plan.ranks)));
    lines.extend([
        format!("text     {text}"),
        format!("device   {} ({}), {} of memory", plan.device, plan.device_name, BinaryBytes(plan.peak_device_bytes)),
        format!("output   {} ({})", plan.output, plan.format),
    ]);
    lines
}

/// Such as `2:4 and int4`.
fn target(plan: &Plan) -> String {
    let sparsity = (plan.sparsity != Sparsity::Dense).then(|| plan.sparsity.to_string());
    let weights = plan.quantization.map(|own| format!("{}{}", own.size.map_or("", |_| "mostly "), own.weights));
    Vec::from_iter(sparsity.into_iter().chain(weights)).join(" and ")
}

pub fn dry_run(plan: &Plan) -> Vec<String> {
    let estimate = plan.estimate.map(|own| {
        let time = HumanDuration(Duration::try_from_secs_f64(own.seconds.max(1.0)).unwrap_or(Duration::MAX / 2));
        format!("It should take roughly {time}, and up to {} of disk.", BinaryBytes(own.disk_bytes))
    });
    estimate.into_iter().chain(["The job can run. Nothing was written.".into()]).collect()
}

pub fn report(report: &Report) -> Vec<String> {
    let (plan, seconds) = (&report.plan, report.seconds.get("total").unwrap_or(&0.0));
    let (verb, result) = match (plan.sparsity, plan.quantization) {
        _ if plan.method == Method::Recover => ("Recovered", "recovered"),
        (Sparsity::Dense, Some(_)) => ("Quantized", "quantized"),
        (_, Some(_)) => ("Pruned", "compressed"),
        (_, None) => ("Pruned", "pruned"),
    };
    let (layers, link) = (report.layers.len(), if plan.method == Method::Recover { "of" } else { "to" });
    let done = format!("{verb} {layers} layers {link} {} in {seconds:.1} s", target(plan));
    let mut lines = vec![format!("{done}, and verified {}", plan.output)];
    if let Some((bits, sizes)) = report.bits_per_weight.zip(report.sizes).filter(|_| plan.quantization.is_some()) {
        let [source, output] = [sizes.source_bytes, sizes.output_bytes].map(BinaryBytes);
        lines.push(format!("Size: {output}, from {source}, with {bits:.2} bits for each weight of those layers"));
    }
    if let Some(applied) = report.applied_effort.filter(|&applied| applied != plan.effort) {
        lines.push(match plan.method {
            Method::Recover => "The distillation did not help, so the result is without it".into(),
            _ => format!("Effort applied: {applied}, not {}, because the rest did not help", plan.effort),
        });
    }
    if let (Some(dense), Some(pruned)) = (report.dense_perplexity, report.pruned_perplexity) {
        let start = report.stages.first().and_then(|stage| stage.perplexity).filter(|_| plan.method == Method::Recover);
        let before = start.map_or(String::new(), |perplexity| format!(" at the start {perplexity:.2},"));
        lines.push(format!("Perplexity on held-out text: dense {dense:.2},{before} {result} {pruned:.2}"));
    }
    lines.extend(report.task_scores.iter().map(task));
    lines.extend(report.tokens_per_second.map(|own| {
        format!("Tokens a second, decoding one sequence: dense {:.0}, {result} {:.0}", own.dense, own.result)
    }));
    if !plan.layers_left_dense.is_empty() {
        lines.push(format!("Linear layers left dense: {}", plan.layers_left_dense.len()));
    }
    lines.extend(
        report
            .fallbacks
            .iter()
            .filter(|fallback| fallback.subject == "COLLAPSE")
            .map(|collapse| format!("COLLAPSE: {}", collapse.message)),
    );
    if !report.fallbacks.is_empty() {
        lines.push(format!("Fallbacks: {} (see the warnings, or report.html)", report.fallbacks.len()));
    }
    lines.extend(report.verdict.iter().flat_map(verdict));
    lines
}

fn verdict(own: &Verdict) -> [String; 3] {
    [format!("Verdict: {}", own.summary), own.advice.clone(), format!("  {}", own.command)]
}

fn task(own: &TaskScore) -> String {
    let compared = own.reference_accuracy.zip(own.flipped).map_or(String::new(), |(dense, flipped)| {
        format!("; dense {:.1}%, and {:.1}% flipped", 100.0 * dense, 100.0 * flipped)
    });
    let [accuracy, error] = [own.accuracy, own.standard_error].map(|share| 100.0 * share);
    format!("{}: {accuracy:.1}% ± {error:.1} of {} questions{compared}", own.name, own.questions)
}

/// From the JSON of a job or of `eval`.
pub fn missed_gate(answer: &Value) -> String {
    let kl = answer["kl"].as_f64().or(answer["kl_divergence"].as_f64());
    let found = kl.map_or("could not be measured".into(), |kl| format!("is {kl:.4}"));
    let kept = answer["output"].as_str().map_or(String::new(), |path| format!("; the result is kept in {path}"));
    format!("--max-kl {} is not met, because the KL divergence {found}{kept}", answer["gate"]["max_kl"])
}

pub fn evaluation(score: &Evaluation) -> Vec<String> {
    let Evaluation { perplexity, windows, seq_len, device, .. } = score;
    let whose = if score.own_text { " that the reference wrote" } else { "" };
    let own =
        (*windows > 0).then(|| format!("Perplexity {perplexity:.3} on {windows} x {seq_len} tokens{whose} ({device})"));
    let compared = score.kl_divergence.zip(score.top1_agreement).map(|(divergence, agreement)| {
        format!("Against the reference: KL divergence {divergence:.4}, top-1 agreement {:.1}%", 100.0 * agreement)
    });
    let tasks = score.task_scores.iter().map(task);
    own.into_iter().chain(compared).chain(tasks).chain(score.verdict.iter().flat_map(verdict)).collect()
}

pub fn comparison(found: &Comparison) -> Vec<String> {
    let page = found.output.as_ref().map(|path| format!("Wrote {path}"));
    let next = page.unwrap_or("--output PAGE.html adds a plot, and the models' answers side by side".into());
    aligned(&found.table()).chain([next]).collect()
}

/// Rows of equally many cells, in columns.
fn aligned(rows: &[impl AsRef<[String]>]) -> impl Iterator<Item = String> {
    let width = move |col: usize| rows.iter().map(|row| row.as_ref()[col].chars().count().min(100)).fold(0, usize::max);
    let widths = Vec::from_iter((0..rows[0].as_ref().len()).map(width));
    rows.iter().map(move |row| {
        let cells = row.as_ref().iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        String::from_iter(cells).trim_end().into()
    })
}

pub fn generation(done: &Generation) -> String {
    let Generation { token_ids, tokens_per_second, sparse_layers, quantized_layers, device, .. } = done;
    let quantized = if *quantized_layers > 0 { format!("{quantized_layers} quantized and ") } else { String::new() };
    format!(
        "{} tokens, {tokens_per_second:.1} a second on {device}, with {quantized}{sparse_layers} sparse layers",
        token_ids.len()
    )
}

pub fn benchmark(found: &Benchmark) -> Vec<String> {
    let batches = found.decoding.iter().map(|speed| format!("{:>24}", format!("batch {}", speed.batch)));
    let prefill = format!("prefill of {}", found.prefill_tokens);
    let mut lines = vec![
        found.device_name.clone(),
        format!("{:7}{:>11}{prefill:>18}{}", "", "weights", String::from_iter(batches)),
    ];
    let beside = |own: f64, dense: f64| format!("{own:>11.1}{:>6.2}x", own / dense);
    for own in &found.formats {
        let decoding = own.decoding.iter().zip(&found.decoding).map(|(own, usual)| {
            format!("{}{:>5.0}%", beside(own.tokens_per_second, usual.rates.dense), 100.0 * own.share_of_copy)
        });
        let (bytes, prefill) =
            (BinaryBytes(own.weight_bytes), beside(own.prefill_tokens_per_second, found.prefill.dense));
        lines.push(format!("{:7}{:>11}{prefill}{}", own.format, bytes.to_string(), String::from_iter(decoding)));
    }
    lines.push(format!(
        "Tokens a second, the gain over dense, and the weights read as a share of a copy's {:.0} GB/s.",
        found.copy_bytes_per_second / 1e9
    ));
    lines
}

pub fn conversion(done: &Conversion) -> Vec<String> {
    vec![format!("Wrote {} as {}, and read it back", done.output, done.format)]
}

pub fn verification(found: &Verification) -> Vec<String> {
    let shown = found.problems.iter().take(MOST_PROBLEMS);
    let mut lines: Vec<_> = shown.map(|problem| format!("{} {}", problem.tensor, problem.message)).collect();
    lines.push(match found.ok {
        true if found.sparsity == Sparsity::Dense => {
            format!("OK: {} tensors are whole and finite, and {} are quantized", found.tensors, found.quantized_tensors)
        }
        true => format!(
            "OK: {} tensors are whole and finite, and {} layers are {}",
            found.tensors, found.layers, found.sparsity
        ),
        false => {
            format!("FAILED: problems in {} of {} tensors (--json lists all)", found.problems.len(), found.tensors)
        }
    });
    if !found.layers_left_dense.is_empty() {
        lines.push(format!("Linear layers left dense, as its report says: {}", found.layers_left_dense.len()));
    }
    lines
}

pub fn inspection(model: &Inspection) -> Vec<String> {
    let mut rows = vec![["tensor", "type", "shape", "zeros", "pattern", "stored", "packed"].map(String::from)];
    rows.extend(model.tensors.iter().map(|tensor| {
        [
            tensor.name.clone(),
            tensor.weights.zip(tensor.group_size).map_or(tensor.dtype.clone(), |(own, size)| format!("{own}/{size}")),
            tensor.shape.iter().map(u64::to_string).collect::<Vec<_>>().join(" x "),
            tensor.zeros.map_or("-".into(), |zeros| format!("{:.1}%", 100.0 * zeros)),
            tensor.pattern.map_or("-".into(), |pattern| pattern.to_string()),
            BinaryBytes(tensor.stored_bytes).to_string(),
            BinaryBytes(tensor.packed_bytes).to_string(),
        ]
    }));
    let (stored, packed) = (BinaryBytes(model.stored_bytes), BinaryBytes(model.packed_bytes));
    let total = format!("{} parameters: {stored} stored, {packed} packed", HumanCount(model.parameters));
    aligned(&rows).chain([total]).collect()
}

pub fn diagnosis(machine: &Diagnosis) -> Vec<String> {
    let mut lines = vec![format!("driver   {}", machine.driver.as_deref().unwrap_or("none"))];
    lines.extend(machine.no_gpu.iter().map(|why| format!("gpu      none: {why}")));
    lines
        .push(format!("tiers    {}", machine.cpu_tiers.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")));
    for check in &machine.devices {
        let free = check.free_bytes.map_or(String::new(), |bytes| format!(", {} free", BinaryBytes(bytes)));
        let verdict = check.cases_passed.map_or("FAILED".into(), |cases| format!("{cases} parity cases passed"));
        lines.push(format!("{:8} {}{free}: {verdict}", check.device, check.name));
        lines.extend(check.failure.iter().flat_map(|failure| failure.lines()).map(String::from));
    }
    lines
}
