//! A random, valid case of each operation.

use fastrand::Rng;
use tb_kernels::ops::*;
use tb_kernels::{MAX_GROUP, Nm};

use super::image::{Image, encode};
use super::{Case, Draw, oracle, places};
use crate::device::Op;
use crate::types::DType::{Bf16, F16, F32, U32};
use crate::types::{DType, Matrix};

/// A large, finite, negative number in every float type.
const POISON: u32 = 0xcdcd_cdcd;

#[derive(Clone, Copy, PartialEq)]
enum Values {
    /// Around 1 in size.
    Ordinary,
    /// From -4 to 4: full of ties, and summed exactly.
    SmallIntegers,
    /// Ordinary, with a rare hostile one, so that long sums stay informative.
    Sprinkled,
    /// Any bits, signed zeros, subnormals, infinities and NaN.
    Hostile,
}

struct Builder {
    rng: Rng,
    image: Image,
    values: Values,
    /// Whether rows start on 16 bytes, which the fast paths need.
    aligned: bool,
}

impl Builder {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn float(&mut self) -> DType {
        self.pick(&[F32, F16, Bf16])
    }

    fn pattern(&mut self) -> Nm {
        let any = self.rng.u32(2..=MAX_GROUP);
        match self.pick(&[0, 0, 0, 4, 8, 16, 32, any, any]) {
            0 => Nm::TWO_OF_FOUR,
            m => Nm { n: self.rng.u32(1..m), m },
        }
    }

    fn word(&mut self, dtype: DType) -> u32 {
        let sign = 1 << (8 * dtype.bytes() - 1);
        match self.values {
            Values::SmallIntegers => encode(dtype, self.rng.i32(-4..=4) as f32),
            Values::Hostile | Values::Sprinkled if self.values == Values::Hostile || self.rng.u32(..500) == 0 => {
                let (infinity, any, subnormal) = (encode(dtype, f32::INFINITY), self.rng.u32(..), self.rng.u32(1..100));
                let size =
                    self.pick(&[0, subnormal, infinity - 1, infinity, infinity + 1, encode(dtype, 1.0), any, any, any]);
                size ^ self.pick(&[0, sign])
            }
            _ => encode(dtype, (self.rng.f32() + self.rng.f32() - 1.0) * 2.0),
        }
    }

    fn matrix(
        &mut self,
        dtype: DType,
        rows: u64,
        cols: u64,
        mut word: impl FnMut(&mut Self, (u64, u64)) -> u32,
    ) -> Matrix {
        let (stride, skew) = match self.aligned {
            true => (cols.next_multiple_of(8) + self.pick(&[0, 0, 8]), 0),
            false => (cols + self.rng.u64(..3), self.rng.u64(..8)),
        };
        let matrix = self.image.grow(dtype, [rows, cols, stride, skew]);
        for place in places(matrix) {
            let word = word(self, place);
            self.image.set_word(matrix, place, word);
        }
        matrix
    }

    fn input(&mut self, dtype: DType, rows: u64, cols: u64) -> Matrix {
        self.matrix(dtype, rows, cols, |this, _| this.word(dtype))
    }

    fn output(&mut self, dtype: DType, rows: u64, cols: u64) -> Matrix {
        self.matrix(dtype, rows, cols, |_, _| POISON)
    }

    fn any_input(&mut self, rows: u64, cols: u64) -> Matrix {
        let dtype = self.float();
        self.input(dtype, rows, cols)
    }

    fn any_output(&mut self, rows: u64, cols: u64) -> Matrix {
        let dtype = self.float();
        self.output(dtype, rows, cols)
    }

    fn maybe(&mut self, matrix: impl FnOnce(&mut Self) -> Matrix) -> Matrix {
        if self.rng.u32(..3) == 0 { Matrix::ABSENT } else { matrix(self) }
    }

    fn scalar(&mut self) -> f32 {
        f32::from_bits(self.word(F32))
    }

    /// Token ids, now and then one past the vocabulary.
    fn tokens(&mut self, count: u64, vocabulary: u64) -> Matrix {
        self.matrix(U32, count, 1, |this, _| this.rng.u32(..=vocabulary as u32))
    }

    fn mask_output(&mut self, pattern: Nm, rows: u64, cols: u64) -> Matrix {
        self.output(pattern.mask_dtype(), rows, cols / u64::from(pattern.m))
    }

    fn mask_input(&mut self, pattern: Nm, rows: u64, cols: u64) -> Matrix {
        self.matrix(pattern.mask_dtype(), rows, cols / u64::from(pattern.m), |this, _| this.rng.u32(..))
    }

    /// Hostile values would leave a bound with nothing to say.
    fn tame_values(&mut self) {
        self.values = self.pick(&[Values::Ordinary, Values::SmallIntegers]);
    }
}

pub fn build(name: &str, Draw { seed, sizes: [rows, cols, depth] }: Draw) -> Option<Case> {
    let mut rng = Rng::with_seed(seed);
    let values = [Values::Ordinary, Values::SmallIntegers, Values::Sprinkled, Values::Hostile][rng.usize(..4)];
    let mut builder = Builder { aligned: rng.u32(..3) > 0, rng, image: Image::new(), values };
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
            EhapImportance { weights, fisher, scores: b.any_output(1, long), damping: b.scalar() }.into()
        }
        "NmMask24" => NmMask24 { scores: b.any_input(1, long), mask: b.mask_output(Nm::TWO_OF_FOUR, 1, long) }.into(),
        "NmMaskGeneric" => {
            NmMaskGeneric { scores: b.any_input(1, long), mask: b.mask_output(pattern, 1, long), pattern }.into()
        }
        "ApplyMask" => {
            ApplyMask { weights: b.any_input(1, long), mask: b.mask_input(pattern, 1, long), pattern }.into()
        }

        "Convert" => {
            Convert { source: b.any_input(rows, cols), out: b.any_output(rows, cols), reverse: b.rng.bool() }.into()
        }
        "Fill" => Fill { out: b.any_output(rows, cols), value: b.scalar() }.into(),
        "ScaleColumns" => {
            let (source, minus) = (b.any_input(rows, cols), b.maybe(|b| b.any_input(rows, cols)));
            ScaleColumns { source, minus, scales: b.input(F32, 1, cols), out: b.any_output(rows, cols) }.into()
        }
        "RowDot" => RowDot { a: b.any_input(few, long), b: b.any_input(few, long), out: b.output(F32, few, 1) }.into(),
        "MatMul" => matmul(b, rows, cols, depth).into(),

        "Embed" => {
            Embed { table: b.any_input(depth, cols), tokens: b.tokens(rows, depth), out: b.any_output(rows, cols) }
                .into()
        }
        "RmsNorm" => {
            let (input, gain) = (b.input(F32, few, long), b.input(F32, 1, long));
            RmsNorm { input, gain, out: b.output(Bf16, few, long), epsilon: b.pick(&[1e-5, 0.0]) }.into()
        }
        "Rope" => {
            let (width, heads) = (2 * (1 + cols % 64), b.rng.u64(..4));
            Rope { heads: b.input(Bf16, rows, heads * width), angles: b.input(F32, 1 + depth, width) }.into()
        }
        "Attention" => attention(b, rows, cols, depth).into(),
        "SwiGlu" => {
            SwiGlu { gate: b.input(Bf16, rows, cols), up: b.input(Bf16, rows, cols), out: b.output(Bf16, rows, cols) }
                .into()
        }
        "CrossEntropy" => CrossEntropy {
            logits: b.input(F32, few, long),
            targets: b.tokens(few, long),
            losses: b.output(F32, few, 1),
        }
        .into(),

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
        Op::Attention(op) => vec![("out", oracle::attention(&image, op))],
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
        window: window as u32,
        head_width: width as u32,
        scale: b.pick(&[1.0, 4.0]) / (width as f32).sqrt(),
    }
}
