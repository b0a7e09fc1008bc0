//! The stages of a job. Each plans its memory first, then takes a model through it a block at a time.

mod evaluate;
mod inspect;
mod journal;
mod layerwise;
mod magnitude;
mod selection;
mod verify;
mod windows;

pub use evaluate::{Evaluation, Evaluator};
pub use inspect::{Inspection, TensorSummary, inspect};
pub use journal::{Fallback, Journal, LayerReport};
pub use layerwise::Layerwise;
pub use magnitude::Magnitude;
pub use selection::{Selection, is_block_linear};
pub use verify::{Problem, Verification, require_finite, verify};
pub use windows::{Budget, Windows};

use crate::device::DeviceInfo;

/// Tokens in a batch of whole windows: enough to fill a GPU, or few enough to stay near a CPU's cache.
fn batch_tokens(device: &DeviceInfo, window: u64, tokens: u64) -> u64 {
    let wanted: u64 = if device.is_gpu { 16_384 } else { 4096 };
    ((wanted / window).max(1) * window).min(tokens)
}
