//! Calibration and the layer solvers, a block at a time. Only the residual stream carries on to the next block.

use std::sync::mpsc::Receiver;

use tb_kernels::ops::Convert;

use super::hessians::Hessians;
use super::projection::{ErrorSums, ProjectionTask};
use crate::device::{Arena, DeviceInfo, View};
use crate::formats::Checkpoint;
use crate::model::{
    Activations, Block, BlockLayout, BlockSpec, Embedder, KernelPolicy, OperatorSpec, Pass, Placement, ProjectionKind,
    ProjectionSpec, RopeTables, Spec, Sublayer, Transfer, WeightFormat, Workspace,
};
use crate::solvers::{ChannelPermuter, LayerSolver};
use crate::stages::context::StageContext;
use crate::stages::residual_stream::ResidualStream;
use crate::stages::stage::StageInputs;
use crate::types::{CoringSettings, DType, Error, Matrix, Method, Pattern, Progress, Result};

/// The most memory for [`Layerwise::cached_inputs`].
const CACHE_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy)]
pub struct LayerwiseSettings {
    pub method: Method,
    pub coring: CoringSettings,
    pub pattern: Pattern,
    pub reorders_channels: bool,
}

impl LayerwiseSettings {
    /// Whether each projection is calibrated with those before it in its block already pruned. SparseGPT and Wanda were
    /// published with all of a block's statistics from one pass.
    fn is_sequential(&self) -> bool {
        self.method == Method::Admm
    }

    /// The Hessians of a block's projections. They share their memory if only one is needed at a time.
    fn hessians(&self, arena: &mut Arena, block: &BlockSpec) -> Vec<Hessians> {
        let plan = |projection| match self.is_sequential() {
            true => arena.phase(|arena| Hessians::new(arena, projection)),
            false => Hessians::new(arena, projection),
        };
        block.projections().map(plan).collect()
    }
}

/// The memory of a calibrated pruning.
pub struct Layerwise<'a> {
    spec: &'a Spec,
    settings: LayerwiseSettings,
    transfer: Transfer,
    rope: RopeTables,
    residual: ResidualStream,
    embedder: Embedder,
    blocks: Vec<BlockPlan>,
    hessians: Workspace,
    activations: Activations,
    /// A copy of one batch of the residual stream, for a pass that must leave the stream as it is.
    batch_copy: Matrix,
    /// Optional: the input of a sublayer's last projection for all tokens, which spares computing it twice.
    cached_inputs: Matrix,
}

/// One block, with what prunes it. The solvers and the permuter share their memory with the activations.
struct BlockPlan {
    block: Block,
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

impl<'a> Layerwise<'a> {
    pub fn new(arena: &mut Arena, inputs: &StageInputs, spec: &'a Spec, settings: LayerwiseSettings) -> Self {
        let (text, device, hidden_size) = (inputs.text.calibration, inputs.device, spec.hidden_size);
        let (batch, widest) = (text.batch(device), spec.projections().map(|own| own.inputs).fold(0, u64::max));
        let compresses = WeightFormat::compression_pays(device, hidden_size);
        let copy = if compresses { WeightFormat::for_pattern(settings.pattern) } else { WeightFormat::Dense };
        let layout = BlockLayout { placement: &|_| Placement::Editable(copy), gradients: None };
        let may_cache = settings.is_sequential()
            && !has_parallel_blocks(spec)
            && !spec.has_experts()
            && text.tokens.saturating_mul(2 * widest) <= CACHE_BYTES;

        arena.first_fit(inputs.room, inputs.offload_choices(), |arena, is_on_host| {
            let (transfer, rope) = (Transfer::new(arena), RopeTables::new(arena, spec, text.seq_len));
            let residual = ResidualStream::new(arena, text.tokens, batch, hidden_size, is_on_host);
            let embedder = arena.phase(|arena| Embedder::new(arena, spec, batch));
            let (blocks, order) = (layout.streamed(arena, spec), arena.matrix(DType::U32, 1, widest));
            let cached_inputs = arena.optional(may_cache && !is_on_host, DType::Bf16, text.tokens, widest);
            let hessians = Workspace::new(arena, &spec.blocks, |arena, block| settings.hessians(arena, block));
            let (activations, batch_copy, reorderings) = arena.phase(|arena| {
                let (activations, batch_copy) =
                    (Activations::new(arena, spec, batch), arena.matrix(DType::F32, batch, hidden_size));
                let reordering = |block| arena.phase(|arena| Reordering::new(arena, settings, block, batch, order));
                (activations, batch_copy, Vec::from_iter(spec.blocks.iter().map(reordering)))
            });
            let plan = |(block, reordering): (Block, _)| {
                let solver = |own| arena.phase(|arena| plan_solver(arena, device, settings.pattern, own));
                BlockPlan { solvers: block.projections().map(|own| &own.spec).map(solver).collect(), block, reordering }
            };
            Self {
                spec,
                settings,
                transfer,
                rope,
                residual,
                embedder,
                blocks: blocks.into_iter().zip(reorderings).map(plan).collect(),
                hessians,
                activations,
                batch_copy,
                cached_inputs,
            }
        })
    }

    pub fn offloaded_bytes(&self) -> u64 {
        self.residual.offloaded_bytes()
    }

    pub fn run(&self, context: &mut StageContext, input: &Checkpoint) -> Result<()> {
        let (engine, text) = (context.engine, &context.text.calibration);
        let mut progress = Progress::start(context.journal.observer, "pruning", self.spec.projections().count() as u64);
        let pass =
            Pass { policy: KernelPolicy::Statistics, ..Pass::new(engine, self.spec, self.rope, self.activations)? };
        self.embedder.load(engine, self.transfer, input)?;
        self.residual.embed(engine, &self.embedder, &text.tokens, text.seq_len)?;
        let mut is_prefetched = false;
        for (index, BlockPlan { block, solvers, .. }) in self.blocks.iter().enumerate() {
            if context.load_finished(self.transfer, block, index as u64)? {
                self.residual.update(engine, |batch| block.forward(&pass, batch))?;
                progress.advance(solvers.len() as u64)?;
                continue;
            }
            if !std::mem::replace(&mut is_prefetched, self.prefetches()) {
                block.load(engine, self.transfer, input)?;
                context.journal.lap("load");
            }
            self.prune_block(context, &pass, input, index, &mut progress)?;
        }
        self.residual.close();
        Ok(())
    }

    /// Whether each sublayer's weights are uploaded while the sublayer before it works.
    fn prefetches(&self) -> bool {
        self.settings.is_sequential() && !has_parallel_blocks(self.spec)
    }

    fn prune_block(
        &self,
        context: &mut StageContext,
        pass: &Pass,
        input: &Checkpoint,
        index: usize,
        progress: &mut Progress,
    ) -> Result<()> {
        let (BlockPlan { block, solvers, reordering }, pattern) = (&self.blocks[index], self.settings.pattern);
        let mut hessians = self.hessians.lay_out(|arena| self.settings.hessians(arena, &self.spec.blocks[index]));
        if !self.settings.is_sequential() {
            self.calibrate_block(pass, block, &mut hessians)?;
        }
        let tasks = block.projections().map(|own| ProjectionTask::new(context, input, own, self.transfer, pattern));
        let tasks = tasks.collect::<Result<Vec<_>>>()?;
        // An MLP's output is the same in any order of its inner channels, but all its layers must then be written.
        let ffn_tasks = &tasks[block.mixer.projections().len()..];
        let reordering = reordering.filter(|_| ffn_tasks.iter().all(ProjectionTask::prunes_all));

        let mut projections = tasks.iter().zip(solvers).zip(&mut hessians);
        let next_mixer = self.blocks.get(index + 1).map(|next| &next.block.mixer);
        for (sublayer, next, ends_block) in [(&block.mixer, Some(&block.ffn), false), (&block.ffn, next_mixer, true)] {
            for ((task, solver), hessians) in projections.by_ref().take(sublayer.projections().len()) {
                let (kind, solver) = (task.projection.spec.kind, solver.filter(|_| task.prunes_any()));
                if let Some(solver) = &solver {
                    let permute = self.start_reordering(pass, sublayer, kind, reordering)?;
                    if self.settings.is_sequential() {
                        self.calibrate_projection(pass, sublayer, kind, hessians)?;
                    }
                    context.engine.synchronize()?;
                    context.journal.lap("calibrate");
                    self.solve(context, solver, task, hessians, permute)?;
                }
                if kind == sublayer.last_kind() {
                    if ends_block {
                        context.finish_block(block, input, index as u64)?;
                    }
                    if let Some(next) = next {
                        context.engine.synchronize()?;
                        match (block.is_parallel, ends_block) {
                            (false, _) => self.propagate(pass, sublayer, solver.is_some())?,
                            (true, false) => {}
                            (true, true) => self.residual.update(pass.engine, |batch| block.forward(pass, batch))?,
                        }
                        if self.prefetches() {
                            next.load(context.engine, self.transfer.prefetching(), input)?;
                        }
                        context.engine.synchronize()?;
                        context.journal.lap("calibrate");
                    }
                }
                progress.advance(1)?;
            }
        }
        Ok(())
    }

    /// Takes the residual stream through a pruned sublayer. If its last projection `was_calibrated`, that projection's
    /// inputs may be in the cache.
    fn propagate(&self, pass: &Pass, sublayer: &Sublayer, was_calibrated: bool) -> Result<()> {
        let mut cached = self.cached_batches(sublayer, sublayer.last_kind()).filter(|_| was_calibrated);
        self.residual.update(pass.engine, |batch| match cached.next() {
            Some(inputs) => sublayer.finish(pass, &inputs.into(), batch),
            None => sublayer.forward(pass, batch),
        })
    }

    /// The cache's place for each batch of a projection's inputs, or nothing if they are not cached.
    fn cached_batches(&self, sublayer: &Sublayer, kind: ProjectionKind) -> impl Iterator<Item = Matrix> {
        let is_cached = self.cached_inputs.is_present() && kind == sublayer.last_kind();
        let last = sublayer.projections().pop().filter(|_| is_cached);
        let cache = last.map(|projection| self.cached_inputs.cols_in(0..projection.spec.inputs));
        cache.into_iter().flat_map(|cache| self.activations.batches(cache))
    }

    fn calibrate_projection(
        &self,
        pass: &Pass,
        sublayer: &Sublayer,
        kind: ProjectionKind,
        hessians: &mut Hessians,
    ) -> Result<()> {
        let (engine, mut cached) = (pass.engine, self.cached_batches(sublayer, kind));
        self.residual.read(engine, |batch| {
            let inputs = sublayer.input_of(pass, kind, batch)?;
            hessians.add(engine, &inputs)?;
            cached.next().map_or(Ok(()), |out| engine.run(Convert { source: inputs.all, out, reverse: false }))
        })
    }

    /// Computes the Hessians of all a block's projections in one pass.
    fn calibrate_block(&self, pass: &Pass, block: &Block, hessians: &mut [Hessians]) -> Result<()> {
        self.residual.read(pass.engine, |source| {
            let (out, mut hessians) = (self.batch_copy.top(source.rows), hessians.iter_mut());
            pass.engine.run(Convert { source, out, reverse: false })?;
            block.visit_inputs(pass, out, |inputs| hessians.next().map_or(Ok(()), |own| own.add(pass.engine, inputs)))
        })
    }

    /// Before an MLP's first projection, starts the search for its channels' order, from the first batch.
    fn start_reordering(
        &self,
        pass: &Pass,
        sublayer: &Sublayer,
        kind: ProjectionKind,
        reordering: Option<Reordering>,
    ) -> Result<Permute> {
        match (reordering, kind, &sublayer.projections()[..]) {
            (Some(Reordering { permuter, order }), ProjectionKind::GateUp, [.., down]) => {
                let batch = self.residual.bring(pass.engine, 0..self.batch_copy.rows)?;
                let inputs = sublayer.input_of(pass, ProjectionKind::Down, batch)?;
                Ok(Permute::Rows(order, permuter.sort(pass.engine, down.dense.value, inputs.all)?))
            }
            (Some(Reordering { order, .. }), ProjectionKind::Down, _) => Ok(Permute::Columns(order)),
            _ => Ok(Permute::Nothing),
        }
    }

    /// Solves and writes each expert of a projection.
    fn solve(
        &self,
        context: &mut StageContext,
        solver: &LayerSolver,
        task: &ProjectionTask,
        hessians: &Hessians,
        permute: Permute,
    ) -> Result<()> {
        let (engine, LayerwiseSettings { method, coring, .. }) = (context.engine, self.settings);
        let mut sums = ErrorSums::default();
        for expert in 0..task.projection.spec.experts {
            task.load(engine, expert, solver.dense)?;
            if let Permute::Columns(order) = permute {
                solver.reorder_columns(engine, order)?;
            }
            let (hessian, tokens) = hessians.of(expert);
            let mut solution = solver.solve(engine, method, &coring, hessian, tokens)?;
            if let Permute::Rows(order, search) = &permute {
                engine.upload(*order, &search.recv().map_err(|error| Error::Internal(error.to_string()))?)?;
                task.reorder_biases(context, *order, solver.dense)?;
                solution.weights = solver.reordered_solution(engine, *order)?;
            }
            context.journal.lap("solve");
            task.store(context, expert, &solution, &mut sums)?;
            context.journal.lap("write");
        }
        task.projection.weights_changed(engine, |_| task.ends_sparse())
    }
}

impl Reordering {
    /// Plans the search for a block with a dense MLP, if the settings ask for it. `order` is wide enough for any block.
    fn new(
        arena: &mut Arena,
        settings: LayerwiseSettings,
        block: &BlockSpec,
        batch: u64,
        order: Matrix,
    ) -> Option<Self> {
        let OperatorSpec::Mlp(mlp) = &block.ffn.operator else { return None };
        settings.reorders_channels.then(|| Self {
            permuter: ChannelPermuter::new(arena, settings.pattern, mlp.down.outputs, mlp.down.inputs, batch),
            order: order.reused(DType::U32, 1, mlp.down.inputs),
        })
    }
}

fn plan_solver(arena: &mut Arena, device: &DeviceInfo, pattern: Pattern, spec: &ProjectionSpec) -> Option<LayerSolver> {
    pattern.divides(spec.inputs).then(|| LayerSolver::new(arena, device, pattern, spec.outputs, spec.inputs))
}

fn has_parallel_blocks(spec: &Spec) -> bool {
    spec.blocks.iter().any(|block| block.is_parallel)
}
