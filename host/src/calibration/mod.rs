//! The text that a job calibrates and scores on: windows of tokens from files, or sampled from the model itself.

mod windows;

mod own_text;
mod own_text_plan;
mod packing;
mod stream;

pub use own_text::TextSampler;
pub use own_text_plan::OwnTextPlan;
pub use packing::Round;
pub use stream::{TextFiles, TextStream};
pub use windows::{Split, TextBudget, TextSize, Windows};
