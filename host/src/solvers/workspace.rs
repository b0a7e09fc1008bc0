//! The device memory that the layer solvers share, and the scaling that they all work in.

use tb_kernels::ops::ScaleColumns;

use super::gram::InputNorms;
use super::selector::Selector;
use crate::device::{Arena, DeviceInfo, Engine, View};
use crate::linalg::Cholesky;
use crate::types::{DType, Matrix, Pattern, Result};

/// The matrices of one solve. A method reads [`Self::dense`], and leaves the sparse weights in [`Self::result`].
#[derive(Clone, Copy)]
pub struct Workspace {
    /// The weights before pruning, f32.
    pub dense: Matrix,
    pub pattern: Pattern,
    pub norms: InputNorms,
    pub cholesky: Cholesky,
    /// On a GPU, [`Self::cholesky`] with its large GEMMs on tensor cores. It overwrites the fields below while it runs.
    pub fast_cholesky: Cholesky,
    pub selector: Selector,
    /// The scaled weights while they are being solved for: the shape of `dense`, f32.
    pub state: Matrix,
    /// Scratch memory during a solve, and the sparse weights after it: the shape of `dense`, f32.
    pub result: Matrix,
    /// The A operand of bf16 GEMMs: the shape of `dense`, bf16.
    pub a_operand: Matrix,
}

impl Workspace {
    /// Plans for weights of `rows` x `width`, where the pattern divides `width`.
    pub fn new(arena: &mut Arena, device: &DeviceInfo, pattern: Pattern, rows: u64, width: u64) -> Self {
        let (dense, cholesky) = (arena.matrix(DType::F32, rows, width), Cholesky::new(arena, width));
        Self {
            dense,
            pattern,
            norms: InputNorms::new(arena, width),
            cholesky,
            fast_cholesky: if device.is_gpu { arena.phase(|arena| cholesky.on_tensor_cores(arena)) } else { cholesky },
            selector: Selector::new(arena, pattern, rows * width),
            state: arena.like(dense, DType::F32),
            result: arena.like(dense, DType::F32),
            a_operand: arena.like(dense, DType::Bf16),
        }
    }

    /// The B operand of bf16 GEMMs, width x width. It reuses the memory of the inverse Cholesky factor.
    pub fn b_operand(&self) -> Matrix {
        self.cholesky.inverse_factor.reused(DType::Bf16, self.dense.cols, self.dense.cols)
    }

    /// Writes `dense - minus` to `out`, with each column multiplied by the norm of its input. `minus` may be absent.
    pub fn scale_weights(&self, engine: &Engine, minus: Matrix, out: Matrix) -> Result<()> {
        engine.run(ScaleColumns { source: self.dense, minus, scales: self.norms.scales, out })
    }

    /// Writes [`Self::state`] to [`Self::result`], with each column divided by the norm of its input.
    pub fn unscale_state(&self, engine: &Engine) -> Result<()> {
        let scales = self.norms.inverse_scales;
        engine.run(ScaleColumns { source: self.state, minus: Matrix::ABSENT, scales, out: self.result })
    }
}
