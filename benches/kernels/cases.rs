//! What is timed, and how much work each case is.

use tb_kernels::ops::*;
use tb_kernels::{Activation, Levels, Nm};
use tb_prune_host::internals::DType::{Bf16, F32, U8, U16, U32};
use tb_prune_host::internals::{Arena, DType, Matrix, Op, View, gemm};

pub const VOCABULARY: u64 = 32_000;

#[derive(Clone, Copy)]
pub enum Work {
    /// The fewest that must be read and written.
    Bytes(u64),
    Flops(u64),
}

pub struct Case {
    pub label: String,
    pub arena: Arena,
    pub op: Op,
    pub work: Work,
}

/// The GEMMs of a job.
#[derive(Clone, Copy)]
enum GemmKind {
    Forward,
    Add,
    Int16Add,
    InputGradient,
    WeightGradient,
    /// The lower triangle of `Xᵀ X`. Without int16, every back end sums it in plain f32 arithmetic.
    Gram {
        allow_int16: bool,
    },
    F32Operands,
}

#[derive(Default)]
pub struct Cases(Vec<Case>);

impl Cases {
    pub fn add<O: Into<Op>>(&mut self, label: String, work: Work, build: impl FnOnce(&mut Arena) -> O) {
        let mut arena = Arena::default();
        let op = build(&mut arena).into();
        self.0.push(Case { label, arena, op, work });
    }

    fn streaming(&mut self, n: u64, dtype: DType) {
        let (size, row) = (n * dtype.bytes(), move |a: &mut Arena| a.matrix(dtype, 1, n));
        let label = |more: &str| format!("2^{} {dtype:?}{more}", n.ilog2());
        self.add(label(", 4 rows"), Work::Bytes(5 * size), |a| FisherDiagonal {
            gradients: a.matrix(dtype, 4, n),
            fisher: row(a),
        });
        self.add(label(""), Work::Bytes(3 * size), |a| FisherAccumulate {
            gradients: row(a),
            fisher: row(a),
            alpha: 0.1,
            decay: 0.9,
        });
        self.add(label(""), Work::Bytes(3 * size), |a| EhapImportance {
            weights: row(a),
            fisher: row(a),
            scores: row(a),
            damping: 0.1,
            divisor: EhapImportance::UNDIVIDED,
        });
        self.add(label(""), Work::Bytes(size + n / 4), |a| NmMask24 { scores: row(a), mask: a.matrix(U8, 1, n / 4) });
        for (kept, m) in [(2, 4), (3, 6), (4, 8), (6, 12), (8, 16)] {
            let (pattern, label) = (Nm { n: kept, m }, label(&format!(", {kept}:{m}")));
            let mask = |a: &mut Arena| a.matrix(pattern.mask_dtype(), 1, n / u64::from(m));
            let mask_size = n / u64::from(m) * pattern.mask_dtype().bytes();
            self.add(label.clone(), Work::Bytes(size + mask_size), |a| NmMaskGeneric {
                scores: row(a),
                mask: mask(a),
                pattern,
            });
            self.add(label, Work::Bytes(2 * size + mask_size), |a| ApplyMask {
                weights: row(a),
                mask: mask(a),
                pattern,
            });
        }
    }

    fn gemm(&mut self, kind: GemmKind, m: u64, n: u64, k: u64) {
        use GemmKind::*;
        let (name, operands, result) = match kind {
            Forward => ("forward", Bf16, Bf16),
            Add => ("add", Bf16, F32),
            Int16Add => ("int16 add", Bf16, F32),
            InputGradient => ("input gradient", Bf16, Bf16),
            WeightGradient => ("weight gradient", Bf16, F32),
            Gram { allow_int16: false } => ("gram", Bf16, F32),
            Gram { allow_int16: true } => ("int16 gram", Bf16, F32),
            F32Operands => ("f32", F32, F32),
        };
        let flops = m * n * k * if matches!(kind, Gram { .. }) { 1 } else { 2 };
        self.add(format!("{name} {m} x {n} x {k}"), Work::Flops(flops), |arena| {
            let (out, a, b) = (arena.matrix(result, m, n), arena.matrix(operands, m, k), arena.matrix(operands, n, k));
            let mn_major = |matrix: Matrix| matrix.reused(operands, k, matrix.rows);
            match kind {
                Forward | F32Operands => gemm(out, Epilogue::Assign, a, b.transposed()),
                Add => gemm(out, Epilogue::Add, a, b.transposed()),
                Int16Add => Gemm { allow_int16: true, ..gemm(out, Epilogue::Add, a, b.transposed()) },
                InputGradient => gemm(out, Epilogue::Assign, a, mn_major(b)),
                WeightGradient => gemm(out, Epilogue::Assign, mn_major(a).transposed(), mn_major(b)),
                Gram { allow_int16 } => Gemm {
                    lower_only: true,
                    allow_int16,
                    ..gemm(out, Epilogue::Add, mn_major(a).transposed(), mn_major(a))
                },
            }
        });
    }

    /// With few tokens, the work is the weights' bytes, which must exceed the caches. With more, it is the dense FLOPs.
    fn linear(&mut self, is_packed: bool, tokens: u64, features: u64, k: u64) {
        let work = match tokens {
            ..=64 => Work::Bytes(features * k * if is_packed { 9 } else { 16 } / 8),
            _ => Work::Flops(2 * tokens * features * k),
        };
        self.add(format!("{} {tokens} x {features} x {k}", if is_packed { "packed" } else { "dense" }), work, |a| {
            Linear {
                input: a.matrix(Bf16, tokens, k),
                weights: a.matrix(Bf16, features, if is_packed { k / 2 } else { k }),
                indices: if is_packed {
                    a.matrix(U16, features, (k / 16).next_multiple_of(8)).cols_in(0..k / 16)
                } else {
                    Matrix::ABSENT
                },
                out: a.matrix(Bf16, tokens, features),
                accumulate: false,
            }
        });
    }

    /// The work is the bytes of the codes and of their scales, in groups of 64.
    fn quantized_linear(&mut self, levels: Levels, features: u64, k: u64) {
        let words = k * u64::from(levels.field_bits()) / 32;
        let bytes = features * (4 * words + 2 * k / 64);
        let packed = |a: &mut Arena| {
            (a.matrix(U32, features, words), a.matrix(Bf16, features, (k / 64).next_multiple_of(8)).cols_in(0..k / 64))
        };
        for tokens in [1, 8, 16] {
            self.add(format!("{levels:?} {tokens} x {features} x {k}"), Work::Bytes(bytes), |a| {
                let ((codes, scales), input, out) =
                    (packed(a), a.matrix(Bf16, tokens, k), a.matrix(Bf16, tokens, features));
                QuantizedLinear { input, codes, indices: Matrix::ABSENT, scales, out, levels, accumulate: false }
            });
        }
        self.add(format!("{levels:?} {features} x {k}"), Work::Bytes(bytes + 2 * features * k), |a| {
            let (codes, scales) = packed(a);
            Decompress { codes, scales, weights: a.matrix(Bf16, features, k), levels }
        });
    }

    /// The work is the dense FLOPs.
    fn fp8_linear(&mut self, is_packed: bool, tokens: u64, features: u64, k: u64) {
        let label = format!("{} {tokens} x {features} x {k}", if is_packed { "packed" } else { "dense" });
        self.add(label, Work::Flops(2 * tokens * features * k), |a| Fp8Linear {
            input: a.matrix(U32, tokens, k / 4),
            input_scales: a.matrix(F32, tokens, 1),
            codes: a.matrix(U32, features, if is_packed { k / 8 } else { k / 4 }),
            indices: a.optional(is_packed, U16, features, k / 16),
            scales: a.matrix(Bf16, features, 1),
            out: a.matrix(Bf16, tokens, features),
            accumulate: false,
        });
    }

    fn convolution(&mut self, images: u64) {
        let geometry =
            Geometry { channels: 64, axes: [Axis { pixels: 56, taps: 3, stride: 1, dilation: 1, padding: [1; 2] }; 2] };
        let (label, work) = (format!("{images} x 64 x 56 x 56, 3 x 3"), Work::Bytes(22 * images * 64 * 56 * 56));
        let both = |a: &mut Arena| (a.matrix(F32, images, 64 * 56 * 56), a.matrix(Bf16, images * 56 * 56, 9 * 64));
        self.add(label.clone(), work, |a| {
            let (images, patches) = both(a);
            Im2col { images, patches, geometry }
        });
        self.add(label, work, |a| {
            let (images, patches) = both(a);
            Col2im { patches, images, geometry }
        });
    }

    fn transformer(&mut self, tokens: u64, width: u64, inner: u64) {
        let (count, label) = (tokens * width, format!("{tokens} x {width}"));
        let stream = |a: &mut Arena, dtype| a.matrix(dtype, tokens, width);
        self.add(label.clone(), Work::Bytes(6 * count), |a| GatherRows {
            table: a.matrix(Bf16, VOCABULARY, width),
            picks: a.matrix(U32, tokens, 1),
            weights: Matrix::ABSENT,
            out: stream(a, F32),
            scale: 1.0,
            accumulate: false,
        });
        for rows in [tokens, 1] {
            self.add(format!("{rows} x {width}"), Work::Bytes(6 * rows * width), |a| {
                let (input, gain, out) =
                    (a.matrix(F32, rows, width), a.matrix(F32, 1, width), a.matrix(Bf16, rows, width));
                let [bias, normalized, scales] = [Matrix::ABSENT; 3];
                Norm { input, gain, bias, out, normalized, scales, epsilon: 1e-5, offset: 0.0, centers: false }
            });
        }
        self.add(label.clone(), Work::Bytes(4 * count), |a| AddBias {
            bias: a.matrix(F32, 1, width),
            out: stream(a, Bf16),
        });
        self.add(label.clone(), Work::Bytes(8 * count), |a| SoftCap {
            logits: stream(a, F32),
            gradient: Matrix::ABSENT,
            cap: 30.0,
        });
        self.add(label.clone(), Work::Bytes(4 * count), |a| InterleavedRope {
            heads: stream(a, Bf16),
            angles: a.matrix(F32, 2048, 64),
            positions: Matrix::ABSENT,
            head_dim: 64,
            inverse: false,
        });
        self.add(label, Work::Bytes(4 * count), |a| Rope {
            heads: stream(a, Bf16),
            angles: a.matrix(F32, 2048, 64),
            positions: Matrix::ABSENT,
            head_dim: 64,
            inverse: false,
        });
        self.add(format!("1 x {width}"), Work::Bytes(4 * width), |a| {
            let (source, cache) = (a.matrix(Bf16, 1, width), a.matrix(Bf16, VOCABULARY, width));
            KvCacheStore { source, slots: a.matrix(U32, 1, 1), cache }
        });
        for (head_dim, cap, seen) in
            [(64, 0.0, 2048), (128, 0.0, 2048), (256, 0.0, 2048), (256, 50.0, 2048), (128, 0.0, 512)]
        {
            let (width, sliding_window) = (width.next_multiple_of(head_dim.into()), seen as u32);
            let (label, keys_twice) = (
                format!("{tokens} x {width}, heads of {head_dim}, cap {cap}, sees {seen}"),
                seen * (4096 - seen) / 2048,
            );
            let (count, stream) = (tokens * width, |a: &mut Arena, dtype| a.matrix(dtype, tokens, width));
            self.add(label.clone(), Work::Flops(2 * count * keys_twice), |a| {
                let [queries, keys, values, out] = [(); 4].map(|()| stream(a, Bf16));
                Attention {
                    queries,
                    keys,
                    values,
                    out,
                    lse: Matrix::ABSENT,
                    window: 2048,
                    past: 0,
                    head_dim,
                    scale: 0.1,
                    sliding_window,
                    cap,
                }
            });
            self.add(label, Work::Flops(5 * count * keys_twice), |a| {
                let [queries, keys, values, out, d_out, d_queries, d_keys, d_values] =
                    [(); 8].map(|()| stream(a, Bf16));
                let [lse, deltas] = [(); 2].map(|()| a.matrix(F32, count / 2048 / u64::from(head_dim), 2048));
                let (window, scale) = (2048, 0.1);
                AttentionBackward {
                    queries,
                    keys,
                    values,
                    out,
                    lse,
                    d_out,
                    d_queries,
                    d_keys,
                    d_values,
                    deltas,
                    window,
                    head_dim,
                    scale,
                    sliding_window,
                    cap,
                }
            });
        }
        for (head_dim, cap) in [(64, 0.0), (128, 0.0), (256, 50.0)] {
            let (width, sliding_window) = (width.next_multiple_of(head_dim.into()), u32::MAX);
            for (sequences, context) in [(tokens / 128, 512), (1, 512), (1, 8192)] {
                self.add(
                    format!("{sequences} x {context} x {width}, heads of {head_dim}"),
                    Work::Bytes(4 * sequences * context * width),
                    |a| {
                        let [[queries, out], [keys, values]] =
                            [1, context].map(|rows| [(); 2].map(|()| a.matrix(Bf16, sequences * rows, width)));
                        let (positions, small_batch) = (a.matrix(U32, sequences, 1), sequences == 1);
                        AttentionDecode {
                            queries,
                            keys,
                            values,
                            positions,
                            first_pages: a.matrix(U32, sequences, 1),
                            page_table: a.matrix(U32, keys.rows / u64::from(AttentionDecode::PAGE), 1),
                            out,
                            capacity: context as u32,
                            head_dim,
                            scale: 0.1,
                            sliding_window,
                            cap,
                            small_batch,
                        }
                    },
                );
            }
        }
        self.add(format!("{tokens} x {width}"), Work::Bytes(3 * count), |a| RoundToFp8 {
            input: stream(a, Bf16),
            codes: a.matrix(U32, tokens, width / 4),
            scales: a.matrix(F32, tokens, 1),
        });
        self.add(format!("{tokens} x {width}"), Work::Bytes(2 * count), |a| ColumnMax {
            input: stream(a, Bf16),
            out: a.matrix(Bf16, 128, width),
        });
        self.add(format!("{tokens} x {width}"), Work::Bytes(3 * count), |a| TransposeToFp8 {
            input: stream(a, Bf16),
            largest: a.matrix(Bf16, 1, width),
            codes: a.matrix(U32, width, tokens / 4),
            scales: a.matrix(F32, width, 1),
        });
        self.add(format!("{tokens} x {inner}"), Work::Bytes(6 * tokens * inner), |a| {
            let [gate, up, out] = [(); 3].map(|()| a.matrix(Bf16, tokens, inner));
            Activate { gate, up, out, function: Activation::Silu, is_last_reader: false }
        });
        let slice = tokens / 4;
        self.add(format!("{slice} x {VOCABULARY}"), Work::Bytes(4 * slice * VOCABULARY), |a| CrossEntropy {
            logits: a.matrix(F32, slice, VOCABULARY),
            targets: a.matrix(U32, slice, 1),
            losses: a.matrix(F32, slice, 1),
            gradient: Matrix::ABSENT,
        });
        for sequences in [slice, 1] {
            self.add(format!("{sequences} x {VOCABULARY}"), Work::Bytes(4 * sequences * VOCABULARY), |a| {
                let [streams, tokens, shown] = [(); 3].map(|()| a.matrix(U32, sequences, 1));
                let [logits, temperatures] = [VOCABULARY, 1].map(|cols| a.matrix(F32, sequences, cols));
                Sample { logits, temperatures, streams, tokens, shown }
            });
        }
        self.add(format!("{slice} x {VOCABULARY}"), Work::Bytes(10 * slice * VOCABULARY), |a| {
            let [student, teacher, gradient] = [F32, F32, Bf16].map(|dtype| a.matrix(dtype, slice, VOCABULARY));
            KlDivergence { student, teacher, results: a.matrix(F32, slice, 2), gradient }
        });
    }

    fn training(&mut self, tokens: u64, width: u64, inner: u64) {
        let (count, label) = (tokens * width, || format!("{tokens} x {width}"));
        let stream = |a: &mut Arena, dtype| a.matrix(dtype, tokens, width);
        // Random links reach about this many rows.
        self.add(label(), Work::Bytes(12 * count), |a| {
            let (firsts, nexts) = (a.matrix(U32, VOCABULARY, 1), a.matrix(U32, tokens, 1));
            EmbedBackward { d_out: stream(a, F32), firsts, nexts, d_table: a.matrix(F32, VOCABULARY, width) }
        });
        self.add(label(), Work::Bytes(14 * count), |a| {
            let [normalized, d_out, rounded, d_input] = [Bf16, Bf16, Bf16, F32].map(|dtype| stream(a, dtype));
            NormBackward {
                normalized,
                scales: a.matrix(F32, tokens, 1),
                gain: a.matrix(F32, 1, width),
                d_out,
                d_input,
                rounded,
                offset: 0.0,
                centers: false,
            }
        });
        self.add(label(), Work::Bytes(4 * count + count / 4), |a| ColumnDot {
            a: stream(a, Bf16),
            b: stream(a, Bf16),
            out: a.matrix(F32, tokens / ColumnDot::SLICE, width),
        });
        self.add(label(), Work::Bytes(14 * count), |a| {
            let [target, output, rounded] = [F32, F32, Bf16].map(|dtype| stream(a, dtype));
            BlockError { target, output, rounded, losses: a.matrix(F32, tokens, 1) }
        });
        self.add(format!("{tokens} x {inner}"), Work::Bytes(10 * tokens * inner), |a| {
            let [gate, up, d_out, d_gate, d_up] = [(); 5].map(|()| a.matrix(Bf16, tokens, inner));
            ActivateBackward { gate, up, d_out, d_gate, d_up, function: Activation::Silu }
        });
        let (n, pattern, label) = (width * inner, Nm::TWO_OF_FOUR, || format!("{width} x {inner}"));
        self.add(label(), Work::Bytes(14 * n + n / 4), |a| {
            let rows = [(F32, n), (U8, n / 4), (Bf16, n), (F32, n / 2), (Bf16, n / 2), (Bf16, n / 2)];
            let [gradient, mask, weights, master, momentum, variance] =
                rows.map(|(dtype, cols)| a.matrix(dtype, 1, cols));
            OptimizerStep {
                gradient,
                mask,
                weights,
                master,
                momentum,
                variance,
                pattern,
                learning_rate: 1e-3,
                betas: [0.9, 0.95],
                clip: 3.0,
                is_first: false,
            }
        });
        self.add(label(), Work::Bytes(22 * n + n / 2), |a| {
            let [gradient, weights, master, momentum, variance] =
                [F32, Bf16, F32, Bf16, Bf16].map(|dtype| a.matrix(dtype, 1, n));
            let (mask, betas) = (a.matrix(U8, 1, n / 4), [0.9, 0.95]);
            MaskStep {
                gradient,
                mask,
                weights,
                master,
                momentum,
                variance,
                pattern,
                learning_rate: 1e-3,
                betas,
                fade: 0.99,
                clip: 3.0,
                is_first: false,
            }
        });
        self.add(label(), Work::Bytes(4 * n), |a| {
            let (scores, counts) = (a.matrix(F32, 1, n), a.matrix(U32, 1, n.div_ceil(Threshold::RUN)));
            Threshold {
                scores,
                safe: Matrix::ABSENT,
                counts,
                passed: Matrix::ABSENT,
                pattern,
                key: 1 << 31,
                ties_before: 0,
            }
        });
        self.add(label(), Work::Flops(n * 64 * 16), |a| {
            let (fisher, snapshots, weights) = (a.matrix(F32, 1, n), a.matrix(Bf16, 4, n), a.matrix(F32, 1, n));
            BlockObs {
                fisher,
                snapshots,
                quotas: Matrix::ABSENT,
                weights,
                pattern,
                length: 128,
                damping: 4.0,
                scales: [1.0; 4],
            }
        });
    }

    fn solver(&mut self, rows: u64, cols: u64) {
        let (count, label, pattern) = (rows * cols, || format!("{rows} x {cols}"), Nm::TWO_OF_FOUR);
        let layer = |a: &mut Arena, dtype| a.matrix(dtype, rows, cols);
        self.add(label(), Work::Bytes(6 * count), |a| Convert {
            source: layer(a, F32),
            out: layer(a, Bf16),
            reverse: false,
        });
        self.add(label(), Work::Bytes(25 * count / 8), |a| Compress {
            dense: layer(a, Bf16),
            values: a.matrix(Bf16, rows, cols / 2),
            indices: a.matrix(U16, rows, cols / 16),
        });
        // Random integers are token ids, so this many columns make them all valid.
        self.add(format!("{rows} x {VOCABULARY}"), Work::Bytes(8 * rows * VOCABULARY), |a| {
            let [source, out] = [(); 2].map(|()| a.matrix(F32, rows, VOCABULARY));
            GatherColumns { source, order: a.matrix(U32, 1, VOCABULARY), out }
        });
        self.add(label(), Work::Flops(2 * count * 512), |a| Overlap {
            scores: layer(a, Bf16),
            out: a.matrix(F32, cols, 512),
        });
        self.add(label(), Work::Bytes(8 * count), |a| Split {
            source: layer(a, F32),
            high: layer(a, Bf16),
            low: layer(a, Bf16),
            negate: false,
        });
        self.add(label(), Work::Bytes(4 * count), |a| Fill { out: layer(a, F32), value: 1.0 });
        self.add(label(), Work::Bytes(10 * count), |a| ScaleAndAdd {
            factor: a.matrix(F32, 1, 1),
            addend: layer(a, Bf16),
            out: layer(a, F32),
        });
        self.add(label(), Work::Bytes(8 * count), |a| ScaleColumns {
            source: layer(a, F32),
            minus: Matrix::ABSENT,
            scales: a.matrix(F32, 1, cols),
            out: layer(a, F32),
        });
        self.add(label(), Work::Bytes(6 * count), |a| RowDot {
            a: layer(a, F32),
            b: layer(a, Bf16),
            out: a.matrix(F32, rows, 1),
        });
        self.add(format!("{cols} x {cols}"), Work::Bytes(6 * cols * cols), |a| Correlation {
            lower: a.matrix(F32, cols, cols),
            scales: a.matrix(F32, 1, cols),
            out: a.matrix(F32, cols, cols),
            diagonal: 1.0,
        });
        self.add("64 x 64".into(), Work::Flops(2 * 64 * 64 * 64 / 3), |a| CholeskyTile {
            matrix: a.matrix(F32, 64, 64),
            inverse: a.matrix(F32, 64, 64),
            failure: a.matrix(U32, 1, 1),
            first_column: 0,
        });
        self.add(format!("{rows} x 128"), Work::Flops(rows * 128 * 64), |a| SparseGptSweep {
            weights: a.matrix(F32, rows, 128),
            factor: a.matrix(F32, 128, 128),
            errors: a.matrix(F32, rows, 128),
            mask: a.matrix(U8, rows, 32),
            pattern,
        });
        self.add(label(), Work::Bytes(14 * count + count / 2), |a| AdmmProject {
            dense: layer(a, F32),
            state: layer(a, F32),
            step: layer(a, Bf16),
            mask: a.matrix(U8, rows, cols / 4),
            pattern,
            penalty: 0.5,
            eagerness: 0.8,
        });
    }

    /// The kernels of quantization, for a layer in groups of 64.
    fn rounding(&mut self, levels: Levels, rows: u64, cols: u64) {
        let (count, label, betas) = (rows * cols, || format!("{rows} x {cols}, {levels:?}"), [0.9, 0.95]);
        let layer = |a: &mut Arena, dtype| a.matrix(dtype, rows, cols);
        let groups = |a: &mut Arena, dtype| a.matrix(dtype, rows, cols / 64);
        // Each try of each sign costs two products and two `fma`s for a weight.
        for (super_block, suffix) in [(0, ""), (4, ", super-blocks")] {
            self.add(label() + suffix, Work::Flops(count * 2 * 16 * 6), |a| ScaleSearch {
                weights: layer(a, F32),
                importance: a.matrix(F32, 1, cols),
                scales: groups(a, F32),
                codes: Matrix::ABSENT,
                levels,
                ratios: [0.8, 0.02],
                tries: 16,
                super_block,
                is_signed: true,
            });
        }
        self.add(format!("{rows} x 128, {levels:?}"), Work::Flops(rows * 128 * 128), |a| GptqSweep {
            weights: a.matrix(F32, rows, 128),
            factor: a.matrix(F32, 128, 128),
            order: a.matrix(U32, 1, 128),
            scales: groups(a, F32),
            layer: layer(a, F32),
            errors: a.matrix(F32, rows, 128),
            levels,
        });
        self.add(label(), Work::Bytes(7 * count), |a| Dequantize {
            codes: layer(a, F32),
            scales: groups(a, F32),
            weights: layer(a, Bf16),
            bytes: layer(a, U8),
            levels,
        });
        self.add(label(), Work::Bytes(22 * count), |a| CodeStep {
            gradient: layer(a, F32),
            scales: groups(a, F32),
            codes: layer(a, F32),
            momentum: layer(a, Bf16),
            variance: layer(a, Bf16),
            weights: layer(a, Bf16),
            levels,
            learning_rate: 1e-2,
            betas,
            pull: 1e-2,
        });
        self.add(label(), Work::Bytes(8 * count), |a| ScaleStep {
            gradient: layer(a, F32),
            codes: layer(a, F32),
            units: Matrix::ABSENT,
            master: groups(a, F32),
            momentum: groups(a, Bf16),
            variance: groups(a, Bf16),
            scales: groups(a, F32),
            levels,
            learning_rate: 1e-3,
            betas,
        });
    }
}

pub fn all(is_gpu: bool) -> Vec<Case> {
    let (count, tokens, width, inner) =
        if is_gpu { (1 << 28, 16_384, 4096, 11_008) } else { (1 << 24, 2048, 640, 1536) };
    let mut cases = Cases::default();
    cases.streaming(count, F32);
    cases.streaming(count, Bf16);
    for [m, n, k] in [
        [width, width, width],
        [tokens, width, width],
        [tokens, 3 * width, width],
        [tokens, inner, width],
        [tokens, width, inner],
    ] {
        cases.gemm(GemmKind::Forward, m, n, k);
    }
    // A GPU has narrower tiles for these: a small model's layer, and a step of many sequences.
    cases.gemm(GemmKind::Forward, tokens / 2, 576, 1536);
    cases.gemm(GemmKind::Forward, 300, width / 2, 2 * width);
    cases.gemm(GemmKind::Add, tokens, width, inner);
    cases.gemm(GemmKind::InputGradient, tokens, width, inner);
    cases.gemm(GemmKind::WeightGradient, inner, width, tokens);
    cases.gemm(GemmKind::WeightGradient, 960, 576, tokens / 2);
    for side in [width, inner] {
        cases.gemm(GemmKind::Gram { allow_int16: false }, side, side, tokens);
    }
    cases.gemm(GemmKind::F32Operands, width, width, width);
    // Only the CPU has int16 kernels.
    if !is_gpu {
        cases.gemm(GemmKind::Int16Add, width, inner, inner);
        for side in [width, inner] {
            cases.gemm(GemmKind::Gram { allow_int16: true }, side, side, tokens);
        }
    }
    for few in [1, 8, 16, 32, 64] {
        [false, true]
            .into_iter()
            .for_each(|is_packed| cases.linear(is_packed, few, if is_gpu { 2 * inner } else { 49_152 }, width));
    }
    for levels in [Levels::Int4, Levels::Iq4, Levels::Int8, Levels::Fp8] {
        cases.quantized_linear(levels, if is_gpu { 6 * inner } else { 98_304 }, width);
    }
    for many in if is_gpu { vec![2048, tokens] } else { vec![tokens] } {
        for [features, k] in [[width, width], [3 * width, width], [2 * inner, width], [width, inner]] {
            cases.linear(true, many, features, k);
            // A CPU has only a plain loop for fp8 inputs.
            let many = if is_gpu { many } else { 8 };
            [false, true].into_iter().for_each(|is_packed| cases.fp8_linear(is_packed, many, features, k));
        }
    }
    cases.experts(tokens, if is_gpu { 128 } else { 8 });
    cases.delta_net(tokens);
    cases.latent_attention(tokens);
    cases.convolution(tokens / 256);
    cases.transformer(tokens, width, inner);
    cases.training(tokens, width, inner);
    cases.solver(width, inner);
    [Levels::Int4, Levels::Iq4].into_iter().for_each(|levels| cases.rounding(levels, inner, width));
    cases.0
}
