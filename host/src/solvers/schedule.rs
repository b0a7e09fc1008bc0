//! The learning-rate schedule of tuning and distillation.

/// The share of the steps over which the learning rate warms up.
const WARMUP_SHARE: f64 = 0.05;

/// The learning-rate schedule, at one step.
#[derive(Clone, Copy)]
pub struct LrSchedule {
    /// The share of the training that is done at the middle of this step.
    pub progress: f64,
    /// The peak learning rate, as a share of a tensor's typical weight.
    pub peak_lr: f64,
}

impl LrSchedule {
    /// The relative learning rate: a linear warm-up, and then a linear decay to zero.
    pub(super) fn learning_rate(self) -> f64 {
        self.peak_lr * (self.progress / WARMUP_SHARE).min(1.0 - self.progress).max(0.0)
    }
}
