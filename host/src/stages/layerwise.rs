//! Calibration a block at a time, for any method that solves one projection from the Hessian of its inputs. Only the
//! residual stream carries on to the next block. Several ranks each take a part of the text, and all solve alike.

use std::ops::Range;

use tb_kernels::ops::{Convert, Fill, ScaleColumns};

use super::context::StageContext;
use super::hessians::Hessians;
use super::residual_stream::ResidualStream;
use super::stage::StageInputs;
use crate::device::{Arena, Engine, View};
use crate::formats::Checkpoint;
use crate::model::{
    Activations, Block, BlockLayout, BlockSpec, Embedder, ExpertRoom, Inputs, KernelPolicy, Pass, Placement,
    ProjectionKind, ProjectionSpec, RopeTables, Spec, Sublayer, Transfer, WeightFormat, Workspace,
};
use crate::solvers::add_to_gram;
use crate::types::{DType, Matrix, Progress, Result};

/// The most memory for [`Layerwise::cached_inputs`], and the most in a job whose repairs take as much anyway.
const CACHE_BYTES: [u64; 2] = [1 << 30, 6 << 30];
/// The weight of a window's first token in the Hessian of q, k and v, as a share of the window's. Heads put much of
/// their attention on that token, so an error in its key or its value reaches every other one.
const SINK_SHARE: f32 = 0.5;

#[derive(Clone, Copy)]
pub struct LayerwiseSettings {
    /// Whether each projection is calibrated with those before it in its block already solved. Otherwise all of a
    /// block's statistics come from one pass.
    pub is_sequential: bool,
    /// Whether attention sinks get their [share](SINK_SHARE) of a Hessian. It needs `is_sequential`.
    pub weights_sinks: bool,
    /// The format that solved weights have, for the forward passes that follow.
    pub format: WeightFormat,
    pub place: StreamPlace,
    pub experts: ExpertRoom,
}

/// Where the text's residual stream is kept. It changes no bit.
#[derive(Clone, Copy, PartialEq)]
pub enum StreamPlace {
    /// On the device, beside [`Layerwise::cached_inputs`] if those are few enough.
    BesideCache,
    Device,
    Host,
}

impl StreamPlace {
    /// The places that a device allows, each with the room for any experts, the fastest first.
    pub fn choices(inputs: &StageInputs, spec: &Spec) -> impl Iterator<Item = (Self, ExpertRoom)> + use<> {
        use ExpertRoom::*;
        let (can_offload, few) = (inputs.can_offload, if spec.has_experts() { FewHessians } else { Whole });
        let all = [
            ((Self::BesideCache, Whole), true),
            ((Self::Device, Whole), true),
            ((Self::Device, few), true),
            ((Self::Host, few), can_offload),
            ((Self::Device, FewWeights), can_offload && spec.has_experts()),
            ((Self::Host, FewWeights), can_offload && spec.has_experts()),
        ];
        all.into_iter().filter_map(|(choice, is_allowed)| is_allowed.then_some(choice))
    }
}

impl LayerwiseSettings {
    /// The Hessians of a block's projections. They share their memory if only one is needed at a time, and then those of
    /// experts may be computed in groups.
    fn hessians(&self, arena: &mut Arena, block: &BlockSpec) -> Vec<Hessians> {
        let largest = block.projections().map(|own| own.inputs.pow(2).saturating_mul(own.experts)).fold(0, u64::max);
        let most = if self.experts == ExpertRoom::Whole { largest } else { largest / ExpertRoom::PARTS };
        let plan = |projection| match self.is_sequential {
            true => arena.phase(|arena| Hessians::new(arena, projection, most)),
            false => Hessians::new(arena, projection, largest),
        };
        block.projections().map(plan).collect()
    }
}

/// The memory of calibration.
pub struct Layerwise<'a> {
    pub transfer: Transfer,
    spec: &'a Spec,
    settings: LayerwiseSettings,
    rope: RopeTables,
    residual: ResidualStream,
    embedder: Embedder,
    blocks: Vec<Block>,
    hessians: Workspace,
    activations: Activations,
    /// A copy of one batch of the residual stream, for a pass that must leave the stream as it is.
    batch_copy: Matrix,
    /// Optional: the input of a sublayer's last projection for all tokens, which spares computing it twice.
    cached_inputs: Matrix,
    /// Optional: a bf16 row for each window of a batch, and one f32 row of their scale.
    sink_inputs: Matrix,
    sink_scales: Matrix,
}

/// A block that is on the device, with the residual stream before it.
pub struct BlockTurn<'a, 'b> {
    pub index: usize,
    pub block: &'a Block,
    walk: &'a Layerwise<'a>,
    pass: Pass<'a>,
    input: &'a Checkpoint,
    progress: &'a mut Progress<'b>,
}

/// A projection whose inputs can now be computed.
pub struct ProjectionTurn<'a> {
    /// Its place among its block's projections.
    pub index: usize,
    pub sublayer: &'a Sublayer,
    kind: ProjectionKind,
    walk: &'a Layerwise<'a>,
    pass: &'a Pass<'a>,
    hessians: &'a mut Hessians,
    was_calibrated: bool,
}

impl<'a> Layerwise<'a> {
    /// `beside` plans what a method needs together with the activations, given the tokens of a batch. Whatever the
    /// caller plans afterwards shares its memory with both.
    pub fn new<T>(
        arena: &mut Arena,
        inputs: &StageInputs,
        spec: &'a Spec,
        settings: LayerwiseSettings,
        beside: impl FnOnce(&mut Arena, u64) -> T,
    ) -> (Self, T) {
        let (text, device, hidden_size) = (inputs.text.calibration.share(inputs.rank), inputs.device, spec.hidden_size);
        let (batch, widest) = (text.batch(device), spec.widest_input());
        let copy =
            if WeightFormat::compression_pays(device, hidden_size) { settings.format } else { WeightFormat::Dense };
        let placement = &|own: &ProjectionSpec| settings.experts.placement(own, copy, Placement::Editable(copy));
        let layout = BlockLayout { placement, gradients: None };
        let caches = settings.is_sequential
            && settings.place == StreamPlace::BesideCache
            && !has_parallel_blocks(spec)
            && !spec.has_experts()
            && spec.stream_width == hidden_size
            && text.tokens.saturating_mul(2 * widest) <= CACHE_BYTES[usize::from(inputs.has_repairs)];

        let (transfer, rope) = (Transfer::new(arena), RopeTables::new(arena, spec, text.seq_len));
        let residual =
            ResidualStream::new(arena, text.tokens, batch, spec.stream_width, settings.place == StreamPlace::Host);
        let embedder = arena.phase(|arena| Embedder::new(arena, spec, batch));
        let blocks = layout.streamed(arena, spec);
        let cached_inputs = arena.optional(caches, DType::Bf16, text.tokens, widest);
        let hessians = Workspace::new(arena, &spec.blocks, |arena, block| settings.hessians(arena, block));
        arena.phase(|arena| {
            let (activations, batch_copy) =
                (Activations::new(arena, spec, batch), arena.matrix(DType::F32, batch, spec.stream_width));
            let walk = Self {
                transfer,
                spec,
                settings,
                rope,
                residual,
                embedder,
                blocks,
                hessians,
                activations,
                batch_copy,
                cached_inputs,
                sink_inputs: arena.optional(settings.weights_sinks, DType::Bf16, batch / text.seq_len, hidden_size),
                sink_scales: arena.optional(settings.weights_sinks, DType::F32, 1, hidden_size),
            };
            (walk, beside(arena, batch))
        })
    }

    pub fn offloaded_bytes(&self) -> u64 {
        self.residual.offloaded_bytes().saturating_add(self.settings.experts.offloaded_bytes(self.spec))
    }

    /// Gives `solve` each block that no earlier job has finished. `task` names the work on the progress bar.
    pub fn run(
        &self,
        context: &mut StageContext,
        input: &Checkpoint,
        task: &'static str,
        mut solve: impl FnMut(&mut StageContext, BlockTurn) -> Result<()>,
    ) -> Result<()> {
        let (engine, text) = (context.engine, &context.text.calibration);
        let mut progress = Progress::start(context.journal.observer, task, self.spec.projections().count() as u64);
        let pass =
            Pass { policy: KernelPolicy::Statistics, ..Pass::new(engine, self.spec, self.rope, self.activations)? };
        self.embedder.load(engine, self.transfer, input)?;
        self.residual.embed(engine, &self.embedder, engine.rank().share_of(&text.tokens), text.seq_len)?;
        let mut is_prefetched = false;
        for (index, block) in self.blocks.iter().enumerate() {
            if context.load_finished(self.transfer, block, index as u64)? {
                self.residual.update(engine, |batch| block.forward(&pass, batch))?;
                block.unload();
                progress.advance(block.projections().count() as u64)?;
                continue;
            }
            if !std::mem::replace(&mut is_prefetched, self.prefetches()) {
                block.load(engine, self.transfer, input)?;
                context.journal.lap("load");
            }
            solve(context, BlockTurn { index, block, walk: self, pass, input, progress: &mut progress })?;
            block.unload();
        }
        self.residual.close();
        Ok(())
    }

    /// Whether each sublayer's weights are uploaded while the sublayer before it works.
    fn prefetches(&self) -> bool {
        self.settings.is_sequential && !has_parallel_blocks(self.spec)
    }

    /// Takes the residual stream through a solved sublayer. If its last projection `was_calibrated`, that projection's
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

    /// The first token of each window in a batch of inputs, scaled to its [share](SINK_SHARE) of their Hessian.
    fn sinks(&self, engine: &Engine, inputs: Matrix) -> Result<Matrix> {
        let seq_len = self.rope.seq_len();
        let source = Matrix { rows: inputs.rows / seq_len, stride: inputs.stride * seq_len, ..inputs };
        let (scales, out) = (self.sink_scales, self.sink_inputs.top(source.rows));
        engine.run(Fill { out: scales, value: (SINK_SHARE * seq_len as f32).sqrt() })?;
        engine.run(ScaleColumns { source, minus: Matrix::ABSENT, scales, out }).map(|()| out)
    }

    /// Computes the Hessians of all a block's projections in one pass.
    fn calibrate_block(&self, pass: &Pass, block: &Block, hessians: &mut [Hessians]) -> Result<()> {
        self.residual.read(pass.engine, |source| {
            let (out, mut hessians) = (self.batch_copy.top(source.rows), hessians.iter_mut());
            pass.engine.run(Convert { source, out, reverse: false })?;
            block.visit_inputs(pass, out, |inputs| hessians.next().map_or(Ok(()), |own| own.add(pass.engine, inputs)))
        })
    }
}

impl BlockTurn<'_, '_> {
    /// Gives `solve` each projection in turn, takes the residual stream through the block, and ends it. What is solved is
    /// written during the passes that follow.
    pub fn solve_each(
        self,
        context: &mut StageContext,
        mut solve: impl FnMut(&mut StageContext, &mut ProjectionTurn) -> Result<()>,
    ) -> Result<()> {
        let Self { index, block, walk, ref pass, input, progress } = self;
        let mut hessians = walk.hessians.lay_out(|arena| walk.settings.hessians(arena, &walk.spec.blocks[index]));
        if !walk.settings.is_sequential {
            walk.calibrate_block(pass, block, &mut hessians)?;
        }
        let (mut hessians, next_mixer) =
            (hessians.iter_mut().enumerate(), walk.blocks.get(index + 1).map(|next| &next.mixer));
        for (sublayer, next, ends_block) in [(&block.mixer, Some(&block.ffn), false), (&block.ffn, next_mixer, true)] {
            let mut was_calibrated = false;
            for (projection, (index, hessians)) in sublayer.projections().into_iter().zip(&mut hessians) {
                let kind = projection.spec.kind;
                let mut turn = ProjectionTurn { index, sublayer, kind, walk, pass, hessians, was_calibrated: false };
                solve(context, &mut turn)?;
                was_calibrated = turn.was_calibrated;
                if kind != sublayer.last_kind() {
                    progress.advance(1)?;
                }
            }
            if let Some(next) = next {
                context.engine.synchronize()?;
                match (block.is_parallel, ends_block) {
                    (false, _) => walk.propagate(pass, sublayer, was_calibrated)?,
                    (true, false) => {}
                    (true, true) => walk.residual.update(pass.engine, |batch| block.forward(pass, batch))?,
                }
                context.write_deferred()?;
                if walk.prefetches() {
                    next.load(context.engine, walk.transfer.prefetching(), input)?;
                }
                context.engine.synchronize()?;
                context.journal.lap("calibrate");
            }
            if ends_block {
                context.finish_block(block, input, index as u64)?;
            }
            progress.advance(1)?;
        }
        Ok(())
    }
}

impl ProjectionTurn<'_> {
    /// Gives `solve` each expert in turn, with the Hessian of its inputs on the whole text and the number of those.
    pub fn for_experts(
        &mut self,
        context: &mut StageContext,
        mut solve: impl FnMut(&mut StageContext, u64, (Matrix, u64)) -> Result<()>,
    ) -> Result<()> {
        self.hessians.groups().try_for_each(|mut group| {
            self.calibrate(context, group.clone())?;
            group.try_for_each(|expert| solve(context, expert, self.hessians.of(expert)))
        })
    }

    /// Computes the Hessians of a group of experts. It overwrites the activations.
    fn calibrate(&mut self, context: &mut StageContext, group: Range<u64>) -> Result<()> {
        let Self { sublayer, kind, walk, pass, .. } = *self;
        if walk.settings.is_sequential {
            self.hessians.start(group);
            let (engine, mut cached) = (pass.engine, walk.cached_batches(sublayer, kind));
            walk.residual.read(engine, |batch| {
                let inputs = sublayer.input_of(pass, kind, batch)?;
                self.hessians.add(engine, &inputs)?;
                if walk.settings.weights_sinks && kind == ProjectionKind::Qkv {
                    add_to_gram(engine, self.hessians.of(0).0, walk.sinks(engine, inputs.all)?, false)?;
                }
                cached.next().map_or(Ok(()), |out| engine.run(Convert { source: inputs.all, out, reverse: false }))
            })?;
        }
        self.was_calibrated = true;
        context.write_deferred()?;
        self.hessians.sum_over_ranks(context.engine)?;
        context.engine.synchronize()?;
        context.journal.lap("calibrate");
        Ok(())
    }

    /// What one of the sublayer's projections reads for the text's first batch.
    pub fn first_inputs(&self, kind: ProjectionKind) -> Result<Inputs> {
        let batch = self.walk.residual.bring(self.pass.engine, 0..self.walk.batch_copy.rows)?;
        self.sublayer.input_of(self.pass, kind, batch)
    }
}

fn has_parallel_blocks(spec: &Spec) -> bool {
    spec.blocks.iter().any(|block| block.is_parallel)
}
