//! The stages of a job. Each plans its memory first, and later turns one checkpoint into the next.

mod hessians;
mod residual_stream;
mod rounding_rates;
mod selection;

mod context;

mod parameter_group;
mod projection;
mod stage;

mod layerwise;

mod distil;
mod export;
mod prune;
mod quantize;
mod rounding_loss;
mod start;
mod tune;

pub use context::{ResumePoints, StageContext};
pub use distil::Distil;
pub use export::{Storage, format_of_output, note_losses};
pub use prune::Prune;
pub use quantize::Quantize;
pub use rounding_loss::RoundingLoss;
pub use selection::Selection;
pub use stage::{Stage, StageInfo, StageInputs, StagePlan, TextNeed};
pub use start::Start;
pub use tune::Tune;
