//! The stages of a job. Each plans its memory first, and later turns one checkpoint into the next.

mod bench;
mod bookmark;
mod distil;
mod ehap;
mod evaluate;
mod export;
mod guard;
mod inspect;
mod journal;
mod layerwise;
mod own_text;
mod selection;
mod sensitivity;
mod snapshot;
mod stream;
mod tensorwise;
mod trainee;
mod tune;
mod verify;
mod windows;

pub use bench::Bench;
pub use bookmark::Bookmark;
pub use distil::Distiller;
pub use ehap::GradientPruner;
pub use evaluate::{Evaluation, Evaluator};
pub use export::Storage;
pub use guard::{Guard, StageReport};
pub use inspect::{Inspection, TensorSummary, inspect, pattern_in};
pub use journal::{Completion, Curve, Fallback, Findings, Journal, LayerReport};
pub use layerwise::Layerwise;
pub use own_text::{Author, Scribe};
pub use selection::{Selection, is_block_linear};
pub use tensorwise::Tensorwise;
pub use tune::Tuner;
pub use verify::{Problem, Verification, require_finite, verify};
pub use windows::{Budget, Span, Windows};
