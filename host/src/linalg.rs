//! Cholesky factors, inverses and long sums, written once over the device.

use tb_kernels::ops::{CholeskyTile, ColumnDot, Epilogue, Fill, Gemm, Split};

use crate::device::{Arena, Engine, View, gemm};
use crate::types::{DType, Matrix, Result};

/// A recursive, blocked Cholesky factorization of one symmetric matrix, with its device memory.
#[derive(Clone, Copy)]
pub struct Cholesky {
    /// The matrix `A`, of which the lower triangle counts. Factoring destroys it.
    pub matrix: Matrix,
    /// `X`, lower triangular, with `A⁻¹ = Xᵀ X`: the inverse of the Cholesky factor.
    pub inverse_factor: Matrix,
    failure: Matrix,
    /// Optional: memory for the high and low bf16 halves of f32 operands.
    halves: Matrix,
}

/// Below this side, three bf16 GEMMs on tensor cores are no faster than one in f32.
const MIN_SPLIT_SIDE: u64 = 512;

impl Cholesky {
    /// Plans for a matrix of this side.
    pub fn new(arena: &mut Arena, side: u64) -> Self {
        let [matrix, inverse_factor] = [(); 2].map(|()| arena.matrix(DType::F32, side, side));
        Self { matrix, inverse_factor, failure: arena.matrix(DType::U32, 1, 1), halves: Matrix::ABSENT }
    }

    /// Moves the large GEMMs onto tensor cores, as bf16x3. That keeps about 16 bits of each operand, which is enough
    /// for a well-conditioned matrix. The memory that this plans is in use only during a call.
    pub fn on_tensor_cores(self, arena: &mut Arena) -> Self {
        let padded = self.matrix.rows.next_multiple_of(8);
        Self { halves: arena.optional(padded >= MIN_SPLIT_SIDE, DType::Bf16, 1, 2 * padded * padded), ..self }
    }

    /// Runs an f32 GEMM as it is, or as bf16x3: `low high + high low + high high` of its operands' halves.
    fn multiply(&self, engine: &Engine, op: Gemm) -> Result<()> {
        let sizes = [op.a, op.b].map(|operand| operand.rows * operand.cols.next_multiple_of(8));
        if 2 * (sizes[0] + sizes[1]) > self.halves.cols || op.out.rows.min(op.out.cols).min(op.depth()) < MIN_SPLIT_SIDE
        {
            return engine.run(op);
        }
        let split = |source: Matrix, start: u64, size: u64, negate| {
            let half = |start: u64| {
                self.halves
                    .cols_in(start..start + size)
                    .reused(DType::Bf16, source.rows, size / source.rows)
                    .cols_in(0..source.cols)
            };
            let (high, low) = (half(start), half(start + size));
            engine.run(Split { source, high, low, negate }).map(|()| [high, low])
        };
        let (left, right) =
            (split(op.a, 0, sizes[0], op.epilogue.negates())?, split(op.b, 2 * sizes[0], sizes[1], false)?);
        let first = if op.epilogue.accumulates() { Epilogue::Add } else { Epilogue::Assign };
        [(left[1], right[0], first), (left[0], right[1], Epilogue::Add), (left[0], right[0], Epilogue::Add)]
            .into_iter()
            .try_for_each(|(a, b, epilogue)| engine.run(Gemm { a, b, epilogue, ..op }))
    }

    /// Computes `X`. If `A` is not positive definite, returns the first column that shows it.
    pub fn factor(&self, engine: &Engine) -> Result<Option<u32>> {
        engine.upload(self.failure, &[0u32])?;
        engine.run(Fill { out: self.inverse_factor, value: 0.0 })?;
        self.factor_block(engine, 0, self.matrix.rows)?;
        let mut failure = [0u32];
        engine.download(self.failure, &mut failure)?;
        Ok(failure[0].checked_sub(1))
    }

    /// After [`Self::factor`], puts the lower triangle of `A⁻¹` in the place of `A`.
    pub fn invert(&self, engine: &Engine) -> Result<()> {
        let side = self.matrix.rows;
        // Rows from `top` on are the only ones that reach those columns, so bands skip most of the zeros.
        let band = side.div_ceil(4).next_multiple_of(256);
        for top in (0..side).step_by(band as usize) {
            let (rows, bottom) = (self.inverse_factor.rows_in(top..side), side.min(top + band));
            let out = self.matrix.rows_in(top..bottom).cols_in(0..bottom);
            self.multiply(
                engine,
                gemm(out, Epilogue::Assign, rows.cols_in(top..bottom).transposed(), rows.cols_in(0..bottom)),
            )?;
        }
        Ok(())
    }

    /// Factors and inverts the diagonal block of this side that starts at row and column `first`.
    fn factor_block(&self, engine: &Engine, first: u64, side: u64) -> Result<()> {
        const TILE: u64 = CholeskyTile::MAX_SIDE as u64;
        let [a, x] = [self.matrix, self.inverse_factor].map(|whole| whole.window(first, first, side, side));
        if side <= TILE {
            return engine.run(CholeskyTile {
                matrix: a,
                inverse: x,
                failure: self.failure,
                first_column: first as u32,
            });
        }
        let (head, tail) = ((side / 2).next_multiple_of(TILE), side - (side / 2).next_multiple_of(TILE));
        let quarters = |whole: Matrix| {
            [whole.window(0, 0, head, head), whole.window(head, 0, tail, head), whole.window(head, head, tail, tail)]
        };
        let ([_, a21, a22], [x11, x21, x22]) = (quarters(a), quarters(x));
        // The lower left quarters take turns to hold the factor's quarter `l21` and its product with `x11`.
        let (l21, l21_x11) = (x21, a21);
        self.factor_block(engine, first, head)?;
        self.multiply(engine, gemm(l21, Epilogue::Assign, a21, x11.transposed()))?;
        self.multiply(engine, Gemm { lower_only: true, ..gemm(a22, Epilogue::Subtract, l21, l21.transposed()) })?;
        self.factor_block(engine, first + head, tail)?;
        self.multiply(engine, gemm(l21_x11, Epilogue::Assign, l21, x11))?;
        self.multiply(engine, gemm(x21, Epilogue::AssignNegated, x22, l21_x11))
    }
}

/// Sums the rows of a matrix by a tree reduction, in a fixed order.
#[derive(Clone, Copy)]
pub struct ColumnSums([Matrix; 2]);

impl ColumnSums {
    /// Plans for matrices up to this size.
    pub fn new(arena: &mut Arena, rows: u64, cols: u64) -> Self {
        Self([1, 2].map(|level| arena.matrix(DType::F32, rows.div_ceil(ColumnDot::SLICE.pow(level)), cols)))
    }

    /// Makes the one row of `out` the sum of the rows of `a`, each times that of `b` if it is present.
    pub fn sum(&self, engine: &Engine, mut a: Matrix, mut b: Matrix, out: Matrix) -> Result<()> {
        for level in self.0.iter().cycle() {
            if a.rows <= ColumnDot::SLICE {
                break;
            }
            let partial = level.reused(DType::F32, a.rows.div_ceil(ColumnDot::SLICE), a.cols);
            engine.run(ColumnDot { a, b, out: partial })?;
            (a, b) = (partial, Matrix::ABSENT);
        }
        engine.run(ColumnDot { a, b, out })
    }
}
