//! Predicates on shapes and types, from which the operations' contracts are written.

use tb_kernels::{MAX_GROUP, Nm};

use crate::types::DType::{Bf16, F16, F32};
use crate::types::{DType, Matrix};

/// What the kernels' documentation calls "any float".
pub const FLOAT: &[DType] = &[F32, F16, Bf16];

/// Rows and columns.
pub fn shape(matrix: Matrix) -> (u64, u64) {
    (matrix.rows, matrix.cols)
}

/// Whether a matrix is present, has one of the types, and has the wanted shape.
pub fn is(matrix: Matrix, dtypes: &[DType], wanted: (u64, u64)) -> bool {
    matrix.is_present() && dtypes.contains(&matrix.dtype) && shape(matrix) == wanted
}

/// Whether [`is`] holds for every matrix.
pub fn all(matrices: &[Matrix], dtypes: &[DType], wanted: (u64, u64)) -> bool {
    matrices.iter().all(|&matrix| is(matrix, dtypes, wanted))
}

/// Whether an optional matrix was left out, or else [`is`] holds for it.
pub fn absent_or(matrix: Matrix, dtypes: &[DType], wanted: (u64, u64)) -> bool {
    (!matrix.is_present() && shape(matrix) == (0, 0)) || is(matrix, dtypes, wanted)
}

fn masks(mask: Matrix, values: Matrix, pattern: Nm) -> bool {
    (1..=pattern.m).contains(&pattern.n)
        && pattern.m <= MAX_GROUP
        && is(mask, &[pattern.mask_dtype()], (values.rows, values.cols / u64::from(pattern.m)))
}

/// Whether `values` is one row of floats, and `mask` has an element for each of its whole groups.
pub fn masks_row(mask: Matrix, values: Matrix, pattern: Nm) -> bool {
    is(values, FLOAT, (1, values.cols)) && masks(mask, values, pattern)
}

/// Whether M divides the rows of `values`, and `mask` has an element for each group.
pub fn masks_whole_groups(mask: Matrix, values: Matrix, pattern: Nm) -> bool {
    masks(mask, values, pattern) && values.cols.is_multiple_of(pattern.m.into())
}

/// Whether `logits` is f32 with at most 2^24 columns, and the optional `gradient` is bf16 of that shape.
pub fn are_logits(logits: Matrix, gradient: Matrix) -> bool {
    is(logits, &[F32], (logits.rows, logits.cols.min(1 << 24))) && absent_or(gradient, &[Bf16], shape(logits))
}
