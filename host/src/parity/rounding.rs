//! Cases of the operations that round weights, and that train through the rounding.

use tb_kernels::Levels;
use tb_kernels::ops::*;

use super::builder::{Builder, Values};
use super::image::encode;
use super::shapes::linear;
use crate::device::Op;
use crate::types::DType::{Bf16, F32, U8, U32};
use crate::types::Matrix;

const BETAS: [f32; 2] = [0.9, 0.95];

/// Random values times a factor. With small integers, a factor of a half puts many on the ties between levels.
fn scaled(b: &mut Builder, rows: u64, cols: u64, factors: &[f32]) -> Matrix {
    let factor = b.pick(factors);
    b.matrix(F32, rows, cols, |b, _| encode(F32, b.scalar() * factor))
}

fn variances(b: &mut Builder, rows: u64, cols: u64) -> Matrix {
    b.matrix(Bf16, rows, cols, |b, _| b.word(Bf16) & 0x7fff)
}

/// The codes and scales of a quantized layer, whose width is whole steps.
pub fn packed(b: &mut Builder, levels: Levels, rows: u64, width: u64) -> [Matrix; 2] {
    let size = Some(b.pick(&[16, 32, 64, 128, width])).filter(|&size| width.is_multiple_of(size)).unwrap_or(width);
    let is_exact = b.values == Values::SmallIntegers;
    // With these bits set and the next cleared, a number of e4m3 lies from 2 to 30 and sums of them are exact.
    let (set, kept) = if is_exact && levels == Levels::Fp8 { (0x4040_4040, 0xdfdf_dfdf) } else { (0, u32::MAX) };
    let codes = b.matrix(U32, rows, width * u64::from(levels.field_bits()) / 32, |b, _| b.rng.u32(..) & kept | set);
    // Under a power of two, bf16 holds every weight.
    let scale =
        |b: &mut Builder, _| if is_exact { encode(Bf16, b.pick(&[-2.0, -1.0, 0.5, 1.0])) } else { b.word(Bf16) };
    [codes, b.matrix(Bf16, rows, width / size, scale)]
}

/// Builds the case of the operation `name`, or returns `None` if it is not one of these.
pub fn build(b: &mut Builder, name: &str, [rows, cols, depth]: [u64; 3]) -> Option<Op> {
    let levels = b.pick(&Levels::ALL);
    // One group of any length, or several of whole chunks.
    let (groups, size) = if b.rng.bool() { (1, cols.max(1)) } else { (1 + depth % 5, 8 * (1 + cols % 16)) };
    let width = groups * size;
    let super_block = b.pick(&[1, 2 - groups % 2, groups]);
    let loose_codes = |b: &mut Builder| scaled(b, rows, width, &[0.5, 2.5, 70.0]);
    Some(match name {
        "ScaleSearch" => ScaleSearch {
            weights: scaled(b, rows, width, &[1.0, 1.0, 1e-5, 1e-25, 0.0, 1e6]),
            importance: b.input(F32, 1, width),
            scales: b.output(F32, rows, groups),
            codes: b.maybe(|b| b.output(F32, rows, width)),
            levels,
            ratios: b.pick(&[[1.0, 0.0], [0.7, 0.07]]),
            tries: b.rng.u32(..7),
            super_block: b.pick(&[0, super_block as u32]),
            is_signed: b.rng.bool(),
        }
        .into(),
        "GptqSweep" => {
            let panel = cols.min(GptqSweep::MAX_WIDTH.into());
            let heavy_diagonal =
                |b: &mut Builder, (row, col)| encode(F32, b.scalar() + if row == col { 9.0 } else { 0.0 });
            GptqSweep {
                weights: b.input(F32, rows, panel),
                factor: b.matrix(F32, panel, panel, heavy_diagonal),
                order: b.matrix(U32, 1, panel, |b, _| b.rng.u32(..=width as u32)),
                scales: scaled(b, rows, groups, &[2.0, 0.25, 0.01, 200.0]),
                layer: b.input(F32, rows, width),
                errors: b.output(F32, rows, panel),
                levels,
            }
            .into()
        }
        "Dequantize" => Dequantize {
            codes: loose_codes(b),
            scales: b.input(F32, rows, groups),
            weights: b.any_output(rows, width),
            bytes: b.maybe(|b| b.output(U8, rows, width)),
            levels,
        }
        .into(),
        "Decompress" => {
            let width = (1 + cols / 32) * QuantizedLinear::STEP / 2;
            let [codes, scales] = packed(b, levels, rows, width);
            Decompress { codes, scales, weights: b.output(Bf16, rows, width), levels }.into()
        }
        "QuantizedLinear" => {
            let Linear { input, indices, out, accumulate, .. } = linear(b, rows, cols, depth);
            let indices = if b.rng.bool() { indices } else { Matrix::ABSENT };
            let [codes, scales] = packed(b, levels, out.cols, input.cols >> u32::from(indices.is_present()));
            QuantizedLinear { input, codes, indices, scales, out, levels, accumulate }.into()
        }
        "RoundToFp8" => {
            b.finite_values();
            b.aligned = true;
            let (width, factor) = (8 * cols * b.pick(&[1, 3]), b.pick(&[1.0, 1.0, 1e-36, 0.0, 1e37]));
            // A wide range of sizes reaches the subnormal numbers of e4m3.
            let value = |b: &mut Builder, _| encode(Bf16, b.scalar() * factor * b.pick(&[1.0, 1.0, 1e-2, 1e-4, 1e-5]));
            let (input, scales) = (b.matrix(Bf16, rows % 20, width, value), b.output(F32, rows % 20, 1));
            RoundToFp8 { input, codes: b.output(U32, input.rows, width / 4), scales }.into()
        }
        "ColumnMax" => {
            let (input, parts) = (b.input(Bf16, depth, cols), b.pick(&[0, 1, 1, 3, 20]));
            ColumnMax { input, out: b.output(Bf16, parts, cols) }.into()
        }
        "TransposeToFp8" => {
            b.finite_values();
            b.aligned = true;
            let (depth, width, factor) = (1 + depth, cols / 8 * 8, b.pick(&[1.0, 1.0, 1e-33, 0.0, 1e37]));
            let value = |b: &mut Builder, _| encode(Bf16, b.scalar() * factor * b.pick(&[1.0, 1.0, 1e-2, 1e-4, 1e-5]));
            let input = b.matrix(Bf16, depth, width, value);
            let largest = b.matrix(Bf16, 1, width, |b, (_, col)| {
                (0..depth).map(|row| b.image.word(input, (row, col)) & 0x7fff).fold(0, u32::max)
            });
            let codes = b.output(U32, width, depth.next_multiple_of(TransposeToFp8::TILE) / 4);
            TransposeToFp8 { input, largest, codes, scales: b.any_output(width, 1) }.into()
        }
        "Fp8Linear" => {
            let Linear { input, weights, indices, out, accumulate } = linear(b, rows, cols, depth);
            let is_exact = b.values == Values::SmallIntegers;
            // 0, 1 or 2, whose sums are exact in 14 bits, or else any number up to 30.
            let byte = |b: &mut Builder| if is_exact { b.pick(&[0, 0x38, 0x40]) } else { b.rng.u8(..0x60) } | b.pick(&[0, 0x80]);
            let [input, codes] = [input, weights]
                .map(|own| b.matrix(U32, own.rows, own.cols / 4, |b, _| u32::from_le_bytes([(); 4].map(|()| byte(b)))));
            let (input_scales, scales) = (b.input(F32, out.rows, 1), b.input(Bf16, out.cols, 1));
            Fp8Linear { input, input_scales, codes, indices, scales, out, accumulate }.into()
        }
        "CodeStep" => CodeStep {
            gradient: b.input(F32, rows, width),
            scales: b.input(F32, rows, groups),
            codes: loose_codes(b),
            momentum: b.input(Bf16, rows, width),
            variance: variances(b, rows, width),
            weights: b.any_output(rows, width),
            levels,
            learning_rate: b.scalar(),
            betas: BETAS,
            pull: b.pick(&[0.0, 0.25]),
        }
        .into(),
        "ScaleStep" => ScaleStep {
            gradient: b.input(F32, rows, width),
            codes: loose_codes(b),
            units: b.maybe(|b| scaled(b, rows, groups / super_block, &[0.125, 1e-6])),
            master: scaled(b, rows, groups, &[1.0, 1e-6, 1e5]),
            momentum: b.input(Bf16, rows, groups),
            variance: variances(b, rows, groups),
            scales: b.output(F32, rows, groups),
            levels,
            learning_rate: b.scalar(),
            betas: BETAS,
        }
        .into(),
        _ => return None,
    })
}
