//! From a layer's weights and the Gram matrix of its inputs to N:M sparse weights. Nothing here knows of models.
//!
//! The solvers work in coordinates where the Gram matrix has a unit diagonal. There a few huge input channels cannot
//! swamp the others, in f32 factors or in bf16 products.

mod admm;
mod gram;
mod layer;
mod select;
mod sparsegpt;

pub use gram::add_to_gram;
pub use layer::{LayerSolver, Retry, Solution};
pub use select::Selector;
