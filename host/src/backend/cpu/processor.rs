//! The CPU back end's scratch memory, its self-check, and which function computes which operation.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tb_kernels::Levels;
use tb_kernels::ops::{
    AnyLinear, DeltaBackwardScan, DeltaBackwardSums, DeltaScan, Epilogue, Gemm, GroupedLinear, Linear,
};

use super::convert::narrow;
use super::pack_bf16::{Line, PackedB};
use super::pack_int16::PackedInt16;
use super::tier::Tier;
use super::{
    attention, attention_backward, attention_decode, elementwise, gemm, gemm_int16, gemv, generic, losses, masks,
    sample, solvers, spmm, tile,
};
use crate::backend::host::{F32_FMA, Processor};
use crate::device::{self, Op, layers_of_runs};
use crate::types::{CpuTier, DType, Error, Matrix, Result};

/// The CPU back end. Called from inside rayon's pool, it allocates only when a GEMM's operand is the largest yet.
pub struct Cpu {
    tier: Tier,
    /// The B operand of a bf16 GEMM.
    packed_bf16: Mutex<PackedB>,
    /// Both operands of an int16 GEMM.
    packed_int16: Mutex<[PackedInt16; 2]>,
    /// The tokens of a GEMV, arranged for the format of its weights.
    gemv_input: Mutex<Vec<Line>>,
}

impl Cpu {
    /// A back end that uses one tier's instructions.
    pub fn new(tier: Tier) -> Self {
        rayon::broadcast(|_| tile::with_scratch(|_| ()));
        Self { tier, packed_bf16: Mutex::default(), packed_int16: Mutex::default(), gemv_input: Mutex::default() }
    }

    /// A back end whose bf16 and int16 GEMMs have first been checked against integer arithmetic, on small integers.
    pub fn checked(tier: Tier) -> Result<Self> {
        let (cpu, [rows, cols, depth]) = (Self::new(tier), [37, 70, 201]);
        let (value, bits) = (|seed: usize| (seed * seed % 15) as i32 - 7, |value: i32| narrow(value as f32));
        let (a, mut b) = ((0..rows * depth).map(|at| bits(value(at))).collect::<Vec<_>>(), PackedB::new(depth, cols));
        let row_major: Vec<_> = (0..depth * cols).map(|at| bits(value(at + at / 7))).collect();
        for (at, &bits) in row_major.iter().enumerate() {
            let index = b.index(at / cols, at % cols);
            b.values_mut()[index] = bits;
        }
        let mut int16_sums = vec![0.0f32; rows * cols];
        let [left, right] = [(&a, depth), (&row_major, cols)]
            .map(|(all, cols)| matrix(all.as_ptr(), all.len() / cols, cols, DType::Bf16));
        let op = device::gemm(matrix(int16_sums.as_mut_ptr(), rows, cols, DType::F32), Epilogue::Assign, left, right);
        // SAFETY: each matrix covers one of the local vectors exactly, and their shapes agree.
        unsafe { cpu.execute(&Gemm { allow_int16: true, ..op }.into()) }?;
        let exact = |at: usize| {
            (0..depth)
                .map(|k| (at / cols * depth + k, k * cols + at % cols))
                .map(|(i, j)| value(i) * value(j + j / 7))
                .sum::<i32>() as f32
        };
        match [cpu.multiply(&a, &b)?, int16_sums]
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
        // SAFETY: both matrices lie in their slices, and a bf16 GEMM reads B from `b` alone.
        unsafe { gemm::run(self.tier, &device::gemm(out, Epilogue::Assign, left, Matrix::ABSENT), b) }.map(|()| sums)
    }

    /// Packs the operands of a GEMM as its type needs, and computes it.
    ///
    /// # Safety
    ///
    /// The operation meets its contract, its matrices are allocated in host memory, and no output overlaps another.
    unsafe fn gemm(&self, op: &Gemm) -> Result<()> {
        // SAFETY: the caller guarantees the contract, which allows int16 only for bf16 operands.
        unsafe {
            if self.uses_int16(&Op::Gemm(*op)) {
                let [a, b] = &mut *lock(&self.packed_int16);
                gemm_int16::run(self.tier, op, a, b);
                return Ok(());
            }
            let mut packed = lock(&self.packed_bf16);
            if op.b.dtype == DType::Bf16 {
                packed.pack(&op.b, op.b_mn_major);
            }
            gemm::run(self.tier, op, &packed)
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
            if op.out.rows <= gemv::max_tokens(self.tier, op) {
                gemv::linear(self.tier, op, &mut lock(&self.gemv_input));
            } else if op.indices.is_present() {
                spmm::run(self.tier, op);
            } else {
                self.gemm(&op.as_gemm())?;
            }
        }
        Ok(())
    }

    /// Computes one run after another, each on all threads.
    ///
    /// # Safety
    ///
    /// The operation meets its contract, its matrices are allocated in host memory, and no output overlaps another.
    unsafe fn grouped_linear(&self, op: &GroupedLinear) -> Result<()> {
        // SAFETY: the caller guarantees the runs, and each row has two words.
        let runs = (0..op.runs.rows).map(|row| [0, 1].map(|col| unsafe { op.runs.bits(row, col) }));
        // SAFETY: each run's operation meets its own contract, on parts of this one's matrices.
        layers_of_runs(*op, runs).try_for_each(|layer| unsafe { self.execute(&operation_of_run(op, layer)) })
    }
}

/// What a grouped GEMM does for one of its runs.
fn operation_of_run(op: &GroupedLinear, layer: AnyLinear) -> Op {
    let takes_linear = op.indices.is_present() || op.small_batch && op.input.cols.is_multiple_of(Linear::STEP);
    match layer.quantized() {
        Some(quantized) => quantized.into(),
        None if takes_linear => layer.linear.into(),
        None => Gemm { allow_int16: op.allow_int16, ..layer.linear.as_gemm() }.into(),
    }
}

/// Describes host memory as a contiguous matrix.
fn matrix<T>(start: *const T, rows: usize, cols: usize, dtype: DType) -> Matrix {
    let (rows, cols) = (rows as u64, cols as u64);
    Matrix { address: start.expose_provenance() as u64, rows, cols, stride: cols, dtype }
}

/// Locks scratch memory. It holds no invariant, so poisoning is ignored.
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

    fn uses_int16(&self, op: &Op) -> bool {
        match op {
            // AMX runs only where the user named it, so it gets every bf16 GEMM.
            Op::Gemm(op) => op.allow_int16 && self.tier.name() != CpuTier::Amx,
            Op::QuantizedLinear(op) => op.levels != Levels::Fp8 && !op.indices.is_present(),
            Op::GroupedLinear(op) => self.uses_int16(&operation_of_run(op, op.stacked())),
            _ => false,
        }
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
                    Op::Activate(op) => elementwise::activate(tier, op),
                    Op::Attention(op) => attention::run(tier, op),
                    Op::AttentionBackward(op) => attention_backward::run(tier, op),
                    Op::AttentionDecode(op) => attention_decode::run(tier, op),
                    Op::BlockObs(op) => solvers::block_obs(tier, op),
                    // One tile is too little work to repay a faster version.
                    Op::CholeskyTile(_) => op.run_reference(),
                    Op::Convert(op) => elementwise::convert(tier, op),
                    Op::CrossEntropy(op) => losses::cross_entropy(tier, op),
                    Op::DeltaRule(op) => generic::per_item(tier, &DeltaScan::<1>(*op)),
                    Op::DeltaRuleBackward(op) => {
                        generic::per_item(tier, &DeltaBackwardScan::<0, 1>(*op));
                        generic::per_item(tier, &DeltaBackwardScan::<1, 1>(*op));
                        generic::per_item(tier, &DeltaBackwardSums(*op));
                    }
                    Op::Gemm(op) => cpu.gemm(op)?,
                    Op::GptqSweep(op) => solvers::gptq_sweep(tier, op),
                    Op::GroupedLinear(op) => cpu.grouped_linear(op)?,
                    Op::KlDivergence(op) => losses::kl_divergence(tier, op),
                    Op::Linear(op) => cpu.linear(op)?,
                    Op::NmMask24(op) => masks::two_of_four(tier, op),
                    Op::Norm(op) => elementwise::norm(tier, op),
                    Op::Overlap(op) => solvers::overlap(tier, op),
                    // A model keeps the zeros of quantized weights on a CPU, whose integer dot products gain nothing from 2:4.
                    Op::QuantizedLinear(layer) if layer.indices.is_present() => op.run_reference(),
                    Op::QuantizedLinear(op) => gemv::quantized_linear(tier, op, &mut lock(&cpu.gemv_input)),
                    // Only a GPU's fp8 products need it.
                    Op::RoundToFp8(_) => op.run_reference(),
                    Op::Sample(op) => sample::run(tier, op),
                    // One sort of a few numbers for each token.
                    Op::SortSlots(_) => op.run_reference(),
                    Op::SparseGptSweep(op) => solvers::sparsegpt_sweep(tier, op),
                    $(#[allow(unreachable_patterns)] Op::$item(op) => generic::per_item(tier, op),)*
                    $(#[allow(unreachable_patterns)] Op::$row(op) => generic::per_row(tier, op),)*
                }
            }
            Ok(())
        }
    };
}

tb_kernels::with_operations!(define_dispatch);
