use crate::Kernel;
use crate::intrinsics::*;
use crate::matrix::{DType, Matrix};
use crate::reduce::{ROWS_IN_BLOCK, own_row};
use crate::select::{MAX_GROUP, Nm, outranks, score_key};

/// SparseGPT's sweep over one panel of columns, for all rows at once.
///
/// At the start of each group, keep the N largest `(w / U[j][j])²`, ranked as in
/// [`NmMaskGeneric`](super::NmMaskGeneric). Then for each dropped column `j`, rising: `e = w[j] / U[j][j]`, `w[j] = 0`,
/// and `w[k] = fma(-e, U[j][k], w[k])` for all `k > j`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SparseGptSweep {
    /// Updated: rows x width, f32. M divides the width, which is at most [`Self::MAX_WIDTH`].
    pub weights: Matrix,
    /// width x width, f32: the panel's part of `U`, the upper Cholesky factor of the inverse Hessian.
    pub factor: Matrix,
    /// Output: rows x width, f32. `e`, and 0 for the kept columns.
    pub errors: Matrix,
    /// Output: rows x width/M, of the pattern's mask type.
    pub mask: Matrix,
    /// N and M.
    pub pattern: Nm,
}

impl SparseGptSweep {
    /// The widest panel.
    pub const MAX_WIDTH: u32 = 128;
}

const WIDTH: u32 = SparseGptSweep::MAX_WIDTH;
const _: () = assert!(WIDTH == 4 * WARP, "each lane updates four columns");
const _: () = assert!(MAX_GROUP <= WARP, "each member of a group has a lane");

entry!(sparsegpt_sweep: SparseGptSweep, threads = ROWS_IN_BLOCK * WARP, resident = 8,
    shared = ROWS_IN_BLOCK * WIDTH * 4, blocks = |this| this.weights.rows.div_ceil(ROWS_IN_BLOCK.into()));

impl Kernel for SparseGptSweep {
    /// A warp keeps its row in shared memory; lane `l` updates the columns `l`, `l + 32` and so on.
    #[inline(always)]
    unsafe fn run(&self) {
        let [weights, factor, errors] = [self.weights, self.factor, self.errors].map(|matrix| matrix.known(DType::F32));
        let (row, width, Nm { n, m }) = (own_row(), weights.cols as u32, self.pattern);
        if row >= weights.rows {
            return;
        }
        let values = SharedFloats(shared_base()).skip(warp() * WIDTH);
        let own_columns = [0, 1, 2, 3].map(|step| lane() + step * WARP);
        for col in own_columns {
            if col < width {
                values.set(col, weights.get(row, col.into()));
            }
        }
        let error_of = |col: u32| values.get(col) / factor.get(col.into(), col.into());
        let mut own_errors = [0.0; 4];
        for group in 0..width / m.max(1) {
            sync_warp();
            let error = if lane() < m { error_of(group * m + lane()) } else { 0.0 };
            let key = score_key(error * error);
            let mut rank = 0;
            for member in 0..m {
                rank += u32::from(outranks(shuffle(key, member), member, key, lane()));
            }
            let mask = ballot(lane() < m && rank < n);
            if lane() == 0 {
                self.mask.set_bits(row, group.into(), mask);
            }
            let mut dropped = !mask & (u32::MAX >> (32 - m));
            while dropped != 0 {
                let removed = group * m + dropped.trailing_zeros();
                dropped &= dropped - 1;
                let error = error_of(removed);
                sync_warp();
                for step in 0..4 {
                    let col = own_columns[step];
                    if col == removed {
                        values.set(col, 0.0);
                        own_errors[step] = error;
                    } else if col > removed && col < width {
                        values.set(col, fma(-error, factor.get(removed.into(), col.into()), values.get(col)));
                    }
                }
                sync_warp();
            }
        }
        for step in 0..4 {
            let col = own_columns[step];
            if col < width {
                weights.set(row, col.into(), values.get(col));
                errors.set(row, col.into(), own_errors[step]);
            }
        }
    }
}
