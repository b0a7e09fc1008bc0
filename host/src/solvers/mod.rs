//! From a layer's weights and their statistics to sparse or quantized weights. Nothing here knows of models.
//!
//! The layer solvers scale each input channel so that the Hessian has a unit diagonal (Jacobi preconditioning). Then a
//! few outlier channels cannot swamp the others, in f32 factors or in bf16 GEMMs.

mod admm;
pub mod coring;
mod damping;
mod ehap_device;
pub mod ehap_host;
mod gptq;
mod gram;
mod layer;
mod optimizer;
mod permutation;
pub mod ranking;
mod rounding;
mod schedule;
mod selector;
mod sparsegpt;
mod target;
mod top_k;
mod trained_codes;
mod wanda;
mod workspace;

pub use ehap_device::{Curvature, EhapSolver};
pub use gptq::GptqSolver;
pub use gram::add_to_gram;
pub use layer::{LayerSolver, Solution};
pub use optimizer::{MaskedOptimizer, TrainedTensor};
pub use permutation::ChannelPermuter;
pub use rounding::{Codes, ScaleRule};
pub use schedule::LrSchedule;
pub use selector::Selector;
pub use target::PruneTarget;
pub use top_k::TopK;
pub use trained_codes::{RoundingRates, TrainedCodes};
