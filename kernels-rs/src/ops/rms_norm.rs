use crate::Kernel;
use crate::intrinsics::{WARP, fma, sqrt};
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};
use crate::reduce::{ROWS_IN_BLOCK, fold, for_own_chunks, own_row};

/// `out = (x * scale) * gain`, where `scale = 1 / sqrt(sum / width + epsilon)` and `sum` is the row's `fma(x, x, sum)`
/// in the order of [`SLOTS`](crate::SLOTS).
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RmsNorm {
    /// tokens x width, f32.
    pub input: Matrix,
    /// 1 x width, f32.
    pub gain: Matrix,
    /// Output: tokens x width, bf16.
    pub out: Matrix,
    /// Keeps an all-zero row finite.
    pub epsilon: f32,
}

entry!(rms_norm: RmsNorm, threads = ROWS_IN_BLOCK * WARP, resident = 8, shared = 0,
    blocks = |this| this.out.rows.div_ceil(ROWS_IN_BLOCK.into()));

impl Kernel for RmsNorm {
    #[inline(always)]
    unsafe fn run(&self) {
        let (input, row) = (self.input.known(DType::F32), own_row());
        if row >= input.rows {
            return;
        }
        let mut sums = [0.0; CHUNK];
        for_own_chunks(input.cols, |col| {
            let x = input.load(row, col);
            sums = chunk_of(|i| fma(x[i], x[i], sums[i]));
        });
        let scale = 1.0 / sqrt(fold(sums, |a, b| a + b) / input.cols as f32 + self.epsilon);
        for_own_chunks(input.cols, |col| {
            let (x, gain) = (input.load(row, col), self.gain.known(DType::F32).load(0, col));
            self.out.known(DType::Bf16).store(row, col, chunk_of(|i| x[i] * scale * gain[i]));
        });
    }
}
