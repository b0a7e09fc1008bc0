//! The kernels, one file an operation.
//!
//! "Any float" is f32, f16 or bf16. Arithmetic is f32, each operation rounded on its own unless written `fma`.

mod admm_project;
mod apply_mask;
mod attention;
mod cholesky_tile;
mod convert;
mod correlation;
mod cross_entropy;
mod ehap_importance;
mod embed;
mod fill;
mod fisher_accumulate;
mod fisher_diagonal;
mod matmul;
mod matmul_f32;
mod matmul_mma;
mod matmul_wgmma;
mod nm_mask_2_4;
mod nm_mask_generic;
mod rms_norm;
mod rope;
mod row_dot;
mod scale_columns;
mod sparsegpt_sweep;
mod swiglu;

pub use admm_project::AdmmProject;
pub use apply_mask::ApplyMask;
pub use attention::{Attention, FlashAttention};
pub use cholesky_tile::CholeskyTile;
pub use convert::Convert;
pub use correlation::Correlation;
pub use cross_entropy::CrossEntropy;
pub use ehap_importance::EhapImportance;
pub use embed::Embed;
pub use fill::Fill;
pub use fisher_accumulate::FisherAccumulate;
pub use fisher_diagonal::FisherDiagonal;
pub use matmul::{MatMul, Update};
pub use matmul_f32::MatMulF32;
pub use matmul_mma::MatMulMma;
pub use matmul_wgmma::{MatMulWgmma, TensorMap, WgmmaPlan};
pub use nm_mask_2_4::NmMask24;
pub use nm_mask_generic::NmMaskGeneric;
pub use rms_norm::RmsNorm;
pub use rope::Rope;
pub use row_dot::RowDot;
pub use scale_columns::ScaleColumns;
pub use sparsegpt_sweep::SparseGptSweep;
pub use swiglu::SwiGlu;
