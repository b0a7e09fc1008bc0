//! GEMMs, linear layers and dot products.

use tb_kernels::ops::*;

use super::checks::{FLOAT, absent_or, all, is, shape};
use super::elements::{Elements, slot_sum};
use super::operation::Operation;
use crate::types::DType::{Bf16, F32, U16};
use crate::types::Matrix;

impl Operation for Gemm {
    fn is_valid(&self) -> bool {
        let stored = |outer, mn_major| if mn_major { (self.depth(), outer) } else { (outer, self.depth()) };
        let types_fit = match (self.a.dtype, self.out.dtype) {
            (F32, F32) => !self.allow_int16,
            (Bf16, F32) => !self.epilogue.negates(),
            (Bf16, Bf16) => self.epilogue == Epilogue::Assign,
            _ => false,
        };
        types_fit
            && self.out.is_present()
            && is(self.a, &[self.a.dtype], stored(self.out.rows, self.a_mn_major))
            && is(self.b, &[self.a.dtype], stored(self.out.cols, self.b_mn_major))
            && (!self.lower_only || self.out.rows == self.out.cols)
    }

    unsafe fn reference(self) {
        let element = |operand: Matrix, mn_major, outer, depth| {
            if mn_major { operand.value(depth, outer) } else { operand.value(outer, depth) }
        };
        self.out.put_all(|row, col| {
            let start = if self.epilogue.accumulates() { self.out.value(row, col) } else { 0.0 };
            (0..self.depth()).fold(start, |sum, depth| {
                let (a, b) =
                    (element(self.a, self.a_mn_major, row, depth), element(self.b, self.b_mn_major, col, depth));
                (if self.epilogue.negates() { -a } else { a }).mul_add(b, sum)
            })
        });
    }
}

/// Whether rows start on 16 bytes, and less than 4 GiB apart.
pub(super) fn has_usual_rows(matrix: &Matrix) -> bool {
    matrix.has_aligned_rows() && matrix.stride < 1 << 30
}

/// The input that a feature's `stored`-th weight multiplies, by optional 2:4 indices.
pub(super) fn input_of(indices: Matrix, feature: u64, stored: u64) -> u64 {
    match indices.is_present() {
        true => stored / 2 * 4 + u64::from(indices.word(feature, stored / 8) >> (stored % 8 * 2) & 3),
        false => stored,
    }
}

impl Operation for Linear {
    fn is_valid(&self) -> bool {
        let (depth, features) = (self.input.cols, self.out.cols);
        depth > 0
            && depth.is_multiple_of(Linear::STEP)
            && [self.input, self.weights, self.indices].iter().all(has_usual_rows)
            && is(self.input, &[Bf16], (self.out.rows, depth))
            && is(self.weights, &[Bf16], (features, if self.indices.is_present() { depth / 2 } else { depth }))
            && absent_or(self.indices, &[U16], (features, depth / 16))
            && is(self.out, if self.accumulate { &[F32] } else { &[F32, Bf16] }, shape(self.out))
            && features.max(depth).max(self.out.rows) < 1 << 30
    }

    unsafe fn reference(self) {
        let Self { input, weights, indices, out, accumulate } = self;
        out.put_all(|token, feature| {
            let depth = |stored: u64| input_of(indices, feature, stored);
            let start = if accumulate { out.value(token, feature) } else { 0.0 };
            (0..weights.cols)
                .fold(start, |sum, kept| weights.value(feature, kept).mul_add(input.value(token, depth(kept)), sum))
        });
    }
}

impl Operation for RowDot {
    fn is_valid(&self) -> bool {
        all(&[self.a, self.b], FLOAT, shape(self.a)) && is(self.out, &[F32], (self.a.rows, 1))
    }

    unsafe fn reference(self) {
        let Self { a, b, out } = self;
        out.put_all(|row, _| slot_sum(a.cols, |sum, col| a.value(row, col).mul_add(b.value(row, col), sum)));
    }
}

impl Operation for ColumnDot {
    fn is_valid(&self) -> bool {
        is(self.a, FLOAT, shape(self.a))
            && absent_or(self.b, FLOAT, shape(self.a))
            && is(self.out, &[F32], (self.a.rows.div_ceil(ColumnDot::SLICE), self.a.cols))
    }

    unsafe fn reference(self) {
        let Self { a, b, out } = self;
        out.put_all(|slice, col| {
            let rows = (0..a.rows).skip((slice * ColumnDot::SLICE) as usize).take(ColumnDot::SLICE as usize);
            rows.fold(0.0, |sum, row| {
                if b.is_present() { a.value(row, col).mul_add(b.value(row, col), sum) } else { sum + a.value(row, col) }
            })
        });
    }
}
