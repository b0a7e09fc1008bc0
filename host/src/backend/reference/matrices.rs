//! Copies, scalings and products.

use tb_kernels::ops::*;

use super::elements::{Elements, slot_sum};
use crate::types::Matrix;

pub fn convert(Convert { source, out, reverse }: Convert) {
    let from = |index, length| if reverse { length - 1 - index } else { index };
    out.put_all(|row, col| source.value(from(row, out.rows), from(col, out.cols)));
}

pub fn fill(Fill { out, value }: Fill) {
    out.put_all(|_, _| value);
}

pub fn scale_columns(ScaleColumns { source, minus, scales, out }: ScaleColumns) {
    out.put_all(|row, col| {
        let value = source.value(row, col);
        (if minus.is_present() { value - minus.value(row, col) } else { value }) * scales.value(0, col)
    });
}

pub fn row_dot(RowDot { a, b, out }: RowDot) {
    out.put_all(|row, _| slot_sum(a.cols, |sum, col| a.value(row, col).mul_add(b.value(row, col), sum)));
}

pub fn matmul(op: Gemm) {
    let element = |operand: Matrix, depth_major, outer, depth| {
        if depth_major { operand.value(depth, outer) } else { operand.value(outer, depth) }
    };
    op.out.put_all(|row, col| {
        let start = if op.epilogue.accumulates() { op.out.value(row, col) } else { 0.0 };
        (0..op.depth()).fold(start, |sum, depth| {
            let (a, b) = (element(op.a, op.a_mn_major, row, depth), element(op.b, op.b_mn_major, col, depth));
            (if op.epilogue.negates() { -a } else { a }).mul_add(b, sum)
        })
    });
}

pub fn column_dot(ColumnDot { a, b, out }: ColumnDot) {
    out.put_all(|slice, col| {
        let rows = (0..a.rows).skip((slice * ColumnDot::SLICE) as usize).take(ColumnDot::SLICE as usize);
        rows.fold(0.0, |sum, row| {
            if b.is_present() { a.value(row, col).mul_add(b.value(row, col), sum) } else { sum + a.value(row, col) }
        })
    });
}

pub fn gather_columns(GatherColumns { source, order, out }: GatherColumns) {
    let from = |col| Some(u64::from(order.word(0, col))).filter(|&from| from < source.cols);
    out.put_all(|row, col| from(col).map_or(f32::NAN, |from| source.value(row, from)));
}

pub fn split(Split { source, high, low, negate }: Split) {
    let x = |row, col| if negate { -source.value(row, col) } else { source.value(row, col) };
    high.put_all(x);
    low.put_all(|row, col| x(row, col) - high.value(row, col));
}

pub fn linear(Linear { input, weights, indices, out, accumulate }: Linear) {
    out.put_all(|token, feature| {
        let depth = |kept: u64| match indices.is_present() {
            true => kept / 2 * 4 + u64::from(indices.word(feature, kept / 8) >> (kept % 8 * 2) & 3),
            false => kept,
        };
        let start = if accumulate { out.value(token, feature) } else { 0.0 };
        (0..weights.cols)
            .fold(start, |sum, kept| weights.value(feature, kept).mul_add(input.value(token, depth(kept)), sum))
    });
}
