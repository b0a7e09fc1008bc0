//! Gradient descent on weights that stay sparse, while their masks move at first and then stand still.

use tb_kernels::ops::{MaskStep, OptimizerStep, RowDot};

use super::Selector;
use crate::device::{Arena, Engine, View};
use crate::types::{DType, Matrix, Optimizer, Pattern, Result};

const BETAS: [f32; 2] = [0.9, 0.95];
/// The share of the steps over which the rate rises.
const WARM_UP: f64 = 0.05;
/// The share of the steps in which masks move. The rest let the weights settle.
const SEARCH: f64 = 0.7;
/// What a dropped weight loses in a step, as a share of the relative rate.
const FADE: f64 = 0.3;
/// The size of SGD's first step beside Adam's. Its later ones are not bounded, so it must start lower.
const SGD_SHARE: f64 = 0.15;

/// One step's place in a descent.
#[derive(Clone, Copy)]
pub struct LrSchedule {
    /// The share of the descent that is done at the middle of this step.
    pub progress: f64,
    /// The largest step, as a share of a tensor's typical weight.
    pub peak_lr: f64,
}

impl LrSchedule {
    /// Up linearly, then down to nothing.
    fn learning_rate(self) -> f64 {
        self.peak_lr * (self.progress / WARM_UP).min(1.0 - self.progress).max(0.0)
    }
}

/// One tensor that is trained, with its optimizer's state.
#[derive(Clone, Copy)]
pub struct Parameter {
    /// Updated in place.
    pub weights: Matrix,
    gradient: Matrix,
    mask: Matrix,
    state: [Matrix; 3],
    /// Turns a relative rate into this tensor's.
    pub scale: f64,
    /// Steps since the state was started.
    pub steps: i32,
    is_searching: bool,
}

impl Parameter {
    /// With its scale and its steps, all that a descent whose masks stand needs to go on.
    pub fn matrices(&self) -> impl Iterator<Item = Matrix> + use<> {
        [self.weights].into_iter().chain(self.state).filter(Matrix::is_present)
    }
}

/// An optimizer, and the room that all its parameters share.
#[derive(Clone, Copy)]
pub struct MaskedOptimizer {
    optimizer: Optimizer,
    pattern: Pattern,
    selector: Selector,
    row_sums: Matrix,
    moves_masks: bool,
}

impl MaskedOptimizer {
    /// Plans for tensors of up to so many rows, and sparse ones of up to so many weights. To move masks takes Adam,
    /// and state for the dropped weights too.
    pub fn new(
        arena: &mut Arena,
        optimizer: Optimizer,
        pattern: Pattern,
        [rows, count]: [u64; 2],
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
    pub fn parameter(&self, arena: &mut Arena, weights: Matrix, gradient: Matrix, is_sparse: bool) -> Parameter {
        let (count, pattern) = (weights.rows * weights.cols, self.pattern.nm());
        let mask = arena.optional(is_sparse, pattern.mask_dtype(), 1, count / u64::from(pattern.m));
        let is_searching = is_sparse && self.moves_masks;
        let slots = if is_sparse && !is_searching { mask.cols * u64::from(pattern.n) } else { count };
        let variance = arena.optional(self.optimizer == Optimizer::Adam, DType::Bf16, 1, slots);
        let state = [arena.matrix(DType::F32, 1, slots), arena.matrix(DType::Bf16, 1, slots), variance];
        Parameter { weights, gradient, mask, state, scale: 0.0, steps: 0, is_searching }
    }

    /// Starts on the weights as they now are, whose mean magnitude is `typical`.
    pub fn start(&self, engine: &Engine, parameter: &mut Parameter, typical: f64) -> Result<()> {
        parameter.scale = typical;
        if parameter.mask.is_present() {
            self.selector.with_mask(parameter.mask).choose_largest(engine, parameter.weights)?;
        }
        Ok(())
    }

    /// Moves a parameter against the gradient that is now in its place.
    pub fn step(&self, engine: &Engine, parameter: &mut Parameter, schedule: LrSchedule) -> Result<()> {
        let pattern = self.pattern.nm();
        if parameter.is_searching && schedule.progress >= SEARCH {
            let state = parameter.state.map(|all| all.cols_in(0..parameter.mask.cols * u64::from(pattern.n)));
            *parameter = Parameter { state, steps: 0, is_searching: false, ..*parameter };
        }
        parameter.steps = parameter.steps.saturating_add(1);
        let Parameter { weights, gradient, mask, state: [master, momentum, variance], steps, .. } = *parameter;
        let (is_first, [first, second]) = (steps == 1, BETAS.map(|decay| 1.0 - f64::from(decay).powi(steps)));
        if is_first && self.optimizer == Optimizer::Sgd {
            parameter.scale *= self.sgd_scale(engine, gradient)?;
        }
        let unbiased = if variance.is_present() { second.sqrt() / first } else { first.recip() };
        let (learning_rate, betas) = ((schedule.learning_rate() * parameter.scale * unbiased) as f32, BETAS);
        let (gradient, weights) = (gradient.flat(), weights.flat());
        if parameter.is_searching {
            let fade = (1.0 - FADE * schedule.learning_rate()) as f32;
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
            is_first,
        })
    }

    /// Adam's steps have a size of their own. SGD's get theirs from the first gradient.
    fn sgd_scale(&self, engine: &Engine, gradient: Matrix) -> Result<f64> {
        let out = self.row_sums.top(gradient.rows);
        engine.run(RowDot { a: gradient, b: gradient, out })?;
        let mean =
            engine.fetch::<f32>(out)?.into_iter().map(f64::from).sum::<f64>() / (gradient.rows * gradient.cols) as f64;
        Ok(if mean > 0.0 { SGD_SHARE / mean.sqrt() } else { 0.0 })
    }
}
