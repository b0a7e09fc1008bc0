//! Conversions, activations and norms in their common cases, as loops that vectorize.

use tb_kernels::ops::{Activate, Convert, Norm};
use tb_kernels::{Activation, SLOTS, sum_of_slots};

use super::convert::{narrow, widen};
use super::generic;
use super::tier::Tier;
use crate::device::rows::{row, row_mut};
use crate::types::DType;

/// Converts between f32 and bf16. f16 and reversed copies take the generic loop.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn convert(tier: Tier, op: &Convert) {
    let types = (op.source.dtype, op.out.dtype);
    if op.reverse || types.0 == DType::F16 || types.1 == DType::F16 {
        // SAFETY: the operation's contract is its kernel's.
        return unsafe { generic::per_item(tier, op) };
    }
    const PIECE: u64 = 1 << 14;
    let pieces = op.out.cols.div_ceil(PIECE);
    tier.for_each(
        op.out.rows * pieces,
        op.out.cols,
        #[inline(always)]
        // SAFETY: the caller guarantees the contract, and a task has its own piece of a row.
        |task| unsafe {
            let (index, left) = (task / pieces, task % pieces * PIECE);
            let [source, out] = [op.source, op.out].map(|all| all.window(index, left, 1, PIECE.min(all.cols - left)));
            match types {
                (DType::F32, DType::F32) => row_mut::<f32>(&out, 0).copy_from_slice(row(&source, 0)),
                (DType::F32, _) => map(row_mut(&out, 0), row(&source, 0), narrow),
                (_, DType::F32) => map(row_mut(&out, 0), row(&source, 0), widen),
                _ => map(row_mut(&out, 0), row(&source, 0), |bits| narrow(widen(bits))),
            }
        },
    );
}

#[inline(always)]
fn map<A: Copy, B>(out: &mut [B], source: &[A], function: impl Fn(A) -> B) {
    for (out, &value) in out.iter_mut().zip(source) {
        *out = function(value);
    }
}

/// Applies an activation function, gated if `op.up` is present.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn activate(tier: Tier, op: &Activate) {
    #[inline(always)]
    fn apply(function: Activation, out: &mut [u16], gate: &[u16], up: Option<&[u16]>) {
        match up {
            Some(up) => {
                for ((out, &gate), &up) in out.iter_mut().zip(gate).zip(up) {
                    *out = narrow(function.value(widen(gate)) * widen(up));
                }
            }
            None => map(
                out,
                gate,
                #[inline(always)]
                |gate| narrow(function.value(widen(gate))),
            ),
        }
    }
    tier.for_each(
        op.out.rows,
        op.out.cols,
        #[inline(always)]
        |index| {
            // SAFETY: the caller guarantees the contract, and a task has its own row.
            let (out, gate, up) = unsafe {
                (row_mut(&op.out, index), row(&op.gate, index), op.up.is_present().then(|| row(&op.up, index)))
            };
            // A constant argument gives each function a loop of its own, without a branch in it.
            match op.function {
                Activation::Silu => apply(Activation::Silu, out, gate, up),
                Activation::GeluTanh => apply(Activation::GeluTanh, out, gate, up),
                Activation::Gelu => apply(Activation::Gelu, out, gate, up),
                Activation::Sigmoid => apply(Activation::Sigmoid, out, gate, up),
                Activation::Relu => apply(Activation::Relu, out, gate, up),
            }
        },
    );
}

/// Normalizes whole f32 rows into bf16. Other cases take the generic loop.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn norm(tier: Tier, op: &Norm) {
    let is_f32_to_bf16 = op.input.is_present() && op.input.dtype == DType::F32 && op.out.dtype == DType::Bf16;
    if !is_f32_to_bf16 || op.out.cols != op.gain.cols || op.out.cols == 0 {
        // SAFETY: the operation's contract is its kernel's.
        return unsafe { generic::per_row(tier, op) };
    }
    tier.for_each(
        op.out.rows,
        op.out.cols,
        #[inline(always)]
        // SAFETY: the caller guarantees the contract, and a task has its own row.
        |index| unsafe {
            let (input, gain, offset) = (row::<f32>(&op.input, index), row::<f32>(&op.gain, 0), op.offset);
            let mean = if op.centers { mean_of(input, |sum, x| sum + x) } else { 0.0 };
            let variance = mean_of(
                input,
                #[inline(always)]
                |sum, x| (x - mean).mul_add(x - mean, sum),
            );
            let (scale, out) = (1.0 / (variance + op.epsilon).sqrt(), row_mut::<u16>(&op.out, index));
            let results = input.iter().zip(gain).map(|(x, gain)| (x - mean) * scale * (gain + offset));
            if op.bias.is_present() {
                for ((out, result), bias) in out.iter_mut().zip(results).zip(row::<f32>(&op.bias, 0)) {
                    *out = narrow(result + bias);
                }
            } else {
                for (out, result) in out.iter_mut().zip(results) {
                    *out = narrow(result);
                }
            }
            if op.normalized.is_present() {
                map(row_mut(&op.normalized, index), input, |x| narrow((x - mean) * scale));
            }
            if op.scales.is_present() {
                op.scales.set(index, 0, scale);
            }
        },
    );
}

/// Sums with `add` in the order of [`SLOTS`], as the GPU does, and divides by the count.
#[inline(always)]
fn mean_of(values: &[f32], add: impl Fn(f32, f32) -> f32) -> f32 {
    let mut sums = [0.0; SLOTS];
    for chunk in values.chunks(SLOTS) {
        for (sum, &value) in sums.iter_mut().zip(chunk) {
            *sum = add(*sum, value);
        }
    }
    sum_of_slots(&sums) / values.len() as f32
}
