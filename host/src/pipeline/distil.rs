//! Distillation: the whole sparse model learns the dense model's token distributions, on fresh text of the latter's.
//!
//! Writing and training take turns in the same memory. Each block is stepped as soon as the backward pass has left it,
//! so only one block's gradients exist at a time.

use std::time::Instant;

use super::snapshot::{self, Position};
use super::trainee::{Trainee, plan_descent, rate_for};
use super::{Author, Bench, Curve, Scribe, Selection, Span, Windows};
use crate::device::{Arena, Engine, View};
use crate::model::{Angles, Gradients, Loss, LossGradients, Model, Network, Pass, Spec, Tape, Target, Transfer};
use crate::solvers::{LrSchedule, MaskedOptimizer, Parameter};
use crate::types::{DType, Error, Level, Matrix, Pattern, Progress, Result, TuningSettings};

/// The progress bar's steps.
const TICKS: u64 = 1000;
const TICKS_IN_POINT: u64 = 20;
const CURVE: &str = "distillation";
const SNAPSHOT: &str = "distil.state";
/// The time from one snapshot to the next, which is far longer than a disk needs for it.
const SNAPSHOT_SECONDS: f64 = 60.0;
const SNAPSHOT_SECONDS_FOR_A_GB: f64 = 15.0;
const WINDOWS_IN_STEP: u64 = 4;
const RATE: f64 = 0.008;
/// The most windows that are written at once: with its spare documents, this fills the largest batch.
const MOST_IN_ROUND: u64 = 496;

/// The plan of distillation.
pub struct Distiller {
    settings: TuningSettings,
    transfer: Transfer,
    angles: Angles,
    teacher: Network,
    student: Network,
    /// The student's residual stream, then the teacher's.
    residuals: [Matrix; 2],
    gradients: Gradients,

    tape: Tape,
    loss: Loss,
    scribe: Scribe,
    /// The most text that is written at once.
    round: Span,
    descent: MaskedOptimizer,
    blocks: Vec<Trainee>,
    last_gain: Trainee,
}

impl Distiller {
    pub fn new(
        arena: &mut Arena,
        room: u64,
        (spec, selection): (&Spec, &Selection),
        calibration: Span,
        settings: &TuningSettings,
        pattern: Pattern,
    ) -> Self {
        let window = calibration.window;
        let round =
            Span { tokens: (calibration.tokens / window).saturating_mul(4).min(MOST_IN_ROUND) * window, window };
        // The batch is the same on every device, so that memory changes the time and not the result.
        let batch = (WINDOWS_IN_STEP * window).min(calibration.tokens);
        arena.first_fit(room, [false, true], |arena, recompute| {
            let (teacher, student) = (Network::new(arena, spec, batch), Network::new(arena, spec, batch));
            let (gradients, descent) =
                (Gradients::new(arena, spec, batch), plan_descent(arena, spec, settings, pattern, false));
            let loss = Loss::new(arena, spec, batch, true, true);
            let blocks = (0..)
                .zip(&student.blocks)
                .map(|(index, block)| {
                    Trainee::of_block(arena, &descent, (spec, index), [block, &gradients.block], selection)
                })
                .collect();
            let last_gain =
                Trainee::of_dense(arena, &descent, &spec.final_gain(), student.head.norm.gain, loss.d_norm.gain);
            Self {
                settings: *settings,
                transfer: Transfer::new(arena),
                angles: Angles::new(arena, spec, window),
                residuals: [(); 2].map(|()| arena.matrix(DType::F32, batch, spec.width)),
                scribe: arena.phase(|arena| Scribe::new(arena, room, spec, round)),
                tape: arena.phase(|arena| Tape::new(arena, spec, [batch, window], recompute)),
                teacher,
                student,
                gradients,
                loss,
                round,
                descent,
                blocks,
                last_gain,
            }
        })
    }

    /// Trains on the calibration text first, and then on what `author` writes.
    pub fn run(
        &mut self,
        bench: &mut Bench,
        [dense, sparse]: [&Model; 2],
        calibration: &Windows,
        author: &Author,
    ) -> Result<()> {
        let (engine, path) = (bench.engine, bench.bookmark.workplace().join(SNAPSHOT));
        self.teacher.load(engine, self.transfer, dense)?;
        self.student.load(engine, self.transfer, sparse)?;
        self.blocks
            .iter_mut()
            .chain([&mut self.last_gain])
            .try_for_each(|trainee| trainee.start(engine, &self.descent, sparse))?;
        let mut at =
            if path.exists() { snapshot::restore(engine, &path, &mut self.parameters())? } else { Position::default() };
        let outcome = self.train(bench, &dense.spec, (calibration, author), &mut at);
        if matches!(outcome, Err(Error::Cancelled)) && at.tokens > 0 {
            snapshot::save(engine, &path, at, &self.parameters())?;
        }
        outcome?;
        bench.journal.found.distilled_tokens = at.tokens;
        self.blocks.iter().chain([&self.last_gain]).try_for_each(|trainee| trainee.write(bench, self.transfer, sparse))
    }

    fn parameters(&mut self) -> Vec<&mut Parameter> {
        self.blocks.iter_mut().chain([&mut self.last_gain]).flat_map(Trainee::parameters).collect()
    }

    /// Goes on from `at`, which is always that of the last whole step.
    fn train(
        &mut self,
        bench: &mut Bench,
        spec: &Spec,
        (calibration, author): (&Windows, &Author),
        at: &mut Position,
    ) -> Result<()> {
        let (engine, observer, batch) = (bench.engine, bench.journal.observer, self.residuals[0].rows as usize);
        let (mut progress, mut ticks) = (Progress::start(observer, "distilling", TICKS), 0);
        let pass = Pass::new(engine, spec, self.angles, self.tape.spare())?;
        let (TuningSettings { distill_tokens, minutes, .. }, started, earlier) =
            (self.settings, Instant::now(), at.seconds);
        let seconds = || earlier + started.elapsed().as_secs_f64();
        let share_done =
            |tokens: u64| distill_tokens.map_or(seconds() / 60.0 / minutes, |all| tokens as f64 / all as f64);
        let state_bytes: usize = self.parameters().iter().flat_map(|own| own.matrices()).map(View::bytes).sum();
        let (interval, mut saved) =
            (SNAPSHOT_SECONDS.max(SNAPSHOT_SECONDS_FOR_A_GB * state_bytes as f64 / 1e9), earlier);
        loop {
            let span = Span { tokens: at.round_tokens, ..self.round };
            let text = match at.round {
                0 => calibration.clone(),
                round => {
                    author
                        .write(
                            engine,
                            (spec, &self.teacher),
                            &self.scribe,
                            (round, span),
                            &mut Progress::unseen(observer),
                        )?
                        .0
                }
            };
            bench.journal.lap("sample");
            for ids in text.tokens.get(at.done_in_round as usize..).unwrap_or_default().chunks(batch) {
                let (share, tokens) = (share_done(at.tokens), at.tokens + ids.len() as u64);
                if share >= 1.0 && at.tokens > 0 {
                    break;
                }
                self.step(
                    engine,
                    (spec, &pass),
                    ids,
                    LrSchedule { progress: share.midpoint(share_done(tokens)), peak_lr: rate_for(spec, RATE) },
                )?;
                *at =
                    Position { tokens, done_in_round: at.done_in_round + ids.len() as u64, seconds: seconds(), ..*at };
                if at.seconds > saved + interval {
                    snapshot::save(engine, &bench.bookmark.workplace().join(SNAPSHOT), *at, &self.parameters())?;
                    saved = seconds();
                }
                let now = ((share * TICKS as f64) as u64).min(TICKS);
                if at.tokens == ids.len() as u64 || now / TICKS_IN_POINT > ticks / TICKS_IN_POINT {
                    self.plot(bench, ids.len() as u64, at.tokens)?;
                }
                progress.advance(now - std::mem::replace(&mut ticks, now))?;
            }
            engine.synchronize()?;
            observer.say(Level::Debug, format!("distilled on {} tokens", at.tokens));
            bench.journal.lap("distil");
            // As much text as the rest of the budget allows at the pace so far.
            let share = share_done(at.tokens);
            let affordable = (at.tokens as f64 * (1.0 - share) / share).min(self.round.tokens as f64).ceil() as u64;
            if share >= 1.0 || (distill_tokens.is_none() && affordable < self.round.tokens / 16) {
                return Ok(());
            }
            *at = Position {
                round: at.round + 1,
                round_tokens: affordable.next_multiple_of(self.round.window),
                done_in_round: 0,
                ..*at
            };
        }
    }

    /// Adds the last step's divergence to the report's curve.
    fn plot(&self, bench: &mut Bench, in_step: u64, so_far: u64) -> Result<()> {
        let sum: f64 = self.loss.fetch(bench.engine, in_step)?.iter().map(|token| f64::from(token.divergence)).sum();
        let (point, curves) = ([so_far as f64, sum / in_step as f64], &mut bench.journal.found.curves);
        match curves.last_mut().filter(|curve| curve.name == CURVE) {
            Some(curve) => curve.points.push(point),
            None => curves.push(Curve { name: CURVE.into(), points: vec![point] }),
        }
        Ok(())
    }

    fn step(&mut self, engine: &Engine, (spec, pass): (&Spec, &Pass), ids: &[u32], stride: LrSchedule) -> Result<()> {
        let tokens = ids.len() as u64;
        let [own, taught] = self.residuals.map(|residual| residual.top(tokens));
        self.teacher.embedder.embed(engine, ids, self.round.window, taught)?;
        self.teacher.blocks.iter().try_for_each(|block| pass.forward(block, taught))?;
        self.student.embedder.embed(engine, ids, self.round.window, own)?;
        self.tape.forward(pass, &self.student.blocks, own)?;
        let places = LossGradients { below: &self.gradients, weights: Matrix::ABSENT };
        let target = Target { teacher: Some((spec, &self.teacher.head, taught)), next_tokens: None };
        self.loss.compute(engine, (spec, &self.student.head, own), target, Some(places))?;
        self.tape.backward(pass, &self.student.blocks, (&self.gradients, tokens), 0, |index| {
            self.blocks[index].step(engine, &self.descent, stride)
        })?;
        self.last_gain.step(engine, &self.descent, stride)
    }
}
