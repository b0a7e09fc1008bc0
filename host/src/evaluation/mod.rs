//! Questions about a model that leave it as it is: its perplexity, its accuracy, its sparsity, its size and what it writes.

mod completions;
mod inspect;
mod perplexity;
mod score;
mod tasks;
mod verdict;
mod verify;

pub use completions::{Answers, Questions};
pub use inspect::{Inspection, TensorSummary, inspect, pattern_in};
pub use perplexity::Evaluator;
pub use score::{Evaluation, accuracies, broken_share};
pub use tasks::{Likelihood, Metric, TaskScore, TaskScorer, Tasks};
pub use verdict::{Evidence, Gate, Grade, Making, Verdict, has_collapsed};
pub use verify::{Problem, Verification, require_finite, verify};
