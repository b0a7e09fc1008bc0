//! The stages of a job. Each plans its memory first, and later turns one checkpoint into the next.

mod residual_stream;
mod selection;

mod context;

mod parameter_group;
mod stage;

mod distil;
mod export;
mod prune;
mod tune;

pub use context::{ResumePoints, StageContext};
pub use distil::Distil;
pub use export::{Storage, check_output_name, note_losses};
pub use prune::Prune;
pub use selection::Selection;
pub use stage::{Stage, StageInfo, StageInputs, StagePlan, TextNeed};
pub use tune::Tune;
