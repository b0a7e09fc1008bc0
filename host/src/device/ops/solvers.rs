//! The steps of Cholesky, SparseGPT and ADMM.

use tb_kernels::ops::*;

use super::checks::{FLOAT, absent_or, all, is, masks_whole_groups, shape};
use super::elements::{Elements, by_score, highest};
use super::operation::Operation;
use crate::types::DType::{Bf16, F32, U32};

impl Operation for Correlation {
    fn is_valid(&self) -> bool {
        let side = self.out.rows;
        is(self.lower, &[F32], (side, side))
            && absent_or(self.scales, &[F32], (1, side))
            && is(self.out, FLOAT, (side, side))
    }

    unsafe fn reference(self) {
        let Self { lower, scales, out, diagonal } = self;
        for i in 0..out.rows {
            for j in 0..=i {
                let value = match scales.is_present() {
                    false => lower.value(i, j),
                    true if i == j => diagonal,
                    true => lower.value(i, j) * scales.value(0, i) * scales.value(0, j),
                };
                out.put(i, j, value);
                out.put(j, i, value);
            }
        }
    }
}

impl Operation for CholeskyTile {
    fn is_valid(&self) -> bool {
        let side = self.matrix.rows.min(CholeskyTile::MAX_SIDE.into());
        all(&[self.matrix, self.inverse], &[F32], (side, side)) && is(self.failure, &[U32], (1, 1))
    }

    unsafe fn reference(self) {
        let Self { matrix, inverse, failure, first_column } = self;
        for i in 0..matrix.rows {
            for j in 0..=i {
                let rest =
                    (0..j).fold(matrix.value(i, j), |sum, k| (-matrix.value(i, k)).mul_add(matrix.value(j, k), sum));
                if i == j && !(rest > 0.0 && rest.is_finite()) && failure.word(0, 0) == 0 {
                    failure.put_word(0, 0, first_column + j as u32 + 1);
                }
                matrix.put(i, j, if i == j { rest.sqrt() } else { rest / matrix.value(j, j) });
            }
        }
        // `put_all` goes row by row, so the elements above each one are already computed.
        inverse.put_all(|i, j| {
            let start = if i == j { 1.0 } else { 0.0 };
            let rest = (j..i).fold(start, |sum, k| (-matrix.value(i, k)).mul_add(inverse.value(k, j), sum));
            if j <= i { rest / matrix.value(i, i) } else { 0.0 }
        });
    }
}

impl Operation for SparseGptSweep {
    fn is_valid(&self) -> bool {
        let width = self.weights.cols.min(SparseGptSweep::MAX_WIDTH.into());
        all(&[self.weights, self.errors], &[F32], (self.weights.rows, width))
            && is(self.factor, &[F32], (width, width))
            && masks_whole_groups(self.mask, self.weights, self.pattern)
    }

    unsafe fn reference(self) {
        let Self { weights, factor, errors, mask, pattern } = self;
        let m = u64::from(pattern.m);
        for row in 0..weights.rows {
            let error = |col| weights.value(row, col) / factor.value(col, col);
            for col in 0..weights.cols {
                if col % m == 0 {
                    let cost = |member| error(col + member) * error(col + member);
                    mask.put_word(row, col / m, highest(pattern, |a, b| by_score(cost(a), cost(b))));
                }
                if mask.word(row, col / m) >> (col % m) & 1 == 1 {
                    errors.put(row, col, 0.0);
                    continue;
                }
                let error = error(col);
                errors.put(row, col, error);
                weights.put(row, col, 0.0);
                for later in col + 1..weights.cols {
                    weights.put(row, later, (-error).mul_add(factor.value(col, later), weights.value(row, later)));
                }
            }
        }
    }
}

impl Operation for AdmmProject {
    fn is_valid(&self) -> bool {
        all(&[self.dense, self.state], &[F32], shape(self.state))
            && is(self.step, &[Bf16], shape(self.state))
            && masks_whole_groups(self.mask, self.state, self.pattern)
    }

    unsafe fn reference(self) {
        let Self { dense, state, step, mask, pattern, penalty, eagerness } = self;
        let m = u64::from(pattern.m);
        for row in 0..state.rows {
            let is_kept = |col: u64| mask.word(row, col / m) >> (col % m) & 1 == 1;
            let score = |col| state.value(row, col).abs() * if is_kept(col) { 1.0 } else { eagerness };
            for group in 0..mask.cols {
                mask.put_word(
                    row,
                    group,
                    highest(pattern, |a, b| by_score(score(group * m + a), score(group * m + b))),
                );
            }
            for col in 0..state.cols {
                let (v, w) = (state.value(row, col), dense.value(row, col));
                step.put(row, col, penalty * if is_kept(col) { v - w } else { -v - w });
                state.put(row, col, if is_kept(col) { w } else { w + v });
            }
        }
    }
}
