//! EHAP: pruning by a Fisher diagonal, or by BlockOBS.

use tb_kernels::ops::{Convert, FisherAccumulate};

use super::accelerator::Accelerator;
use super::checks::{require_same_length, require_whole_groups};
use super::coring::Coring;
use super::mask::Mask;
use super::tensor::Tensor;
use crate::device::View;
use crate::solvers::{Curvature, EhapSolver, PruneTarget, TopK, ehap_host, ranking};
use crate::types::{CoringSettings, DType, EhapSettings, Matrix, Real, Result, Sparsity};

/// Prunes one tensor by the curvature of a loss, which it learns from the gradients that it is given.
///
/// ```
/// use tb_prune_host::{Ehap, EhapSettings, Tensor};
///
/// let mut ehap = Ehap::new(EhapSettings::default())?;
/// ehap.accumulate_fisher(&Tensor::new(&[4], vec![9.0, 0.1, 0.1, 9.0])?, 1.0)?;
/// // The loss hardly depends on the two largest weights, so they go.
/// let mut weights = Tensor::new(&[4], vec![1.0, 2.0, 3.0, -1.0])?;
/// assert_eq!(ehap.prune(&mut weights, "2:4".parse()?)?, 2);
/// assert_eq!(weights.to_vec()?, [1.0, 0.0, 0.0, -1.0]);
/// # Ok::<(), tb_prune_host::Error>(())
/// ```
#[derive(Debug)]
pub struct Ehap<T: Real> {
    settings: EhapSettings,
    fisher: Option<Tensor<T>>,
    snapshots: Vec<Tensor<T>>,
    steps: u64,
}

impl<T: Real> Ehap<T> {
    /// A pruner that has seen no gradient yet, and so would prune by magnitude.
    pub fn new(settings: EhapSettings) -> Result<Self> {
        settings.check().map(|()| Self { settings, fisher: None, snapshots: Vec::new(), steps: 0 })
    }

    /// Its settings.
    pub fn settings(&self) -> &EhapSettings {
        &self.settings
    }

    /// The average of squared gradients, which lives where the first gradient did.
    pub fn fisher(&self) -> Option<&Tensor<T>> {
        self.fisher.as_ref()
    }

    /// The gradients that were stored, the oldest first.
    pub fn snapshots(&self) -> &[Tensor<T>] {
        &self.snapshots
    }

    /// The number of gradients in the average.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Forgets all gradients.
    pub fn reset(&mut self) {
        (self.fisher, self.snapshots, self.steps) = (None, Vec::new(), 0);
    }

    /// Adds `alpha g²` to the moving average that estimates the Fisher diagonal.
    pub fn accumulate_fisher(&mut self, gradient: &Tensor<T>, alpha: f64) -> Result<()> {
        self.require_known_size(gradient)?;
        let [share, decay] = self.settings.average_weights(self.steps);
        let fisher = match &mut self.fisher {
            Some(fisher) => fisher,
            none => none.insert(gradient.like(vec![T::zero(); gradient.count()])?),
        };
        if let Some((device, fisher, gradients)) =
            fisher.place().and_then(|(device, row)| Some((device, row, gradient.row_on(device)?)))
        {
            let (alpha, decay) = ((alpha * share) as f32, decay as f32);
            device.run(|_| (), |engine, ()| engine.run(FisherAccumulate { gradients, fisher, alpha, decay }))?;
        } else {
            let (gradient, alpha, decay) = (gradient.to_vec()?, T::of(alpha * share), T::of(decay));
            fisher.edit(|fisher| {
                fisher.iter_mut().zip(gradient).for_each(|(f, g)| *f = (alpha * g).mul_add(g, decay * *f))
            })?;
        }
        self.steps += 1;
        Ok(())
    }

    /// Keeps a gradient for BlockOBS, and drops the oldest beyond the settings' history.
    pub fn store_gradient(&mut self, gradient: &Tensor<T>) -> Result<()> {
        self.require_known_size(gradient)?;
        self.snapshots.push(gradient.like(gradient.to_vec()?)?);
        self.snapshots.drain(..self.snapshots.len().saturating_sub(self.settings.history as usize));
        Ok(())
    }

    /// Each weight's importance score, on the same device as the weights.
    pub fn compute_importance(&mut self, weights: &Tensor<T>) -> Result<Tensor<T>> {
        self.require_known_size(weights)?;
        let settings = self.settings;
        let scores = match self.common_device(weights) {
            Some((device, weights, fisher, _)) => device.run(
                |arena| EhapSolver::new(arena, Sparsity::default(), weights.cols),
                |engine, solver| engine.fetch(solver.score(engine, weights, fisher, &settings)?.0),
            )?,
            None => {
                let weights = weights.to_vec()?;
                self.with_fisher(|fisher| ehap_host::scores(&weights, fisher, &settings))?
            }
        };
        weights.like(scores)
    }

    /// Keeps the largest scores: N of every M, or exactly the share that is not removed, the first of equals.
    pub fn select_pruning_mask(&self, scores: &Tensor<T>, sparsity: Sparsity) -> Result<Mask> {
        if let Some(pattern) = sparsity.checked()?.pattern() {
            return Coring::new(pattern, CoringSettings::default()).generate_nm_mask(scores);
        }
        let count = sparsity.kept(scores.count() as u64);
        let mut kept = vec![false; scores.count()];
        if let Some((device, row)) = scores.place() {
            let passed: Vec<u8> = device.run(
                |arena| TopK::new(arena, row.cols),
                |engine, top_k| engine.fetch(top_k.select(engine, row, None, count)?),
            )?;
            kept = passed.into_iter().map(|passed| passed == 1).collect();
        } else {
            ranking::keep_more(&scores.to_vec()?, &mut kept, count);
        }
        Ok(kept.into())
    }

    /// Moves the dropped weights onto kept ones by the settings' compensation. Call it before [`Mask::apply`].
    pub fn compensate_weights(&self, weights: &mut Tensor<T>, scores: &Tensor<T>, mask: &Mask) -> Result<()> {
        require_same_length("the scores", scores.count(), weights.count())?;
        require_same_length("the mask", mask.kept().len(), weights.count())?;
        let scores = scores.to_vec()?;
        weights.edit(|weights| ehap_host::compensate(weights, &scores, mask.kept(), self.settings.compensation))
    }

    /// Prunes by the settings' strategy with the gradients known so far, and returns the number of weights removed.
    pub fn prune(&mut self, weights: &mut Tensor<T>, sparsity: Sparsity) -> Result<usize> {
        self.prune_refreshing(weights, sparsity, |_, _| Ok(()))
    }

    /// Prunes as [`Self::prune`] does, but calls `refresh` between the rounds of the iterative strategy, so that it can
    /// give the gradients at the weights as they then are.
    pub fn prune_refreshing(
        &mut self,
        weights: &mut Tensor<T>,
        sparsity: Sparsity,
        mut refresh: impl FnMut(&mut Self, &Tensor<T>) -> Result<()>,
    ) -> Result<usize> {
        require_whole_groups(weights.shape(), sparsity)?;
        for round in 1..=self.settings.round_count() {
            if round > 1 {
                refresh(self, weights)?;
            }
            self.require_known_size(weights)?;
            self.prune_once(
                weights,
                &PruneTarget { sparsity, round, ehap: self.settings, coring: CoringSettings::default() },
            )?;
        }
        Ok(weights.count() - sparsity.kept(weights.count() as u64) as usize)
    }

    fn prune_once(&mut self, weights: &mut Tensor<T>, target: &PruneTarget) -> Result<()> {
        let Some((device, row, fisher, gradients)) = self.common_device(weights) else {
            let snapshots = self.snapshots.iter().map(Tensor::to_vec).collect::<Result<Vec<_>>>()?;
            return weights
                .edit(|weights| self.with_fisher(|fisher| ehap_host::prune(weights, fisher, &snapshots, target)))?;
        };
        device.run(
            |arena| {
                (
                    EhapSolver::new(arena, target.sparsity, row.cols),
                    arena.matrix(DType::F32, gradients.len() as u64, row.cols),
                )
            },
            |engine, (solver, snapshots)| {
                for (index, &source) in (0..).zip(&gradients) {
                    engine.run(Convert { source, out: snapshots.rows_in(index..index + 1), reverse: false })?;
                }
                solver.prune(engine, row, Curvature { fisher, snapshots }, target)
            },
        )
    }

    /// The rows of the weights, the Fisher diagonal and the snapshots, if all are on one device.
    fn common_device<'a>(&self, weights: &'a Tensor<T>) -> Option<(&'a Accelerator, Matrix, Matrix, Vec<Matrix>)> {
        let (device, row) = weights.place()?;
        let fisher = self.fisher.as_ref().map_or(Some(Matrix::ABSENT), |fisher| fisher.row_on(device))?;
        Some((
            device,
            row,
            fisher,
            self.snapshots.iter().map(|snapshot| snapshot.row_on(device)).collect::<Option<_>>()?,
        ))
    }

    fn with_fisher<R>(&mut self, work: impl FnOnce(Option<&mut [T]>) -> R) -> Result<R> {
        match &mut self.fisher {
            Some(fisher) => fisher.edit(|fisher| work(Some(fisher))),
            None => Ok(work(None)),
        }
    }

    fn require_known_size(&self, tensor: &Tensor<T>) -> Result<()> {
        self.fisher
            .iter()
            .chain(&self.snapshots)
            .try_for_each(|known| require_same_length("the tensor", tensor.count(), known.count()))
    }
}
