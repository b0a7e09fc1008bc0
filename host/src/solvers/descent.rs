//! Gradient descent on weights that stay sparse.

use tb_kernels::ops::{OptimizerStep, RowDot};

use super::Selector;
use crate::device::{Arena, Engine, View};
use crate::types::{DType, Matrix, Optimizer, Pattern, Result};

const DECAYS: [f32; 2] = [0.9, 0.95];
/// The share of the steps over which the rate rises.
const WARM_UP: f64 = 0.05;

/// One step's place in a descent.
#[derive(Clone, Copy)]
pub struct Stride {
    /// From 1.
    pub number: u32,
    /// The share of the descent that is done at the middle of this step.
    pub progress: f64,
    /// The largest step, as a share of a tensor's typical weight.
    pub peak_rate: f64,
}

impl Stride {
    /// Up linearly, then down to nothing.
    fn rate(self) -> f64 {
        self.peak_rate * (self.progress / WARM_UP).min(1.0 - self.progress).max(0.0)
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
    scale: f64,
}

/// An optimizer, and the room that all its parameters share.
#[derive(Clone, Copy)]
pub struct Descent {
    optimizer: Optimizer,
    pattern: Pattern,
    selector: Selector,
    row_sums: Matrix,
    pub k: [f64; 9],
}

impl Descent {
    /// Plans for tensors of up to so many rows, and sparse ones of up to so many weights.
    pub fn new(arena: &mut Arena, optimizer: Optimizer, pattern: Pattern, [rows, count]: [u64; 2]) -> Self {
        Self {
            k: [0.0; 9],
            optimizer,
            pattern,
            selector: Selector::new(arena, pattern, count),
            row_sums: arena.matrix(DType::F32, rows, 1),
        }
    }

    /// Plans the state of one tensor. If it `is_sparse`, its zeros stay, and have no state.
    pub fn parameter(&self, arena: &mut Arena, weights: Matrix, gradient: Matrix, is_sparse: bool) -> Parameter {
        let (count, pattern) = (weights.rows * weights.cols, self.pattern.nm());
        let mask = arena.optional(is_sparse, pattern.mask_dtype(), 1, count / u64::from(pattern.m));
        let kept = if is_sparse && self.k[0] == 0.0 { mask.cols * u64::from(pattern.n) } else { count };
        let variance = arena.optional(self.optimizer == Optimizer::Adam, DType::Bf16, 1, kept);
        let state = [arena.matrix(DType::F32, 1, kept), arena.matrix(DType::Bf16, 1, kept), variance];
        Parameter { weights, gradient, mask, state, scale: 0.0 }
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
    pub fn step(&self, engine: &Engine, parameter: &mut Parameter, stride: Stride) -> Result<()> {
        let Parameter { weights, gradient, mask, state: [master, momentum, variance], .. } = *parameter;
        let is_first = stride.number == 1;
        let [first, second] = DECAYS.map(|decay| 1.0 - f64::from(decay).powi(stride.number as i32));
        if is_first && self.optimizer == Optimizer::Sgd {
            // Adam's steps have a size of their own. SGD's get theirs from the first gradient.
            let out = self.row_sums.top(gradient.rows);
            engine.run(RowDot { a: gradient, b: gradient, out })?;
            let mean = engine.fetch::<f32>(out)?.into_iter().map(f64::from).sum::<f64>()
                / (gradient.rows * gradient.cols) as f64;
            parameter.scale *= if mean > 0.0 { crate::types::knob("SGD", 0.5) / mean.sqrt() } else { 0.0 };
        }
        let unbiased = if variance.is_present() { second.sqrt() / first } else { first.recip() };
        let (rate, pattern) = ((stride.rate() * parameter.scale * unbiased) as f32, self.pattern.nm());
        let (gradient, weights) = (gradient.flat(), weights.flat());
        let [on, pull, shrink, leak, sticky, by_variance, end, ramp, _] = self.k;
        if on > 0.0 && mask.is_present() {
            let left = (1.0 - stride.progress / end).max(0.0);
            let grow = (stride.progress / end).min(1.0).powf(ramp);
            let (pull, shrink) =
                ((pull * stride.rate() * grow) as f32, (shrink * stride.rate() * parameter.scale * grow) as f32);
            let leak = if left > 0.0 { (leak * left).min(1.0) as f32 } else { 0.0 };
            return engine.run(tb_kernels::ops::Moving {
                gradient,
                mask,
                weights,
                master,
                momentum,
                variance,
                rate,
                decays: DECAYS,
                is_first,
                pull,
                shrink,
                leak,
                sticky: sticky as f32,
                by_variance: by_variance > 0.0,
                reselect: left > 0.0 && stride.number > 5,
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
            rate,
            decays: DECAYS,
            is_first,
        })
    }
}
