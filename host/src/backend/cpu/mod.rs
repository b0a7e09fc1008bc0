//! The CPU: threads over outputs, and the widest vector instructions that it has.
//!
//! Work is split so that no sum crosses threads, and every tier adds in the same order. So the result depends on
//! neither the number of threads nor the instruction set.

mod attention;
mod attention_backward;
mod matmul;
mod shared;
mod solvers;
mod tier;
mod tile;

pub use tier::Tier;

use super::Processor;
use super::reference::Reference;
use crate::device::Op;
use crate::types::Result;

/// The CPU back end. Called from inside rayon's pool, it allocates nothing.
pub struct Cpu {
    tier: Tier,
}

impl Cpu {
    /// A back end that uses one tier's instructions.
    pub fn new(tier: Tier) -> Self {
        rayon::broadcast(|_| tile::with_scratch(|_| ()));
        Self { tier }
    }
}

impl Processor for Cpu {
    fn name(&self) -> String {
        format!("{}, {} threads", self.tier, rayon::current_num_threads())
    }

    unsafe fn execute(&self, op: &Op) -> Result<()> {
        let tier = self.tier;
        // SAFETY: each function has the contract of this one.
        unsafe {
            match op {
                Op::FisherDiagonal(op) => shared::items(tier, op),
                Op::FisherAccumulate(op) => shared::items(tier, op),
                Op::EhapImportance(op) => shared::items(tier, op),
                Op::NmMask24(op) => shared::items(tier, op),
                Op::NmMaskGeneric(op) => shared::items(tier, op),
                Op::ApplyMask(op) => shared::items(tier, op),
                Op::Convert(op) => shared::items(tier, op),
                Op::Fill(op) => shared::items(tier, op),
                Op::ScaleColumns(op) => shared::items(tier, op),
                Op::RowDot(op) => shared::rows(tier, op),
                Op::MatMul(op) => matmul::run(tier, op),
                Op::Embed(op) => shared::items(tier, op),
                Op::RmsNorm(op) => shared::rows(tier, op),
                Op::Rope(op) => shared::items(tier, op),
                Op::Attention(op) => attention::run(tier, op),
                Op::SwiGlu(op) => shared::items(tier, op),
                Op::CrossEntropy(op) => shared::rows(tier, op),
                Op::Threshold(op) => shared::items(tier, op),
                Op::ColumnDot(op) => shared::items(tier, op),
                Op::Sample(op) => shared::rows(tier, op),
                Op::EmbedBackward(op) => shared::items(tier, op),
                Op::RmsNormBackward(op) => shared::rows(tier, op),
                Op::SwiGluBackward(op) => shared::items(tier, op),
                Op::Divergence(op) => shared::rows(tier, op),
                Op::BlockError(op) => shared::rows(tier, op),
                Op::MaskStep(op) => shared::items(tier, op),
                Op::Overlap(op) => shared::items(tier, op),
                Op::GatherColumns(op) => shared::items(tier, op),
                Op::OptimizerStep(op) => shared::items(tier, op),
                Op::BlockObs(op) => solvers::block_obs(tier, op),
                Op::AttentionDecode(op) => attention::decode(tier, op),
                Op::AttentionBackward(op) => attention_backward::run(tier, op),
                Op::Correlation(op) => shared::items(tier, op),
                // Too little work to repay a faster version.
                Op::CholeskyTile(_) => Reference.execute(op)?,
                Op::SparseGptSweep(op) => solvers::sparsegpt_sweep(tier, op),
                Op::AdmmProject(op) => solvers::admm_project(tier, op),
            }
        }
        Ok(())
    }
}
