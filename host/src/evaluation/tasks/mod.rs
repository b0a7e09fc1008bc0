//! Multiple-choice and last-word tasks, scored as lm-evaluation-harness scores them.

mod batches;
mod score;

mod forms;

mod task;

mod scorer;

pub use score::{Metric, TaskScore};
pub use scorer::TaskScorer;
pub use task::{Likelihood, Tasks};
