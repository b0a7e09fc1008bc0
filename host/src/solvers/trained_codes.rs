//! Adam for quantized weights: on their codes straight through the rounding, and on their scales.

use std::ops::Range;

use tb_kernels::ops::{CodeStep, Fill, ScaleStep};

use super::rounding::Codes;
use super::schedule::LrSchedule;
use crate::device::{Arena, Engine, View};
use crate::types::{DType, Grid, Matrix, Result};

/// The learning rates of training through the rounding, as multiples of the schedule's.
#[derive(Clone, Copy)]
pub struct RoundingRates {
    /// That of the codes, in codes.
    pub codes: f64,
    /// That of the scales, as a share of each.
    pub scales: f64,
    /// That of norms and biases, as a share of a typical value.
    pub floats: f64,
    /// The pull of each code towards its whole one at the first and at the last step, as a multiple of the codes'
    /// learning rate. Without it, any steady gradient would in time move a weight by a whole level, even if its best value
    /// were much nearer.
    pub pull: [f64; 2],
}

impl RoundingRates {
    fn pull_at(self, progress: f64) -> f64 {
        self.pull[0] + (self.pull[1] - self.pull[0]) * progress
    }
}

/// The optimizer state of one quantized tensor.
#[derive(Clone, Copy)]
pub struct TrainedCodes {
    /// The codes and scales as they now are.
    pub current: Codes,
    /// The scales before they are rounded to 8 bits.
    master_scales: Matrix,
    /// The unit of each super-block, if there are any. It is not trained.
    pub(super) units: Matrix,
    code_moments: [Matrix; 2],
    scale_moments: [Matrix; 2],
    rates: RoundingRates,
}

impl TrainedCodes {
    pub(super) fn new(arena: &mut Arena, grid: Grid, weights: Matrix, rates: RoundingRates) -> Self {
        let current = Codes::new(arena, grid, weights.rows, weights.cols);
        let [code_moments, scale_moments] =
            [current.codes, current.scales].map(|shape| [(); 2].map(|()| arena.like(shape, DType::Bf16)));
        let master_scales = arena.like(current.scales, DType::F32);
        let units = arena.optional(grid.super_blocks, DType::F32, weights.rows, weights.cols / Grid::SUPER_BLOCK);
        Self { current, master_scales, units, code_moments, scale_moments, rates }
    }

    pub(super) fn matrices(&self) -> impl Iterator<Item = Matrix> + use<> {
        let values = [self.current.codes, self.current.scales, self.master_scales];
        values.into_iter().chain(self.code_moments).chain(self.scale_moments)
    }

    /// Starts some rows from these codes, scales and units. A code that is NaN stands for a pruned weight, which stays 0.
    pub fn start(&self, engine: &Engine, rows: Range<u64>, codes: &[f32], scales: &[f32], units: &[f32]) -> Result<()> {
        let own = |all: Matrix| all.rows_in(rows.clone());
        if self.units.is_present() {
            engine.upload(own(self.units), units)?;
        }
        engine.upload(own(self.current.codes), codes)?;
        [self.current.scales, self.master_scales].into_iter().try_for_each(|all| engine.upload(own(all), scales))?;
        let mut moments = self.code_moments.into_iter().chain(self.scale_moments);
        moments.try_for_each(|all| engine.run(Fill { out: own(all), value: 0.0 }))
    }

    /// Takes one step, and writes the new weights. Adam's `bias_correction` multiplies the learning rate.
    pub(super) fn step(
        &self,
        engine: &Engine,
        [weights, gradient]: [Matrix; 2],
        schedule: LrSchedule,
        bias_correction: f64,
        betas: [f32; 2],
    ) -> Result<()> {
        let (Codes { grid, codes, scales }, master) = (self.current, self.master_scales);
        let relative_rate = schedule.learning_rate();
        let (levels, rate_of) = (grid.weights.levels(), |share: f64| (share * relative_rate * bias_correction) as f32);
        let ([momentum, variance], learning_rate) = (self.scale_moments, rate_of(self.rates.scales));
        engine.run(ScaleStep {
            gradient,
            codes,
            units: self.units,
            master,
            momentum,
            variance,
            scales,
            levels,
            learning_rate,
            betas,
        })?;
        let ([momentum, variance], learning_rate) = (self.code_moments, rate_of(self.rates.codes));
        let pull = (self.rates.pull_at(schedule.progress) * self.rates.codes * relative_rate) as f32;
        engine.run(CodeStep {
            gradient,
            scales,
            codes,
            momentum,
            variance,
            weights,
            levels,
            learning_rate,
            betas,
            pull,
        })
    }
}
