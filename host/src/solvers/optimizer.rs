//! Adam and SGD for weights that stay N:M sparse. With Adam the masks can be learned at first, and are then frozen.
//! Quantized weights stay on their grid.

use tb_kernels::ops::{MaskStep, OptimizerStep, RowDot};

use super::schedule::LrSchedule;
use super::selector::Selector;
use super::trained_codes::{RoundingRates, TrainedCodes};
use crate::device::{Arena, Engine, View};
use crate::types::{DType, Grid, Matrix, Optimizer, Pattern, Result};

/// The decay rates of the first and the second moment.
const BETAS: [f32; 2] = [0.9, 0.95];
/// The largest gradient of a weight, as a multiple of the RMS of its earlier ones. An outlying batch would otherwise
/// dominate the second moment for a hundred steps or more, which stalls the weight and decides its mask.
const CLIP: f64 = 4.0;
/// The steps that the second moment needs to become a measure for that.
const UNCLIPPED_STEPS: i32 = 5;
/// The share of the steps in which masks are learned. The rest let the weights settle.
const MASK_LEARNING_SHARE: f64 = 0.7;
/// The weight decay of dropped weights, as a multiple of the relative learning rate.
const DROPPED_DECAY: f64 = 0.3;
/// The size of SGD's first step beside Adam's. Its later ones are not bounded, so it must start lower.
const SGD_SHARE: f64 = 0.15;

/// One tensor that is trained, with its optimizer's state.
#[derive(Clone, Copy)]
pub struct TrainedTensor {
    /// Updated in place.
    pub weights: Matrix,
    /// Where a step reads their f32 gradient.
    pub gradient: Matrix,
    /// Optional: one row, with the kept weights of each group.
    pub mask: Matrix,
    /// The f32 master copy of the weights that are trained.
    master: Matrix,
    momentum: Matrix,
    /// The second moment, which is absent for SGD.
    variance: Matrix,
    /// The factor from the relative learning rate to this tensor's own.
    pub scale: f64,
    /// Steps since the optimizer state was reset, for bias correction.
    pub steps: i32,
    /// Whether its mask still moves.
    pub learns_mask: bool,
    /// The state of a quantized tensor, which has no other.
    pub codes: Option<TrainedCodes>,
}

impl TrainedTensor {
    /// The weights and the optimizer state. With the mask, `scale` and `steps`, they suffice to resume training.
    pub fn matrices(&self) -> impl Iterator<Item = Matrix> + use<> {
        let floats = [self.weights, self.master, self.momentum, self.variance].into_iter().filter(Matrix::is_present);
        floats.chain(self.codes.into_iter().flat_map(|codes| codes.matrices()))
    }

    /// All that the optimizer has on the device for it, which is all but its weights and their gradient.
    pub fn state(&self) -> impl Iterator<Item = Matrix> + use<> {
        let constants = [self.mask, self.codes.map_or(Matrix::ABSENT, |codes| codes.units)];
        self.matrices().skip(1).chain(constants.into_iter().filter(Matrix::is_present))
    }

    /// Plans Adam's state of a quantized tensor.
    pub fn quantized(arena: &mut Arena, weights: Matrix, gradient: Matrix, grid: Grid, rates: RoundingRates) -> Self {
        let ([mask, master, momentum, variance], codes) =
            ([Matrix::ABSENT; 4], Some(TrainedCodes::new(arena, grid, weights, rates)));
        Self { weights, gradient, mask, master, momentum, variance, scale: 0.0, steps: 0, learns_mask: false, codes }
    }
}

/// An optimizer, and the scratch memory that all its parameters share.
#[derive(Clone, Copy)]
pub struct MaskedOptimizer {
    optimizer: Optimizer,
    pattern: Pattern,
    selector: Selector,
    row_sums: Matrix,
    moves_masks: bool,
}

impl MaskedOptimizer {
    /// Plans for tensors of up to `rows` rows, and sparse ones of up to `count` weights. Masks move only with Adam,
    /// which then keeps state for the dropped weights too.
    pub fn new(
        arena: &mut Arena,
        optimizer: Optimizer,
        pattern: Pattern,
        rows: u64,
        count: u64,
        moves_masks: bool,
    ) -> Self {
        Self {
            optimizer,
            pattern,
            selector: Selector::new(arena, pattern, count),
            row_sums: arena.matrix(DType::F32, rows, 1),
            moves_masks: moves_masks && optimizer == Optimizer::Adam,
        }
    }

    /// Plans the state of one tensor. If it `is_sparse`, it stays so.
    pub fn parameter(&self, arena: &mut Arena, weights: Matrix, gradient: Matrix, is_sparse: bool) -> TrainedTensor {
        let (count, pattern) = (weights.rows * weights.cols, self.pattern.nm());
        let mask = arena.optional(is_sparse, pattern.mask_dtype(), 1, count / u64::from(pattern.m));
        let learns_mask = is_sparse && self.moves_masks;
        let slots = if is_sparse && !learns_mask { mask.cols * u64::from(pattern.n) } else { count };
        let variance = arena.optional(self.optimizer == Optimizer::Adam, DType::Bf16, 1, slots);
        let (master, momentum) = (arena.matrix(DType::F32, 1, slots), arena.matrix(DType::Bf16, 1, slots));
        TrainedTensor {
            weights,
            gradient,
            mask,
            master,
            momentum,
            variance,
            scale: 0.0,
            steps: 0,
            learns_mask,
            codes: None,
        }
    }

    /// Starts on the weights as they now are, whose mean magnitude is `typical`.
    pub fn start(&self, engine: &Engine, parameter: &mut TrainedTensor, typical: f64) -> Result<()> {
        parameter.scale = typical;
        if parameter.mask.is_present() {
            self.selector.with_mask(parameter.mask).choose_largest(engine, parameter.weights)?;
        }
        Ok(())
    }

    /// Ends the learning of a mask. The state then starts again, for the kept weights only.
    pub fn freeze_mask(&self, parameter: &mut TrainedTensor) {
        if parameter.learns_mask {
            let kept = parameter.mask.cols * u64::from(self.pattern.nm().n);
            let [master, momentum, variance] =
                [parameter.master, parameter.momentum, parameter.variance].map(|all| all.cols_in(0..kept));
            *parameter = TrainedTensor { master, momentum, variance, steps: 0, learns_mask: false, ..*parameter };
        }
    }

    /// Does the host's part of a step.
    pub fn count_step(&self, parameter: &mut TrainedTensor, schedule: LrSchedule) {
        if schedule.progress >= MASK_LEARNING_SHARE {
            self.freeze_mask(parameter);
        }
        parameter.steps = parameter.steps.saturating_add(1);
    }

    /// Takes one optimizer step with the gradient that the parameter now has.
    pub fn step(&self, engine: &Engine, parameter: &mut TrainedTensor, schedule: LrSchedule) -> Result<()> {
        self.count_step(parameter, schedule);
        let pattern = self.pattern.nm();
        let TrainedTensor { weights, gradient, mask, master, momentum, variance, steps, .. } = *parameter;
        let (is_first, [first, second]) = (steps == 1, BETAS.map(|decay| 1.0 - f64::from(decay).powi(steps)));
        if let Some(codes) = parameter.codes {
            return codes.step(engine, [weights, gradient], schedule, second.sqrt() / first, BETAS);
        }
        if is_first && self.optimizer == Optimizer::Sgd {
            parameter.scale *= self.sgd_scale(engine, gradient)?;
        }
        let bias_correction = if variance.is_present() { second.sqrt() / first } else { first.recip() };
        let (learning_rate, betas) = ((schedule.learning_rate() * parameter.scale * bias_correction) as f32, BETAS);
        let (gradient, weights) = (gradient.flat(), weights.flat());
        let clip = if steps > UNCLIPPED_STEPS { (CLIP / second.sqrt()) as f32 } else { 0.0 };
        if parameter.learns_mask {
            let fade = (1.0 - DROPPED_DECAY * schedule.learning_rate()) as f32;
            return engine.run(MaskStep {
                gradient,
                mask,
                weights,
                master,
                momentum,
                variance,
                pattern,
                learning_rate,
                betas,
                clip,
                fade,
                is_first,
            });
        }
        engine.run(OptimizerStep {
            gradient,
            mask,
            weights,
            master,
            momentum,
            variance,
            pattern,
            learning_rate,
            betas,
            clip,
            is_first,
        })
    }

    /// Adam normalizes its steps. SGD's learning rate is instead divided by the RMS of its first gradient.
    fn sgd_scale(&self, engine: &Engine, gradient: Matrix) -> Result<f64> {
        let out = self.row_sums.top(gradient.rows);
        engine.run(RowDot { a: gradient, b: gradient, out })?;
        let mean =
            engine.fetch::<f32>(out)?.into_iter().map(f64::from).sum::<f64>() / (gradient.rows * gradient.cols) as f64;
        Ok(if mean > 0.0 { SGD_SHARE / mean.sqrt() } else { 0.0 })
    }
}
