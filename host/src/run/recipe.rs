//! From what a job asks for to what will be done: its defaults, and the settings that contradict each other.

use super::Job;
use crate::formats::{Checkpoint, Source, has_extension};
use crate::model::Model;
use crate::pipeline::Journal;
use crate::solvers::PruneTarget;
use crate::types::{Effort, Format, Method, Result, TuningSettings, require};

/// What will be done.
pub struct Recipe<'a> {
    pub method: Method,
    pub effort: Effort,
    pub format: Format,
    /// That of the first round.
    pub goal: PruneTarget,
    /// Unless it cannot be run, and need not be.
    pub model: Option<Model<'a>>,
    /// Whether the method itself needs text.
    pub calibrates: bool,
    /// Whether the MLPs' inner channels are put in a better order.
    pub reorders: bool,
}

/// The method that a job names or implies, and its first round.
pub fn check(job: &Job) -> Result<(Method, PruneTarget)> {
    let goal = PruneTarget {
        sparsity: job.sparsity.checked()?,
        round: 1,
        ehap: job.ehap.unwrap_or_default(),
        coring: job.coring.unwrap_or_default(),
    };
    goal.ehap.check()?;
    job.tuning.check()?;
    let is_structured = job.sparsity.pattern().is_some();
    let implies_ehap =
        job.ehap.is_some() || job.coring.is_some() || job.fisher.is_some() || job.mock_size.is_some() || !is_structured;
    let method = job.method.unwrap_or(if implies_ehap { Method::Ehap } else { Method::Admm });
    let is_scored = matches!(method, Method::Ehap | Method::Magnitude);
    let usual = TuningSettings::default();
    let sets_distillation = (job.tuning.minutes, job.tuning.distill_tokens) != (usual.minutes, None);
    require(&[
        (
            job.samples.is_none_or(|samples| (1..1 << 24).contains(&samples)),
            "--samples must be at least 1, and below 2^24",
        ),
        (
            is_scored || is_structured,
            "only --method ehap and magnitude take a share as --sparsity; the others need N:M",
        ),
        (
            is_scored || job.ehap.is_none(),
            "--strategy, --damping and EHAP's other flags need --method ehap or magnitude",
        ),
        (method == Method::Ehap || job.fisher.is_none(), "--fisher needs --method ehap"),
        (
            is_scored || method == Method::Wanda || job.coring.is_none(),
            "--selection and --redistribution need --method wanda, ehap or magnitude",
        ),
        (is_structured || job.coring.is_none(), "--selection and --redistribution need an N:M --sparsity"),
        (
            is_structured || job.effort <= Some(Effort::Fast),
            "only --effort fast takes a share as --sparsity; the others need N:M",
        ),
        (job.effort == Some(Effort::Max) || !sets_distillation, "--minutes and --distill-tokens need --effort max"),
        (
            job.calibration.is_empty() || job.save_calibration.is_none(),
            "--save-calibration saves the model's own text; leave out --calibration",
        ),
        (
            job.save_calibration.as_ref().is_none_or(|path| has_extension(path, "jsonl")),
            "--save-calibration needs a .jsonl file",
        ),
    ])?;
    Ok((method, goal))
}

pub fn format(job: &Job, source: &Source) -> Format {
    job.format.unwrap_or(if is_lone_file(source) { Format::Tb } else { Format::Hf })
}

/// As tensorbit-core took its models.
fn is_lone_file(source: &Source) -> bool {
    source.path.is_file() && has_extension(&source.path, "safetensors")
}

impl<'a> Recipe<'a> {
    pub fn new(
        job: &Job,
        source: &Source,
        checkpoint: &'a Checkpoint,
        is_gpu: bool,
        journal: &mut Journal,
    ) -> Result<Self> {
        let (mut method, goal) = check(job)?;
        let needs_text = |method| method != Method::Magnitude && job.fisher.is_none();
        let model = Model::new(checkpoint).and_then(|model| model.require_tokenizer().map(|()| model));
        let asks_for_a_run = job.effort > Some(Effort::Fast)
            || job.method.is_some_and(|method| !matches!(method, Method::Ehap | Method::Magnitude));
        // A folder that has a config is expected to run, so a fault in it is an error and not a reason to do less.
        let is_unknown = method == Method::Magnitude && Model::spec_of(checkpoint).is_err();
        let may_do_without = is_lone_file(source)
            || is_unknown
            || (method == Method::Ehap || !needs_text(method)) && !Model::is_described(checkpoint);
        let model = match model {
            Err(error) if asks_for_a_run || !may_do_without => return Err(error),
            Err(error) => {
                if needs_text(method) {
                    method = Method::Magnitude;
                    journal
                        .fall_back("method", format!("pruning by magnitude, because the model cannot be run: {error}"));
                } else if !job.calibration.is_empty() {
                    journal.fall_back(
                        "calibration",
                        format!("the result is not scored, because the model cannot be run: {error}"),
                    );
                }
                None
            }
            Ok(model) => Some(model),
        };
        let is_tuned =
            method == Method::Admm && job.method.is_none() && (is_gpu || job.tuning != TuningSettings::default());
        let effort = job.effort.unwrap_or(if is_tuned { Effort::Balanced } else { Effort::Fast });
        require(&[(
            effort > Effort::Fast || job.tuning == TuningSettings::default(),
            "--optimizer and --epochs need --effort balanced or max",
        )])?;
        // A method that is named is the published one.
        let is_free = method == Method::Admm && job.method.is_none() && !job.keep_order;
        let reorders = is_free
            && model.as_ref().is_some_and(|model| job.sparsity.fits(model.spec.mlp_width) && !model.spec.is_mixture());
        Ok(Self { method, effort, format: format(job, source), goal, model, reorders, calibrates: needs_text(method) })
    }
}
