//! The shapes and types that each operation needs, as its kernel documents them.

use tb_kernels::ops::*;
use tb_kernels::{MAX_GROUP, Nm};

use super::Op;
use crate::types::DType::{Bf16, F16, F32, U8, U16, U32};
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
    (!matrix.is_present() && shape(matrix) == (0, 0)) || is(matrix, dtypes, wanted)
}

fn masks(mask: Matrix, values: Matrix, pattern: Nm) -> bool {
    (1..=pattern.m).contains(&pattern.n)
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
        Op::Threshold(op) => {
            is(op.scores, &[F32], (1, op.scores.cols))
                && (!op.safe.is_present() || masks_whole_groups(op.safe, op.scores, op.pattern))
                && is(op.counts, &[U32], (1, op.scores.cols.div_ceil(Threshold::RUN)))
                && absent_or(op.passed, &[U8], shape(op.scores))
        }
        Op::BlockObs(op) => {
            let (count, m) = (op.weights.cols, op.pattern.m);
            let is_grouped =
                (1..m).contains(&op.pattern.n) && op.length.is_multiple_of(m) && count.is_multiple_of(m.into());
            (1..=BlockObs::MAX_LENGTH).contains(&op.length)
                && is(op.weights, &[F32], (1, count))
                && absent_or(op.fisher, &[F32], (1, count))
                && is(op.snapshots, FLOAT, (op.snapshots.rows.min(BlockObs::RANK as u64), count))
                && if op.quotas.is_present() { is(op.quotas, &[U32], (1, op.count())) } else { is_grouped }
        }

        Op::Convert(op) => all(&[op.source, op.out], FLOAT, shape(op.out)),
        Op::Split(op) => is(op.source, &[F32], shape(op.source)) && all(&[op.high, op.low], &[Bf16], shape(op.source)),
        Op::Fill(op) => is(op.out, FLOAT, shape(op.out)),
        Op::ScaleColumns(op) => {
            all(&[op.source, op.out], FLOAT, shape(op.out))
                && absent_or(op.minus, FLOAT, shape(op.out))
                && is(op.scales, &[F32], (1, op.out.cols))
        }
        Op::RowDot(op) => all(&[op.a, op.b], FLOAT, shape(op.a)) && is(op.out, &[F32], (op.a.rows, 1)),
        Op::ColumnDot(op) => {
            is(op.a, FLOAT, shape(op.a))
                && absent_or(op.b, FLOAT, shape(op.a))
                && is(op.out, &[F32], (op.a.rows.div_ceil(ColumnDot::SLICE), op.a.cols))
        }
        Op::Gemm(op) => matmul(op),

        Op::Linear(op) => {
            let (depth, features) = (op.input.cols, op.out.cols);
            depth > 0
                && depth.is_multiple_of(Linear::STEP)
                && [op.input, op.weights, op.indices].iter().all(Matrix::has_aligned_rows)
                && is(op.input, &[Bf16], (op.out.rows, depth))
                && is(op.weights, &[Bf16], (features, if op.indices.is_present() { depth / 2 } else { depth }))
                && absent_or(op.indices, &[U16], (features, depth / 16))
                && is(op.out, if op.accumulate { &[F32] } else { &[F32, Bf16] }, shape(op.out))
                && features.max(depth).max(op.out.rows) < 1 << 30
        }
        Op::Compress(op) => {
            let (rows, words) = shape(op.indices);
            is(op.dense, &[Bf16], (rows, 16 * words))
                && is(op.values, &[Bf16], (rows, 8 * words))
                && is(op.indices, &[U16], (rows, words))
        }
        Op::AddBias(op) => is(op.out, FLOAT, shape(op.out)) && is(op.bias, &[F32], (1, op.out.cols)),
        Op::GatherRows(op) => {
            is(op.table, FLOAT, shape(op.table))
                && is(op.picks, &[U32], (op.out.rows, op.picks.cols))
                && absent_or(op.weights, &[F32], shape(op.picks))
                && is(op.out, FLOAT, (op.out.rows, op.table.cols))
        }
        Op::Norm(op) => {
            cuts_into_runs(op.gain, op.out)
                && absent_or(op.input, FLOAT, shape(op.out))
                && absent_or(op.bias, &[F32], shape(op.gain))
                && is(op.out, if op.input.is_present() { &[Bf16, F32] } else { &[Bf16] }, shape(op.out))
                && absent_or(op.normalized, &[Bf16], shape(op.out))
                && absent_or(op.scales, &[F32], (op.out.rows, op.out.cols / op.gain.cols))
        }
        Op::Rope(op) => {
            is(op.heads, &[Bf16], shape(op.heads))
                && is(op.angles, &[F32], (op.angles.rows.max(1), op.angles.cols.max(2) & !1))
                && absent_or(op.positions, &[U32], (op.heads.rows, 1))
                && op.angles.cols <= op.head_dim.into()
                && op.heads.cols.is_multiple_of(op.head_dim.into())
        }
        Op::Attention(op) => attention(op),
        Op::Activate(op) => all(&[op.gate, op.out], &[Bf16], shape(op.out)) && absent_or(op.up, &[Bf16], shape(op.out)),
        Op::SoftCap(op) => are_logits(op.logits, op.gradient),
        Op::KvCacheStore(op) => {
            is(op.source, &[Bf16], shape(op.source))
                && is(op.positions, &[U32], (op.source.rows, 1))
                && is(op.cache, &[Bf16], (op.source.rows * u64::from(op.capacity), op.source.cols))
        }
        Op::Im2col(Im2col { images, patches, geometry }) | Op::Col2im(Col2im { images, patches, geometry }) => {
            convolves(images, patches, geometry)
        }
        Op::CrossEntropy(op) => {
            are_logits(op.logits, op.gradient)
                && is(op.targets, &[U32], (op.logits.rows, 1))
                && is(op.losses, &[F32], (op.logits.rows, 1))
        }
        Op::AttentionDecode(op) => {
            heads_fit(op.queries, op.keys, op.head_dim, op.scale)
                && op.capacity > 0
                && op.sliding_window > 0
                && op.cap >= 0.0
                && is(op.positions, &[U32], (op.out.rows, 1))
                && all(&[op.keys, op.values], &[Bf16], (op.out.rows * u64::from(op.capacity), op.keys.cols))
                && all(&[op.queries, op.out], &[Bf16], shape(op.out))
        }
        Op::Sample(op) => {
            are_logits(op.logits, Matrix::ABSENT) && all(&[op.seeds, op.tokens], &[U32], (op.logits.rows, 1))
        }

        Op::EmbedBackward(op) => {
            is(op.d_table, &[F32], shape(op.d_table))
                && is(op.d_out, &[F32], (op.d_out.rows, op.d_table.cols))
                && is(op.firsts, &[U32], (op.d_table.rows, 1))
                && is(op.nexts, &[U32], (op.d_out.rows, 1))
        }
        Op::NormBackward(op) => {
            cuts_into_runs(op.gain, op.normalized)
                && all(
                    &[op.normalized, if op.d_out.is_present() { op.d_out } else { op.rounded }],
                    &[Bf16],
                    shape(op.normalized),
                )
                && absent_or(op.rounded, &[Bf16], shape(op.normalized))
                && absent_or(op.d_input, &[F32], shape(op.normalized))
                && is(op.scales, &[F32], (op.normalized.rows, op.normalized.cols / op.gain.cols))
        }
        Op::AttentionBackward(op) => {
            attention(op.forward())
                && all(&[op.lse, op.deltas], &[F32], shape(op.lse))
                && all(&[op.d_out, op.d_queries], &[Bf16], shape(op.queries))
                && all(&[op.d_keys, op.d_values], &[Bf16], shape(op.keys))
        }
        Op::ActivateBackward(op) => {
            all(&[op.gate, op.d_out, op.d_gate], &[Bf16], shape(op.gate))
                && (!(op.up.is_present() || op.d_up.is_present()) || all(&[op.up, op.d_up], &[Bf16], shape(op.gate)))
        }
        Op::KlDivergence(op) => {
            are_logits(op.student, op.gradient)
                && is(op.teacher, &[F32], shape(op.student))
                && is(op.results, &[F32], (op.student.rows, 2))
        }
        Op::BlockError(op) => {
            all(&[op.target, op.output], &[F32], shape(op.target))
                && is(op.rounded, &[Bf16], shape(op.target))
                && is(op.losses, &[F32], (op.target.rows, 1))
        }
        Op::MaskStep(op) => {
            is(op.weights, FLOAT, (1, op.weights.cols))
                && masks_whole_groups(op.mask, op.weights, op.pattern)
                && all(&[op.gradient, op.master], &[F32], shape(op.weights))
                && all(&[op.momentum, op.variance], &[Bf16], shape(op.weights))
        }
        Op::Overlap(op) => {
            is(op.scores, FLOAT, shape(op.scores))
                && is(op.out, &[F32], (op.scores.cols, op.out.cols.max(1).next_multiple_of(8)))
        }
        Op::GatherColumns(op) => {
            is(op.source, &[F32], shape(op.source))
                && is(op.order, &[U32], (1, op.order.cols))
                && is(op.out, &[F32], (op.source.rows, op.order.cols))
        }
        Op::OptimizerStep(op) => {
            let kept = (1, if op.mask.is_present() { op.mask.cols * u64::from(op.pattern.n) } else { op.weights.cols });
            is(op.weights, FLOAT, (1, op.weights.cols))
                && is(op.gradient, &[F32], shape(op.weights))
                && (!op.mask.is_present() || masks_whole_groups(op.mask, op.weights, op.pattern))
                && is(op.master, &[F32], kept)
                && is(op.momentum, &[Bf16], kept)
                && absent_or(op.variance, &[Bf16], kept)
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

fn matmul(op: Gemm) -> bool {
    let stored = |outer, depth_major| if depth_major { (op.depth(), outer) } else { (outer, op.depth()) };
    let types_fit = match (op.a.dtype, op.out.dtype) {
        (F32, F32) => !op.allow_int16,
        (Bf16, F32) => !op.epilogue.negates(),
        (Bf16, Bf16) => op.epilogue == Epilogue::Assign,
        _ => false,
    };
    types_fit
        && op.out.is_present()
        && is(op.a, &[op.a.dtype], stored(op.out.rows, op.a_mn_major))
        && is(op.b, &[op.a.dtype], stored(op.out.cols, op.b_mn_major))
        && (!op.lower_only || op.out.rows == op.out.cols)
}

fn are_logits(logits: Matrix, gradient: Matrix) -> bool {
    is(logits, &[F32], (logits.rows, logits.cols.min(1 << 24))) && absent_or(gradient, &[Bf16], shape(logits))
}

fn heads_fit(queries: Matrix, keys: Matrix, head_dim: u32, scale: f32) -> bool {
    (1..=Attention::MAX_HEAD_DIM).contains(&head_dim)
        && scale > 0.0
        && (1..=queries.cols).contains(&keys.cols)
        && keys.cols.is_multiple_of(head_dim.into())
        && queries.cols.is_multiple_of(keys.cols)
}

fn attention(op: Attention) -> bool {
    heads_fit(op.queries, op.keys, op.head_dim, op.scale)
        && op.window > 0
        && op.sliding_window > 0
        && op.cap >= 0.0
        && op.keys.rows.is_multiple_of(op.window.into())
        && all(&[op.keys, op.values], &[Bf16], shape(op.keys))
        && all(&[op.queries, op.out], &[Bf16], (op.keys.rows, op.queries.cols))
        && absent_or(op.lse, &[F32], (op.heads_in_all_windows(), op.window.into()))
}

fn cuts_into_runs(gain: Matrix, rows: Matrix) -> bool {
    is(gain, &[F32], (1, gain.cols.max(1))) && rows.cols.is_multiple_of(gain.cols)
}

fn convolves(images: Matrix, patches: Matrix, Geometry { channels, axes }: Geometry) -> bool {
    let is_sane = |axis: &Axis| {
        [axis.pixels, axis.taps, axis.stride, axis.dilation].iter().all(|size| (1..1 << 15).contains(size))
            && axis.padding.iter().all(|&zeros| zeros < 1 << 15)
    };
    let area = |side: fn(&Axis) -> u32| u64::from(side(&axes[0])) * u64::from(side(&axes[1]));
    axes.iter().all(is_sane)
        && is(images, FLOAT, (images.rows, u64::from(channels) * area(|axis| axis.pixels)))
        && is(
            patches,
            FLOAT,
            (images.rows.saturating_mul(area(Axis::places)), u64::from(channels) * area(|axis| axis.taps)),
        )
        && images.cols.max(patches.cols) < 1 << 32
}
