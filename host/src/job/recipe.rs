//! From what a job asks for to what will be done: its defaults, the tensors to change and the list of stages.

use super::grids::{choose_grids, describe_mix, found_quantization};
use super::inputs::{Inputs, is_lone_file};
use super::machine::Machine;
use super::settings::Job;
use super::sizing::Sizing;
use super::teacher::{note_missing_teacher, teacher};
use super::text_growth::text_growth;
use super::validate::{ONLY_ADAM_ROUNDS, validate};
use crate::device::Engine;
use crate::formats::Tensor;
use crate::journal::Journal;
use crate::model::{Model, OperatorSpec};
use crate::stages::{Distil, Prune, Quantize, Selection, Stage, Start, TextNeed, Tune, note_losses};
use crate::types::{Effort, Error, Method, Optimizer, Quantization, Result, Sparsity, TuningSettings, require};

/// What a job will do, with every default resolved.
pub struct Recipe<'a> {
    pub job: &'a Job,
    pub inputs: &'a Inputs,
    pub machine: Machine,
    /// The teacher, or else the source, unless that cannot be run and need not be.
    pub model: Option<Model<'a>>,
    pub selection: Selection<'a>,
    /// The pruning stage, unless the job only quantizes or recovers.
    pub prune: Option<Prune>,
    pub quantization: Option<Quantization>,
    /// The method of the first stage.
    pub method: Method,
    pub effort: Effort,
    /// The settings of the repairs, if there are any.
    pub tuning: Option<TuningSettings>,
    /// The windows to calibrate on, as a multiple of the usual number.
    pub text_growth: u32,
    /// The stages, in the order that they run.
    pub stages: Vec<Box<dyn Stage>>,
}

impl<'a> Recipe<'a> {
    pub fn new(job: &'a Job, inputs: &'a Inputs, machine: Machine, journal: &mut Journal) -> Result<Self> {
        let (method, target) = validate(job)?;
        let (model, method) = match teacher(inputs)? {
            Some(teacher) if job.recovers() => return Self::of_recovery(job, inputs, machine, teacher, journal),
            Some(teacher) => (Some(teacher), method),
            None => runnable_model(job, inputs, method, journal)?,
        };
        // A method that is named is the published one, with nothing added.
        let is_default = matches!(method, Method::Admm | Method::Gptq) && job.method.is_none();
        let sets_tuning = job.tuning != TuningSettings::default();
        let usual = if is_default && (machine.device.is_gpu || sets_tuning) { Effort::Balanced } else { Effort::Fast };
        let effort = job.effort.unwrap_or(usual);
        require(&[(effort > Effort::Fast || !sets_tuning, "--optimizer and --epochs need --effort balanced or max")])?;

        let is_scored = matches!(method, Method::Ehap | Method::Magnitude);
        let prune = (!job.only_quantizes()).then(|| Prune {
            method,
            ehap: is_scored.then_some(target.ehap),
            coring: (is_scored || method == Method::Wanda).then_some(target.coring),
            reorders_channels: is_default && !job.keep_order && model.as_ref().is_some_and(|own| can_reorder(job, own)),
            calibrates: calibrates(job, method),
        });
        let distils_pruned = effort == Effort::Max && prune.is_some();
        let grown = model.as_ref().filter(|_| distils_pruned).map(|own| text_growth(job, inputs, &machine, &own.spec));
        let text_growth = grown.unwrap_or(1);
        let tuning = model.as_ref().filter(|_| effort > Effort::Fast).map(|model| TuningSettings {
            epochs: job.tuning.epochs.or(Some(Tune::usual_epochs(&model.spec, job.rank).div_ceil(text_growth).max(2))),
            ..job.tuning
        });

        let mut selection = Selection::new(&inputs.checkpoint, job.sparsity, &job.include, &job.exclude, journal)?;
        if model.is_some() {
            note_missing_teacher(inputs, &selection, journal);
        }
        let rounder = if model.is_some() && method != Method::Rtn { Method::Gptq } else { Method::Rtn };
        let quantization = choose_grids(job, inputs, model.as_ref(), rounder, &mut selection, journal)?;
        job.storage.check(inputs.output.format, &inputs.checkpoint, |tensor| selection.grid(&tensor.name))?;
        let quantize = quantization.map(|own| quantize_stage(job, own, &selection));
        let stages = stages(prune, quantize, tuning, effort);
        let recipe = Self {
            job,
            inputs,
            machine,
            model,
            selection,
            prune,
            quantization,
            method,
            effort,
            tuning,
            text_growth,
            stages,
        };
        Ok(recipe.opened(journal))
    }

    /// A job that goes on training a pruned or quantized model. It tunes the blocks first, unless that has been done.
    fn of_recovery(
        job: &'a Job,
        inputs: &'a Inputs,
        machine: Machine,
        teacher: Model<'a>,
        journal: &mut Journal,
    ) -> Result<Self> {
        let selection = Selection::of_compressed(&inputs.checkpoint)?;
        let is_tuned = inputs.earlier_report().is_some_and(|report| report.applied_effort > Some(Effort::Fast));
        let epochs = job.tuning.epochs.or((!is_tuned).then(|| Tune::usual_epochs(&teacher.spec, job.rank)));
        let tuning = TuningSettings { epochs, ..job.tuning };
        let quantization = found_quantization(&inputs.checkpoint, &selection);
        let is_quantized = quantization.is_some();
        require(&[(!is_quantized || tuning.optimizer == Optimizer::Adam, ONLY_ADAM_ROUNDS)])?;
        job.storage.check(inputs.output.format, &inputs.checkpoint, Tensor::grid)?;
        let distil = Distil {
            tuning,
            weights: quantization.map(|own| own.weights),
            is_pruned: selection.sparsity != Sparsity::Dense,
            reads_files: !job.calibration.is_empty(),
        };
        let tune = tuning.epochs.map(|_| boxed(Tune { tuning, is_quantized }));
        let recipe = Self {
            stages: [Some(boxed(Start { is_quantized })), tune, Some(boxed(distil))].into_iter().flatten().collect(),
            model: Some(teacher),
            prune: None,
            method: Method::Recover,
            effort: Effort::Max,
            tuning: Some(tuning),
            text_growth: 1,
            job,
            inputs,
            machine,
            selection,
            quantization,
        };
        Ok(recipe.opened(journal))
    }

    /// With `--size`, gives each projection a type of its own. A dry run has no engine to measure them on.
    pub fn fit_size(&mut self, engine: Option<&mut Engine>, journal: &mut Journal) -> Result<()> {
        let Some((size, usual)) = self.job.size.zip(self.quantization) else { return Ok(()) };
        let why = "--size needs a model that tb-prune can run, to measure its layers; choose --weights instead";
        let model = self.model.as_ref().ok_or_else(|| Error::Usage(why.into()))?;
        Sizing { job: self.job, inputs: self.inputs, model, selection: &mut self.selection }
            .fit(size, engine, journal)?;
        let quantization = *self.quantization.insert(describe_mix(usual, size, &self.selection));
        self.stages =
            stages(None, Some(quantize_stage(self.job, quantization, &self.selection)), self.tuning, self.effort);
        Ok(())
    }

    fn opened(self, journal: &mut Journal) -> Self {
        note_losses(&self.inputs.checkpoint, self.inputs.output.format, journal);
        journal.count_repeats();
        journal.lap("open");
        self
    }

    /// The most that any stage needs.
    pub fn text_need(&self) -> TextNeed {
        self.stages.iter().map(|stage| stage.info().text).fold(TextNeed::None, Ord::max)
    }
}

fn quantize_stage(job: &Job, quantization: Quantization, selection: &Selection) -> Quantize {
    let grids = format!("{:?}", Vec::from_iter(selection.quantized().map(|(_, grid)| grid)));
    let mix = quantization.size.map(|_| xxhash_rust::xxh3::xxh3_64(grids.as_bytes()));
    Quantize { quantization, weights_sinks: job.method != Some(Method::Gptq), mix }
}

fn boxed(stage: impl Stage + 'static) -> Box<dyn Stage> {
    Box::new(stage)
}

/// A job that prunes and quantizes tunes twice: first with the masks free to move, and then through the rounding.
fn stages(
    prune: Option<Prune>,
    quantize: Option<Quantize>,
    tuning: Option<TuningSettings>,
    effort: Effort,
) -> Vec<Box<dyn Stage>> {
    let tune = |is_quantized| tuning.map(|tuning| boxed(Tune { tuning, is_quantized }));
    let weights = quantize.map(|own| own.quantization.weights);
    let distil = |tuning| boxed(Distil { tuning, weights, is_pruned: prune.is_some(), reads_files: false });
    let stages = [
        prune.map(boxed),
        prune.and_then(|_| tune(false)),
        quantize.map(boxed),
        quantize.and_then(|_| tune(true)),
        tuning.filter(|_| effort == Effort::Max).map(distil),
    ];
    stages.into_iter().flatten().collect()
}

/// Whether a method runs the model on text.
fn calibrates(job: &Job, method: Method) -> bool {
    !matches!(method, Method::Magnitude | Method::Rtn) && job.fisher.is_none()
}

/// Whether every block has a dense MLP whose inner channels are whole groups.
fn can_reorder(job: &Job, model: &Model) -> bool {
    model.spec.blocks.iter().all(|block| match &block.ffn.operator {
        OperatorSpec::Mlp(mlp) => job.sparsity.fits(mlp.intermediate_size()),
        _ => false,
    })
}

/// The source as a model that can be run, and the method that will prune it. Where the job allows it, a source that
/// cannot be run is pruned by magnitude, or rounded to nearest.
fn runnable_model<'a>(
    job: &Job,
    Inputs { source, checkpoint, .. }: &'a Inputs,
    method: Method,
    journal: &mut Journal,
) -> Result<(Option<Model<'a>>, Method)> {
    let error = match Model::new(checkpoint).and_then(|model| model.require_tokenizer().map(|()| model)) {
        Ok(model) => return Ok((Some(model), method)),
        Err(error) => error,
    };
    let asks_for_a_run = job.effort > Some(Effort::Fast)
        || job.method.is_some_and(|method| !matches!(method, Method::Ehap | Method::Magnitude | Method::Rtn));
    // A folder that has a config is expected to run, so a fault in it is an error and not a reason to do less.
    let is_unknown = matches!(method, Method::Magnitude | Method::Rtn) && Model::spec_of(checkpoint).is_err();
    let may_do_without = is_lone_file(source)
        || is_unknown
        || (method == Method::Ehap || !calibrates(job, method)) && !Model::is_described(checkpoint);
    if asks_for_a_run || !may_do_without {
        return Err(error);
    }
    if calibrates(job, method) {
        let (doing, method) = if job.only_quantizes() {
            ("rounding to nearest", Method::Rtn)
        } else {
            ("pruning by magnitude", Method::Magnitude)
        };
        journal.fall_back("method", format!("{doing}, because the model cannot be run: {error}"));
        return Ok((None, method));
    }
    if !job.calibration.is_empty() {
        journal.fall_back("calibration", format!("the result is not scored, because the model cannot be run: {error}"));
    }
    Ok((None, method))
}
