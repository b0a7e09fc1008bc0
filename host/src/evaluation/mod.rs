//! Questions about a model that leave it as it is: its perplexity, its sparsity, its size and what it writes.

mod completions;
mod inspect;
mod perplexity;
mod verify;

pub use completions::Completions;
pub use inspect::{Inspection, TensorSummary, inspect, pattern_in};
pub use perplexity::{Evaluation, Evaluator};
pub use verify::{Problem, Verification, require_finite, verify};
