//! The tensors that tuning or distillation trains: the pruned layers of a block, and its norms and biases.

use super::{Bench, Selection};
use crate::device::{Arena, Engine};
use crate::formats::values;
use crate::model::{Block, Model, Site, Spec, Transfer};
use crate::solvers::{LrSchedule, MaskedOptimizer, Parameter};
use crate::types::{Matrix, Pattern, Result, TuningSettings};

/// Some tensors with their names.
pub struct Trainee(Vec<(String, Parameter)>);

/// Plans an optimizer for any of a model's layers and gains.
pub fn plan_descent(
    arena: &mut Arena,
    spec: &Spec,
    settings: &TuningSettings,
    pattern: Pattern,
    moves_masks: bool,
) -> MaskedOptimizer {
    let shapes = Site::ALL.map(|site| spec.shape(site));
    let largest = shapes.iter().fold([0, 0], |[rows, count], shape| [rows.max(shape.0), count.max(shape.0 * shape.1)]);
    MaskedOptimizer::new(arena, settings.optimizer, pattern, largest, moves_masks)
}

/// A model's peak rate, from the one that was best at a width of 576. Adam moves all of a row's weights in concert, so
/// the effect of a step grows with the root of the width.
pub fn rate_for(spec: &Spec, measured: f64) -> f64 {
    measured * (576.0 / spec.width as f64).sqrt().min(1.0)
}

impl Trainee {
    /// Plans the state of a block, given with its number. A block with no pruned layer is left alone.
    pub fn of_block(
        arena: &mut Arena,
        descent: &MaskedOptimizer,
        (spec, index): (&Spec, u64),
        [block, gradients]: [&Block; 2],
        selection: &Selection,
    ) -> Self {
        let tensors = block.tensors(spec, index);
        let has_pruned_layer = tensors.iter().any(|(name, _)| selection.contains(name));
        let trained =
            tensors.into_iter().zip(gradients.tensors(spec, index)).filter_map(|((name, weights), (_, gradient))| {
                let is_sparse = selection.contains(&name);
                (is_sparse || (has_pruned_layer && weights.rows == 1))
                    .then(|| (name, descent.parameter(arena, weights, gradient, is_sparse)))
            });
        Self(trained.collect())
    }

    /// Plans the state of one tensor that is not pruned.
    pub fn of_dense(
        arena: &mut Arena,
        descent: &MaskedOptimizer,
        name: &str,
        weights: Matrix,
        gradient: Matrix,
    ) -> Self {
        Self(vec![(name.into(), descent.parameter(arena, weights, gradient, false))])
    }

    pub fn parameters(&mut self) -> impl Iterator<Item = &mut Parameter> {
        self.0.iter_mut().map(|(_, parameter)| parameter)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Starts on weights that were loaded from `model`.
    pub fn start(&mut self, engine: &Engine, descent: &MaskedOptimizer, model: &Model) -> Result<()> {
        self.0.iter_mut().try_for_each(|(name, parameter)| {
            let tensor = model.checkpoint.require(name)?;
            let typical = tensor
                .precision()
                .map_or(0.0, |precision| values::typical_size(precision, &model.checkpoint.bytes(tensor)));
            descent.start(engine, parameter, typical)
        })
    }

    pub fn step(&mut self, engine: &Engine, descent: &MaskedOptimizer, stride: LrSchedule) -> Result<()> {
        self.0.iter_mut().try_for_each(|(_, parameter)| descent.step(engine, parameter, stride))
    }

    /// Writes its weights as they now are, in the types that they have in `model`.
    pub fn write(&self, bench: &mut Bench, transfer: Transfer, model: &Model) -> Result<()> {
        for (name, parameter) in &self.0 {
            let tensor = model.checkpoint.require(name)?;

            bench.store(transfer, tensor, parameter.weights, parameter.weights)?;
        }
        Ok(())
    }
}
