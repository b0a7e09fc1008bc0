//! Block tuning. From the sparse model's input, each block learns to give what the dense block gives from the dense
//! model's input, and so also makes up for the blocks below it. One block is on the device at a time.
//!
//! Several ranks each keep a part of the windows, and sum their gradients at every step.

mod order;
mod sensitivity;
mod step_size;

use std::ops::Range;

use fastrand::Rng;
use serde::Serialize;
use tb_kernels::ops::{BlockError, Convert, Epilogue};

use self::sensitivity::Sensitivity;
use self::step_size::{StepSize, WINDOWS_IN_STEP};
use super::context::StageContext;
use super::parameter_group::{ParameterGroup, plan_optimizer};
use super::residual_stream::ResidualStream;
use super::rounding_rates;
use super::stage::{Stage, StageInfo, StageInputs, StagePlan, TextNeed};
use crate::calibration::{Split, TextSize};
use crate::device::{Arena, Collective, Replays, View, gemm};
use crate::formats::Checkpoint;
use crate::journal::Curve;
use crate::model::{
    Activations, Block, BlockLayout, Embedder, Gradients, Model, Pass, Placement, RopeTables, Spec, Transfer,
    WeightFormat,
};
use crate::solvers::{LrSchedule, MaskedOptimizer};
use crate::types::{DType, Effort, Level, Matrix, Progress, Rank, Result, TuningSettings};

/// The settings of block tuning.
#[derive(Clone, Copy, Serialize)]
pub struct Tune {
    pub tuning: TuningSettings,
    /// Whether its input is quantized. It then trains through the rounding, and any mask stays as it is.
    pub is_quantized: bool,
}

impl Tune {
    /// The epochs of a job that names none. A small model loses more, and costs little. Each of many ranks adds a window
    /// to a step, so an epoch then has fewer steps.
    pub fn usual_epochs(spec: &Spec, rank: Rank) -> u32 {
        let growth = (f64::from(rank.count) / WINDOWS_IN_STEP as f64).max(1.0).sqrt();
        (growth * if spec.hidden_size < 2048 { 6.0 } else { 4.0 }).round() as u32
    }
}

/// The memory of block tuning.
struct TunePlan<'a> {
    dense: &'a Model<'a>,
    epochs: u32,
    peak_lr: f64,
    seed: u64,
    /// The indices of the windows in the two streams. Held-out ones are last.
    windows: Split<Range<u64>>,
    sensitivity: Option<Sensitivity>,
    transfer: Transfer,
    rope: RopeTables,
    /// The sparse model's residual stream before the block.
    inputs: ResidualStream,
    /// The dense model's residual stream after the block.
    targets: ResidualStream,
    embedder: Embedder,
    activations: Activations,
    gradients: Gradients,
    /// Optional: the block's sensitivity `S`, which makes the loss of an error `eᵀ (I + S) e`.
    metric: Matrix,
    /// The plain squared error of each token of a step.
    losses: Matrix,
    optimizer: MaskedOptimizer,
    /// Each block with its optimizer state, all in the same memory.
    blocks: Vec<(Block, ParameterGroup)>,
}

impl Stage for Tune {
    fn info(&self) -> StageInfo {
        let (is_quantized, name) = (self.is_quantized, if self.is_quantized { "tune-quantized" } else { "tune" });
        StageInfo {
            name,
            effort: Effort::Balanced,
            is_repair: true,
            is_quantized,
            rounds: 1,
            text: TextNeed::Calibration,
        }
    }

    fn plan<'a>(&self, arena: &mut Arena, inputs: StageInputs<'a>) -> Result<Box<dyn StagePlan + 'a>> {
        let (dense, Split { calibration, held_out }) = (inputs.dense_model()?, inputs.text);
        let (spec, pattern) = (&dense.spec, inputs.selection.sparsity.pattern().unwrap_or_default());
        let (own, seq_len) = (calibration.share(inputs.rank), calibration.seq_len);
        let all = TextSize { tokens: own.tokens + held_out.tokens, seq_len };
        let StepSize { tokens, peak_lr } = StepSize::new(spec, calibration);
        let step = TextSize { tokens, seq_len }.share(inputs.rank).tokens.max(1).next_multiple_of(seq_len);
        let (batch, trained) = (all.batch(inputs.device).max(step), own.tokens / seq_len);
        let compresses = WeightFormat::compression_pays(inputs.device, spec.hidden_size);
        let placement = if compresses { Placement::Editable(WeightFormat::Sparse24) } else { Placement::DENSE };
        let offload_choices = [false].into_iter().chain(inputs.can_offload.then_some(true));

        Ok(Box::new(arena.first_fit(inputs.room, offload_choices, |arena, is_on_host| {
            let sensitivity = arena.phase(|arena| Sensitivity::new(arena, spec, calibration));
            let [sparse_stream, dense_stream] =
                [(); 2].map(|()| ResidualStream::new(arena, all.tokens, batch, spec.stream_width, is_on_host));
            let (transfer, rope) = (Transfer::new(arena), RopeTables::new(arena, spec, all.seq_len));
            // The token table overwrites as much of what follows as it is large.
            let embedder = arena.phase(|arena| Embedder::new(arena, spec, batch));
            let gradients = Gradients::for_training(arena, inputs.device, spec, step);
            let blocks = BlockLayout { placement: &|_| placement, gradients: Some(&gradients) }.streamed(arena, spec);
            let optimizer = plan_optimizer(arena, spec, self.tuning.optimizer, pattern, !self.is_quantized);
            let rounding = self.is_quantized.then(|| rounding_rates::of_tuning(spec.hidden_size));
            let with_state = |arena: &mut Arena, block: Block| {
                // The mixer's norm is left alone, because its gradient would be the only use of a large GEMM.
                let tensors =
                    Vec::from_iter(block.tensors().into_iter().filter(|own| !block.mixer.has_in_norm(&own.0)));
                let group = arena
                    .phase(|arena| ParameterGroup::of_block(arena, &optimizer, tensors, inputs.selection, rounding));
                (block, group)
            };
            TunePlan {
                dense,
                epochs: self.tuning.epochs.unwrap_or(Self::usual_epochs(spec, inputs.rank)),
                peak_lr,
                seed: inputs.seed,
                windows: Split { calibration: 0..trained, held_out: trained..all.tokens / all.seq_len },
                activations: Activations::for_backward(arena, spec, batch),
                metric: arena.optional(sensitivity.is_some(), DType::Bf16, spec.hidden_size, spec.hidden_size),
                losses: arena.matrix(DType::F32, step, 1),
                blocks: blocks.into_iter().map(|block| with_state(arena, block)).collect(),
                sensitivity,
                transfer,
                rope,
                inputs: sparse_stream,
                targets: dense_stream,
                embedder,
                gradients,
                optimizer,
            }
        })))
    }
}

impl StagePlan for TunePlan<'_> {
    fn run(&mut self, context: &mut StageContext, sparse: &Checkpoint, _: u32) -> Result<()> {
        let (engine, spec, Split { calibration, held_out }) = (context.engine, &self.dense.spec, context.text);
        let mut progress = Progress::start(context.journal.observer, "tuning", spec.depth() * u64::from(self.epochs));
        let metrics = match &self.sensitivity {
            Some(plan) => plan.measure(engine, self.dense, calibration, &mut progress)?,
            None => Vec::new(),
        };
        let pass = Pass::new(engine, spec, self.rope, self.activations)?;
        let tokens = [engine.rank().share_of(&calibration.tokens), &held_out.tokens].concat();
        for (checkpoint, residual) in [(self.dense.checkpoint, &self.targets), (sparse, &self.inputs)] {
            self.embedder.load(engine, self.transfer, checkpoint)?;
            residual.embed(engine, &self.embedder, &tokens, calibration.seq_len)?;
        }
        let mut seeds = Rng::with_seed(self.seed);
        for (index, (block, group)) in (0..).zip(std::mem::take(&mut self.blocks)) {
            block.load(engine, self.transfer, self.dense.checkpoint)?;
            self.targets.update(engine, |batch| block.forward(&pass.forward_only(), batch))?;
            metrics.get(index as usize).map_or(Ok(()), |metric| engine.upload(self.metric, metric))?;
            // Each block takes its seed even if it is skipped, so that a resumed job shuffles as an unbroken one does.
            let mut trainer = BlockTrainer {
                plan: self,
                pass,
                block: &block,
                group,
                rng: seeds.fork(),
                passes: [(); 2].map(|()| Replays::new(spec.training_needs_host())),
            };
            let was_finished = context.load_finished(self.transfer, &block, index)?;
            match was_finished {
                true => progress.advance(self.epochs.into())?,
                false => trainer.tune(context, sparse, index, &mut progress)?,
            }
            self.inputs.update(engine, |batch| block.forward(&pass.forward_only(), batch))?;
            // The block is written while that pass runs.
            if !was_finished {
                context.finish_block(&block, sparse, index)?;
            }
        }
        self.inputs.close();
        self.targets.close();
        Ok(())
    }

    fn offloaded_bytes(&self) -> u64 {
        self.inputs.offloaded_bytes().saturating_add(self.targets.offloaded_bytes())
    }
}

/// The tuning of one block.
struct BlockTrainer<'a> {
    plan: &'a TunePlan<'a>,
    pass: Pass<'a>,
    block: &'a Block,
    group: ParameterGroup,
    rng: Rng,
    /// The forward and the backward pass, which a GPU runs as graphs.
    passes: [Replays; 2],
}

impl BlockTrainer<'_> {
    /// Loads the sparse block and trains it. The result is kept only if it has a lower held-out error.
    fn tune(
        &mut self,
        context: &mut StageContext,
        sparse: &Checkpoint,
        index: u64,
        progress: &mut Progress,
    ) -> Result<()> {
        let (plan, engine, name) = (self.plan, context.engine, format!("block {index}"));
        self.block.load(engine, plan.transfer, sparse)?;
        if self.group.is_empty() {
            return progress.advance(plan.epochs.into());
        }
        let held_out = Vec::from_iter(plan.windows.held_out.clone());
        let before = self.mean_error(&held_out)?;
        self.group.start(context, &plan.optimizer, sparse)?;
        let points = self.train(progress)?;
        // A job that prunes and quantizes tunes twice, and the report shows the tuning that made its result.
        context.journal.results.curves.retain(|curve| curve.name != name);
        context.journal.results.curves.push(Curve { name: name.clone(), points });
        let after = self.mean_error(&held_out)?;
        context
            .journal
            .observer
            .say(Level::Debug, format!("{name}: held-out error {before:.5}, after tuning {after:.5}"));
        context.journal.lap("tune");
        if after < before {
            self.group.write(context, plan.transfer, sparse)?;
            self.block.recompress(engine)
        } else {
            context.journal.fall_back(&name, "its tuning was dropped, because it did not lower the held-out error");
            self.block.load(engine, plan.transfer, sparse)
        }
    }

    /// Runs all epochs. Gives the error on one step's worth of held-out windows, by the epochs done.
    fn train(&mut self, progress: &mut Progress) -> Result<Vec<[f64; 2]>> {
        let (plan, engine, in_step) = (self.plan, self.pass.engine, self.windows_in_step());
        let probe = &Vec::from_iter(plan.windows.held_out.clone().take(in_step));
        let (mut points, count) = (vec![[0.0, self.mean_error(probe)?]], plan.windows.calibration.end);
        let (steps, peak_lr) = (count.div_ceil(in_step as u64) as f64, plan.peak_lr);
        for epoch in 0..plan.epochs {
            let order = order::shuffled(count, engine.rank(), self.rng.u64(..));
            for (step, windows) in order.chunks(in_step).enumerate() {
                let tokens = self.forward(windows)?;
                self.passes[1].run(engine, tokens, || self.backward(tokens))?;
                engine.exchange(self.group.tensors().map(|own| Collective::AllReduce(own.gradient)))?;
                let done = (f64::from(epoch) + (step as f64 + 0.5) / steps) / f64::from(plan.epochs);
                self.group.step(engine, &plan.optimizer, LrSchedule { progress: done, peak_lr })?;
                self.block.recompress(engine)?;
                progress.advance(0)?;
            }
            points.push([f64::from(epoch + 1), self.mean_error(probe)?]);
            progress.advance(1)?;
        }
        Ok(points)
    }

    fn windows_in_step(&self) -> usize {
        (self.plan.losses.rows / self.plan.rope.seq_len()) as usize
    }

    /// Takes some windows through the block, and leaves their plain errors and the gradients of those. Gives their tokens.
    fn forward(&self, windows: &[u64]) -> Result<u64> {
        let (plan, engine, seq_len) = (self.plan, self.pass.engine, self.plan.rope.seq_len());
        let Gradients { residual, rounded, .. } = plan.gradients;
        let rows = |window: u64| window * seq_len..(window + 1) * seq_len;
        for (slot, &window) in (0..).zip(windows) {
            plan.inputs.copy(engine, rows(window), residual.rows_in(rows(slot)))?;
        }
        let tokens = windows.len() as u64 * seq_len;
        self.passes[0].run(engine, tokens, || self.block.forward(&self.pass, residual.top(tokens)))?;
        for (slot, &window) in (0..).zip(windows) {
            let [output, rounded, losses] = [residual, rounded, plan.losses].map(|all| all.rows_in(rows(slot)));
            engine.run(BlockError { target: plan.targets.bring(engine, rows(window))?, output, rounded, losses })?;
        }
        Ok(tokens)
    }

    /// Weights the gradient of the errors by the block's sensitivity, and takes it back to the block's weights.
    fn backward(&self, tokens: u64) -> Result<()> {
        let (TunePlan { gradients, metric, .. }, engine) = (self.plan, self.pass.engine);
        if metric.is_present() {
            let [source, out] = gradients.of_hidden(tokens);
            engine.run(gemm(source, Epilogue::Add, out, metric.transposed()))?;
            engine.run(Convert { source, out, reverse: false })?;
        }
        self.block.backward_to_weights(&self.pass, gradients, tokens)
    }

    fn mean_error(&self, windows: &[u64]) -> Result<f64> {
        let mut sum = 0.0;
        for windows in windows.chunks(self.windows_in_step()) {
            let losses = self.plan.losses.top(self.forward(windows)?);
            sum += self.pass.engine.fetch::<f32>(losses)?.into_iter().map(f64::from).sum::<f64>();
        }
        Ok(sum / (windows.len() as u64 * self.plan.rope.seq_len()) as f64)
    }
}
