//! Block tuning. From the sparse model's input, each block learns to give what the dense block gives from the dense
//! model's input, and so also makes up for the blocks below it. One block is on the device at a time.

use fastrand::Rng;
use tb_kernels::ops::{BlockError, Convert, Epilogue};

use super::sensitivity::Sensitivity;
use super::stream::Stream;
use super::trainee::{Trainee, plan_descent, rate_for};
use super::{Bench, Curve, Selection, Span, Windows};
use crate::device::{Arena, Engine, View, gemm};
use crate::model::{Activations, Angles, Block, Embedder, Gradients, Model, Pass, Spec, Transfer};
use crate::solvers::{LrSchedule, MaskedOptimizer};
use crate::types::{DType, Level, Matrix, Pattern, Progress, Result, TuningSettings};

const WINDOWS_IN_STEP: u64 = 2;
const RATE: f64 = 0.07;

/// The plan of block tuning.
pub struct Tuner {
    epochs: u32,
    sensitivity: Option<Sensitivity>,
    transfer: Transfer,
    angles: Angles,
    /// The sparse model's residual stream before the block, and the dense model's after it. Held-out windows are last.
    inputs: Stream,
    targets: Stream,
    embedder: Embedder,
    block: Block,
    activations: Activations,
    gradients: Gradients,
    /// Optional: the block's sensitivity `S`, which makes the loss of an error `eᵀ (I + S) e`.
    metric: Matrix,
    losses: Matrix,
    descent: MaskedOptimizer,
    /// One for each block, all in the same memory.
    trainees: Vec<Trainee>,
}

impl Tuner {
    /// A small model loses more, and costs little.
    pub fn usual_epochs(spec: &Spec) -> u32 {
        if spec.width < 2048 { 6 } else { 4 }
    }

    pub fn new(
        arena: &mut Arena,
        engine: &Engine,
        (spec, selection): (&Spec, &Selection),
        [calibration, held_out]: [Span; 2],
        settings: &TuningSettings,
        pattern: Pattern,
    ) -> Self {
        let all = Span { tokens: calibration.tokens + held_out.tokens, ..calibration };
        let step = (WINDOWS_IN_STEP * all.window).min(calibration.tokens);
        let batch = all.batch(engine.info()).max(step);
        arena.first_fit(engine.room(), [false, true], |arena, is_on_host| {
            let sensitivity = arena.phase(|arena| Sensitivity::new(arena, spec, calibration));
            let [inputs, targets] = [(); 2].map(|()| Stream::new(arena, [all.tokens, batch, spec.width], is_on_host));
            let transfer = Transfer::new(arena);
            let embedder = arena.phase(|arena| Embedder::new(arena, spec, batch));
            let (block, gradients) = (
                Block::new(arena, spec).packing_if_it_pays(arena, spec, engine.info()),
                Gradients::new(arena, spec, step),
            );
            let descent = plan_descent(arena, spec, settings, pattern, true);
            Self {
                epochs: settings.epochs.unwrap_or(Self::usual_epochs(spec)),
                angles: Angles::new(arena, spec, all.window),
                activations: Activations::for_backward(arena, spec, batch, all.window),
                metric: arena.optional(sensitivity.is_some(), DType::Bf16, spec.width, spec.width),
                losses: arena.matrix(DType::F32, step, 1),
                trainees: (0..spec.blocks)
                    .map(|index| {
                        arena.phase(|arena| {
                            Trainee::of_block(arena, &descent, (spec, index), [&block, &gradients.block], selection)
                        })
                    })
                    .collect(),
                sensitivity,
                transfer,
                inputs,
                targets,
                embedder,
                block,
                gradients,
                descent,
            }
        })
    }

    pub fn run(
        &mut self,
        bench: &mut Bench,
        [dense, sparse]: [&Model; 2],
        [calibration, held_out]: [&Windows; 2],
        seed: u64,
    ) -> Result<()> {
        let (engine, spec, mut seeds) = (bench.engine, &dense.spec, Rng::with_seed(seed));
        let mut progress = Progress::start(bench.journal.observer, "tuning", spec.blocks * u64::from(self.epochs));
        let metrics = self
            .sensitivity
            .as_ref()
            .map_or(Ok(Vec::new()), |plan| plan.measure(engine, dense, calibration, &mut progress))?;
        let pass = Pass::new(engine, spec, self.angles, self.activations)?;
        let tokens = [&calibration.tokens[..], &held_out.tokens].concat();
        for (model, residual) in [(dense, &self.targets), (sparse, &self.inputs)] {
            self.embedder.load(engine, self.transfer, model)?;
            residual.embed(engine, &self.embedder, &tokens, calibration.length)?;
        }
        let trained = calibration.iter().len() as u64;
        let held_out: Vec<u64> = (trained..tokens.len() as u64 / calibration.length).collect();
        for (index, mut trainee) in (0..).zip(std::mem::take(&mut self.trainees)) {
            self.block.load(engine, self.transfer, dense, index)?;
            self.targets.update(engine, |batch| pass.forward(&self.block, batch))?;
            metrics.get(index as usize).map_or(Ok(()), |metric| engine.upload(self.metric, metric))?;
            let is_finished = bench.recall(self.transfer, &self.block, sparse, index)?;
            if !is_finished {
                self.block.load(engine, self.transfer, sparse, index)?;
            }
            let mut rng = seeds.fork();
            if is_finished || trainee.is_empty() {
                progress.advance(self.epochs.into())?;
            } else {
                let before = self.mean_error(engine, &pass, &held_out)?;
                trainee.start(engine, &self.descent, sparse)?;
                let points =
                    self.train(engine, &pass, (spec, &mut trainee), (trained, &mut rng), &held_out, &mut progress)?;
                bench.journal.found.curves.push(Curve { name: format!("block {index}"), points });
                let after = self.mean_error(engine, &pass, &held_out)?;
                bench
                    .journal
                    .observer
                    .say(Level::Debug, format!("block {index}: held-out error {before:.5}, after tuning {after:.5}"));
                bench.journal.lap("tune");
                if after < before {
                    trainee.write(bench, self.transfer, sparse)?;
                    self.block.repack(engine)?;
                } else {
                    let message = "its tuning was dropped, because it did not lower the held-out error";
                    bench.journal.fall_back(&format!("block {index}"), message);
                    self.block.load(engine, self.transfer, sparse, index)?;
                }
            }
            if !is_finished {
                bench.finish_block(&self.block, sparse, index)?;
            }
            self.inputs.update(engine, |batch| pass.forward(&self.block, batch))?;
        }
        self.inputs.close();
        self.targets.close();
        Ok(())
    }

    /// All epochs over the first so many windows. Gives the error on a step of held-out ones, by the epochs done.
    fn train(
        &self,
        engine: &Engine,
        pass: &Pass,
        (spec, trainee): (&Spec, &mut Trainee),
        (windows, rng): (u64, &mut Rng),
        held_out: &[u64],
        progress: &mut Progress,
    ) -> Result<Vec<[f64; 2]>> {
        let probe = || self.mean_error(engine, pass, &held_out[..held_out.len().min(self.windows_in_step())]);
        let mut points = vec![[0.0, probe()?]];
        let mut order: Vec<u64> = (0..windows).collect();
        let (steps, peak_lr) = (order.chunks(self.windows_in_step()).len() as f64, rate_for(spec, RATE));
        for epoch in 0..self.epochs {
            rng.shuffle(&mut order);
            for (step, windows) in order.chunks(self.windows_in_step()).enumerate() {
                pass.backward(&self.block, &self.gradients, self.compare(engine, pass, windows)?)?;
                let done = (f64::from(epoch) + (step as f64 + 0.5) / steps) / f64::from(self.epochs);
                trainee.step(engine, &self.descent, LrSchedule { progress: done, peak_lr })?;
                self.block.repack(engine)?;
                progress.advance(0)?;
            }
            points.push([f64::from(epoch + 1), probe()?]);
            progress.advance(1)?;
        }
        Ok(points)
    }

    fn windows_in_step(&self) -> usize {
        (self.losses.rows / self.angles.window()) as usize
    }

    /// Takes some windows through the block, and leaves their plain errors and the loss's gradient. Gives their tokens.
    fn compare(&self, engine: &Engine, pass: &Pass, windows: &[u64]) -> Result<u64> {
        let (length, &Gradients { residual, rounded, .. }) = (self.angles.window(), &self.gradients);
        let rows = |window: u64| window * length..(window + 1) * length;
        for (slot, &number) in (0..).zip(windows) {
            self.inputs.copy(engine, rows(number), residual.rows_in(rows(slot)))?;
        }
        let tokens = windows.len() as u64 * length;
        pass.forward(&self.block, residual.top(tokens))?;
        for (slot, &number) in (0..).zip(windows) {
            let [output, rounded, losses] = [residual, rounded, self.losses].map(|all| all.rows_in(rows(slot)));
            engine.run(BlockError { target: self.targets.bring(engine, rows(number))?, output, rounded, losses })?;
        }
        if self.metric.is_present() {
            let [source, out] = [residual, rounded].map(|all| all.top(tokens));
            engine.run(gemm(source, Epilogue::Add, out, self.metric.transposed()))?;
            engine.run(Convert { source, out, reverse: false })?;
        }
        Ok(tokens)
    }

    fn mean_error(&self, engine: &Engine, pass: &Pass, windows: &[u64]) -> Result<f64> {
        let mut sum = 0.0;
        for windows in windows.chunks(self.windows_in_step()) {
            let tokens = self.compare(engine, pass, windows)?;
            sum += engine.fetch::<f32>(self.losses.top(tokens))?.into_iter().map(f64::from).sum::<f64>();
        }
        Ok(sum / (windows.len() as u64 * self.angles.window()) as f64)
    }
}
