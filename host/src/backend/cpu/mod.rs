//! The CPU: threads over outputs, and the widest vector instructions that it has.
//!
//! Work is split so that no sum crosses threads, so the result does not depend on their number. The tiers that compute
//! in f32 all add in the same order too.

mod amx;
mod attention;
mod attention_backward;
mod dot;
mod elements;
mod linear;
mod logits;
mod masks;
mod matmul;
mod packed;
mod quantized;
mod rough;
mod shared;
mod solvers;
mod sparse;
mod tier;
mod tile;
mod vector;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use packed::PackedB;
use tb_kernels::ops::{Epilogue, Gemm};
pub use tier::Tier;

use super::Processor;
use super::reference::Reference;
use crate::device::{Op, gemm};
use crate::types::{CpuTier, DType, Error, Matrix, Result};

/// The CPU back end. Called from inside rayon's pool, it allocates only when a product's operand is the largest
/// yet.
pub struct Cpu {
    tier: Tier,
    packed: Mutex<PackedB>,
    quantized: Mutex<[quantized::Quantized; 2]>,
    /// The input of a product of few tokens.
    spread: Mutex<Vec<f32>>,
}

impl Cpu {
    /// A back end that uses one tier's instructions.
    pub fn new(tier: Tier) -> Self {
        rayon::broadcast(|_| tile::with_scratch(|_| ()));
        Self { tier, packed: Mutex::default(), quantized: Mutex::default(), spread: Mutex::default() }
    }

    /// The same, once the tier has multiplied small integers as integer arithmetic does.
    pub fn checked(tier: Tier) -> Result<Self> {
        let (cpu, [rows, cols, depth]) = (Self::new(tier), [37, 70, 201]);
        let (value, bits) = (|seed: usize| (seed * seed % 15) as i32 - 7, |value: i32| tile::narrow(value as f32));
        let (a, mut b) = ((0..rows * depth).map(|at| bits(value(at))).collect::<Vec<_>>(), PackedB::new(depth, cols));
        let plain: Vec<_> = (0..depth * cols).map(|at| bits(value(at + at / 7))).collect();
        for (at, &bits) in plain.iter().enumerate() {
            let index = b.index(at / cols, at % cols);
            b.values_mut()[index] = bits;
        }
        let mut rough_sums = vec![0.0f32; rows * cols];
        let [left, right] =
            [(&a, depth), (&plain, cols)].map(|(all, cols)| matrix(all.as_ptr(), all.len() / cols, cols, DType::Bf16));
        let op = gemm(matrix(rough_sums.as_mut_ptr(), rows, cols, DType::F32), Epilogue::Assign, left, right);
        // SAFETY: each matrix is one of those vectors.
        unsafe { cpu.execute(&Gemm { allow_int16: true, ..op }.into()) }?;
        let exact = |at: usize| {
            (0..depth)
                .map(|k| (at / cols * depth + k, k * cols + at % cols))
                .map(|(i, j)| value(i) * value(j + j / 7))
                .sum::<i32>() as f32
        };
        match [cpu.multiply(&a, &b)?, rough_sums]
            .into_iter()
            .all(|sums| sums.into_iter().eq((0..rows * cols).map(exact)))
        {
            true => Ok(cpu),
            false => {
                Err(Error::Device(format!("this CPU's {tier} instructions give wrong sums; try --device cpu:scalar")))
            }
        }
    }

    /// The product of whole rows of bf16 bits with a packed matrix.
    pub fn multiply(&self, a: &[u16], b: &PackedB) -> Result<Vec<f32>> {
        let (depth, cols) = b.shape();
        let rows = a.len() / depth.max(1);
        let mut sums = vec![0.0; rows * cols];
        let (left, out) =
            (matrix(a.as_ptr(), rows, depth, DType::Bf16), matrix(sums.as_mut_ptr(), rows, cols, DType::F32));
        // SAFETY: both matrices lie in their slices, and a bf16 product reads its right operand from `b` alone.
        unsafe { matmul::run(self.tier, &gemm(out, Epilogue::Assign, left, Matrix::ABSENT), b) }.map(|()| sums)
    }
}

fn matrix<T>(start: *const T, rows: usize, cols: usize, dtype: DType) -> Matrix {
    let (rows, cols) = (rows as u64, cols as u64);
    Matrix { address: start.expose_provenance() as u64, rows, cols, stride: cols, dtype }
}

/// Scratch memory is as good after a panic.
fn lock<T>(scratch: &Mutex<T>) -> MutexGuard<'_, T> {
    scratch.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Processor for Cpu {
    fn name(&self) -> String {
        format!("{}, {} threads", self.tier, rayon::current_num_threads())
    }

    fn arithmetic(&self) -> &str {
        match self.tier.name() {
            CpuTier::Amx => "amx",
            CpuTier::Avx512Bf16 => "avx512-bf16",
            _ => super::host::PLAIN,
        }
    }

    unsafe fn execute(&self, op: &Op) -> Result<()> {
        let tier = self.tier;
        // SAFETY: each function has the contract of this one.
        unsafe {
            match op {
                Op::FisherDiagonal(op) => shared::items(tier, op),
                Op::FisherAccumulate(op) => shared::items(tier, op),
                Op::EhapImportance(op) => shared::items(tier, op),
                Op::NmMask24(op) => masks::two_of_four(tier, op),
                Op::NmMaskGeneric(op) => shared::items(tier, op),
                Op::ApplyMask(op) => shared::items(tier, op),
                Op::Convert(op) => elements::convert(tier, op),
                Op::Split(op) => shared::items(tier, op),
                Op::Fill(op) => shared::items(tier, op),
                Op::ScaleColumns(op) => shared::items(tier, op),
                Op::RowDot(op) => shared::rows(tier, op),
                // AMX runs only where it was asked for, so it gets these too.
                Op::Gemm(op) if op.allow_int16 && tier.name() != CpuTier::Amx => {
                    rough::run(tier, op, &mut lock(&self.quantized))
                }
                Op::Gemm(op) => {
                    let mut packed = lock(&self.packed);
                    if op.b.dtype == DType::Bf16 {
                        packed.pack(&op.b, op.b_mn_major);
                    }
                    matmul::run(tier, op, &packed)?;
                }
                Op::Linear(op) if op.out.rows <= linear::FEW_TOKENS => {
                    linear::of_few_tokens(tier, op, &mut lock(&self.spread))
                }
                Op::Linear(op) if op.indices.is_present() => sparse::run(tier, op),
                Op::Linear(op) => self.execute(&op.as_gemm().into())?,
                Op::Compress(op) => shared::items(tier, op),
                Op::AddBias(op) => shared::items(tier, op),
                Op::GatherRows(op) => shared::items(tier, op),
                Op::SoftCap(op) => shared::items(tier, op),
                Op::KvCacheStore(op) => shared::items(tier, op),
                Op::Im2col(op) => shared::items(tier, op),
                Op::Col2im(op) => shared::items(tier, op),
                Op::Norm(op) => elements::norm(tier, op),
                Op::Rope(op) => shared::items(tier, op),
                Op::Attention(op) => attention::run(tier, op),
                Op::Activate(op) => elements::activate(tier, op),
                Op::CrossEntropy(op) => logits::cross_entropy(tier, op),
                Op::Threshold(op) => shared::items(tier, op),
                Op::ColumnDot(op) => shared::items(tier, op),
                Op::Sample(op) => shared::rows(tier, op),
                Op::EmbedBackward(op) => shared::items(tier, op),
                Op::NormBackward(op) => shared::rows(tier, op),
                Op::ActivateBackward(op) => shared::items(tier, op),
                Op::KlDivergence(op) => logits::divergence(tier, op),
                Op::BlockError(op) => shared::rows(tier, op),
                Op::MaskStep(op) => shared::items(tier, op),
                Op::Overlap(op) => solvers::overlap(tier, op),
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
