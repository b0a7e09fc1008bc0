//! Refuses settings that are out of range or contradict each other, before any file is opened.

use super::settings::Job;
use crate::evaluation::Gate;
use crate::formats::has_extension;
use crate::solvers::PruneTarget;
use crate::types::{
    DeviceChoice, Effort, Format, Grid, Method, Optimizer, Result, Sparsity, TuningSettings, WeightType, require,
};

pub const ONLY_ADAM_ROUNDS: &str = "only --optimizer adam trains through the rounding";

/// Gives the method that a valid job names or implies, and the target of its first round.
pub fn validate(job: &Job) -> Result<(Method, PruneTarget)> {
    validate_teacher(job)?;
    validate_ranks(job)?;
    Gate::check(job.max_kl)?;
    let target = PruneTarget {
        sparsity: if job.sparsity == Sparsity::Dense { job.sparsity } else { job.sparsity.checked()? },
        round: 1,
        ehap: job.ehap.unwrap_or_default(),
        coring: job.coring.unwrap_or_default(),
    };
    target.ehap.check()?;
    job.tuning.check()?;
    validate_quantization(job)?;
    let is_structured = job.sparsity.pattern().is_some() || job.sparsity == Sparsity::Dense;
    let implies_ehap =
        job.ehap.is_some() || job.coring.is_some() || job.fisher.is_some() || job.mock_size.is_some() || !is_structured;
    let pruner = if implies_ehap { Method::Ehap } else { Method::Admm };
    let method = job.method.unwrap_or(if job.only_quantizes() { Method::Gptq } else { pruner });
    let is_scored = matches!(method, Method::Ehap | Method::Magnitude);
    let usual = TuningSettings::default();
    let sets_distillation = (job.tuning.minutes, job.tuning.distill_tokens) != (usual.minutes, None);
    require(&[
        (
            job.mock_size.is_some() || job.model.as_ref().is_none_or(|name| !name.as_os_str().is_empty()),
            "--model is empty, as an unset variable leaves it; name a model, or leave it out for the built-in one",
        ),
        (
            job.mock_size.is_none() || job.max_kl.is_none() && job.tasks.is_empty(),
            "the mock tensor cannot be scored; leave out --max-kl and --tasks",
        ),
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
        (
            job.effort == Some(Effort::Max) || job.recovers() || !sets_distillation,
            "--minutes and --distill-tokens need --effort max",
        ),
        (
            job.calibration.is_empty() || job.save_calibration.is_none(),
            "--save-calibration saves the model's own text; leave out --calibration",
        ),
        (
            job.save_calibration.as_ref().is_none_or(|path| has_extension(path, "jsonl")),
            "--save-calibration needs a .jsonl file",
        ),
    ])?;
    Ok((method, target))
}

fn validate_ranks(job: &Job) -> Result<()> {
    require(&[(job.rank.index < job.rank.count, "a rank must be below the number of ranks, which is at least 1")])?;
    if job.rank.is_alone() {
        return Ok(());
    }
    require(&[
        (
            matches!(job.device, DeviceChoice::Auto | DeviceChoice::Cuda(0)),
            "each of several ranks takes a GPU of its own; leave out --device, and choose them with CUDA_VISIBLE_DEVICES",
        ),
        (job.mock_size.is_none(), "the mock tensor takes one device; leave out --gpus and --distributed"),
        (job.tuning.optimizer == Optimizer::Adam, "--optimizer sgd is only for comparison, and takes one GPU"),
    ])
}

fn validate_teacher(job: &Job) -> Result<()> {
    require(&[
        (job.teacher.is_none() || job.model.is_some(), "--teacher needs --model, the model that was made from it"),
        (job.teacher.is_none() || job.mock_size.is_none(), "the mock tensor has no teacher; leave out --teacher"),
        (
            job.teacher.as_ref().is_none_or(|name| !name.as_os_str().is_empty()),
            "--teacher is empty, as an unset variable leaves it; name the dense model",
        ),
    ])?;
    if !job.recovers() {
        return Ok(());
    }
    require(&[
        (job.teacher.is_some(), "`recover` needs --teacher, the dense model that --model was made from"),
        (
            job.weights.is_none() && !job.sets_grid(),
            "`recover` keeps the type of the weights; leave out --weights and its flags, or use `quantize`",
        ),
        (
            job.include.is_empty()
                && job.exclude.is_empty()
                && [Sparsity::default(), Sparsity::Dense].contains(&job.sparsity),
            "`recover` keeps the model's layers and their pattern; leave out --include, --exclude and --sparsity",
        ),
        (
            job.effort.is_none_or(|effort| effort == Effort::Max),
            "`recover` always distils; leave out --effort, and say for how long with --minutes",
        ),
    ])
}

fn validate_quantization(job: &Job) -> Result<()> {
    let rounds = |method| matches!(method, Method::Gptq | Method::Rtn);
    require(&[
        (job.size.is_none() || job.only_quantizes(), "only `tb-prune quantize` takes --size"),
        (
            job.size.is_none() || job.weights.is_none() && job.group_size.is_none(),
            "--size chooses each layer's type; leave out --weights and --group-size",
        ),
        (
            job.size.is_none() || !matches!(job.format, Some(Format::Hf | Format::Tb)),
            "--size mixes types, which only the formats packed and gguf hold; choose one of them",
        ),
        (job.quantizes() || !job.sets_grid(), "--group-size, --embeddings and --positive-scales need --weights"),
        (!job.only_quantizes() || job.method.is_none_or(rounds), "the --method of `quantize` is gptq or rtn"),
        (
            job.only_quantizes() || !job.method.is_some_and(rounds),
            "gptq and rtn prune nothing; use `tb-prune quantize`",
        ),
        (job.group_size.is_none_or(|size| Grid::GROUP_SIZES.contains(&size)), "--group-size must be 32, 64 or 128"),
        (
            job.group_size.is_none() || job.weights != Some(WeightType::Fp8),
            "fp8 has one scale for each row; leave out --group-size",
        ),
        (
            job.only_quantizes() || job.weights != Some(WeightType::Iq4),
            "iq4 has no zero, so a pruned model would not stay so; choose --weights int4",
        ),
        (!job.quantizes() || job.mock_size.is_none(), "the mock tensor cannot be quantized; leave out --weights"),
        (
            !job.quantizes() || job.format != Some(Format::Tb),
            "the format tb holds only floats; choose --format packed, hf or gguf",
        ),
        (!job.quantizes() || job.tuning.optimizer == Optimizer::Adam, ONLY_ADAM_ROUNDS),
    ])
}
