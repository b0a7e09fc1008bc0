//! Activation functions and soft-capping, forward and backward.

use tb_kernels::Activation;
use tb_kernels::math::{exp, normal_below, normal_density, tanh};
use tb_kernels::ops::*;

use super::checks::{absent_or, all, are_logits, shape};
use super::elements::Elements;
use super::operation::Operation;
use crate::types::DType::Bf16;

impl Operation for Activate {
    fn is_valid(&self) -> bool {
        all(&[self.gate, self.out], &[Bf16], shape(self.out)) && absent_or(self.up, &[Bf16], shape(self.out))
    }

    unsafe fn reference(self) {
        let Self { gate, up, out, function, .. } = self;
        out.put_all(|row, col| {
            activation(function, gate.value(row, col)) * if up.is_present() { up.value(row, col) } else { 1.0 }
        });
    }
}

impl Operation for ActivateBackward {
    fn is_valid(&self) -> bool {
        all(&[self.gate, self.d_out, self.d_gate], &[Bf16], shape(self.gate))
            && (!(self.up.is_present() || self.d_up.is_present())
                || all(&[self.up, self.d_up], &[Bf16], shape(self.gate)))
    }

    unsafe fn reference(self) {
        let Self { gate, up, d_out, d_gate, d_up, function } = self;
        d_up.put_all(|row, col| d_out.value(row, col) * activation(function, gate.value(row, col)));
        d_gate.put_all(|row, col| {
            let (x, [a, b], sigmoid) = (gate.value(row, col), Activation::CUBIC, |x: f32| 1.0 / (1.0 + exp(-x)));
            let slope = match function {
                Activation::Silu => sigmoid(x) * x.mul_add(1.0 - sigmoid(x), 1.0),
                Activation::GeluTanh => {
                    let s = sigmoid(x * b.mul_add(x * x, a));
                    s * (x * (3.0 * b).mul_add(x * x, a)).mul_add(1.0 - s, 1.0)
                }
                Activation::Gelu => x.mul_add(normal_density(x), normal_below(x)),
                Activation::Sigmoid => sigmoid(x) * (1.0 - sigmoid(x)),
                Activation::Relu => f32::from(x > 0.0),
            };
            (d_out.value(row, col) * if up.is_present() { up.value(row, col) } else { 1.0 }) * slope
        });
    }
}

impl Operation for SoftCap {
    fn is_valid(&self) -> bool {
        are_logits(self.logits, self.gradient)
    }

    unsafe fn reference(self) {
        let Self { logits, gradient, cap } = self;
        let t = |row, col| logits.value(row, col) / cap;
        match gradient.is_present() {
            true => gradient.put_all(|row, col| gradient.value(row, col) * (-t(row, col)).mul_add(t(row, col), 1.0)),
            false => logits.put_all(|row, col| cap * tanh(t(row, col))),
        }
    }
}

fn activation(function: Activation, x: f32) -> f32 {
    let [a, b] = Activation::CUBIC;
    match function {
        Activation::Silu => x / (1.0 + exp(-x)),
        Activation::GeluTanh => x / (1.0 + exp(-(x * b.mul_add(x * x, a)))),
        Activation::Gelu => x * normal_below(x),
        Activation::Relu if x < 0.0 => 0.0,
        Activation::Relu => x,
        Activation::Sigmoid => 1.0 / (1.0 + exp(-x)),
    }
}
