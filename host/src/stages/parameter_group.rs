//! The tensors that tuning or distillation trains: the pruned layers of a block, and its norms and biases.

use super::context::StageContext;
use super::selection::Selection;
use crate::device::{Arena, Engine};
use crate::formats::{Checkpoint, values};
use crate::model::{Block, Parameter, Spec, Transfer};
use crate::solvers::{LrSchedule, MaskedOptimizer, TrainedTensor};
use crate::types::{Optimizer, Pattern, Result};

/// Tensors that take their optimizer steps together, with their names.
pub struct ParameterGroup(Vec<(String, TrainedTensor)>);

/// Plans an optimizer for any of a model's layers and gains.
pub fn plan_optimizer(
    arena: &mut Arena,
    spec: &Spec,
    kind: Optimizer,
    pattern: Pattern,
    moves_masks: bool,
) -> MaskedOptimizer {
    let most_rows = spec.projections().map(|own| own.rows()).fold(0, u64::max);
    let most_weights = spec.projections().map(|own| own.rows() * own.inputs).fold(0, u64::max);
    MaskedOptimizer::new(arena, kind, pattern, most_rows, most_weights, moves_masks)
}

/// A model's peak learning rate, from the one that was best at a hidden size of 576. Adam moves all of a row's weights
/// in concert, so the effect of a step grows with the square root of the hidden size.
pub fn peak_lr_for(spec: &Spec, measured: f64) -> f64 {
    measured * (576.0 / spec.hidden_size as f64).sqrt().min(1.0)
}

impl ParameterGroup {
    /// Plans the optimizer state of a block. A block with no pruned layer is left alone.
    pub fn of_block(arena: &mut Arena, optimizer: &MaskedOptimizer, block: &Block, selection: &Selection) -> Self {
        let tensors = block.tensors();
        let has_pruned_layer = tensors.iter().any(|(name, _)| selection.contains(name));
        let trained = tensors.into_iter().filter_map(|(name, Parameter { value, gradient })| {
            let is_sparse = selection.contains(&name);
            (is_sparse || (has_pruned_layer && value.rows == 1))
                .then(|| (name, optimizer.parameter(arena, value, gradient, is_sparse)))
        });
        Self(trained.collect())
    }

    /// Plans the optimizer state of one tensor that is not pruned.
    pub fn of_dense(arena: &mut Arena, optimizer: &MaskedOptimizer, name: &str, tensor: Parameter) -> Self {
        Self(vec![(name.into(), optimizer.parameter(arena, tensor.value, tensor.gradient, false))])
    }

    pub fn parameters(&mut self) -> impl Iterator<Item = &mut TrainedTensor> {
        self.0.iter_mut().map(|(_, parameter)| parameter)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Starts on weights that were loaded from `checkpoint`.
    pub fn start(&mut self, engine: &Engine, optimizer: &MaskedOptimizer, checkpoint: &Checkpoint) -> Result<()> {
        self.0.iter_mut().try_for_each(|(name, parameter)| {
            let tensor = checkpoint.require(name)?;
            let typical =
                tensor.precision().map_or(0.0, |precision| values::typical_size(precision, &checkpoint.bytes(tensor)));
            optimizer.start(engine, parameter, typical)
        })
    }

    pub fn step(&mut self, engine: &Engine, optimizer: &MaskedOptimizer, schedule: LrSchedule) -> Result<()> {
        self.parameters().try_for_each(|parameter| optimizer.step(engine, parameter, schedule))
    }

    /// Writes its weights as they now are, in the types that they have in `checkpoint`.
    pub fn write(&self, context: &mut StageContext, transfer: Transfer, checkpoint: &Checkpoint) -> Result<()> {
        self.0.iter().try_for_each(|(name, parameter)| {
            context.store(transfer, checkpoint.require(name)?, parameter.weights, parameter.weights)
        })
    }
}
