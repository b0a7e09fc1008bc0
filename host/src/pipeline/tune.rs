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
    channel_weights: Matrix,
    losses: Matrix,
    descent: Descent,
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
        let (transfer, angles) = (Transfer::new(arena), Angles::new(arena, spec, all.window));
        let [inputs, targets] = [(); 2].map(|()| arena.matrix(DType::F32, all.tokens, spec.width));
        let embedder = arena.phase(|arena| Embedder::new(arena, spec, all.tokens));
        let (block, gradients) = (Block::new(arena, spec), Gradients::new(arena, spec, step));
        let activations = Activations::for_backward(arena, spec, all.batch(device).max(step), all.window);
        let (channel_weights, losses) = (arena.matrix(DType::F32, 1, spec.width), arena.matrix(DType::F32, step, 1));
        let descent = plan_descent(arena, spec, settings, pattern, "T");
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
            channel_weights,
            losses,
            descent,
            trainees,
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
            self.weigh_channels(engine, dense, index)?;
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
                        Stride {
                            number,
                            progress: (f64::from(number) - 0.5) / f64::from(steps),
                            peak_rate: knob("TR", 0.02),
                        },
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
            if after < before {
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

    fn weigh_channels(&self, engine: &Engine, dense: &Model, index: u64) -> Result<()> {
        let (mode, power) = (knob("CW", 0.0) as u32, knob("CP", 1.0));
        let width = self.targets.cols as usize;
        let mut weights = vec![1f64; width];
        if mode == 1 {
            let sample: Vec<f32> = engine.fetch(self.targets.top(self.angles.window()))?;
            let (mut sums, mut squares) = (vec![0f64; width], vec![0f64; width]);
            for row in sample.chunks(width) {
                let size = row.iter().map(|x| f64::from(x * x)).sum::<f64>().sqrt();
                for (c, &x) in row.iter().enumerate() {
                    sums[c] += f64::from(x) / size;
                    squares[c] += (f64::from(x) / size).powi(2);
                }
            }
            let n = self.angles.window() as f64;
            weights = (0..width).map(|c| 1.0 / (squares[c] / n - (sums[c] / n).powi(2) + 1e-6)).collect();
        } else if mode == 2 {
            // What the later layers read of each channel.
            let read = |name: &str| {
                let t = dense.checkpoint.require(name).unwrap();
                crate::formats::values::decode::<f32>(t.precision().unwrap(), dense.checkpoint.bytes(t))
            };
            let mut names: Vec<String> = (index + 1..dense.spec.blocks)
                .take(4)
                .flat_map(|b| [0, 1].map(|h| dense.spec.gain_name(b, h)))
                .collect();
            names.push(Spec::FINAL_GAIN.into());
            weights.fill(0.0);
            for name in names {
                let gain = read(&name);
                let mean = gain.iter().map(|g| f64::from(g * g)).sum::<f64>() / width as f64;
                weights.iter_mut().zip(gain).for_each(|(w, g)| *w += f64::from(g * g) / mean);
            }
        }
        let weights: Vec<f64> = weights.iter().map(|w| w.powf(power)).collect();
        let mean = weights.iter().sum::<f64>() / width as f64;
        engine.upload(self.channel_weights, &weights.iter().map(|w| (w / mean) as f32).collect::<Vec<_>>())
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
            engine.run(BlockError {
                target: window(self.targets, number),
                weights: self.channel_weights,
                output,
                rounded,
                losses,
            })?;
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
