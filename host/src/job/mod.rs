//! A job: from what was asked for to a list of stages, and from that list to a verified result.
//!
//! Planning, resuming, the guard and the report are written once here, and know no stage by name. Only the recipe does.

// Each module imports only from those above it.
mod settings;

mod command;
mod guard;
mod knapsack;
mod machine;
mod output;
mod resume;
mod team;
mod validate;

mod inputs;
mod mock;

mod grids;
mod sizing;
mod teacher;

mod recipe;

mod estimate;
mod text;
mod text_growth;

mod own_text;
mod runner;

mod layout;

mod appraisal;

mod plan;

pub use inputs::Inputs;
pub use machine::Machine;
pub use mock::MockJob;
pub use plan::PlannedJob;
pub use recipe::Recipe;
pub use settings::Job;

#[cfg(test)]
mod tests;
