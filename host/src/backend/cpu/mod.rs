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
use tb_kernels::ops::{Epilogue, Gemm, Linear};
pub use tier::Tier;

use super::host::{F32_FMA, Processor};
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

    /// Packs the operands of a GEMM as its type needs, and computes it.
    ///
    /// # Safety
    ///
    /// The operation meets its contract, its matrices are allocated in host memory, and no output overlaps another.
    unsafe fn gemm(&self, op: &Gemm) -> Result<()> {
        // SAFETY: the caller guarantees the contract, which allows int16 only for bf16 operands.
        unsafe {
            if op.allow_int16 && self.uses_int16_gemm() {
                rough::run(self.tier, op, &mut lock(&self.quantized));
                return Ok(());
            }
            let mut packed = lock(&self.packed);
            if op.b.dtype == DType::Bf16 {
                packed.pack(&op.b, op.b_mn_major);
            }
            matmul::run(self.tier, op, &packed)
        }
    }

    /// Picks a linear layer's kernel by the number of tokens, and by whether its weights are packed 2:4.
    ///
    /// # Safety
    ///
    /// The operation meets its contract, its matrices are allocated in host memory, and no output overlaps another.
    unsafe fn linear(&self, op: &Linear) -> Result<()> {
        // SAFETY: the caller guarantees the contract, and each kernel gets a weight format that it reads.
        unsafe {
            if op.out.rows <= linear::FEW_TOKENS {
                linear::of_few_tokens(self.tier, op, &mut lock(&self.spread));
            } else if op.indices.is_present() {
                sparse::run(self.tier, op);
            } else {
                self.gemm(&op.as_gemm())?;
            }
        }
        Ok(())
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
            _ => F32_FMA,
        }
    }

    fn uses_int16_gemm(&self) -> bool {
        // AMX runs only where the user named it, so it gets every bf16 GEMM.
        self.tier.name() != CpuTier::Amx
    }

    unsafe fn execute(&self, op: &Op) -> Result<()> {
        // SAFETY: `dispatch` has this method's contract.
        unsafe { dispatch(self, op) }
    }
}

/// Defines `dispatch` from the table of operations. The match is exhaustive, so a cooperative kernel needs an arm here.
/// An arm for any other kernel replaces the default loop over it.
macro_rules! define_dispatch {
    (per_item { $($item:ident $_i:tt;)* } per_row { $($row:ident $_r:tt;)* } cooperative $_c:tt) => {
        /// Computes an operation on all threads.
        ///
        /// # Safety
        ///
        /// The operation meets its contract, its matrices are allocated in host memory, and no output overlaps another.
        unsafe fn dispatch(cpu: &Cpu, op: &Op) -> Result<()> {
            let tier = cpu.tier;
            // SAFETY: each function that is called has this one's contract.
            unsafe {
                match op {
                    Op::Activate(op) => elements::activate(tier, op),
                    Op::AdmmProject(op) => solvers::admm_project(tier, op),
                    Op::Attention(op) => attention::run(tier, op),
                    Op::AttentionBackward(op) => attention_backward::run(tier, op),
                    Op::AttentionDecode(op) => attention::decode(tier, op),
                    Op::BlockObs(op) => solvers::block_obs(tier, op),
                    // One tile is too little work to repay a faster version.
                    Op::CholeskyTile(_) => op.run_reference(),
                    Op::Convert(op) => elements::convert(tier, op),
                    Op::CrossEntropy(op) => logits::cross_entropy(tier, op),
                    Op::Gemm(op) => cpu.gemm(op)?,
                    Op::KlDivergence(op) => logits::divergence(tier, op),
                    Op::Linear(op) => cpu.linear(op)?,
                    Op::NmMask24(op) => masks::two_of_four(tier, op),
                    Op::Norm(op) => elements::norm(tier, op),
                    Op::Overlap(op) => solvers::overlap(tier, op),
                    Op::SparseGptSweep(op) => solvers::sparsegpt_sweep(tier, op),
                    $(#[allow(unreachable_patterns)] Op::$item(op) => shared::items(tier, op),)*
                    $(#[allow(unreachable_patterns)] Op::$row(op) => shared::rows(tier, op),)*
                }
            }
            Ok(())
        }
    };
}

tb_kernels::with_operations!(define_dispatch);
