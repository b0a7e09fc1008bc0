//! Distillation: the whole sparse model learns the dense model's token distributions, on fresh text of the latter's.
//!
//! Writing and training take turns in the same memory. Each block is stepped as soon as the backward pass has left it,
//! so only one block's gradients exist at a time.

use std::time::Instant;

use super::trainee::{Trainee, plan_descent};
use super::{Author, Bench, Scribe, Selection, Span, Windows};
use crate::device::{Arena, Engine, View};
use crate::model::{Angles, Gradients, Loss, LossGradients, Model, Network, Pass, Spec, Tape, Target, Transfer};
use crate::solvers::{Descent, Stride};
use crate::types::{DType, Level, Matrix, Pattern, Progress, Result, TuningSettings, knob};

/// The progress bar's steps.
const TICKS: u64 = 1000;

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
    d_head: Matrix,
    tape: Tape,
    loss: Loss,
    scribe: Scribe,
    /// The most text that is written at once.
    round: Span,
    descent: Descent,
    blocks: Vec<Trainee>,
    top: Vec<Trainee>,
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
        let round = Span { tokens: (calibration.tokens / window).saturating_mul(4).min(496) * window, window };
        // The batch is the same on every device, so that memory changes the time and not the result.
        let batch = (knob("DB", 4.0) as u64 * window).min(calibration.tokens);
        arena.first_fit(room, [false, true], |arena, recompute| {
            let (teacher, student) = (Network::new(arena, spec, batch), Network::new(arena, spec, batch));
            let (gradients, descent) = (
                Gradients::new(arena, spec, batch),
                plan_descent(arena, spec, settings, pattern, knob("DMOVE", 0.0) > 0.0),
            );
            let loss = Loss::new(arena, spec, batch, true, true);
            let blocks = (0..)
                .zip(&student.blocks)
                .map(|(index, block)| {
                    Trainee::of_block(arena, &descent, (spec, index), [block, &gradients.block], selection)
                })
                .collect();
            let mut top = vec![Trainee::of_dense(arena, &descent, Spec::FINAL_GAIN, student.head.gain, loss.d_gain)];
            let d_head = arena.optional(
                knob("HEAD", 0.0) > 0.0 && !selection.contains(spec.head),
                DType::F32,
                spec.vocabulary,
                spec.width,
            );
            top.extend(
                d_head
                    .is_present()
                    .then(|| Trainee::of_dense(arena, &descent, spec.head, student.head.weights, d_head)),
            );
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
                d_head,
                loss,
                round,
                descent,
                blocks,
                top,
            }
        })
    }

    /// Trains on the calibration text first, and then on what `author` writes.
    pub fn run(
        &mut self,
        bench: &mut Bench,
        [dense, sparse]: [&Model; 2],
        calibration: &Windows,
        author: &mut Author,
    ) -> Result<()> {
        let (engine, observer, spec, started) = (bench.engine, bench.journal.observer, &dense.spec, Instant::now());
        let (mut progress, mut ticks) = (Progress::start(observer, "distilling", TICKS), 0);
        self.teacher.load(engine, self.transfer, dense)?;
        self.student.load(engine, self.transfer, sparse)?;
        self.blocks
            .iter_mut()
            .chain(&mut self.top)
            .try_for_each(|trainee| trainee.start(engine, &self.descent, sparse))?;
        let pass = Pass::new(engine, spec, self.angles, self.tape.spare())?;
        let TuningSettings { distill_tokens, minutes, .. } = self.settings;
        let share_done = |tokens: u64| {
            distill_tokens.map_or(started.elapsed().as_secs_f64() / 60.0 / minutes, |all| tokens as f64 / all as f64)
        };
        let (mut text, mut tokens, batch) = (calibration.clone(), 0, self.residuals[0].rows);
        loop {
            for ids in text.tokens.chunks(batch as usize) {
                let share = share_done(tokens);
                if share >= 1.0 && tokens > 0 {
                    break;
                }
                tokens += ids.len() as u64;
                self.step(
                    engine,
                    &pass,
                    ids,
                    Stride { progress: share.midpoint(share_done(tokens)), peak_rate: knob("DR", 0.02) },
                )?;
                let now = ((share * TICKS as f64) as u64).min(TICKS);
                progress.advance(now - std::mem::replace(&mut ticks, now))?;
            }
            let results = self.loss.fetch(engine, self.angles.window())?;
            let divergence =
                results.iter().map(|[divergence, _]| f64::from(*divergence)).sum::<f64>() / results.len() as f64;
            observer.say(
                Level::Debug,
                format!("distilled on {tokens} tokens: divergence {divergence:.4} in the last window"),
            );
            bench.journal.lap("distil");
            // As much text as the rest of the budget allows at the pace so far.
            let share = share_done(tokens);
            let affordable = (tokens as f64 * (1.0 - share) / share).min(self.round.tokens as f64).ceil() as u64;
            if share >= 1.0
                || !divergence.is_finite()
                || (distill_tokens.is_none() && affordable < self.round.tokens / 16)
            {
                break;
            }
            let span = Span { tokens: affordable.next_multiple_of(self.round.window), ..self.round };
            text = author.write(engine, (spec, &self.teacher), &self.scribe, span, &mut Progress::unseen(observer))?;
            bench.journal.lap("sample");
        }
        bench.journal.distilled_tokens = tokens;
        self.blocks.iter().chain(&self.top).try_for_each(|trainee| trainee.write(bench, self.transfer, sparse))
    }

    fn step(&mut self, engine: &Engine, pass: &Pass, ids: &[u32], stride: Stride) -> Result<()> {
        let tokens = ids.len() as u64;
        let [own, taught] = self.residuals.map(|residual| residual.top(tokens));
        self.teacher.embedder.embed(engine, ids, taught)?;
        self.teacher.blocks.iter().try_for_each(|block| pass.forward(block, taught))?;
        self.student.embedder.embed(engine, ids, own)?;
        self.tape.forward(pass, &self.student.blocks, own)?;
        let places = LossGradients { below: &self.gradients, weights: self.d_head };
        self.loss.compute(
            engine,
            &self.student.head,
            own,
            Target::Teacher(&self.teacher.head, taught),
            Some(places),
        )?;
        self.tape.backward(pass, &self.student.blocks, (&self.gradients, tokens), 0, |index| {
            self.blocks[index].step(engine, &self.descent, stride)
        })?;
        if self.d_head.is_present() && self.student.embedder.table.address == self.student.head.weights.address {
            self.student.embedder.backward(engine, ids, self.gradients.residual.top(tokens), self.d_head)?;
        }
        self.top[0].step(engine, &self.descent, stride)?;
        self.top[1..].iter_mut().try_for_each(|trainee| {
            trainee.step(engine, &self.descent, Stride { peak_rate: knob("HEAD", 0.0), ..stride })
        })
    }
}
