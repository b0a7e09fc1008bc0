//! The learning rates of training through the rounding, as multiples of a stage's own.
//!
//! Noise spreads a code about its whole one by `sqrt(rate / (2 pull))` levels. Where only the rounding is to be made up
//! for, a sixth of a level is best: with less hardly a weight moves, and with more they move at random.

use super::parameter_group::peak_lr_for;
use crate::solvers::RoundingRates;
use crate::types::WeightType;

/// For block tuning. The errors of rounding are small, so all but the codes take far smaller steps than after pruning.
pub fn of_tuning(hidden_size: u64) -> RoundingRates {
    at_any_width(hidden_size, [0.5, 0.03, 0.01], 0.6)
}

/// For distillation of a model that has only been rounded.
pub fn of_distillation(hidden_size: u64) -> RoundingRates {
    at_any_width(hidden_size, [2.2, 0.12, 0.04], 0.3)
}

/// A stage's learning rate falls with the model's width. That suits pruned weights, but is undone for these.
fn at_any_width(hidden_size: u64, rates: [f64; 3], pull: f64) -> RoundingRates {
    let [codes, scales, floats] = rates.map(|rate| rate / peak_lr_for(hidden_size, 1.0));
    RoundingRates { codes, scales, floats, pull: [pull; 2] }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wide_model_makes_up_for_rounding_at_the_rates_of_a_narrow_one() {
        for of_stage in [of_tuning, of_distillation] {
            let peaks = |width| {
                let RoundingRates { codes, scales, floats, .. } = of_stage(width);
                [codes, scales, floats].map(|rate| peak_lr_for(width, rate) as f32)
            };
            assert_eq!([2048, 4096].map(peaks), [peaks(576); 2]);
        }
    }
}
