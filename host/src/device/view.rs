//! Views of matrices, and a constructor for GEMMs.

use std::ops::Range;

use tb_kernels::ops::{Epilogue, Gemm};

use crate::types::{DType, Matrix};

/// Other ways to see a matrix's memory. A view outside its matrix is a fault of the caller, and panics.
pub trait View {
    /// A range of rows.
    fn rows_in(self, rows: Range<u64>) -> Matrix;
    /// A range of columns.
    fn cols_in(self, cols: Range<u64>) -> Matrix;
    /// The start of a contiguous matrix's memory, as a matrix of any type and shape that fits.
    fn reused(self, dtype: DType, rows: u64, cols: u64) -> Matrix;
    /// A contiguous matrix as one row.
    fn flat(self) -> Matrix;

    /// The first rows. An absent matrix stays so.
    fn top(self, rows: u64) -> Matrix;

    /// A range of rows. An absent matrix stays so.
    fn rows_if_any(self, rows: Range<u64>) -> Matrix;
    /// The bytes of its elements.
    fn bytes(self) -> usize;
    /// Its transpose, as an operand of [`gemm`].
    fn transposed(self) -> Operand;
}

impl View for Matrix {
    fn rows_in(self, rows: Range<u64>) -> Matrix {
        assert!(rows.start <= rows.end && rows.end <= self.rows, "rows {rows:?} of {self:?}");
        self.window(rows.start, 0, rows.end - rows.start, self.cols)
    }

    fn cols_in(self, cols: Range<u64>) -> Matrix {
        assert!(cols.start <= cols.end && cols.end <= self.cols, "columns {cols:?} of {self:?}");
        self.window(0, cols.start, self.rows, cols.end - cols.start)
    }

    fn reused(self, dtype: DType, rows: u64, cols: u64) -> Matrix {
        let fits = rows * cols * dtype.bytes() <= self.rows * self.cols * self.dtype.bytes();
        assert!(fits && is_contiguous(&self), "{rows} x {cols} of {dtype:?} in {self:?}");
        Matrix { address: self.address, rows, cols, stride: cols, dtype }
    }

    fn top(self, rows: u64) -> Matrix {
        self.rows_if_any(0..rows)
    }

    fn rows_if_any(self, rows: Range<u64>) -> Matrix {
        if self.is_present() { self.rows_in(rows) } else { self }
    }

    fn flat(self) -> Matrix {
        self.reused(self.dtype, 1, self.rows * self.cols)
    }

    fn bytes(self) -> usize {
        (self.rows * self.cols * self.dtype.bytes()) as usize
    }

    fn transposed(self) -> Operand {
        Operand { matrix: self, transposed: true }
    }
}

pub(super) fn is_contiguous(matrix: &Matrix) -> bool {
    matrix.rows <= 1 || matrix.stride == matrix.cols
}

/// A matrix or its transpose.
#[derive(Clone, Copy)]
pub struct Operand {
    matrix: Matrix,
    transposed: bool,
}

impl From<Matrix> for Operand {
    fn from(matrix: Matrix) -> Self {
        Self { matrix, transposed: false }
    }
}

/// The GEMM that computes `a b`, with `a` as M x K and `b` as K x N, and applies `epilogue` to `out`.
pub fn gemm(out: Matrix, epilogue: Epilogue, a: impl Into<Operand>, b: impl Into<Operand>) -> Gemm {
    let (a, b) = (a.into(), b.into());
    let (a_mn_major, b_mn_major) = (a.transposed, !b.transposed);
    Gemm { a: a.matrix, b: b.matrix, out, a_mn_major, b_mn_major, epilogue, lower_only: false, allow_int16: false }
}
