//! From a layer's weights and their statistics to sparse weights. Nothing here knows of models.
//!
//! The layer solvers work in coordinates where the Gram matrix has a unit diagonal. There a few huge input channels
//! cannot swamp the others, in f32 factors or in bf16 products.

mod admm;
pub mod coring;
mod cut;
mod gram;
mod layer;
mod optimizer;
mod order;
pub mod plain;
mod scored;
mod select;
mod sparsegpt;

pub use cut::Cut;
pub use gram::add_to_gram;
pub use layer::{LayerSolver, Solution};
pub use optimizer::{LrSchedule, MaskedOptimizer, Parameter};
pub use order::ChannelSorter;
pub use scored::{Curvature, PruneTarget, ScoreSolver};
pub use select::Selector;
