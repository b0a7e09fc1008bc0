//! EHAP with real gradients: each window's gradient of the language-model loss feeds the Fisher diagonals.

use tb_kernels::ops::{Convert, Fill, FisherAccumulate};

use crate::calibration::Windows;
use crate::device::{Arena, Engine, View};
use crate::formats::Checkpoint;
use crate::model::{
    BlockLayout, BlockSpec, Gradients, Loss, LossGradients, LossOptions, Network, Pass, Prediction, ProjectionSpec,
    RopeTables, Spec, Tape, Target, Transfer, Workspace,
};
use crate::solvers::{Curvature, EhapSolver, PruneTarget};
use crate::stages::context::StageContext;
use crate::stages::stage::StageInputs;
use crate::types::{DType, Matrix, Method, Progress, Result, Strategy};

/// If all blocks' activations would take more than this, they are computed again in the backward pass.
const TAPE_BYTES: u64 = 4 << 30;

/// The memory of a pruning by gradients.
///
/// The whole model is on the device, with the Fisher diagonals of as many blocks as fit. The other blocks get further
/// passes over the text, which changes the time and not the result.
pub struct GradientPruner {
    transfer: Transfer,
    rope: RopeTables,
    gradients: Gradients,
    network: Network,
    /// The gradients of the last so many windows are kept, for BlockOBS.
    history: u64,
    /// For each block of one pass, room for the [`Curvature`] of its projections.
    curvatures: Vec<Workspace>,
    backprop: Backprop,
    /// One tensor in f32. It and the solver share their memory with `backprop`.
    weights: Matrix,
    solver: EhapSolver,
}

/// What a forward and a backward pass over one window need.
struct Backprop {
    tape: Tape,
    residual: Matrix,
    loss: Loss,
}

/// For each of a block's projections, its Fisher diagonal and its last gradients, each as one row.
fn plan_curvatures(arena: &mut Arena, block: &BlockSpec, history: u64) -> Vec<Curvature> {
    let plan = |projection: &ProjectionSpec| {
        let count = projection.rows() * projection.inputs;
        Curvature { fisher: arena.matrix(DType::F32, 1, count), snapshots: arena.matrix(DType::Bf16, history, count) }
    };
    block.projections().map(plan).collect()
}

impl GradientPruner {
    pub fn new(arena: &mut Arena, inputs: &StageInputs, spec: &Spec, target: &PruneTarget) -> Self {
        let (room, text) = (inputs.room, inputs.text.calibration);
        let (seq_len, keeps_history) = (text.seq_len, target.ehap.strategy == Strategy::BlockObs);
        let history = if keeps_history { u64::from(target.ehap.history).min(text.tokens / seq_len) } else { 0 };
        let largest = spec.projections().map(|own| own.rows() * own.inputs).fold(0, u64::max);

        let (transfer, rope) = (Transfer::new(arena), RopeTables::new(arena, spec, seq_len));
        let gradients = Gradients::new(arena, spec, seq_len);
        let network = Network::new(arena, spec, seq_len, BlockLayout::trainable(&gradients));
        let block_curvature = Workspace::bytes(&spec.blocks, |arena, block| plan_curvatures(arena, block, history));
        let blocks_in_pass = (1..=spec.depth()).map(|passes| spec.depth().div_ceil(passes));
        let (curvatures, backprop, (weights, solver)) = arena.first_fit(room, blocks_in_pass, |arena, blocks| {
            let curvatures = (0..blocks).map(|_| Workspace::of_bytes(arena, block_curvature)).collect();
            let backprop = arena.phase(|arena| Backprop {
                tape: arena.first_fit(room.min(arena.peak() + TAPE_BYTES), [false, true], |arena, checkpoints| {
                    Tape::new(arena, spec, seq_len, checkpoints)
                }),
                residual: arena.matrix(DType::F32, seq_len, spec.stream_width),
                loss: Loss::new(arena, spec, seq_len, LossOptions { has_teacher: false, has_gradients: true }),
            });
            let solving = |arena: &mut Arena| {
                (arena.matrix(DType::F32, 1, largest), EhapSolver::new(arena, target.sparsity, largest))
            };
            (curvatures, backprop, arena.phase(solving))
        });
        Self { transfer, rope, gradients, network, history, curvatures, backprop, weights, solver }
    }

    /// Prunes the chosen layers for one round, by the gradients of the model as it now is.
    pub fn run(&self, context: &mut StageContext, input: &Checkpoint, target: &PruneTarget) -> Result<()> {
        let (engine, text) = (context.engine, &context.text.calibration);
        let passes = self.network.spec.blocks.chunks(self.curvatures.len());
        let steps = passes.len() * text.iter().len();
        let mut progress = Progress::start(context.journal.observer, "gradients", steps as u64);
        self.network.load(engine, self.transfer, input)?;
        context.journal.lap("load");
        for (lowest, blocks) in (0..).step_by(self.curvatures.len()).zip(passes) {
            let place =
                |(block, room): (_, &Workspace)| room.lay_out(|arena| plan_curvatures(arena, block, self.history));
            let curvatures: Vec<_> = blocks.iter().zip(&self.curvatures).map(place).collect();
            self.accumulate(engine, text, lowest, &curvatures, target, &mut progress)?;
            engine.synchronize()?;
            context.journal.lap("gradients");
            let projections = blocks.iter().flat_map(BlockSpec::projections);
            for (projection, curvature) in projections.zip(curvatures.into_iter().flatten()) {
                self.prune(context, input, projection, curvature, target)?;
            }
        }
        Ok(())
    }

    /// Makes one pass over the text, for the curvatures of the blocks from `lowest` on.
    fn accumulate(
        &self,
        engine: &Engine,
        text: &Windows,
        lowest: usize,
        curvatures: &[Vec<Curvature>],
        target: &PruneTarget,
        progress: &mut Progress,
    ) -> Result<()> {
        let (&Backprop { ref tape, residual, loss }, network) = (&self.backprop, &self.network);
        let pass = Pass::new(engine, &network.spec, self.rope, tape.spare())?;
        curvatures.iter().flatten().try_for_each(|own| engine.run(Fill { out: own.fisher, value: 0.0 }))?;
        for (window, ids) in (0..).zip(text.iter()) {
            network.embedder.embed(engine, ids, text.seq_len, residual)?;
            tape.forward(&pass, &network.blocks, residual)?;
            let prediction = Prediction { head: &network.head, residual };
            let places = LossGradients { below: &self.gradients, head: Matrix::ABSENT };
            loss.compute(engine, prediction, Target::text(ids, text.seq_len), Some(places))?;
            let [alpha, decay] = target.ehap.average_weights(window).map(|weight| weight as f32);
            let snapshot_row = (window + self.history).checked_sub(text.iter().len() as u64);
            tape.backward(&pass, &network.blocks, &self.gradients, residual.rows, lowest, |index| {
                let own = curvatures.get(index - lowest).into_iter().flatten();
                for (projection, &Curvature { fisher, snapshots }) in network.blocks[index].projections().zip(own) {
                    let source = projection.dense.gradient.flat();
                    engine.run(FisherAccumulate { gradients: source, fisher, alpha, decay })?;
                    if let Some(row) = snapshot_row {
                        engine.run(Convert { source, out: snapshots.rows_in(row..row + 1), reverse: false })?;
                    }
                }
                Ok(())
            })?;
            progress.advance(1)?;
        }
        Ok(())
    }

    /// Prunes and writes the chosen tensors of one projection.
    fn prune(
        &self,
        context: &mut StageContext,
        input: &Checkpoint,
        projection: &ProjectionSpec,
        whole: Curvature,
        target: &PruneTarget,
    ) -> Result<()> {
        let (engine, selection) = (context.engine, context.selection);
        for layer in projection.layers().into_iter().filter(|layer| selection.contains(&layer.name)) {
            let (tensor, own) =
                (input.require(&layer.name)?, layer.rows.start * projection.inputs..layer.rows.end * projection.inputs);
            let weights = self.weights.cols_in(0..tensor.count());
            self.transfer.load(engine, input, &layer.name, weights)?;
            let mut curvature =
                Curvature { fisher: whole.fisher.cols_in(own.clone()), snapshots: whole.snapshots.cols_in(own) };
            let total = self.solver.sum(engine, curvature.fisher, false)?;
            if !total.is_normal() {
                let why = if total == 0.0 { "it has no gradient on this text" } else { "its gradients overflow" };
                context.journal.fall_back(&layer.name, format!("pruned by magnitude, because {why}"));
                curvature = Curvature::UNKNOWN;
            }
            self.solver.prune(engine, weights, curvature, target)?;
            engine.synchronize()?;
            context.journal.lap("solve");
            context.write(tensor, |bytes| self.transfer.download(engine, weights, tensor, bytes))?;
            context.journal.lap("write");
            context.journal.solved(tensor, if total.is_normal() { Method::Ehap } else { Method::Magnitude }, None);
        }
        Ok(())
    }
}
