//! EHAP on a device: scores from a Fisher diagonal, then a mask or BlockOBS.

use tb_kernels::Nm;
use tb_kernels::ops::{ApplyMask, BlockObs, ColumnDot, Convert, EhapImportance, FisherAccumulate};

use super::ehap_host;
use super::selector::Selector;
use super::target::PruneTarget;
use super::top_k::TopK;
use crate::device::{Arena, Engine, View};
use crate::types::{Compensation, DType, EhapSettings, Matrix, Redistribution, Result, Sparsity, Strategy};

/// What is known of the loss around one tensor.
#[derive(Clone, Copy)]
pub struct Curvature {
    /// Optional: one row of f32. It is scaled in place if the settings say so.
    pub fisher: Matrix,
    /// Optional: a row for each kept gradient, the oldest first.
    pub snapshots: Matrix,
}

impl Curvature {
    /// No curvature is known, so a weight's score is its square.
    pub const UNKNOWN: Self = Self { fisher: Matrix::ABSENT, snapshots: Matrix::ABSENT };
}

/// Prunes tensors by their EHAP scores, each as one row of f32.
#[derive(Clone, Copy)]
pub struct EhapSolver {
    scores: Matrix,
    selector: Option<Selector>,
    top_k: TopK,
    partial_sums: Matrix,
    quotas: Matrix,
}

/// A Fisher diagonal is summed as rows of this length.
const SUM_WIDTH: u64 = 256;

impl EhapSolver {
    /// Plans for up to `count` weights.
    pub fn new(arena: &mut Arena, sparsity: Sparsity, count: u64) -> Self {
        Self {
            scores: arena.matrix(DType::F32, 1, count),
            selector: sparsity.pattern().map(|pattern| Selector::new(arena, pattern, count)),
            top_k: TopK::new(arena, count),
            partial_sums: arena.matrix(DType::F32, count / SUM_WIDTH / ColumnDot::SLICE + 1, SUM_WIDTH),
            quotas: arena.matrix(DType::U32, 1, if sparsity.pattern().is_some() { 0 } else { count.div_ceil(2) }),
        }
    }

    /// Prunes a row of weights for one round. The rare settings that have no kernel are computed on the host.
    pub fn prune(&self, engine: &Engine, weights: Matrix, curvature: Curvature, target: &PruneTarget) -> Result<()> {
        let is_obs = target.ehap.strategy == Strategy::BlockObs;
        let has_kernels = match is_obs {
            true => target.block_length() <= BlockObs::MAX_LENGTH && curvature.snapshots.rows <= BlockObs::RANK as u64,
            false => {
                target.ehap.compensation == Compensation::None && target.coring.redistribution == Redistribution::None
            }
        };
        if !has_kernels {
            return self.prune_on_host(engine, weights, curvature, target);
        }
        let (scores, fisher, damping) = self.score(engine, weights, curvature.fisher, &target.ehap)?;
        if is_obs {
            return self.block_obs(engine, weights, Curvature { fisher, ..curvature }, damping, target);
        }
        let mut safe = None;
        if let Some((selector, pattern)) = self.selector.zip(target.sparsity.pattern()) {
            safe = Some((selector.choose(engine, scores)?, pattern.nm()));
            if target.kept(weights.cols) == target.sparsity.kept(weights.cols) {
                return selector.apply(engine, weights);
            }
        }
        engine.run(ApplyMask {
            weights,
            mask: self.top_k.select(engine, scores, safe, target.kept(weights.cols))?,
            pattern: Nm::EACH,
        })
    }

    /// Returns the scores, the Fisher diagonal unless it is all zero, and the damping.
    pub fn score(
        &self,
        engine: &Engine,
        weights: Matrix,
        fisher: Matrix,
        settings: &EhapSettings,
    ) -> Result<(Matrix, Matrix, f32)> {
        let mut mean = if fisher.is_present() { self.sum(engine, fisher, false)? / fisher.cols as f64 } else { 0.0 };
        if mean > 0.0 && settings.normalize_fisher {
            let decay = ehap_host::normalizer(self.sum(engine, fisher, true)?);
            engine.run(FisherAccumulate { gradients: weights, fisher, alpha: 0.0, decay: decay as f32 })?;
            mean *= decay;
        }
        let (fisher, damping) =
            (if mean > 0.0 { fisher } else { Matrix::ABSENT }, ehap_host::damping(settings, mean) as f32);
        let (scores, divisor) = (self.scores.cols_in(0..weights.cols), ehap_host::divisor(settings.score));
        engine.run(EhapImportance { weights, fisher, scores, damping, divisor })?;
        Ok((scores, fisher, damping))
    }

    /// The sum of a row's values, or of their squares.
    pub fn sum(&self, engine: &Engine, row: Matrix, of_squares: bool) -> Result<f64> {
        let whole = row.cols / SUM_WIDTH;
        let mut total = 0.0;
        for a in [row.reused(DType::F32, whole, SUM_WIDTH), row.cols_in(whole * SUM_WIDTH..row.cols)] {
            let out = self.partial_sums.reused(DType::F32, a.rows.div_ceil(ColumnDot::SLICE), a.cols);
            engine.run(ColumnDot { a, b: if of_squares { a } else { Matrix::ABSENT }, out })?;
            total += engine.fetch::<f32>(out)?.into_iter().map(f64::from).sum::<f64>();
        }
        Ok(total)
    }

    /// Runs the BlockOBS kernel. Without a pattern, the host first shares out the removals among the blocks.
    fn block_obs(
        &self,
        engine: &Engine,
        weights: Matrix,
        curvature: Curvature,
        damping: f32,
        target: &PruneTarget,
    ) -> Result<()> {
        let (Curvature { fisher, mut snapshots }, length) = (curvature, target.block_length());
        let (scores, mut quotas) = (self.scores.cols_in(0..weights.cols), Matrix::ABSENT);
        if target.sparsity.pattern().is_none() {
            engine.run(EhapImportance { weights, fisher, scores, damping, divisor: EhapImportance::UNDIVIDED })?;
            let shares = ehap_host::allocate_quotas(
                &engine.fetch::<f32>(scores)?,
                length as usize,
                weights.cols - target.kept(weights.cols),
            );
            quotas = self.quotas.cols_in(0..shares.len() as u64);
            engine.upload(quotas, &shares)?;
        }
        let scales =
            std::array::from_fn(|index| ehap_host::snapshot_scale(&target.ehap, index, snapshots.rows as usize) as f32);
        if snapshots.rows == 0 {
            engine.run(Convert { source: weights, out: scores, reverse: false })?;
            snapshots = scores;
        }
        let pattern = target.sparsity.pattern().unwrap_or_default().nm();
        engine.run(BlockObs { fisher, snapshots, quotas, weights, pattern, length, damping, scales })
    }

    fn prune_on_host(
        &self,
        engine: &Engine,
        weights: Matrix,
        curvature: Curvature,
        target: &PruneTarget,
    ) -> Result<()> {
        let fetch = |source: Matrix| {
            let out = self.scores.cols_in(0..source.cols);
            engine.run(Convert { source, out, reverse: false }).and_then(|()| engine.fetch::<f32>(out))
        };
        let mut fisher = curvature.fisher.is_present().then(|| fetch(curvature.fisher)).transpose()?;
        let snapshots = (0..curvature.snapshots.rows).map(|row| fetch(curvature.snapshots.rows_in(row..row + 1)));
        let mut values = engine.fetch::<f32>(weights)?;
        ehap_host::prune(&mut values, fisher.as_deref_mut(), &snapshots.collect::<Result<Vec<_>>>()?, target);
        engine.upload(weights, &values)
    }
}
