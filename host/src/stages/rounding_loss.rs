//! What each projection adds to the KL divergence if it alone is rounded.
//!
//! At each block the dense residual stream branches, once for each projection. The branches then go through the later
//! blocks together, one block on the device at a time.

use tb_kernels::ops::{Convert, Fill};

use crate::calibration::{TextSize, Windows};
use crate::device::{Arena, Engine, View};
use crate::formats::Checkpoint;
use crate::model::{
    Activations, Block, BlockLayout, Embedder, Head, Loss, LossOptions, Model, Pass, Prediction, ProjectionSpec,
    RopeTables, Target, Transfer,
};
use crate::solvers::{Codes, ScaleRule};
use crate::types::{DType, Grid, Matrix, Observer, Progress, Result, WeightType};

/// It is coarse, so that a projection's effect stands well above the noise of bf16.
const PROBE: Grid = Grid::new(WeightType::Int3, 32);
/// About so many weights are rounded at once.
const WEIGHTS: u64 = 1 << 22;

/// The memory to measure it on some windows.
pub struct RoundingLoss<'a> {
    model: &'a Model<'a>,
    transfer: Transfer,
    /// The dense residual stream before a block and after the last, and then each projection's.
    before: Matrix,
    dense: Matrix,
    branches: Vec<Matrix>,
    embedder: Embedder,
    blocks: Vec<Block>,
    rope: RopeTables,
    activations: Activations,
    /// Room for some weights as f32, for their codes and scales, and for a row of ones.
    scratch: [Matrix; 4],
    head: Head,
    loss: Loss,
}

impl<'a> RoundingLoss<'a> {
    pub fn new(arena: &mut Arena, model: &'a Model<'a>, TextSize { tokens, seq_len }: TextSize) -> Self {
        let (spec, transfer) = (&model.spec, Transfer::new(arena));
        let mut stream = || arena.matrix(DType::F32, tokens, spec.stream_width);
        let most = spec.blocks.iter().map(|block| block.projections().count()).fold(0, usize::max);
        let (before, dense, branches) = (stream(), stream(), (0..most).map(|_| stream()).collect());
        let widest = spec.projections().map(|own| own.inputs).fold(0, u64::max);
        let embedder = arena.phase(|arena| Embedder::new(arena, spec, tokens));
        let options = LossOptions { has_teacher: true, has_gradients: false };
        let (head, loss) = arena.phase(|arena| (Head::new(arena, spec), Loss::new(arena, spec, tokens, options)));
        arena.phase(|arena| Self {
            model,
            transfer,
            before,
            dense,
            branches,
            embedder,
            blocks: BlockLayout::DENSE.streamed(arena, spec),
            rope: RopeTables::new(arena, spec, seq_len),
            activations: Activations::new(arena, spec, tokens),
            scratch: [WEIGHTS, WEIGHTS, WEIGHTS / PROBE.group_size, 0]
                .map(|count| arena.matrix(DType::F32, 1, count.max(widest))),
            head,
            loss,
        })
    }

    /// The divergence for each of the model's projections, in order, with the weights of `checkpoint`. One that is not
    /// `wanted` gets 0.
    pub fn measure(
        &self,
        engine: &Engine,
        checkpoint: &Checkpoint,
        text: &Windows,
        wanted: impl Fn(&ProjectionSpec) -> bool,
        observer: &dyn Observer,
    ) -> Result<Vec<f64>> {
        let (depth, mut found) = (self.blocks.len() as u64, Vec::new());
        let mut progress = Progress::start(observer, "measuring layers", depth * (depth + 1) / 2);
        let copy = |source, out| engine.run(Convert { source, out, reverse: false });
        let pass = || Pass::new(engine, &self.model.spec, self.rope, self.activations);
        self.embedder.load(engine, self.transfer, checkpoint)?;
        self.embedder.embed(engine, &text.tokens, text.seq_len, self.before)?;
        copy(self.before, self.dense)?;
        self.run_from(0, &pass()?, checkpoint, &[self.dense], |_| Ok(()))?;
        for (index, block) in self.blocks.iter().enumerate() {
            let (pass, mut live) = (pass()?, Vec::new());
            for (projection, &branch) in block.projections().zip(&self.branches).filter(|(own, _)| wanted(&own.spec)) {
                block.load(engine, self.transfer, checkpoint)?;
                self.round(engine, projection.dense.value)?;
                copy(self.before, branch).and_then(|()| block.forward(&pass, branch))?;
                live.push(branch);
            }
            block.load(engine, self.transfer, checkpoint)?;
            block.forward(&pass, self.before)?;
            progress.advance(1)?;
            self.run_from(index + 1, &pass, checkpoint, &live, |count| progress.advance(count))?;
            self.head.load(engine, self.transfer, checkpoint)?;
            for (projection, &branch) in block.projections().zip(&self.branches) {
                found.push(if wanted(&projection.spec) { self.divergence(engine, branch)? } else { 0.0 });
            }
        }
        Ok(found)
    }

    fn run_from(
        &self,
        first: usize,
        pass: &Pass,
        checkpoint: &Checkpoint,
        streams: &[Matrix],
        mut stepped: impl FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        self.blocks[first..].iter().try_for_each(|block| {
            block.load(pass.engine, self.transfer, checkpoint)?;
            streams.iter().try_for_each(|&stream| block.forward(pass, stream)).and_then(|()| stepped(1))
        })
    }

    /// Rounds bf16 weights in place.
    fn round(&self, engine: &Engine, all: Matrix) -> Result<()> {
        let ([floats, codes, scales, ones], step) = (self.scratch, (WEIGHTS / all.cols).max(1));
        let importance = ones.reused(DType::F32, 1, all.cols);
        engine.run(Fill { out: importance, value: 1.0 })?;
        for top in (0..all.rows).step_by(step as usize) {
            let own = all.rows_in(top..all.rows.min(top + step));
            let [out, codes] = [floats, codes].map(|room| room.reused(DType::F32, own.rows, own.cols));
            let codes =
                Codes { grid: PROBE, codes, scales: scales.reused(DType::F32, own.rows, own.cols / PROBE.group_size) };
            engine.run(Convert { source: own, out, reverse: false })?;
            codes.round(engine, out, importance, ScaleRule { searches: false, is_signed: true })?;
            codes.expand(engine, own, Matrix::ABSENT)?;
        }
        Ok(())
    }

    fn divergence(&self, engine: &Engine, branch: Matrix) -> Result<f64> {
        let [own, dense] = [branch, self.dense].map(|residual| Prediction { head: &self.head, residual });
        self.loss.compute(engine, own, Target { teacher: Some(dense), text: None }, None)?;
        let tokens = self.loss.fetch(engine, branch.rows)?;
        Ok(tokens.iter().map(|token| f64::from(token.kl_divergence)).sum::<f64>() / branch.rows as f64)
    }
}
