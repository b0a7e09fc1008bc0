//! EHAP on a device: scores from a Fisher diagonal, then a mask or BlockOBS.

use tb_kernels::Nm;
use tb_kernels::ops::{ApplyMask, BlockObs, ColumnDot, Convert, EhapImportance, FisherAccumulate};

use super::{Cut, Selector, plain};
use crate::device::{Arena, Engine, View};
use crate::types::{
    Compensation, CoringSettings, DType, EhapSettings, Matrix, Redistribution, Result, Sparsity, Strategy,
};

/// What is known of the loss around one tensor.
#[derive(Clone, Copy)]
pub struct Curvature {
    /// Optional: one row of f32. It is scaled in place if the settings say so.
    pub fisher: Matrix,
    /// Optional: a row for each kept gradient, the oldest first.
    pub snapshots: Matrix,
}

impl Curvature {
    /// Nothing: weights are worth their squares.
    pub const UNKNOWN: Self = Self { fisher: Matrix::ABSENT, snapshots: Matrix::ABSENT };
}

/// One round of pruning.
#[derive(Clone, Copy)]
pub struct PruneTarget {
    /// Where the rounds end.
    pub sparsity: Sparsity,
    /// Which this is, from 1.
    pub round: u32,
    /// How to score and prune.
    pub ehap: EhapSettings,
    /// How to make N:M masks.
    pub coring: CoringSettings,
}

impl PruneTarget {
    /// How many of `count` weights this round keeps.
    pub fn kept(&self, count: u64) -> u64 {
        self.sparsity.kept_after(count, self.round, self.ehap.round_count())
    }

    /// Weights in a block of BlockOBS.
    pub fn block_length(&self) -> u32 {
        let group = self.sparsity.pattern().map_or(1, |pattern| pattern.group());
        (self.ehap.block_size / group).max(1) * group
    }
}

/// Room to prune tensors of up to some size, each as one row of f32.
#[derive(Clone, Copy)]
pub struct ScoreSolver {
    scores: Matrix,
    selector: Option<Selector>,
    cut: Cut,
    partial_sums: Matrix,
    quotas: Matrix,
}

/// A Fisher diagonal is summed as rows of this length.
const SUM_WIDTH: u64 = 256;

impl ScoreSolver {
    /// Plans for up to `count` weights.
    pub fn new(arena: &mut Arena, sparsity: Sparsity, count: u64) -> Self {
        Self {
            scores: arena.matrix(DType::F32, 1, count),
            selector: sparsity.pattern().map(|pattern| Selector::new(arena, pattern, count)),
            cut: Cut::new(arena, count),
            partial_sums: arena.matrix(DType::F32, count / SUM_WIDTH / ColumnDot::SLICE + 1, SUM_WIDTH),
            quotas: arena.matrix(DType::U32, 1, if sparsity.pattern().is_some() { 0 } else { count.div_ceil(2) }),
        }
    }

    /// Prunes a row of weights for one round. The rare settings that have no kernel are computed on the host.
    pub fn prune(&self, engine: &Engine, weights: Matrix, curvature: Curvature, goal: &PruneTarget) -> Result<()> {
        let is_obs = goal.ehap.strategy == Strategy::BlockObs;
        let has_kernels = match is_obs {
            true => goal.block_length() <= BlockObs::MAX_LENGTH && curvature.snapshots.rows <= BlockObs::RANK as u64,
            false => goal.ehap.compensation == Compensation::None && goal.coring.redistribution == Redistribution::None,
        };
        if !has_kernels {
            return self.prune_on_host(engine, weights, curvature, goal);
        }
        let (scores, fisher, damping) = self.score(engine, weights, curvature.fisher, &goal.ehap)?;
        if is_obs {
            return self.operate(engine, weights, Curvature { fisher, ..curvature }, damping, goal);
        }
        let mut safe = None;
        if let Some((selector, pattern)) = self.selector.zip(goal.sparsity.pattern()) {
            safe = Some((selector.choose(engine, scores)?, pattern.nm()));
            if goal.kept(weights.cols) == goal.sparsity.kept(weights.cols) {
                return selector.apply(engine, weights);
            }
        }
        engine.run(ApplyMask {
            weights,
            mask: self.cut.select(engine, scores, safe, goal.kept(weights.cols))?,
            pattern: Nm::EACH,
        })
    }

    /// Gives the scores, the Fisher diagonal unless it is all zero, and the damping.
    pub fn score(
        &self,
        engine: &Engine,
        weights: Matrix,
        fisher: Matrix,
        settings: &EhapSettings,
    ) -> Result<(Matrix, Matrix, f32)> {
        let mut mean = if fisher.is_present() { self.sum(engine, fisher, false)? / fisher.cols as f64 } else { 0.0 };
        if mean > 0.0 && settings.normalize_fisher {
            let decay = plain::normalizer(self.sum(engine, fisher, true)?);
            engine.run(FisherAccumulate { gradients: weights, fisher, alpha: 0.0, decay: decay as f32 })?;
            mean *= decay;
        }
        let (fisher, damping) =
            (if mean > 0.0 { fisher } else { Matrix::ABSENT }, plain::damping(settings, mean) as f32);
        let (scores, divisor) = (self.scores.cols_in(0..weights.cols), plain::divisor(settings.score));
        engine.run(EhapImportance { weights, fisher, scores, damping, divisor })?;
        Ok((scores, fisher, damping))
    }

    /// Of a row's values or their squares.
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

    fn operate(
        &self,
        engine: &Engine,
        weights: Matrix,
        curvature: Curvature,
        damping: f32,
        goal: &PruneTarget,
    ) -> Result<()> {
        let (Curvature { fisher, mut snapshots }, length) = (curvature, goal.block_length());
        let (scores, mut quotas) = (self.scores.cols_in(0..weights.cols), Matrix::ABSENT);
        if goal.sparsity.pattern().is_none() {
            engine.run(EhapImportance { weights, fisher, scores, damping, divisor: EhapImportance::UNDIVIDED })?;
            let shares =
                plain::allocate(&engine.fetch::<f32>(scores)?, length as usize, weights.cols - goal.kept(weights.cols));
            quotas = self.quotas.cols_in(0..shares.len() as u64);
            engine.upload(quotas, &shares)?;
        }
        let scales =
            std::array::from_fn(|index| plain::snapshot_scale(&goal.ehap, index, snapshots.rows as usize) as f32);
        if snapshots.rows == 0 {
            engine.run(Convert { source: weights, out: scores, reverse: false })?;
            snapshots = scores;
        }
        let pattern = goal.sparsity.pattern().unwrap_or_default().nm();
        engine.run(BlockObs { fisher, snapshots, quotas, weights, pattern, length, damping, scales })
    }

    fn prune_on_host(&self, engine: &Engine, weights: Matrix, curvature: Curvature, goal: &PruneTarget) -> Result<()> {
        let fetch = |source: Matrix| {
            let out = self.scores.cols_in(0..source.cols);
            engine.run(Convert { source, out, reverse: false }).and_then(|()| engine.fetch::<f32>(out))
        };
        let mut fisher = curvature.fisher.is_present().then(|| fetch(curvature.fisher)).transpose()?;
        let snapshots = (0..curvature.snapshots.rows).map(|row| fetch(curvature.snapshots.rows_in(row..row + 1)));
        let mut values = engine.fetch::<f32>(weights)?;
        plain::prune(&mut values, fisher.as_deref_mut(), &snapshots.collect::<Result<Vec<_>>>()?, goal);
        engine.upload(weights, &values)
    }
}
