//! The learning rates of training through the rounding, as multiples of a stage's own.
//!
//! Noise spreads a code about its whole one by `sqrt(rate / (2 pull))` levels. Where only the rounding is to be made up
//! for, a sixth of a level is best: with less hardly a weight moves, and with more they move at random.

use super::parameter_group::peak_lr_for;
use crate::model::Spec;
use crate::solvers::RoundingRates;
use crate::types::WeightType;

/// For block tuning. The errors of rounding are small, so all but the codes take far smaller steps than after pruning.
pub fn of_tuning(spec: &Spec) -> RoundingRates {
    // The learning rate falls with the model's width, but the best spread does not.
    RoundingRates { codes: 0.5 / peak_lr_for(spec, 1.0), scales: 0.03, floats: 0.01, pull: [0.6; 2] }
}

/// For distillation of a model that has only been rounded.
pub const OF_DISTILLATION: RoundingRates = RoundingRates { codes: 2.2, scales: 0.12, floats: 0.04, pull: [0.3; 2] };

/// For distillation after pruning. Its weights have far to go, so they move as floats would, and the pull grows from 0.
pub fn after_pruning(weights: WeightType) -> RoundingRates {
    // A typical weight, in the steps between the levels near it.
    let codes = match weights {
        WeightType::Int3 => 1.5,
        WeightType::Int4 | WeightType::Iq4 => 3.0,
        WeightType::Fp8 => 12.0,
        WeightType::Int8 => 48.0,
    };
    RoundingRates { codes, scales: 0.3, floats: 1.0, pull: [0.0, 0.9 / codes] }
}
