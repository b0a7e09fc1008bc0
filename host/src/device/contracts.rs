//! The shapes and types that each operation needs, as its kernel documents them.

use tb_kernels::ops::*;
use tb_kernels::{MAX_GROUP, Nm};

use super::Op;
use crate::types::DType::{Bf16, F16, F32, U32};
use crate::types::{DType, Matrix};

const FLOAT: &[DType] = &[F32, F16, Bf16];

fn shape(matrix: Matrix) -> (u64, u64) {
    (matrix.rows, matrix.cols)
}

fn is(matrix: Matrix, dtypes: &[DType], wanted: (u64, u64)) -> bool {
    matrix.is_present() && dtypes.contains(&matrix.dtype) && shape(matrix) == wanted
}

fn all(matrices: &[Matrix], dtypes: &[DType], wanted: (u64, u64)) -> bool {
    matrices.iter().all(|&matrix| is(matrix, dtypes, wanted))
}

fn absent_or(matrix: Matrix, dtypes: &[DType], wanted: (u64, u64)) -> bool {
    !matrix.is_present() || is(matrix, dtypes, wanted)
}

fn masks(mask: Matrix, values: Matrix, pattern: Nm) -> bool {
    (1..pattern.m).contains(&pattern.n)
        && pattern.m <= MAX_GROUP
        && is(mask, &[pattern.mask_dtype()], (values.rows, values.cols / u64::from(pattern.m)))
}

fn masks_row(mask: Matrix, values: Matrix, pattern: Nm) -> bool {
    is(values, FLOAT, (1, values.cols)) && masks(mask, values, pattern)
}

fn masks_whole_groups(mask: Matrix, values: Matrix, pattern: Nm) -> bool {
    masks(mask, values, pattern) && values.cols.is_multiple_of(pattern.m.into())
}

/// Whether an operation's arguments fit together.
pub fn holds(op: &Op) -> bool {
    match *op {
        Op::FisherDiagonal(op) => {
            is(op.gradients, FLOAT, shape(op.gradients)) && is(op.fisher, FLOAT, (1, op.gradients.cols))
        }
        Op::FisherAccumulate(op) => all(&[op.gradients, op.fisher], FLOAT, (1, op.fisher.cols)),
        Op::EhapImportance(op) => {
            all(&[op.weights, op.scores], FLOAT, (1, op.scores.cols)) && absent_or(op.fisher, FLOAT, shape(op.scores))
        }
        Op::NmMask24(op) => masks_row(op.mask, op.scores, Nm::TWO_OF_FOUR),
        Op::NmMaskGeneric(op) => masks_row(op.mask, op.scores, op.pattern),
        Op::ApplyMask(op) => masks_row(op.mask, op.weights, op.pattern),

        Op::Convert(op) => all(&[op.source, op.out], FLOAT, shape(op.out)),
        Op::Fill(op) => is(op.out, FLOAT, shape(op.out)),
        Op::ScaleColumns(op) => {
            all(&[op.source, op.out], FLOAT, shape(op.out))
                && absent_or(op.minus, FLOAT, shape(op.out))
                && is(op.scales, &[F32], (1, op.out.cols))
        }
        Op::RowDot(op) => all(&[op.a, op.b], FLOAT, shape(op.a)) && is(op.out, &[F32], (op.a.rows, 1)),
        Op::MatMul(op) => matmul(op),

        Op::Embed(op) => {
            is(op.table, FLOAT, shape(op.table))
                && is(op.tokens, &[U32], (op.out.rows, 1))
                && is(op.out, FLOAT, (op.out.rows, op.table.cols))
        }
        Op::RmsNorm(op) => {
            is(op.input, &[F32], shape(op.out))
                && is(op.gain, &[F32], (1, op.out.cols))
                && is(op.out, &[Bf16], shape(op.out))
        }
        Op::Rope(op) => {
            is(op.heads, &[Bf16], shape(op.heads))
                && is(op.angles, &[F32], (op.angles.rows.max(1), op.angles.cols.max(2) & !1))
                && op.heads.cols.is_multiple_of(op.angles.cols)
        }
        Op::Attention(op) => attention(op),
        Op::SwiGlu(op) => all(&[op.gate, op.up, op.out], &[Bf16], shape(op.out)),
        Op::CrossEntropy(op) => {
            is(op.logits, &[F32], shape(op.logits))
                && is(op.targets, &[U32], (op.logits.rows, 1))
                && is(op.losses, &[F32], (op.logits.rows, 1))
        }

        Op::Correlation(op) => {
            let side = op.out.rows;
            is(op.lower, &[F32], (side, side))
                && absent_or(op.scales, &[F32], (1, side))
                && is(op.out, FLOAT, (side, side))
        }
        Op::CholeskyTile(op) => {
            let side = op.matrix.rows.min(CholeskyTile::MAX_SIDE.into());
            all(&[op.matrix, op.inverse], &[F32], (side, side)) && is(op.failure, &[U32], (1, 1))
        }
        Op::SparseGptSweep(op) => {
            let width = op.weights.cols.min(SparseGptSweep::MAX_WIDTH.into());
            all(&[op.weights, op.errors], &[F32], (op.weights.rows, width))
                && is(op.factor, &[F32], (width, width))
                && masks_whole_groups(op.mask, op.weights, op.pattern)
        }
        Op::AdmmProject(op) => {
            all(&[op.dense, op.state], &[F32], shape(op.state))
                && is(op.step, &[Bf16], shape(op.state))
                && masks_whole_groups(op.mask, op.state, op.pattern)
                && u64::from(op.drop) <= op.mask.cols * u64::from(op.pattern.m - op.pattern.n)
        }
    }
}

fn matmul(op: MatMul) -> bool {
    let stored = |outer, depth_major| if depth_major { (op.depth(), outer) } else { (outer, op.depth()) };
    let types_fit = match (op.a.dtype, op.out.dtype) {
        (F32, F32) => true,
        (Bf16, F32) => !op.update.negates(),
        (Bf16, Bf16) => op.update == Update::Assign,
        _ => false,
    };
    types_fit
        && op.out.is_present()
        && is(op.a, &[op.a.dtype], stored(op.out.rows, op.a_depth_major))
        && is(op.b, &[op.a.dtype], stored(op.out.cols, op.b_depth_major))
        && (!op.lower_only || op.out.rows == op.out.cols)
}

fn attention(op: Attention) -> bool {
    let (tokens, key_width) = shape(op.keys);
    (1..=Attention::MAX_HEAD_WIDTH).contains(&op.head_width)
        && op.window > 0
        && op.scale > 0.0
        && tokens.is_multiple_of(op.window.into())
        && key_width > 0
        && key_width.is_multiple_of(op.head_width.into())
        && op.queries.cols.is_multiple_of(key_width)
        && all(&[op.keys, op.values], &[Bf16], (tokens, key_width))
        && all(&[op.queries, op.out], &[Bf16], (tokens, op.queries.cols))
}
