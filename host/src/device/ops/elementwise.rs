//! Operations in which an output element depends on one element of each input.

use tb_kernels::ops::*;

use super::checks::{FLOAT, absent_or, all, is, shape};
use super::elements::Elements;
use super::operation::Operation;
use crate::types::DType::{Bf16, F32};

impl Operation for Convert {
    fn is_valid(&self) -> bool {
        all(&[self.source, self.out], FLOAT, shape(self.out))
    }

    unsafe fn reference(self) {
        let Self { source, out, reverse } = self;
        let from = |index, length| if reverse { length - 1 - index } else { index };
        out.put_all(|row, col| source.value(from(row, out.rows), from(col, out.cols)));
    }
}

impl Operation for Split {
    fn is_valid(&self) -> bool {
        is(self.source, &[F32], shape(self.source)) && all(&[self.high, self.low], &[Bf16], shape(self.source))
    }

    unsafe fn reference(self) {
        let Self { source, high, low, negate } = self;
        let x = |row, col| if negate { -source.value(row, col) } else { source.value(row, col) };
        high.put_all(x);
        low.put_all(|row, col| x(row, col) - high.value(row, col));
    }
}

impl Operation for Fill {
    fn is_valid(&self) -> bool {
        is(self.out, FLOAT, shape(self.out))
    }

    unsafe fn reference(self) {
        let Self { out, value } = self;
        out.put_all(|_, _| value);
    }
}

impl Operation for ScaleAndAdd {
    fn is_valid(&self) -> bool {
        is(self.out, FLOAT, shape(self.out))
            && absent_or(self.addend, FLOAT, shape(self.out))
            && absent_or(self.factor, &[F32], (1, 1))
    }

    unsafe fn reference(self) {
        let Self { factor, addend, out } = self;
        let factor = if factor.is_present() { factor.value(0, 0) } else { 1.0 };
        let addend = |row, col| if addend.is_present() { addend.value(row, col) } else { 0.0 };
        out.put_all(|row, col| factor.mul_add(out.value(row, col), addend(row, col)));
    }
}

impl Operation for ScaleColumns {
    fn is_valid(&self) -> bool {
        all(&[self.source, self.out], FLOAT, shape(self.out))
            && absent_or(self.minus, FLOAT, shape(self.out))
            && is(self.scales, &[F32], (1, self.out.cols))
    }

    unsafe fn reference(self) {
        let Self { source, minus, scales, out } = self;
        out.put_all(|row, col| {
            let value = source.value(row, col);
            (if minus.is_present() { value - minus.value(row, col) } else { value }) * scales.value(0, col)
        });
    }
}

impl Operation for AddBias {
    fn is_valid(&self) -> bool {
        is(self.out, FLOAT, shape(self.out)) && is(self.bias, &[F32], (1, self.out.cols))
    }

    unsafe fn reference(self) {
        let Self { bias, out } = self;
        out.put_all(|row, col| out.value(row, col) + bias.value(0, col));
    }
}
