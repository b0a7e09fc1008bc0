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

entry!(cholesky_tile: CholeskyTile, threads = SIDE, resident = 1, shared = 2 * SIDE * PITCH * 4,
    blocks = |this| this.matrix.rows.min(1));

impl Kernel for CholeskyTile {
    /// Thread `t` computes row `t` of `L`, then column `t` of `X`.
    #[inline(always)]
    unsafe fn run(&self) {
        let (matrix, side, own) = (self.matrix.known(DType::F32), self.matrix.rows as u32, thread_index());
        let factor = SharedFloats(shared_base());
        // Holds A at first: the threads that read a pivot's input must not race the one that stores its root.
        let inverse = factor.skip(SIDE * PITCH);
        for row in own..side {
            inverse.set(row * PITCH + own, matrix.get(row.into(), own.into()));
        }
        let mut failed_at = 0;
        for col in 0..side {
            sync_block();
            if (col..side).contains(&own) {
                let (mut pivot, mut sum) = (inverse.get(col * PITCH + col), inverse.get(own * PITCH + col));
                for k in 0..col {
                    let shared_term = factor.get(col * PITCH + k);
                    pivot = fma(-shared_term, shared_term, pivot);
                    sum = fma(-factor.get(own * PITCH + k), shared_term, sum);
                }
                if failed_at == 0 && !(pivot > 0.0 && pivot.is_finite()) {
                    failed_at = self.first_column + col + 1;
                }
                factor.set(own * PITCH + col, if own == col { sqrt(pivot) } else { sum / sqrt(pivot) });
            }
        }
        sync_block();
        // The last row's thread has seen every pivot.
        let failure = self.failure.known(DType::U32);
        if own + 1 == side && failure.bits(0, 0) == 0 {
            failure.set_bits(0, 0, failed_at);
        }
        for row in 0..if own < side { side } else { 0 } {
            let mut value = 0.0;
            if row >= own {
                let mut sum = if row == own { 1.0 } else { 0.0 };
                for k in own..row {
                    sum = fma(-factor.get(row * PITCH + k), inverse.get(k * PITCH + own), sum);
                }
                value = sum / factor.get(row * PITCH + row);
                inverse.set(row * PITCH + own, value);
                matrix.set(row.into(), own.into(), factor.get(row * PITCH + own));
            }
            self.inverse.known(DType::F32).set(row.into(), own.into(), value);
        }
    }
}
