//! A random, valid case of each operation.

use tb_kernels::ops::*;
use tb_kernels::{Nm, score_key};

use super::builder::{Builder, Values};
use super::image::encode;
use super::{Case, Draw, oracle, places};
use crate::device::Op;
use crate::types::DType::{Bf16, F32, U8, U32};
use crate::types::Matrix;

pub fn build(name: &str, Draw { seed, sizes: [rows, cols, depth] }: Draw) -> Option<Case> {
    let mut builder = Builder::new(seed);
    let b = &mut builder;
    let pattern = b.pattern();
    // Flat and row-wise operations need lengths beyond one block or one round of slots.
    let long = cols * (1 + depth % 16) + rows % 8;
    let (few, whole_groups) = (rows % 11, |cols: u64| cols - cols % u64::from(pattern.m));
    let op: Op = match name {
        "FisherDiagonal" => FisherDiagonal { gradients: b.any_input(few, long), fisher: b.any_output(1, long) }.into(),
        "FisherAccumulate" => {
            let (gradients, fisher) = (b.any_input(1, long), b.any_input(1, long));
            FisherAccumulate { gradients, fisher, alpha: b.scalar(), decay: b.pick(&[1.0, 0.99, 0.0]) }.into()
        }
        "EhapImportance" => {
            let (weights, fisher) = (b.any_input(1, long), b.maybe(|b| b.any_input(1, long)));
            let divisor = b.pick(&[EhapImportance::UNDIVIDED, [2.0, 0.0], [1.0, 1.0]]);
            EhapImportance { weights, fisher, scores: b.any_output(1, long), damping: b.scalar(), divisor }.into()
        }
        "NmMask24" => NmMask24 { scores: b.any_input(1, long), mask: b.mask_output(Nm::TWO_OF_FOUR, 1, long) }.into(),
        "NmMaskGeneric" => {
            NmMaskGeneric { scores: b.any_input(1, long), mask: b.mask_output(pattern, 1, long), pattern }.into()
        }
        "ApplyMask" => {
            let pattern = b.pick(&[pattern, pattern, pattern, Nm::EACH]);
            ApplyMask { weights: b.any_input(1, long), mask: b.mask_input(pattern, 1, long), pattern }.into()
        }
        "Threshold" => {
            let count = whole_groups(long);
            let (scores, safe) = (b.input(F32, 1, count), b.maybe(|b| b.mask_input(pattern, 1, count)));
            let (counts, passed) =
                (b.output(U32, 1, count.div_ceil(Threshold::RUN)), b.maybe(|b| b.output(U8, 1, count)));
            Threshold {
                scores,
                safe,
                counts,
                passed,
                pattern,
                key: score_key(b.scalar()),
                ties_before: b.rng.u64(..=count),
            }
            .into()
        }
        "BlockObs" => {
            let (count, any, rank) = (whole_groups(cols + rows), b.rng.u32(1..=BlockObs::MAX_LENGTH), b.rng.u64(..=4));
            let length = b.pick(&[any, BlockObs::MAX_LENGTH]);
            let quotas = if b.rng.bool() {
                b.matrix(U32, 1, count.div_ceil(length.into()), |b, _| b.rng.u32(..length + 2))
            } else {
                Matrix::ABSENT
            };
            let length = if quotas.is_present() { length } else { (length / pattern.m).max(1) * pattern.m };
            let (fisher, snapshots, weights) =
                (b.maybe(|b| b.sizes(F32, count)), b.any_input(rank, count), b.input(F32, 1, count));
            BlockObs {
                fisher,
                snapshots,
                quotas,
                weights,
                pattern,
                length,
                damping: b.pick(&[0.0, 0.1]),
                scales: [0.2, 0.4, 0.6, 1.0],
            }
            .into()
        }

        "Convert" => {
            Convert { source: b.any_input(rows, cols), out: b.any_output(rows, cols), reverse: b.rng.bool() }.into()
        }
        "Split" => {
            let [high, low] = [(); 2].map(|()| b.output(Bf16, rows, cols));
            Split { source: b.input(F32, rows, cols), high, low, negate: b.rng.bool() }.into()
        }
        "Fill" => Fill { out: b.any_output(rows, cols), value: b.scalar() }.into(),
        "ScaleColumns" => {
            let (source, minus) = (b.any_input(rows, cols), b.maybe(|b| b.any_input(rows, cols)));
            ScaleColumns { source, minus, scales: b.input(F32, 1, cols), out: b.any_output(rows, cols) }.into()
        }
        "RowDot" => RowDot { a: b.any_input(few, long), b: b.any_input(few, long), out: b.output(F32, few, 1) }.into(),
        "ColumnDot" => {
            let (a, other) = (b.any_input(rows, cols), b.maybe(|b| b.any_input(rows, cols)));
            ColumnDot { a, b: other, out: b.output(F32, rows.div_ceil(ColumnDot::SLICE), cols) }.into()
        }
        "MatMul" => matmul(b, rows, cols, depth).into(),

        "Embed" => {
            Embed { table: b.any_input(depth, cols), tokens: b.tokens(rows, depth), out: b.any_output(rows, cols) }
                .into()
        }
        "RmsNorm" => {
            let (input, gain) = (b.input(F32, few, long), b.input(F32, 1, long));
            let (unit, scales) = (b.maybe(|b| b.output(Bf16, few, long)), b.maybe(|b| b.output(F32, few, 1)));
            RmsNorm { input, gain, unit, scales, out: b.output(Bf16, few, long), epsilon: b.pick(&[1e-5, 0.0]) }.into()
        }
        "Rope" => {
            let (width, heads) = (2 * (1 + cols % 64), b.rng.u64(..4));
            Rope {
                heads: b.input(Bf16, rows, heads * width),
                angles: b.input(F32, 1 + depth, width),
                inverse: b.rng.bool(),
            }
            .into()
        }
        "Attention" => attention(b, rows, cols, depth).into(),
        "SwiGlu" => {
            SwiGlu { gate: b.input(Bf16, rows, cols), up: b.input(Bf16, rows, cols), out: b.output(Bf16, rows, cols) }
                .into()
        }
        "CrossEntropy" => {
            let (logits, gradient) = (b.input(F32, few, long), b.maybe(|b| b.output(Bf16, few, long)));
            CrossEntropy { logits, targets: b.tokens(few, long), losses: b.output(F32, few, 1), gradient }.into()
        }
        "AttentionDecode" => {
            let Attention { head_width, scale, keys, .. } = attention(b, 0, cols, 0);
            let (sequences, length, width) = (depth % 4, rows as u32 + 1, keys.cols * b.pick(&[1, 3, 19]));
            let capacity = length + b.rng.u32(..3);
            let [keys, values] = [(); 2].map(|()| b.input(Bf16, sequences * u64::from(capacity), keys.cols));
            let (queries, out) = (b.input(Bf16, sequences, width), b.output(Bf16, sequences, width));
            AttentionDecode { queries, keys, values, out, capacity, length, head_width, scale }.into()
        }
        "Sample" => {
            let tokens = b.matrix(U32, few, 1, |b, _| b.pick(&[Sample::OPEN, Sample::OPEN, 5]));
            Sample { logits: b.input(F32, few, long), seeds: b.tokens(few, 1 << 31), tokens, position: depth as u32 }
                .into()
        }

        "EmbedBackward" => {
            let (firsts, nexts) = (b.tokens(depth, rows), b.tokens(rows, rows));
            EmbedBackward { d_out: b.input(F32, rows, cols), firsts, nexts, d_table: b.input(F32, depth, cols) }.into()
        }
        "RmsNormBackward" => {
            let ([unit, d_out], d_input) = ([(); 2].map(|()| b.input(Bf16, few, long)), b.input(F32, few, long));
            let (scales, gain) = (b.input(F32, few, 1), b.input(F32, 1, long));
            RmsNormBackward { unit, scales, gain, d_out, d_input, rounded: b.output(Bf16, few, long) }.into()
        }
        "AttentionBackward" => attention_backward(b, rows, cols, depth).into(),
        "SwiGluBackward" => {
            let [gate, up, d_out] = [(); 3].map(|()| b.input(Bf16, rows, cols));
            SwiGluBackward { gate, up, d_out, d_gate: b.output(Bf16, rows, cols), d_up: b.output(Bf16, rows, cols) }
                .into()
        }
        "Divergence" => {
            let [student, teacher] = [(); 2].map(|()| b.input(F32, few, long));
            Divergence {
                student,
                teacher,
                results: b.output(F32, few, 2),
                gradient: b.maybe(|b| b.output(Bf16, few, long)),
            }
            .into()
        }
        "BlockError" => {
            let [target, output] = [(); 2].map(|()| b.input(F32, few, long));
            BlockError { target, output, rounded: b.output(Bf16, few, long), losses: b.output(F32, few, 1) }.into()
        }
        "OptimizerStep" => {
            let count = whole_groups(long - b.pick(&[0, long % 16]));
            let mask = b.maybe(|b| b.valid_mask(pattern, count));
            let kept = if mask.is_present() { mask.cols * u64::from(pattern.n) } else { count };
            let (gradient, weights) = (b.input(F32, 1, count), b.any_input(1, count));
            let (master, momentum, variance) =
                (b.input(F32, 1, kept), b.input(Bf16, 1, kept), b.maybe(|b| b.sizes(Bf16, kept)));
            let (rate, is_first) = (b.scalar(), b.rng.bool());
            OptimizerStep {
                gradient,
                mask,
                weights,
                master,
                momentum,
                variance,
                pattern,
                rate,
                decays: [0.9, 0.95],
                is_first,
            }
            .into()
        }

        "MaskStep" => {
            let count = whole_groups(long);
            let (mask, weights, [gradient, master]) =
                (b.valid_mask(pattern, count), b.any_input(1, count), [(); 2].map(|()| b.input(F32, 1, count)));
            let (momentum, variance, rate, is_first) =
                (b.input(Bf16, 1, count), b.sizes(Bf16, count), b.scalar(), b.rng.bool());
            MaskStep {
                gradient,
                mask,
                weights,
                master,
                momentum,
                variance,
                pattern,
                rate,
                decays: [0.9, 0.95],
                fade: 0.75,

                is_first,
            }
            .into()
        }
        "Overlap" => {
            Overlap { scores: b.any_input(rows % 40, cols), out: b.output(F32, cols, 8 + depth / 16 * 8) }.into()
        }
        "GatherColumns" => {
            let order = b.matrix(U32, 1, cols, |b, _| b.rng.u32(..=depth as u32));
            GatherColumns { source: b.input(F32, rows, depth), order, out: b.output(F32, rows, cols) }.into()
        }
        "Correlation" => {
            let (lower, scales) = (b.input(F32, rows, rows), b.maybe(|b| b.input(F32, 1, rows)));
            Correlation { lower, scales, out: b.any_output(rows, rows), diagonal: b.scalar() }.into()
        }
        "CholeskyTile" => {
            let (side, weight) = (rows.min(CholeskyTile::MAX_SIDE.into()), b.pick(&[30.0, 30.0, 4.0]));
            // A heavy diagonal makes it positive definite; a light one fails part of the way.
            let matrix =
                b.matrix(F32, side, side, |b, (row, col)| if row == col { encode(F32, weight) } else { b.word(F32) });
            let failure = b.matrix(U32, 1, 1, |b, _| b.pick(&[0, 0, 0, 7]));
            CholeskyTile { matrix, inverse: b.output(F32, side, side), failure, first_column: depth as u32 }.into()
        }
        "SparseGptSweep" => {
            let width = whole_groups(cols.min(SparseGptSweep::MAX_WIDTH.into()));
            let weights = b.input(F32, few, width);
            let factor = b.matrix(F32, width, width, |b, (row, col)| {
                encode(F32, b.scalar() + if row == col { 9.0 } else { 0.0 })
            });
            SparseGptSweep {
                weights,
                factor,
                errors: b.output(F32, few, width),
                mask: b.mask_output(pattern, few, width),
                pattern,
            }
            .into()
        }
        "AdmmProject" => {
            let width = whole_groups(long);
            let candidates = (width / u64::from(pattern.m)) as u32 * (pattern.m - pattern.n);
            let some = b.rng.u32(..=candidates);
            let drop = b.pick(&[AdmmProject::KEEP_MASK, candidates.min(1), some, some, candidates]);
            let mask = if drop == AdmmProject::KEEP_MASK {
                b.mask_input(pattern, few, width)
            } else {
                b.mask_output(pattern, few, width)
            };
            let (dense, state) = (b.input(F32, few, width), b.input(F32, few, width));
            AdmmProject { dense, state, step: b.output(Bf16, few, width), mask, pattern, drop }.into()
        }
        _ => return None,
    };
    let Builder { image, values, .. } = builder;
    let tolerated = match op {
        Op::MatMul(op) if op.a.dtype == Bf16 => {
            vec![("out", oracle::matmul(&image, op, values == Values::SmallIntegers))]
        }
        Op::Attention(op) => oracle::attention(&image, op),
        Op::AttentionDecode(op) => oracle::attention_decode(&image, op),
        Op::AttentionBackward(op) => oracle::attention_backward(&image, op),
        _ => Vec::new(),
    };
    Some(Case { image, op, tolerated })
}

fn matmul(b: &mut Builder, rows: u64, cols: u64, depth: u64) -> MatMul {
    use Update::*;
    let negating = b.pick(&[AssignNegated, Subtract]);
    let kinds = [(Bf16, Bf16, Assign), (Bf16, F32, Assign), (Bf16, F32, Add), (F32, F32, negating)];
    let plain = b.pick(&[Assign, Add]);
    // The reference is too slow for large f32 products.
    let (operands, result, update) = match rows * cols * depth {
        ..100_000_000 => b.pick(&[kinds[0], kinds[0], kinds[1], kinds[2], kinds[2], kinds[3], (F32, F32, plain)]),
        _ => b.pick(&kinds[..3]),
    };
    if operands == Bf16 {
        b.tame_values();
    }
    // Whole 16-byte pieces reach Hopper's copy engine.
    let cols = if b.aligned && b.rng.u32(..4) > 0 { cols.next_multiple_of(8) } else { cols };
    let lower_only = b.rng.u32(..4) == 0;
    let rows = if lower_only { cols } else { rows };
    let mut operand = |outer| match b.rng.bool() {
        true => (b.input(operands, depth, outer), true),
        false => (b.input(operands, outer, depth), false),
    };
    let ((left, a_depth_major), (right, b_depth_major)) = (operand(rows), operand(cols));
    let out = if update.accumulates() { b.input(result, rows, cols) } else { b.output(result, rows, cols) };
    MatMul { a: left, b: right, out, a_depth_major, b_depth_major, update, lower_only }
}

fn attention(b: &mut Builder, rows: u64, cols: u64, depth: u64) -> Attention {
    b.tame_values();
    let (window, width) = (rows.max(1), b.pick(&[64, 128, 8 * (1 + cols % 16), 1 + cols % 128]));
    let tokens = rows * (1 + depth % 2);
    let key_width = width * b.rng.u64(1..=2);
    let query_width = key_width * b.rng.u64(1..=2);
    Attention {
        queries: b.input(Bf16, tokens, query_width),
        keys: b.input(Bf16, tokens, key_width),
        values: b.input(Bf16, tokens, key_width),
        out: b.output(Bf16, tokens, query_width),
        log_totals: b.maybe(|b| b.output(F32, tokens / window * query_width / width, window)),
        window: window as u32,
        head_width: width as u32,
        scale: b.pick(&[1.0, 4.0]) / (width as f32).sqrt(),
    }
}

/// Its forward pass is the oracle's, so that the weights are a real softmax.
fn attention_backward(b: &mut Builder, rows: u64, cols: u64, depth: u64) -> AttentionBackward {
    let mut forward = attention(b, rows, cols, depth);
    let [log_totals, deltas] = [(); 2].map(|()| b.output(F32, forward.heads_in_all_windows(), forward.window.into()));
    forward.log_totals = log_totals;
    let Attention { queries, keys, values, out, window, head_width, scale, .. } = forward;
    for (matrix, (_, intervals)) in [out, log_totals].into_iter().zip(oracle::attention(&b.image, forward)) {
        for (place, (low, high)) in places(matrix).zip(intervals) {
            b.image.set_word(matrix, place, encode(matrix.dtype, low.midpoint(high)));
        }
    }
    let d_out = b.input(Bf16, out.rows, out.cols);
    let [d_queries, d_keys, d_values] = [queries, keys, values].map(|input| b.output(Bf16, input.rows, input.cols));
    AttentionBackward {
        queries,
        keys,
        values,
        out,
        log_totals,
        d_out,
        d_queries,
        d_keys,
        d_values,
        deltas,
        window,
        head_width,
        scale,
    }
}
