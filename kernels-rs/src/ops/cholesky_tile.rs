use crate::Kernel;
use crate::intrinsics::{SharedFloats, fma, shared_base, sqrt, sync_block, thread_index};
use crate::matrix::{DType, Matrix};

/// Factors one small positive definite matrix as `L Lᵀ`, and inverts `L`.
///
/// With sums taken by `fma` over rising `k`, `s = A[i][j] - Σ L[i][k] L[j][k]` gives `L[j][j] = sqrt(s)` and
/// `L[i][j] = s / L[j][j]`; then `X[i][j] = (δ - Σ L[i][k] X[k][j]) / L[i][i]`, with `k` from `j`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CholeskyTile {
    /// n x n, f32, n ≤ [`Self::MAX_SIDE`]. Its lower triangle is read, and replaced by `L`.
    pub matrix: Matrix,
    /// Output: n x n, f32. `X`, with zeros above the diagonal.
    pub inverse: Matrix,
    /// 1 x 1, u32. If it is 0, the first pivot that is not positive and finite sets it to `first_column + j + 1`.
    pub failure: Matrix,
    /// Where this tile lies in the matrix being factored.
    pub first_column: u32,
}

impl CholeskyTile {
    /// The largest tile.
    pub const MAX_SIDE: u32 = 64;
}

const SIDE: u32 = CholeskyTile::MAX_SIDE;
// 65, not 64: a column then touches every bank once.
const PITCH: u32 = SIDE + 1;

/// Threads for each row.
const THREADS_PER_ROW: u32 = 4;
const STEPS: usize = (SIDE / THREADS_PER_ROW) as usize;
const _: () = assert!(SIDE.is_multiple_of(THREADS_PER_ROW), "a row's threads share its columns evenly");
const _: () = assert!(PITCH >= SIDE && PITCH % 2 == 1, "an odd pitch spreads a column over all banks");

entry!(cholesky_tile: CholeskyTile, threads = THREADS_PER_ROW * SIDE, resident = 1, shared = (SIDE + 1) * PITCH * 4,
    blocks = |this| this.matrix.rows.min(1));

impl Kernel for CholeskyTile {
    /// Step `k` finishes column `k` of `L` and row `k` of `X`, and gives every later sum its `k`-th term. One triangle
    /// holds all sums: element (i, j) is that of `L` until step `j`, and that of `X` from then on.
    #[inline(always)]
    unsafe fn run(&self) {
        let (matrix, inverse, side) =
            (self.matrix.known(DType::F32), self.inverse.known(DType::F32), self.matrix.rows as u32);
        let (own, first_col) = (thread_index() % SIDE, thread_index() / SIDE);
        let col = |step: usize| first_col + THREADS_PER_ROW * step as u32;
        // Row `k` of `X` up to the diagonal, and then column `k` of `L`.
        let (sums, finished) = (SharedFloats(shared_base()), SharedFloats(shared_base()).skip(SIDE * PITCH));
        for row in (0..STEPS).map(col).filter(|&row| (own..side).contains(&row)) {
            sums.set(row * PITCH + own, matrix.get(row.into(), own.into()));
        }
        let mut failed_at = 0;
        for k in 0..side {
            sync_block();
            if thread_index() < side {
                let (pivot, sum) = (sums.get(k * PITCH + k), sums.get(own.max(k) * PITCH + own.min(k)));
                if failed_at == 0 && !(pivot > 0.0 && pivot.is_finite()) {
                    failed_at = self.first_column + k + 1;
                }
                let value = if own == k { 1.0 } else { sum } / sqrt(pivot);
                finished.set(own, value);
                inverse.set(k.into(), own.into(), if own <= k { value } else { 0.0 });
                if own >= k {
                    matrix.set(own.into(), k.into(), if own == k { sqrt(pivot) } else { value });
                }
            }
            sync_block();
            if (k + 1..side).contains(&own) {
                // All loads come first, so that none waits for a store. What lands above the diagonal is never used.
                let (factor, mut new) = (finished.get(own), [0.0; STEPS]);
                for step in 0..STEPS {
                    let old = sums.get(own * PITCH + col(step));
                    new[step] = fma(-factor, finished.get(col(step)), if col(step) == k { 0.0 } else { old });
                }
                for step in 0..STEPS {
                    sums.set(own * PITCH + col(step), new[step]);
                }
            }
        }
        let failure = self.failure.known(DType::U32);
        if thread_index() == 0 && failure.bits(0, 0) == 0 {
            failure.set_bits(0, 0, failed_at);
        }
    }
}
