//! A random, valid case of each operation.

use tb_kernels::ops::*;
use tb_kernels::{Activation, Nm, score_key};

use super::builder::{Builder, Values};
use super::case::{Case, Draw};
use super::image::encode;
use super::shapes::{attention_backward, attention_decode, attention_of_chunk, convolution, gemm, linear};
use super::{experts, mixers, rounding};
use crate::device::Op;
use crate::types::DType::{Bf16, F32, U8, U16, U32};
use crate::types::Matrix;

/// Builds the case of the operation `name`, or returns `None` if it has none.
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
            // Each size of group up to 16 has code of its own.
            let m = b.rng.u32(2..=16);
            let small = Nm { n: b.rng.u32(1..m), m };
            let pattern = b.pick(&[pattern, small, small]);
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
                (b.maybe(|b| b.magnitudes(F32, count)), b.any_input(rank, count), b.input(F32, 1, count));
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
        "ScaleAndAdd" => {
            let (factor, addend) = (b.maybe(|b| b.input(F32, 1, 1)), b.maybe(|b| b.any_input(rows, cols)));
            ScaleAndAdd { factor, addend, out: b.any_input(rows, cols) }.into()
        }
        "ScaleColumns" => {
            let (source, minus) = (b.any_input(rows, cols), b.maybe(|b| b.any_input(rows, cols)));
            ScaleColumns { source, minus, scales: b.input(F32, 1, cols), out: b.any_output(rows, cols) }.into()
        }
        "RowDot" => RowDot { a: b.any_input(few, long), b: b.any_input(few, long), out: b.output(F32, few, 1) }.into(),
        "ColumnDot" => {
            let (a, other) = (b.any_input(rows, cols), b.maybe(|b| b.any_input(rows, cols)));
            ColumnDot { a, b: other, out: b.output(F32, rows.div_ceil(ColumnDot::SLICE), cols) }.into()
        }
        "Gemm" => gemm(b, rows, cols, depth).into(),

        "Linear" => linear(b, rows, cols, depth).into(),
        "Compress" => {
            let (dense, values) = (b.input(Bf16, rows, cols / 16 * 16), b.output(Bf16, rows, cols / 16 * 8));
            Compress { dense, values, indices: b.output(U16, rows, cols / 16) }.into()
        }
        "AddBias" => AddBias { bias: b.input(F32, 1, cols), out: b.any_input(rows, cols) }.into(),
        "GatherRows" => {
            let picks = b.matrix(U32, rows, few % 4, |b, _| b.rng.u32(..=depth as u32));
            let (weights, accumulate) = (b.maybe(|b| b.input(F32, rows, picks.cols)), b.rng.bool());
            let out = if accumulate { b.any_input(rows, cols) } else { b.any_output(rows, cols) };
            GatherRows { table: b.any_input(depth, cols), picks, weights, out, scale: b.scalar(), accumulate }.into()
        }
        "Norm" => {
            let (runs, width) = (b.pick(&[1, 1, 3]), long.max(1));
            let (dtype, all) = (b.pick(&[F32, F32, Bf16]), runs * width);
            let (input, gain, bias) =
                (b.maybe(|b| b.input(dtype, few, all)), b.input(F32, 1, width), b.maybe(|b| b.input(F32, 1, width)));
            let (normalized, scales) = (b.maybe(|b| b.output(Bf16, few, all)), b.maybe(|b| b.output(F32, few, runs)));
            let out = match (input.is_present(), b.rng.bool()) {
                (false, _) => b.input(Bf16, few, all),
                (true, true) => b.input(F32, few, all),
                (true, false) => b.output(Bf16, few, all),
            };
            let (epsilon, offset, centers) = (b.pick(&[1e-5, 0.0]), b.pick(&[0.0, 1.0]), b.rng.bool());
            Norm { input, gain, bias, out, normalized, scales, epsilon, offset, centers }.into()
        }
        "Rope" | "InterleavedRope" => {
            let (rotary_dim, count) = (2 * (1 + cols % 64), b.rng.u64(..4));
            let width = rotary_dim + b.pick(&[0, 0, 8, 3]);
            let (heads, angles) = (b.input(Bf16, rows, count * width), b.input(F32, 1 + depth, rotary_dim));
            let positions = b.maybe(|b| b.tokens(rows, depth + 9));
            let (head_dim, inverse) = (width as u32, b.rng.bool());
            match name {
                "Rope" => Rope { heads, angles, positions, head_dim, inverse }.into(),
                _ => InterleavedRope { heads, angles, positions, head_dim, inverse }.into(),
            }
        }
        "SoftCap" => SoftCap {
            logits: b.input(F32, few, long),
            gradient: b.maybe(|b| b.input(Bf16, few, long)),
            cap: b.pick(&[0.7, 30.0]),
        }
        .into(),
        "KvCacheStore" => {
            // The slots differ, and one of them lies beyond the cache.
            let mut order = Vec::from_iter(0..few as u32 + 2);
            b.rng.shuffle(&mut order);
            let slots = b.matrix(U32, few, 1, |_, (row, _)| order[row as usize]);
            KvCacheStore { source: b.input(Bf16, few, cols), slots, cache: b.input(Bf16, few + 1, cols) }.into()
        }
        "Im2col" => {
            let (geometry, [images, patches]) = convolution(b, rows, cols, depth);
            Im2col { images: b.any_input(images.0, images.1), patches: b.any_output(patches.0, patches.1), geometry }
                .into()
        }
        "Col2im" => {
            let (geometry, [images, patches]) = convolution(b, rows, cols, depth);
            Col2im { patches: b.any_input(patches.0, patches.1), images: b.any_output(images.0, images.1), geometry }
                .into()
        }
        "Attention" => attention_of_chunk(b, rows, cols, depth).into(),
        "Activate" => {
            let (gate, up) = (b.input(Bf16, rows, cols), b.maybe(|b| b.input(Bf16, rows, cols)));
            Activate {
                gate,
                up,
                out: b.output(Bf16, rows, cols),
                function: b.pick(&Activation::ALL),
                is_last_reader: false,
            }
            .into()
        }
        "CrossEntropy" => {
            let (logits, gradient) = (b.input(F32, few, long), b.maybe(|b| b.output(Bf16, few, long)));
            CrossEntropy { logits, targets: b.tokens(few, long), losses: b.output(F32, few, 1), gradient }.into()
        }
        "AttentionDecode" => attention_decode(b, rows, cols, depth).into(),
        "Sample" => {
            let (sequences, vocabulary) = (few % 5, 1 + cols * b.pick(&[1, 1, 60]));
            let temperatures = b.matrix(F32, sequences, 1, |b, _| b.pick(&[0.0, 0.7, 1.0f32]).to_bits());
            let [tokens, shown] = [(); 2].map(|()| b.output(U32, sequences, 1));
            let (logits, streams) = (b.input(F32, sequences, vocabulary), b.tokens(sequences, 1 << 31));
            Sample { logits, temperatures, streams, tokens, shown }.into()
        }

        "EmbedBackward" => {
            let (firsts, nexts) = (b.tokens(depth, rows), b.tokens(rows, rows));
            EmbedBackward { d_out: b.input(F32, rows, cols), firsts, nexts, d_table: b.input(F32, depth, cols) }.into()
        }
        "NormBackward" => {
            let (runs, width) = (b.pick(&[1, 1, 3]), long.max(1));
            let (normalized, d_out) = (b.input(Bf16, few, runs * width), b.maybe(|b| b.input(Bf16, few, runs * width)));
            let (scales, gain, d_input) =
                (b.input(F32, few, runs), b.input(F32, 1, width), b.maybe(|b| b.input(F32, few, normalized.cols)));
            let rounded = if d_out.is_present() {
                b.maybe(|b| b.output(Bf16, few, normalized.cols))
            } else {
                b.input(Bf16, few, normalized.cols)
            };
            NormBackward {
                normalized,
                scales,
                gain,
                d_out,
                d_input,
                rounded,
                offset: b.pick(&[0.0, 1.0]),
                centers: b.rng.bool(),
            }
            .into()
        }
        "AttentionBackward" => attention_backward(b, rows, cols, depth).into(),
        "ActivateBackward" => {
            let ([gate, d_out], up) =
                ([(); 2].map(|()| b.input(Bf16, rows, cols)), b.maybe(|b| b.input(Bf16, rows, cols)));
            let (d_gate, d_up) =
                (b.output(Bf16, rows, cols), if up.is_present() { b.output(Bf16, rows, cols) } else { up });
            ActivateBackward { gate, up, d_out, d_gate, d_up, function: b.pick(&Activation::ALL) }.into()
        }
        "KlDivergence" => {
            let [student, teacher] = [(); 2].map(|()| b.input(F32, few, long));
            KlDivergence {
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
                (b.input(F32, 1, kept), b.input(Bf16, 1, kept), b.maybe(|b| b.magnitudes(Bf16, kept)));
            let (learning_rate, is_first) = (b.scalar(), b.rng.bool());
            OptimizerStep {
                gradient,
                mask,
                weights,
                master,
                momentum,
                variance,
                pattern,
                learning_rate,
                betas: [0.9, 0.95],
                clip: b.pick(&[0.0, 0.5, 3.0]),
                is_first,
            }
            .into()
        }

        "MaskStep" => {
            let count = whole_groups(long);
            let (mask, weights, [gradient, master]) =
                (b.valid_mask(pattern, count), b.any_input(1, count), [(); 2].map(|()| b.input(F32, 1, count)));
            let (momentum, variance, learning_rate, is_first) =
                (b.input(Bf16, 1, count), b.magnitudes(Bf16, count), b.scalar(), b.rng.bool());
            MaskStep {
                gradient,
                mask,
                weights,
                master,
                momentum,
                variance,
                pattern,
                learning_rate,
                betas: [0.9, 0.95],
                clip: b.pick(&[0.0, 0.5, 3.0]),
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
            let ([dense, state], mask) =
                ([(); 2].map(|()| b.input(F32, few, width)), b.mask_input(pattern, few, width));
            let (penalty, eagerness) = (b.pick(&[0.5, 0.7]), b.pick(&[0.0, 0.6, 1.0, 1.2]));
            AdmmProject { dense, state, step: b.output(Bf16, few, width), mask, pattern, penalty, eagerness }.into()
        }
        _ => experts::build(b, name, [rows, cols, depth])
            .or_else(|| mixers::build(b, name, [rows, cols, depth]))
            .or_else(|| rounding::build(b, name, [few, cols, depth]))?,
    };
    Some(Case { image: builder.image, op, has_small_integers: builder.values == Values::SmallIntegers })
}
