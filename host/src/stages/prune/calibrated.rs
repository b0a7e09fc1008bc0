//! Pruning by the layer solvers, with the search for a better order of each MLP's inner channels.

use std::sync::mpsc::Receiver;

use crate::device::{Arena, Collective, View};
use crate::formats::Checkpoint;
use crate::model::{BlockSpec, OperatorSpec, ProjectionKind, ProjectionSpec, Spec, WeightFormat};
use crate::solvers::{ChannelPermuter, LayerSolver};
use crate::stages::context::StageContext;
use crate::stages::layerwise::{BlockTurn, Layerwise, LayerwiseSettings, ProjectionTurn, StreamPlace};
use crate::stages::projection::{Action, ErrorSums, ProjectionTask};
use crate::stages::stage::StageInputs;
use crate::types::{CoringSettings, DType, Error, Matrix, Method, Pattern, Result};

#[derive(Clone, Copy)]
pub struct SolverSettings {
    pub method: Method,
    pub coring: CoringSettings,
    pub pattern: Pattern,
    pub reorders_channels: bool,
}

/// The memory of a calibrated pruning.
pub struct LayerPruner<'a> {
    settings: SolverSettings,
    walk: Layerwise<'a>,
    blocks: Vec<BlockPlan>,
}

/// What prunes one block.
struct BlockPlan {
    /// For each projection, if the pattern divides its inputs.
    solvers: Vec<Option<LayerSolver>>,
    reordering: Option<Reordering>,
}

/// The search for a better order of an MLP's inner channels.
#[derive(Clone, Copy)]
struct Reordering {
    permuter: ChannelPermuter,
    /// One row of u32: for each place, the channel to put there.
    order: Matrix,
}

/// What one projection's solve does about the order of its MLP's inner channels.
enum Permute {
    Nothing,
    /// The solved gate and up rows are put in the order that a search finds meanwhile, which is left in the matrix.
    Rows(Matrix, Receiver<Vec<u32>>),
    /// The down projection's columns are put in that order before they are solved.
    Columns(Matrix),
}

impl<'a> LayerPruner<'a> {
    pub fn new(arena: &mut Arena, inputs: &StageInputs, spec: &'a Spec, settings: SolverSettings) -> Self {
        // SparseGPT and Wanda were published with all of a block's statistics from one pass.
        let (is_sequential, pattern) = (settings.method == Method::Admm, settings.pattern);
        arena.first_fit(inputs.room, StreamPlace::choices(inputs, spec), |arena, (place, experts)| {
            let order = arena.matrix(DType::U32, 1, spec.widest_input());
            let calibration = LayerwiseSettings {
                is_sequential,
                weights_sinks: false,
                format: WeightFormat::for_pattern(pattern),
                place,
                experts,
            };
            let (walk, reorderings) = Layerwise::new(arena, inputs, spec, calibration, |arena, batch| {
                let reordering = |block| arena.phase(|arena| Reordering::new(arena, settings, block, batch, order));
                Vec::from_iter(spec.blocks.iter().map(reordering))
            });
            let mut solver = |own: &ProjectionSpec| {
                let plan = |arena: &mut Arena| LayerSolver::new(arena, inputs.device, pattern, own.outputs, own.inputs);
                pattern.divides(own.inputs).then(|| arena.phase(plan))
            };
            let plan = |(block, reordering): (&BlockSpec, _)| BlockPlan {
                solvers: block.projections().map(&mut solver).collect(),
                reordering,
            };
            Self { settings, walk, blocks: spec.blocks.iter().zip(reorderings).map(plan).collect() }
        })
    }

    pub fn offloaded_bytes(&self) -> u64 {
        self.walk.offloaded_bytes()
    }

    pub fn run(&self, context: &mut StageContext, input: &Checkpoint) -> Result<()> {
        self.walk.run(context, input, "pruning", |context, turn| self.prune_block(context, input, turn))
    }

    fn prune_block(&self, context: &mut StageContext, input: &Checkpoint, turn: BlockTurn) -> Result<()> {
        let (BlockPlan { solvers, reordering }, block) = (&self.blocks[turn.index], turn.block);
        let task = |projection| {
            ProjectionTask::new(input, projection, self.walk.transfer, |tensor| {
                let is_chosen = context.selection.contains(&tensor.name);
                if !input.has_pattern(tensor, self.settings.pattern) {
                    return if is_chosen { Action::Solve } else { Action::KeepDense };
                }
                if is_chosen {
                    context.journal.solved(tensor, Method::Magnitude, Some(0.0));
                }
                Action::KeepSparse
            })
        };
        let tasks = block.projections().map(task).collect::<Result<Vec<_>>>()?;
        // An MLP's output is the same in any order of its inner channels, but all its layers must then be written.
        let ffn_tasks = &tasks[block.mixer.projections().len()..];
        let reordering = reordering.filter(|_| ffn_tasks.iter().all(ProjectionTask::solves_all));
        turn.solve_each(context, |context, turn| {
            let task = &tasks[turn.index];
            let Some(solver) = solvers[turn.index].as_ref().filter(|_| task.solves_any()) else { return Ok(()) };
            let permute = start_reordering(context, turn, task.projection.spec.kind, reordering)?;
            self.solve(context, solver, task, turn, permute)
        })
    }

    /// Solves and writes each expert of a projection.
    fn solve(
        &self,
        context: &mut StageContext,
        solver: &LayerSolver,
        task: &ProjectionTask,
        turn: &mut ProjectionTurn,
        permute: Permute,
    ) -> Result<()> {
        let (engine, SolverSettings { method, coring, .. }) = (context.engine, self.settings);
        let mut sums = ErrorSums::default();
        turn.for_experts(context, |context, expert, (hessian, tokens)| {
            task.load(engine, expert, solver.dense)?;
            if let Permute::Columns(order) = permute {
                solver.reorder_columns(engine, order)?;
            }
            let mut solution = solver.solve(engine, method, &coring, hessian, tokens)?;
            if let Permute::Rows(order, search) = &permute {
                engine.upload(*order, &search.recv().map_err(|error| Error::Internal(error.to_string()))?)?;
                // Each rank has searched on text of its own.
                engine.exchange([Collective::Broadcast(*order, 0)])?;
                task.reorder_biases(context, *order, solver.dense)?;
                solution.weights = solver.reordered_solution(engine, *order)?;
            }
            context.journal.lap("solve");
            task.store(context, expert, &solution, &mut sums, |context, tensor, rows, place| {
                context.store_later(self.walk.transfer, tensor, solution.weights.rows_in(rows), place)
            })?;
            context.journal.lap("write");
            Ok(())
        })?;
        task.projection.weights_changed(engine, |_| task.ends_sparse())
    }
}

/// Before an MLP's first projection, starts the search for its channels' order, from the first batch.
fn start_reordering(
    context: &StageContext,
    turn: &ProjectionTurn,
    kind: ProjectionKind,
    reordering: Option<Reordering>,
) -> Result<Permute> {
    match (reordering, kind, &turn.sublayer.projections()[..]) {
        (Some(Reordering { permuter, order }), ProjectionKind::GateUp, [.., down]) => {
            let inputs = turn.first_inputs(ProjectionKind::Down)?;
            Ok(Permute::Rows(order, permuter.sort(context.engine, down.dense.value, inputs.all)?))
        }
        (Some(Reordering { order, .. }), ProjectionKind::Down, _) => Ok(Permute::Columns(order)),
        _ => Ok(Permute::Nothing),
    }
}

impl Reordering {
    /// Plans the search for a block with a dense MLP, if the settings ask for it. `order` is wide enough for any block.
    fn new(arena: &mut Arena, settings: SolverSettings, block: &BlockSpec, batch: u64, order: Matrix) -> Option<Self> {
        let OperatorSpec::Mlp(mlp) = &block.ffn.operator else { return None };
        settings.reorders_channels.then(|| Self {
            permuter: ChannelPermuter::new(arena, settings.pattern, mlp.down.outputs, mlp.down.inputs, batch),
            order: order.reused(DType::U32, 1, mlp.down.inputs),
        })
    }
}
