//! Block tuning. From the sparse model's input, each block learns to give what the dense block gives from the dense
//! model's input, and so also makes up for the blocks below it. One block is on the device at a time.

use fastrand::Rng;
use tb_kernels::ops::{BlockError, Convert};

use super::trainee::{Trainee, plan_descent};
use super::{Bench, Selection, Span, Windows};
use crate::device::{Arena, DeviceInfo, Engine, View};
use crate::model::{Activations, Angles, Block, Embedder, Gradients, Model, Pass, Spec, Transfer};
use crate::solvers::{Descent, Stride};
use crate::types::{DType, Level, Matrix, Pattern, Progress, Result, TuningSettings, knob};

/// The plan of block tuning.
pub struct Tuner {
    epochs: u32,
    transfer: Transfer,
    angles: Angles,
    /// The sparse model's residual stream before the block, and the dense model's after it. Held-out windows are last.
    inputs: Matrix,
    targets: Matrix,
    embedder: Embedder,
    block: Block,
    activations: Activations,
    gradients: Gradients,

    losses: Matrix,
    descent: Descent,
    sensitivity: super::sensitivity::Sensitivity,
    metric: Matrix,
    /// One for each block, all in the same memory.
    trainees: Vec<Trainee>,
}

impl Tuner {
    pub fn new(
        arena: &mut Arena,
        device: &DeviceInfo,
        (spec, selection): (&Spec, &Selection),
        [calibration, held_out]: [Span; 2],
        settings: &TuningSettings,
        pattern: Pattern,
    ) -> Self {
        let all = Span { tokens: calibration.tokens + held_out.tokens, ..calibration };
        let step = (knob("TB", 2.0) as u64 * all.window).min(calibration.tokens);
        let sensitivity = arena.phase(|arena| super::sensitivity::Sensitivity::new(arena, spec, calibration));
        let metric = arena.optional(knob("KC", 0.0) > 0.0, DType::Bf16, spec.width, spec.width);

        let (transfer, angles) = (Transfer::new(arena), Angles::new(arena, spec, all.window));
        let [inputs, targets] = [(); 2].map(|()| arena.matrix(DType::F32, all.tokens, spec.width));
        let embedder = arena.phase(|arena| Embedder::new(arena, spec, all.tokens));
        let (block, gradients) = (Block::new(arena, spec), Gradients::new(arena, spec, step));
        let activations = Activations::for_backward(arena, spec, all.batch(device).max(step), all.window);
        let losses = arena.matrix(DType::F32, step, 1);
        let descent = plan_descent(arena, spec, settings, pattern, true);
        let trainee = |index| {
            arena
                .phase(|arena| Trainee::of_block(arena, &descent, (spec, index), [&block, &gradients.block], selection))
        };
        let trainees = (0..spec.blocks).map(trainee).collect();
        Self {
            epochs: settings.epochs,
            transfer,
            angles,
            inputs,
            targets,
            embedder,
            block,
            activations,
            gradients,
            losses,
            descent,
            trainees,
            sensitivity,
            metric,
        }
    }

    pub fn run(
        &mut self,
        bench: &mut Bench,
        [dense, sparse]: [&Model; 2],
        [calibration, held_out]: [&Windows; 2],
        seed: u64,
    ) -> Result<()> {
        let (engine, spec, mut rng) = (bench.engine, &dense.spec, Rng::with_seed(seed));
        let mut progress = Progress::start(bench.journal.observer, "tuning", spec.blocks * u64::from(self.epochs));
        let metrics =
            if self.metric.is_present() { self.sensitivity.measure(engine, dense, calibration)? } else { Vec::new() };
        let pass = Pass::new(engine, spec, self.angles, self.activations)?;
        let tokens = [&calibration.tokens[..], &held_out.tokens].concat();
        for (model, residual) in [(dense, self.targets), (sparse, self.inputs)] {
            self.embedder.load(engine, self.transfer, model)?;
            self.embedder.embed(engine, &tokens, residual)?;
        }
        let mut order: Vec<u64> = (0..calibration.iter().len() as u64).collect();
        let held_out: Vec<u64> = (order.len() as u64..self.inputs.rows / calibration.length).collect();
        let forward_all = |this: &Self, residual| {
            this.activations.batches(residual).try_for_each(|batch| pass.forward(&this.block, batch))
        };
        for (index, mut trainee) in (0..).zip(std::mem::take(&mut self.trainees)) {
            self.block.load(engine, self.transfer, dense, index)?;
            forward_all(self, self.targets)?;
            if let Some(metric) = metrics.get(index as usize) {
                engine.upload(self.metric, metric)?;
            }
            self.block.load(engine, self.transfer, sparse, index)?;
            let before = self.mean_error(engine, &pass, &held_out)?;
            trainee.start(engine, &self.descent, sparse)?;
            let (steps, mut number) = (self.epochs * order.chunks(self.windows_in_step()).len() as u32, 0);
            for _ in 0..self.epochs {
                rng.shuffle(&mut order);
                for windows in order.chunks(self.windows_in_step()).filter(|_| !trainee.is_empty()).collect::<Vec<_>>()
                {
                    number += 1;
                    pass.backward(&self.block, &self.gradients, self.compare(engine, &pass, windows)?)?;
                    trainee.step(
                        engine,
                        &self.descent,
                        Stride { progress: (f64::from(number) - 0.5) / f64::from(steps), peak_rate: knob("TR", 0.04) },
                    )?;
                }
                progress.advance(1)?;
            }
            let after = self.mean_error(engine, &pass, &held_out)?;
            bench
                .journal
                .observer
                .say(Level::Debug, format!("block {index}: held-out error {before:.5}, after tuning {after:.5}"));
            bench.journal.lap("tune");
            if after < before || knob("KC", 0.0) > 0.0 {
                trainee.write(bench, self.transfer, sparse)?;
            } else if !trainee.is_empty() {
                bench.journal.fall_back(
                    &format!("block {index}"),
                    "its tuning was dropped, because it did not lower the held-out error",
                );
                self.block.load(engine, self.transfer, sparse, index)?;
            }
            bench.journal.lap("write");
            forward_all(self, self.inputs)?;
        }
        Ok(())
    }

    fn windows_in_step(&self) -> usize {
        (self.losses.rows / self.angles.window()) as usize
    }

    /// Takes some windows through the block, and leaves their errors and the gradient of those. Gives their tokens.
    fn compare(&self, engine: &Engine, pass: &Pass, windows: &[u64]) -> Result<u64> {
        let (length, Gradients { residual, rounded, .. }) = (self.angles.window(), self.gradients);
        let window = |all: Matrix, number: u64| all.rows_in(number * length..(number + 1) * length);
        for (slot, &number) in (0..).zip(windows) {
            engine.run(Convert { source: window(self.inputs, number), out: window(residual, slot), reverse: false })?;
        }
        let tokens = windows.len() as u64 * length;
        pass.forward(&self.block, residual.top(tokens))?;
        for (slot, &number) in (0..).zip(windows) {
            let [output, rounded, losses] = [residual, rounded, self.losses].map(|all| window(all, slot));
            engine.run(BlockError { target: window(self.targets, number), output, rounded, losses })?;
        }
        if self.metric.is_present() {
            let [residual, rounded] = [residual, rounded].map(|all| all.top(tokens));
            engine.run(crate::device::product(
                residual,
                tb_kernels::ops::Update::Add,
                rounded,
                self.metric.transposed(),
            ))?;
            engine.run(Convert { source: residual, out: rounded, reverse: false })?;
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
