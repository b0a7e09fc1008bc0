//! Plain scalar code that defines the arithmetic. It is written from the kernels' documentation and shares nothing
//! with them but the elementary functions and the sampler's noise, so that one mistake cannot pass twice.

mod attention;
mod convolution;
mod elements;
mod masks;
mod matrices;
mod solvers;
mod surgeon;
mod training;
mod transformer;

pub(super) use surgeon::prune_one_block;
pub(crate) use surgeon::{Picks, operate};

use super::Processor;
use crate::device::Op;
use crate::types::Result;

/// The device that every other is compared with.
pub struct Reference;

impl Processor for Reference {
    fn name(&self) -> String {
        "reference".into()
    }

    unsafe fn execute(&self, op: &Op) -> Result<()> {
        match *op {
            Op::FisherDiagonal(op) => masks::fisher_diagonal(op),
            Op::FisherAccumulate(op) => masks::fisher_accumulate(op),
            Op::EhapImportance(op) => masks::ehap_importance(op),
            Op::NmMask24(op) => masks::nm_mask_2_4(op),
            Op::NmMaskGeneric(op) => masks::nm_mask_generic(op),
            Op::ApplyMask(op) => masks::apply_mask(op),
            Op::Convert(op) => matrices::convert(op),
            Op::Split(op) => matrices::split(op),
            Op::Fill(op) => matrices::fill(op),
            Op::ScaleColumns(op) => matrices::scale_columns(op),
            Op::RowDot(op) => matrices::row_dot(op),
            Op::Gemm(op) => matrices::matmul(op),
            Op::Linear(op) => matrices::linear(op),
            Op::Compress(op) => masks::compress(op),
            Op::AddBias(op) => transformer::add_bias(op),
            Op::GatherRows(op) => transformer::mix(op),
            Op::SoftCap(op) => transformer::soft_cap(op),
            Op::KvCacheStore(op) => transformer::kv_cache_store(op),
            Op::Im2col(op) => convolution::im2col(op),
            Op::Col2im(op) => convolution::col2im(op),

            Op::Norm(op) => transformer::norm(op),
            Op::Rope(op) => transformer::rope(op),
            Op::Attention(op) => attention::forward(op),
            Op::AttentionDecode(op) => attention::decode(op),
            Op::AttentionBackward(op) => attention::backward(op),
            Op::Sample(op) => transformer::sample(op),
            Op::Threshold(op) => masks::threshold(op),
            // SAFETY: the same contract.
            Op::BlockObs(op) => (0..op.count()).for_each(|block| unsafe { prune_one_block(&op, block) }),
            Op::ColumnDot(op) => matrices::column_dot(op),
            Op::EmbedBackward(op) => training::embed_backward(op),
            Op::NormBackward(op) => training::norm_backward(op),
            Op::ActivateBackward(op) => training::activate_backward(op),
            Op::KlDivergence(op) => training::divergence(op),
            Op::BlockError(op) => training::block_error(op),
            Op::MaskStep(op) => training::mask_step(op),
            Op::Overlap(op) => masks::overlap(op),
            Op::GatherColumns(op) => matrices::gather_columns(op),
            Op::OptimizerStep(op) => training::optimizer_step(op),
            Op::Activate(op) => transformer::activate(op),
            Op::CrossEntropy(op) => transformer::cross_entropy(op),
            Op::Correlation(op) => solvers::correlation(op),
            Op::CholeskyTile(op) => solvers::cholesky_tile(op),
            Op::SparseGptSweep(op) => solvers::sparsegpt_sweep(op),
            Op::AdmmProject(op) => solvers::admm_project(op),
        }
        Ok(())
    }
}
