//! The tensors that tuning or distillation trains: the pruned or quantized layers of a block, and its norms and biases.

use rayon::prelude::*;

use super::context::StageContext;
use super::selection::Selection;
use crate::device::{Arena, Engine};
use crate::formats::{Checkpoint, Quantized, values};
use crate::model::{Parameter, Spec, Transfer};
use crate::solvers::{LrSchedule, MaskedOptimizer, RoundingRates, TrainedTensor};
use crate::types::{DType, Error, Optimizer, Pattern, Result};

/// Tensors that take their optimizer steps together, with their names.
pub struct ParameterGroup {
    tensors: Vec<(String, TrainedTensor)>,
    /// The factor to the learning rate of those that are not quantized.
    float_rate: f64,
}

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
/// in concert, so the effect of a step grows with the hidden size.
pub fn peak_lr_for(hidden_size: u64, measured: f64) -> f64 {
    measured * (576.0 / hidden_size as f64).min(1.0)
}

impl ParameterGroup {
    /// Plans the optimizer state of a block's tensors, which are left alone if none is a chosen layer. With `rounding`, the
    /// layers are quantized already.
    pub fn of_block(
        arena: &mut Arena,
        optimizer: &MaskedOptimizer,
        tensors: Vec<(String, Parameter)>,
        selection: &Selection,
        rounding: Option<RoundingRates>,
    ) -> Self {
        let has_chosen_layer = tensors.iter().any(|(name, _)| selection.contains(name));
        let trained = tensors.into_iter().filter_map(|(name, Parameter { value, gradient })| {
            let is_chosen = selection.contains(&name);
            let is_vector = value.dtype == DType::F32 && gradient.is_present();
            let tensor = match selection.grid(&name).zip(rounding) {
                Some((grid, rates)) => TrainedTensor::quantized(arena, value, gradient, grid, rates),
                None if is_chosen || (has_chosen_layer && is_vector) => {
                    optimizer.parameter(arena, value, gradient, is_chosen)
                }
                None => return None,
            };
            Some((name, tensor))
        });
        Self { tensors: trained.collect(), float_rate: rounding.map_or(1.0, |rates| rates.floats) }
    }

    /// Plans the optimizer state of one tensor that is neither pruned nor quantized.
    pub fn of_dense(
        arena: &mut Arena,
        optimizer: &MaskedOptimizer,
        name: &str,
        tensor: Parameter,
        rounding: Option<RoundingRates>,
    ) -> Self {
        let tensors = vec![(name.into(), optimizer.parameter(arena, tensor.value, tensor.gradient, false))];
        Self { tensors, float_rate: rounding.map_or(1.0, |rates| rates.floats) }
    }

    pub fn parameters(&mut self) -> impl Iterator<Item = &mut TrainedTensor> {
        self.tensors.iter_mut().map(|(_, parameter)| parameter)
    }

    pub fn tensors(&self) -> impl Iterator<Item = &TrainedTensor> {
        self.tensors.iter().map(|(_, parameter)| parameter)
    }

    pub fn is_empty(&self) -> bool {
        self.tensors.is_empty()
    }

    /// Starts on weights that were loaded from `checkpoint`.
    pub fn start(
        &mut self,
        context: &StageContext,
        optimizer: &MaskedOptimizer,
        checkpoint: &Checkpoint,
    ) -> Result<()> {
        self.tensors.iter_mut().try_for_each(|(name, parameter)| {
            let tensor = checkpoint.require(name)?;
            if let Some(state) = parameter.codes {
                let mut top = 0;
                return checkpoint.quantized_runs(tensor).try_for_each(|run| {
                    let units = run.units().ok_or_else(|| Error::Internal(format!("{name} is off its grid")))?;
                    let codes = loose_codes(&run, context.selection.pattern_of(name));
                    let rows = top..top + codes.len() as u64 / tensor.width();
                    top = rows.end;
                    state.start(context.engine, rows, &codes, &run.scales, &units)
                });
            }
            let typical =
                tensor.precision().map_or(0.0, |precision| values::typical_size(precision, &checkpoint.bytes(tensor)));
            optimizer.start(context.engine, parameter, typical * self.float_rate)
        })
    }

    pub fn step(&mut self, engine: &Engine, optimizer: &MaskedOptimizer, schedule: LrSchedule) -> Result<()> {
        self.parameters().try_for_each(|parameter| optimizer.step(engine, parameter, schedule))
    }

    /// Writes its weights as they now are, in the types that they have in `checkpoint`. Some are [deferred](StageContext::store_later).
    pub fn write(&self, context: &mut StageContext, transfer: Transfer, checkpoint: &Checkpoint) -> Result<()> {
        self.tensors.iter().try_for_each(|(name, TrainedTensor { weights, codes, .. })| match codes {
            Some(state) => context.store_quantized(transfer, checkpoint.require(name)?, state.current, *weights),
            None => context.store_later(transfer, checkpoint.require(name)?, *weights, *weights),
        })
    }
}

/// The codes that training starts from. In each group of a pattern, the last M - N zeros become NaN, and so stay 0.
fn loose_codes(rows: &Quantized, pattern: Option<Pattern>) -> Vec<f32> {
    let mut codes: Vec<f32> = rows.codes.par_iter().map(|&code| code.into()).collect();
    if let Some(pattern) = pattern {
        codes.par_chunks_mut(pattern.group() as usize).with_min_len(1 << 12).for_each(|group| {
            let zeros = group.iter_mut().rev().filter(|code| **code == 0.0);
            zeros.take((pattern.group() - pattern.kept()) as usize).for_each(|code| *code = f32::NAN);
        });
    }
    codes
}
