//! The text that a job calibrates and scores on: windows of tokens from files, or sampled from the model itself.

mod windows;

mod own_text;
mod stream;

pub use own_text::{OwnText, TextSampler};
pub use stream::TextStream;
pub use windows::{Split, TextBudget, TextSize, Windows};
