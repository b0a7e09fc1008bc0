//! The batch size and the learning rate of block tuning, by the amount of calibration text.

use crate::calibration::{TextSize, Windows};
use crate::model::Spec;
use crate::stages::parameter_group::peak_lr_for;

pub const WINDOWS_IN_STEP: u64 = 2;
/// The peak learning rate with enough text, as a share of a tensor's typical weight.
const PEAK_LR: f64 = 0.07;
/// From this many tokens on, the full learning rate was best at a hidden size of 576.
const ENOUGH_TOKENS: u64 = 65_536;
/// A narrower model needs fewer: one token for so many weights of a square layer.
const WEIGHTS_PER_TOKEN: u64 = 5;
/// The steps that enough text gives in an epoch, with windows of the usual length.
const STEPS_IN_ENOUGH: u64 = 16;

#[derive(Debug, PartialEq)]
pub struct StepSize {
    /// The tokens of one step, which are whole windows.
    pub tokens: u64,
    pub peak_lr: f64,
}

impl StepSize {
    /// The full learning rate overfits a small text, so it falls with the square root of the text's size. Short windows
    /// are joined into steps as large as those that the rate was chosen for.
    pub fn new(spec: &Spec, text: TextSize) -> Self {
        let is_shortened = text.seq_len < Windows::usual_length(spec);
        Self::of_width(spec.hidden_size, is_shortened, peak_lr_for(spec.hidden_size, PEAK_LR), text)
    }

    fn of_width(hidden_size: u64, is_shortened: bool, full_lr: f64, TextSize { tokens, seq_len }: TextSize) -> Self {
        let enough = ENOUGH_TOKENS.min((hidden_size * hidden_size).div_ceil(WEIGHTS_PER_TOKEN));
        let joined = if tokens < enough || is_shortened { enough / STEPS_IN_ENOUGH / seq_len } else { 0 };
        Self {
            tokens: (WINDOWS_IN_STEP.max(joined) * seq_len).min(tokens),
            peak_lr: full_lr * (tokens as f64 / enough as f64).sqrt().min(1.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_little_text_or_short_windows_change_the_steps() {
        for (hidden_size, is_shortened, windows, seq_len, tokens, peak_lr) in [
            (4096, false, 128, 2048, 4096, 1.0),
            (768, false, 128, 1024, 2048, 1.0),
            (64, true, 16, 64, 128, 1.0),
            (576, false, 8, 2048, 4096, 0.5),
            (576, true, 64, 256, 4096, 0.5),
            (576, true, 128, 1024, 4096, 1.0),
            (576, true, 4, 256, 1024, 0.125),
        ] {
            let found =
                StepSize::of_width(hidden_size, is_shortened, 1.0, TextSize { tokens: windows * seq_len, seq_len });
            assert_eq!(found, StepSize { tokens, peak_lr }, "{windows} x {seq_len} at {hidden_size}");
        }
    }
}
