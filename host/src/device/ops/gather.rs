//! Gathers of rows and columns, and the backward pass of an embedding.

use tb_kernels::ops::*;

use super::checks::{FLOAT, absent_or, is, shape};
use super::elements::Elements;
use super::operation::Operation;
use crate::types::DType::{F32, U32};

impl Operation for GatherColumns {
    fn is_valid(&self) -> bool {
        is(self.source, &[F32], shape(self.source))
            && is(self.order, &[U32], (1, self.order.cols))
            && is(self.out, &[F32], (self.source.rows, self.order.cols))
    }

    unsafe fn reference(self) {
        let Self { source, order, out } = self;
        let from = |col| Some(u64::from(order.word(0, col))).filter(|&from| from < source.cols);
        out.put_all(|row, col| from(col).map_or(f32::NAN, |from| source.value(row, from)));
    }
}

impl Operation for GatherRows {
    fn is_valid(&self) -> bool {
        is(self.table, FLOAT, shape(self.table))
            && is(self.picks, &[U32], (self.out.rows, self.picks.cols))
            && absent_or(self.weights, &[F32], shape(self.picks))
            && is(self.out, FLOAT, (self.out.rows, self.table.cols))
    }

    unsafe fn reference(self) {
        let Self { table, picks, weights, out, scale, accumulate } = self;
        out.put_all(|row, col| {
            let known = (0..picks.cols).filter(|&choice| u64::from(picks.word(row, choice)) < table.rows);
            known.fold(if accumulate { out.value(row, col) } else { 0.0 }, |sum, choice| {
                let weight = if weights.is_present() { weights.value(row, choice) } else { 1.0 };
                (scale * weight).mul_add(table.value(picks.word(row, choice).into(), col), sum)
            })
        });
    }
}

impl Operation for EmbedBackward {
    fn is_valid(&self) -> bool {
        is(self.d_table, &[F32], shape(self.d_table))
            && is(self.d_out, &[F32], (self.d_out.rows, self.d_table.cols))
            && is(self.firsts, &[U32], (self.d_table.rows, 1))
            && is(self.nexts, &[U32], (self.d_out.rows, 1))
    }

    unsafe fn reference(self) {
        let Self { d_out, firsts, nexts, d_table } = self;
        d_table.put_all(|token, col| {
            let next =
                |&row: &u64| (row < d_out.rows).then(|| u64::from(nexts.word(row, 0))).filter(|&next| next > row);
            let chain = std::iter::successors(Some(firsts.word(token, 0).into()), next).filter(|&row| row < d_out.rows);
            chain.fold(d_table.value(token, col), |sum, row| sum + d_out.value(row, col))
        });
    }
}
