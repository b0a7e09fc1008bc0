//! Distillation: the whole sparse model learns the dense model's token distributions, on fresh text of the latter's
//! or on the user's.
//!
//! Sampling and training take turns in the same memory. Several ranks each write a part of every round, and each train
//! on a part of every step.

mod budget;
mod rounds;
mod snapshot;
mod student;

use serde::Serialize;

use self::budget::Budget;
use self::rounds::{Rounds, Supply};
use self::snapshot::Position;
use self::student::{Saving, Student, Training};
use super::context::StageContext;
use super::parameter_group::{peak_lr_for, plan_optimizer};
use super::rounding_rates;
use super::stage::{Stage, StageInfo, StageInputs, StagePlan, TextNeed};
use crate::calibration::{Round, Split, TextFiles, TextSampler, TextSize, TextStream};
use crate::device::{Arena, Replays, View};
use crate::formats::Checkpoint;
use crate::inference::{BatchSampler, Weights};
use crate::journal::Curve;
use crate::model::{
    BlockLayout, Gradients, Loss, LossGradients, LossOptions, Model, Network, Pass, Prediction, RopeTables, Tape,
    Target, Transfer, WeightFormat,
};
use crate::solvers::{LrSchedule, TrainedTensor};
use crate::types::{DType, Effort, Error, Level, Matrix, Progress, Result, TuningSettings, WeightType, human_bytes};

/// The progress bar's steps.
const TICKS: u64 = 1000;
/// The report's curve gets a point after so many of those steps.
const TICKS_IN_POINT: u64 = 20;
const CURVE: &str = "distillation";
const SNAPSHOT: &str = "distil.state";
/// The time from one snapshot to the next, which is far longer than a disk needs for it.
const SNAPSHOT_SECONDS: f64 = 60.0;
const SNAPSHOT_SECONDS_FOR_A_GB: f64 = 15.0;
/// The windows in a step of one rank, and those of each of several.
const WINDOWS_IN_STEP: [u64; 2] = [4, 2];
/// The peak learning rate of a run of [`USUAL_STEPS`], as a share of a tensor's typical weight.
const PEAK_LR: f64 = 0.008;
const USUAL_STEPS: f64 = 1000.0;
/// The most windows that are sampled at once. With their spare documents, they fill two of the sampler's largest batches.
const MOST_IN_ROUND: u64 = 496;
/// Masks move in a model of up to so many weights for each rank. A larger one has no room for the state, which doubles.
const MOST_WEIGHTS_WITH_MOVING_MASKS: u64 = 2 << 30;

/// So many passes over the files get a warning.
const MOST_PASSES: u64 = 5;

/// The settings of distillation.
#[derive(Clone, Copy, Serialize)]
pub struct Distil {
    pub tuning: TuningSettings,
    /// The type of its input's layers, if they are quantized. It then trains through the rounding.
    pub weights: Option<WeightType>,
    /// Whether they are pruned too.
    pub is_pruned: bool,
    /// Whether it reads on in the job's files. Otherwise the teacher writes its text.
    pub reads_files: bool,
}

/// The memory of distillation.
struct DistilPlan<'a> {
    student: Student,
    trainer: Trainer<'a>,
}

/// All that training leaves as it is.
struct Trainer<'a> {
    dense: &'a Model<'a>,
    settings: TuningSettings,
    files: TextFiles<'a>,
    text: Split<TextSize>,
    seed: u64,
    transfer: Transfer,
    rope: RopeTables,
    teacher: Network,
    /// One for each of the teacher's blocks.
    teacher_passes: Vec<Replays>,
    streams_teacher: bool,
    is_quantized: bool,
    teacher_residual: Matrix,
    student_residual: Matrix,
    gradients: Gradients,
    tape: Tape,
    loss: Loss,
    /// It shares its memory with the tape, and is there unless the text is read.
    sampler: Option<BatchSampler>,
    /// The most text that is sampled or read at once.
    round: TextSize,
}

impl Stage for Distil {
    fn info(&self) -> StageInfo {
        StageInfo {
            name: "distil",
            effort: Effort::Max,
            is_repair: true,
            is_quantized: self.weights.is_some(),
            rounds: 1,
            text: if self.reads_files { TextNeed::Calibration } else { TextNeed::Sampled },
        }
    }

    fn plan<'a>(&self, arena: &mut Arena, inputs: StageInputs<'a>) -> Result<Box<dyn StagePlan + 'a>> {
        let (dense, TextSize { tokens, seq_len }) = (inputs.dense_model()?, inputs.text.calibration);
        let (spec, pattern) = (&dense.spec, inputs.selection.sparsity.pattern().unwrap_or_default());
        let (rank, ranks) = (inputs.rank, u64::from(inputs.rank.count));
        // Two ranks have the rounds and the steps of one, so that their results can be compared.
        let windows = (tokens / seq_len).saturating_mul(4).min(MOST_IN_ROUND) * ranks.div_ceil(2);
        let round = TextSize { tokens: windows.next_multiple_of(ranks) * seq_len, seq_len };
        // The batch is the same on every device, so that memory changes the time and not the result.
        let batch = (WINDOWS_IN_STEP[usize::from(ranks > 1)] * seq_len).min(tokens / ranks);
        let weights: u64 = inputs.selection.chosen.iter().map(|tensor| tensor.count()).sum();
        let moves_masks = weights <= ranks * MOST_WEIGHTS_WITH_MOVING_MASKS;
        let rounding = self.weights.map(|weights| {
            if self.is_pruned {
                rounding_rates::after_pruning(weights)
            } else {
                rounding_rates::of_distillation(spec.hidden_size)
            }
        });
        let compresses = self.is_pruned && WeightFormat::compression_pays(inputs.device, spec.hidden_size);
        let format = if compresses { WeightFormat::for_pattern(pattern) } else { WeightFormat::Dense };

        Ok(Box::new(arena.first_fit(inputs.room, Saving::choices(inputs.can_offload), |arena, saving| {
            let gradients = Gradients::for_training(arena, inputs.device, spec, batch);
            let streams_teacher = saving == Saving::Teacher;
            let optimizer = plan_optimizer(arena, spec, self.tuning.optimizer, pattern, moves_masks);
            let training = Training { optimizer, selection: inputs.selection, rounding, format, rank };
            let student = Student::new(arena, spec, &gradients, training, saving);
            let lay_out = if streams_teacher { Network::streamed } else { Network::new };
            let trainer = Trainer {
                dense,
                files: inputs.files,
                text: inputs.text,
                seed: inputs.seed,
                settings: self.tuning,
                teacher: lay_out(arena, spec, batch, BlockLayout::DENSE),
                teacher_passes: spec.blocks.iter().map(|_| Replays::new(spec.training_needs_host())).collect(),
                loss: Loss::new(arena, spec, batch, LossOptions { has_teacher: true, has_gradients: true }),
                transfer: Transfer::new(arena),
                rope: RopeTables::new(arena, spec, seq_len),
                teacher_residual: arena.matrix(DType::F32, batch, spec.stream_width),
                student_residual: arena.matrix(DType::F32, batch, spec.stream_width),
                sampler: (!self.reads_files).then(|| {
                    arena.phase(|arena| TextSampler::plan(arena, inputs.room, spec, round, Round::Later, rank))
                }),
                tape: arena.phase(|arena| Tape::new(arena, spec, batch, saving >= Saving::Activations)),
                streams_teacher,
                is_quantized: rounding.is_some(),
                gradients,
                round,
            };
            DistilPlan { student, trainer }
        })))
    }
}

impl StagePlan for DistilPlan<'_> {
    fn run(&mut self, context: &mut StageContext, sparse: &Checkpoint, _: u32) -> Result<()> {
        let (engine, path, Self { student, trainer }) = (context.engine, context.resume.folder().join(SNAPSHOT), self);
        if let bytes @ 1.. = student.offloaded_bytes() {
            let why = format!("distillation keeps {} on the host, which slows it", human_bytes(bytes));
            context.journal.observer.say(Level::Warn, format!("{why}; more memory on the device would spare that"));
        }
        let teacher = Weights::load(
            engine,
            &trainer.teacher,
            trainer.streams_teacher,
            trainer.transfer,
            trainer.dense.checkpoint,
        )?;
        student.load(context, trainer.transfer, sparse)?;
        let mut at = Position::default();
        if engine.first_ranks(&[u8::from(path.exists())])? == [1] {
            let curve;
            (at, curve) = snapshot::restore(engine, &path, student)?;
            context.journal.results.curves.extend(curve);
        }
        let outcome = trainer.train(context, teacher, student, &mut at);
        if matches!(outcome, Err(Error::Cancelled)) && at.tokens > 0 {
            save(context, student, at)?;
        }
        outcome?;
        context.journal.results.distilled_tokens = at.tokens;
        student.visit(engine, |group| {
            group.write(context, trainer.transfer, sparse).and_then(|()| context.write_deferred())
        })
    }

    fn offloaded_bytes(&self) -> u64 {
        self.student.offloaded_bytes()
    }
}

fn save(context: &StageContext, student: &Student, at: Position) -> Result<()> {
    let curve = context.journal.results.curves.last().filter(|curve| curve.name == CURVE);
    snapshot::save(context.engine, &context.resume.folder().join(SNAPSHOT), at, curve, student)
}

impl Trainer<'_> {
    /// Goes on from `at`, which is always the position after the last whole step.
    fn train(
        &self,
        context: &mut StageContext,
        teacher: Weights,
        student: &mut Student,
        at: &mut Position,
    ) -> Result<()> {
        let (engine, observer, rank) = (context.engine, context.journal.observer, context.engine.rank());
        let batch = self.student_residual.rows as usize * rank.count as usize;
        let mut progress = Progress::start(observer, "distilling", TICKS);
        engine.agreed(progress.advance(at.tick))?;
        let pass = Pass::new(engine, &self.dense.spec, self.rope, self.tape.spare())?;
        let supply = match self.sampler.as_ref().zip(context.text_sampler) {
            Some((memory, sampler)) => Supply::Teacher { weights: teacher, sampler, memory },
            None => Supply::Files(TextStream::new(self.dense, self.files, self.text, observer)?.into(), self.seed),
        };
        let mut rounds = Rounds::new(engine, supply, self.round, &context.text.calibration, at, observer)?;
        let state_bytes: usize = student.tensors().flat_map(TrainedTensor::matrices).map(View::bytes).sum();
        let (interval, mut saved) =
            (SNAPSHOT_SECONDS.max(SNAPSHOT_SECONDS_FOR_A_GB * state_bytes as f64 / 1e9), at.seconds);
        let mut budget = Budget::start(self.settings, at.seconds);
        loop {
            context.journal.lap(if self.sampler.is_some() { "sample" } else { "text" });
            for ids in rounds.text.tokens.get(at.done_in_round as usize..).unwrap_or_default().chunks(batch) {
                let (share, tokens) = (budget.share_done(at.tokens), at.tokens + ids.len() as u64);
                if share >= 1.0 && at.tokens > 0 {
                    break;
                }
                let peak_lr = self.peak_lr(budget.expected_tokens(tokens) / batch as f64);
                let schedule = LrSchedule { progress: share.midpoint(budget.share_done(tokens)), peak_lr };
                self.step(&pass, teacher, student, rank.share_of(ids), schedule)?;
                let (done_in_round, seconds) = (at.done_in_round + ids.len() as u64, budget.read_clock(engine)?);
                let (before, tick) = (at.tick, ((share * TICKS as f64) as u64).min(TICKS));
                *at = Position { tokens, done_in_round, seconds, tick, ..*at };
                if tokens == ids.len() as u64 || tick / TICKS_IN_POINT > before / TICKS_IN_POINT {
                    self.plot(context, rank.share_of(ids).len() as u64, tokens)?;
                }
                // Near the end, a snapshot would cost more than it can save.
                if seconds > saved + interval && budget.seconds_left(tokens) > interval / 2.0 {
                    save(context, student, *at)?;
                    saved = budget.read_clock(engine)?;
                }
                engine.agreed(progress.advance(tick.saturating_sub(before)))?;
            }
            engine.synchronize()?;
            observer.say(Level::Debug, format!("distilled on {} tokens", at.tokens));
            context.journal.lap("distil");
            budget.read_clock(engine)?;
            if budget.share_done(at.tokens) >= 1.0 {
                break;
            }
            rounds.advance(at, &mut budget)?;
        }
        if let passes @ MOST_PASSES.. = rounds.passes(at.tokens) {
            let why = format!("it was read {passes} times over, so the model may have learnt it by heart");
            context.journal.fall_back("calibration", format!("{why}; give more text, or none"));
        }
        Ok(())
    }

    /// A longer run has the time to anneal the noise of larger steps, with which masks move further. Codes keep their
    /// rate, which sets their spread.
    fn peak_lr(&self, steps: f64) -> f64 {
        let growth = if self.is_quantized { 1.0 } else { (steps / USUAL_STEPS).cbrt().clamp(0.5, 2.0) };
        peak_lr_for(self.dense.spec.hidden_size, growth * PEAK_LR)
    }

    /// Adds the KL divergence of the last step, in which this rank had `in_step` tokens, to the report's curve.
    fn plot(&self, context: &mut StageContext, in_step: u64, so_far: u64) -> Result<()> {
        let sum: f64 = self.loss.fetch(context.engine, in_step)?.iter().map(|own| f64::from(own.kl_divergence)).sum();
        let (point, curves) = ([so_far as f64, sum / in_step as f64], &mut context.journal.results.curves);
        match curves.last_mut().filter(|curve| curve.name == CURVE) {
            Some(curve) => curve.points.push(point),
            None => curves.push(Curve { name: CURVE.into(), points: vec![point] }),
        }
        Ok(())
    }

    /// One optimizer step on a batch.
    fn step(
        &self,
        pass: &Pass,
        weights: Weights,
        student: &mut Student,
        ids: &[u32],
        schedule: LrSchedule,
    ) -> Result<()> {
        let (engine, tokens, seq_len) = (pass.engine, ids.len() as u64, self.round.seq_len);
        let teacher = Prediction { head: &self.teacher.head, residual: self.teacher_residual.top(tokens) };
        self.teacher.embedder.embed(engine, ids, seq_len, teacher.residual)?;
        for (block, replays) in self.teacher.blocks.iter().zip(&self.teacher_passes) {
            weights.load_block(engine, block)?;
            replays.run(engine, tokens, || block.forward(&pass.forward_only(), teacher.residual))?;
        }

        let own = Prediction { head: &student.network.head, residual: self.student_residual.top(tokens) };
        student.network.embedder.embed(engine, ids, seq_len, own.residual)?;
        student.forward(pass, &self.tape, own.residual)?;

        let places = LossGradients { below: &self.gradients, head: Matrix::ABSENT };
        self.loss.compute(engine, own, Target { teacher: Some(teacher), text: None }, Some(places))?;
        student.learn(pass, &self.tape, &self.gradients, tokens, schedule)
    }
}
