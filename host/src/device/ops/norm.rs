//! RMSNorm and LayerNorm, forward and backward.

use tb_kernels::ops::*;

use super::checks::{FLOAT, absent_or, all, is, shape};
use super::elements::{Elements, slot_sum};
use super::operation::Operation;
use crate::types::DType::{Bf16, F32};
use crate::types::Matrix;

impl Operation for Norm {
    fn is_valid(&self) -> bool {
        gain_divides_rows(self.gain, self.out)
            && absent_or(self.input, FLOAT, shape(self.out))
            && absent_or(self.bias, &[F32], shape(self.gain))
            && is(self.out, if self.input.is_present() { &[Bf16, F32] } else { &[Bf16] }, shape(self.out))
            && absent_or(self.normalized, &[Bf16], shape(self.out))
            && absent_or(self.scales, &[F32], (self.out.rows, self.out.cols / self.gain.cols))
    }

    unsafe fn reference(self) {
        let Self { input, gain, bias, out, normalized, scales, epsilon, offset, centers } = self;
        let (input, width) = (if input.is_present() { input } else { out }, gain.cols);
        for (row, left) in
            (0..out.rows).flat_map(|row| (0..out.cols).step_by(width as usize).map(move |left| (row, left)))
        {
            let mean = if centers {
                slot_sum(width, |sum, col| sum + input.value(row, left + col)) / width as f32
            } else {
                0.0
            };
            let x = |col| input.value(row, left + col) - mean;
            let scale = 1.0 / (slot_sum(width, |sum, col| x(col).mul_add(x(col), sum)) / width as f32 + epsilon).sqrt();
            for col in 0..width {
                if normalized.is_present() {
                    normalized.put(row, left + col, x(col) * scale);
                }
                let scaled = x(col) * scale * (gain.value(0, col) + offset);
                let result = if bias.is_present() { scaled + bias.value(0, col) } else { scaled };
                out.put(row, left + col, if out.dtype == F32 { out.value(row, left + col) + result } else { result });
            }
            if scales.is_present() {
                scales.put(row, left / width, scale);
            }
        }
    }
}

impl Operation for NormBackward {
    fn is_valid(&self) -> bool {
        gain_divides_rows(self.gain, self.normalized)
            && all(
                &[self.normalized, if self.d_out.is_present() { self.d_out } else { self.rounded }],
                &[Bf16],
                shape(self.normalized),
            )
            && absent_or(self.rounded, &[Bf16], shape(self.normalized))
            && absent_or(self.d_input, &[F32], shape(self.normalized))
            && is(self.scales, &[F32], (self.normalized.rows, self.normalized.cols / self.gain.cols))
    }

    unsafe fn reference(self) {
        let Self { normalized, scales, gain, d_out, d_input, rounded, offset, centers } = self;
        let (d_out, width) = (if d_out.is_present() { d_out } else { rounded }, gain.cols);
        for (row, run) in (0..scales.rows).flat_map(|row| (0..scales.cols).map(move |run| (row, run))) {
            let (left, x) = (run * width, |col| normalized.value(row, run * width + col));
            let y = |col| d_out.value(row, left + col) * (gain.value(0, col) + offset);
            let along = slot_sum(width, |sum, col| y(col).mul_add(x(col), sum)) / width as f32;
            let mean = if centers { slot_sum(width, |sum, col| sum + y(col)) / width as f32 } else { 0.0 };
            for col in 0..width {
                let old = if d_input.is_present() { d_input.value(row, left + col) } else { 0.0 };
                let result = scales.value(row, run).mul_add((-x(col)).mul_add(along, y(col) - mean), old);
                [d_input, rounded]
                    .iter()
                    .filter(|out| out.is_present())
                    .for_each(|out| out.put(row, left + col, result));
            }
        }
    }
}

fn gain_divides_rows(gain: Matrix, rows: Matrix) -> bool {
    is(gain, &[F32], (1, gain.cols.max(1))) && rows.cols.is_multiple_of(gain.cols)
}
