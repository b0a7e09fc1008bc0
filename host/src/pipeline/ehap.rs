//! EHAP with real gradients: each window's gradient of the language-model loss feeds the Fisher diagonals.

use tb_kernels::ops::{Convert, Fill, FisherAccumulate};

use super::{Bench, Span, Windows};
use crate::device::{Arena, Engine, View};
use crate::model::{
    Angles, Block, Gradients, Loss, LossGradients, Model, Network, Pass, Site, Spec, Tape, Target, Transfer,
};
use crate::solvers::{Curvature, PruneTarget, ScoreSolver};
use crate::types::{DType, Matrix, Method, Progress, Result, Strategy};

/// A longer tape is computed again instead of kept.
const TAPE_BYTES: u64 = 4 << 30;

/// The plan of a pruning by gradients.
///
/// The whole model is on the device, with the Fisher diagonals of as many blocks as fit. The others get further
/// passes over the text, which changes the time and not the result.
pub struct GradientPruner {
    transfer: Transfer,
    angles: Angles,
    network: Network,
    sums: Vec<Sums>,
    passes: (Matrix, Tape, Gradients, Loss),
    solving: (Matrix, ScoreSolver),
}

/// What one block's gradients add up to.
struct Sums {
    fisher: Block,
    /// For each site, a row for each of the last windows.
    snapshots: [Matrix; 4],
}

impl GradientPruner {
    pub fn new(arena: &mut Arena, room: u64, spec: &Spec, span: Span, goal: &PruneTarget) -> Self {
        let window = span.window;
        let history = if goal.ehap.strategy == Strategy::BlockObs {
            u64::from(goal.ehap.history).min(span.tokens / window)
        } else {
            0
        };
        let counts = Site::ALL.map(|site| spec.shape(site)).map(|(rows, cols)| rows * cols);
        let largest = counts.into_iter().fold(0, u64::max);
        // The fewest blocks for each number of passes.
        arena.first_fit(room, (1..=spec.blocks).map(|passes| spec.blocks.div_ceil(passes)), |arena, blocks| Self {
            transfer: Transfer::new(arena),
            angles: Angles::new(arena, spec, window),
            network: Network::new(arena, spec, window),
            sums: (0..blocks)
                .map(|_| Sums {
                    fisher: Block::of_type(arena, spec, DType::F32),
                    snapshots: counts.map(|count| arena.matrix(DType::Bf16, history, count)),
                })
                .collect(),
            passes: arena.phase(|arena| {
                let tape = arena.first_fit(room.min(arena.peak() + TAPE_BYTES), [false, true], |arena, recompute| {
                    Tape::new(arena, spec, [window; 2], recompute)
                });
                let residual = arena.matrix(DType::F32, window, spec.width);
                (residual, tape, Gradients::new(arena, spec, window), Loss::new(arena, spec, window, false, true))
            }),
            solving: arena
                .phase(|arena| (arena.matrix(DType::F32, 1, largest), ScoreSolver::new(arena, goal.sparsity, largest))),
        })
    }

    /// Prunes a model's chosen layers for one round, by its gradients as it now is.
    pub fn run(&self, bench: &mut Bench, model: &Model, windows: &Windows, goal: &PruneTarget) -> Result<()> {
        let blocks = model.spec.blocks as usize;
        let steps = blocks.div_ceil(self.sums.len()) * windows.iter().len();
        let mut progress = Progress::start(bench.journal.observer, "gradients", steps as u64);
        self.network.load(bench.engine, self.transfer, model)?;
        bench.journal.lap("load");
        for lowest in (0..blocks).step_by(self.sums.len()) {
            self.gather(bench.engine, &model.spec, windows, lowest, goal, &mut progress)?;
            bench.engine.synchronize()?;
            bench.journal.lap("gradients");
            (lowest..blocks)
                .zip(&self.sums)
                .try_for_each(|(index, sums)| self.prune_block(bench, model, index as u64, sums, goal))?;
        }
        Ok(())
    }

    fn gather(
        &self,
        engine: &Engine,
        spec: &Spec,
        windows: &Windows,
        lowest: usize,
        goal: &PruneTarget,
        progress: &mut Progress,
    ) -> Result<()> {
        let (&(residual, ref tape, ref gradients, loss), network) = (&self.passes, &self.network);
        let pass = Pass::new(engine, spec, self.angles, tape.spare())?;
        self.sums
            .iter()
            .flat_map(|sums| sums.fisher.weights)
            .try_for_each(|out| engine.run(Fill { out, value: 0.0 }))?;
        for (number, ids) in (0..).zip(windows.iter()) {
            network.embedder.embed(engine, ids, windows.length, residual)?;
            tape.forward(&pass, &network.blocks, residual)?;
            let places = LossGradients { below: gradients, weights: Matrix::ABSENT };
            loss.compute(engine, (spec, &network.head, residual), Target::text(ids, windows.length), Some(places))?;
            let [share, decay] = goal.ehap.average_weights(number).map(|weight| weight as f32);
            tape.backward(&pass, &network.blocks, (gradients, residual.rows), lowest, |index| {
                let Some(sums) = self.sums.get(index - lowest) else { return Ok(()) };
                for ((gradient, fisher), snapshots) in
                    gradients.block.weights.iter().zip(sums.fisher.weights).zip(sums.snapshots)
                {
                    engine.run(FisherAccumulate {
                        gradients: gradient.flat(),
                        fisher: fisher.flat(),
                        alpha: share,
                        decay,
                    })?;
                    if let Some(row) = (number + snapshots.rows).checked_sub(windows.iter().len() as u64) {
                        engine.run(Convert {
                            source: gradient.flat(),
                            out: snapshots.rows_in(row..row + 1),
                            reverse: false,
                        })?;
                    }
                }
                Ok(())
            })?;
            progress.advance(1)?;
        }
        Ok(())
    }

    fn prune_block(&self, bench: &mut Bench, model: &Model, index: u64, sums: &Sums, goal: &PruneTarget) -> Result<()> {
        let (engine, (weights, solver)) = (bench.engine, self.solving);
        for site in Site::ALL {
            for layer in
                model.spec.layers(index, site).into_iter().filter(|layer| bench.selection.contains(&layer.name))
            {
                let tensor = model.checkpoint.require(&layer.name)?;
                let (weights, own) = (
                    weights.cols_in(0..tensor.count()),
                    layer.rows.start * tensor.width()..layer.rows.end * tensor.width(),
                );
                let fisher = sums.fisher.weights[site as usize].flat().cols_in(own.clone());
                self.transfer.load(engine, model.checkpoint, &layer.name, weights)?;
                let mut curvature = Curvature { fisher, snapshots: sums.snapshots[site as usize].cols_in(own) };
                let total = solver.sum(engine, fisher, false)?;
                if !total.is_normal() {
                    let why = if total == 0.0 { "it has no gradient on this text" } else { "its gradients overflow" };
                    bench.journal.fall_back(&layer.name, format!("pruned by magnitude, because {why}"));
                    curvature = Curvature::UNKNOWN;
                }
                solver.prune(engine, weights, curvature, goal)?;
                engine.synchronize()?;
                bench.journal.lap("solve");
                bench.write(tensor, |bytes| self.transfer.download(engine, weights, tensor, bytes))?;
                bench.journal.lap("write");
                bench.journal.pruned(tensor, if total.is_normal() { Method::Ehap } else { Method::Magnitude }, None);
            }
        }
        Ok(())
    }
}
