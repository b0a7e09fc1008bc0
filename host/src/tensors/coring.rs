//! CORING: N:M masks from scores or from a Hessian.

use tb_kernels::ops::NmMaskGeneric;

use super::checks::{require_same_length, require_whole_groups};
use super::mask::Mask;
use super::tensor::Tensor;
use crate::solvers::coring;
use crate::types::{CoringSettings, Pattern, Real, Result};

/// Makes tensors N:M sparse by given scores. Groups run along the last dimension, which M must divide.
///
/// ```
/// use tb_prune_host::{Coring, CoringSettings, Redistribution, Tensor};
///
/// let mut settings = CoringSettings::default();
/// settings.redistribution = Redistribution::Uniform;
/// let mut weights = Tensor::new(&[4], vec![1.0, -8.0, 3.0, 5.0])?;
/// let scores = Tensor::new(&[4], vec![1.0, 64.0, 9.0, 25.0])?;
/// Coring::new("2:4".parse()?, settings).prune(&scores, &mut weights)?;
/// assert_eq!(weights.to_vec()?, [0.0, -10.0, 0.0, 7.0]);
/// # Ok::<(), tb_prune_host::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Coring {
    pattern: Pattern,
    settings: CoringSettings,
}

impl Coring {
    /// A pruner for one pattern.
    pub fn new(pattern: Pattern, settings: CoringSettings) -> Self {
        Self { pattern, settings }
    }

    /// Keeps the N largest scores of each group, the first of equals, and NaN before any number. Scores add, so every
    /// selection gives this mask.
    pub fn generate_nm_mask<T: Real>(&self, scores: &Tensor<T>) -> Result<Mask> {
        require_whole_groups(scores.shape(), self.pattern.into())?;
        let Some((device, scores)) = scores.place() else {
            return Ok(coring::select(&scores.to_vec()?, self.pattern).into());
        };
        let pattern = self.pattern.nm();
        let bytes: Vec<u8> = device.run(
            |arena| arena.matrix(pattern.mask_dtype(), 1, scores.cols / u64::from(pattern.m)),
            |engine, mask| engine.run(NmMaskGeneric { scores, mask, pattern }).and_then(|()| engine.fetch(mask)),
        )?;
        let groups = bytes.chunks(pattern.mask_dtype().bytes() as usize);
        Ok(groups
            .flat_map(|group| (0..pattern.m as usize).map(|bit| group[bit / 8] >> (bit % 8) & 1 == 1))
            .collect::<Vec<_>>()
            .into())
    }

    /// Chooses, by the settings' selection, so that each row's dropped weights `δ` have a low `δᵀ H δ`.
    ///
    /// `hessian` is symmetric, with the rows' width as its side; for a linear layer it is `Xᵀ X` of the inputs.
    pub fn generate_nm_mask_by_hessian<T: Real>(&self, weights: &Tensor<T>, hessian: &Tensor<T>) -> Result<Mask> {
        require_whole_groups(weights.shape(), self.pattern.into())?;
        require_same_length(
            "the Hessian",
            hessian.count(),
            weights.shape().last().map_or(1, |width| width.saturating_pow(2)),
        )?;
        Ok(coring::select_by_hessian(&weights.to_vec()?, &hessian.to_vec()?, self.pattern, &self.settings).into())
    }

    /// Grows the kept weights by the settings' redistribution. Call it before [`Mask::apply`].
    pub fn redistribute<T: Real>(&self, weights: &mut Tensor<T>, scores: &Tensor<T>, mask: &Mask) -> Result<()> {
        require_whole_groups(weights.shape(), self.pattern.into())?;
        require_same_length("the scores", scores.count(), weights.count())?;
        require_same_length("the mask", mask.kept().len(), weights.count())?;
        let scores = scores.to_vec()?;
        weights.edit(|weights| {
            coring::redistribute(weights, &scores, mask.kept(), self.pattern, self.settings.redistribution)
        })
    }

    /// Makes the mask, redistributes, and applies it.
    pub fn prune<T: Real>(&self, scores: &Tensor<T>, weights: &mut Tensor<T>) -> Result<Mask> {
        let mask = self.generate_nm_mask(scores)?;
        self.redistribute(weights, scores, &mask)?;
        mask.apply(weights).map(|()| mask)
    }
}
