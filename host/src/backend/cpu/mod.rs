//! The CPU: threads over outputs, and the widest vector instructions that it has.
//!
//! Work is split so that no sum crosses threads, and every tier adds in the same order. So the result depends on
//! neither the number of threads nor the instruction set.

mod attention;
mod items;
mod matmul;
mod rows;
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
                Op::FisherDiagonal(op) => items::run(tier, op),
                Op::FisherAccumulate(op) => items::run(tier, op),
                Op::EhapImportance(op) => items::run(tier, op),
                Op::NmMask24(op) => items::run(tier, op),
                Op::NmMaskGeneric(op) => items::run(tier, op),
                Op::ApplyMask(op) => items::run(tier, op),
                Op::Convert(op) => items::run(tier, op),
                Op::Fill(op) => items::run(tier, op),
                Op::ScaleColumns(op) => items::run(tier, op),
                Op::RowDot(op) => rows::row_dot(tier, op),
                Op::MatMul(op) => matmul::run(tier, op),
                Op::Embed(op) => items::run(tier, op),
                Op::RmsNorm(op) => rows::rms_norm(tier, op),
                Op::Rope(op) => items::run(tier, op),
                Op::Attention(op) => attention::run(tier, op),
                Op::SwiGlu(op) => items::run(tier, op),
                Op::CrossEntropy(op) => rows::cross_entropy(tier, op),
                Op::Correlation(op) => items::run(tier, op),
                // Too little work to repay a faster version.
                Op::CholeskyTile(_) => Reference.execute(op)?,
                Op::SparseGptSweep(op) => solvers::sparsegpt_sweep(tier, op),
                Op::AdmmProject(op) => solvers::admm_project(tier, op),
            }
        }
        Ok(())
    }
}
