//! Rounding weights to levels, and training through that rounding.

use std::sync::LazyLock;

use half::{bf16, f16};
use tb_kernels::Levels;
use tb_kernels::ops::*;

use super::checks::{FLOAT, absent_or, all, is, shape};
use super::elements::{Elements, group_sum};
use super::operation::Operation;
use super::products::{has_usual_rows, input_of};
use crate::types::DType::{Bf16, F32, U8, U32};
use crate::types::Matrix;

/// The number of a code of fp8.
fn e4m3(code: i32) -> f32 {
    let (exponent, mantissa) = (code.abs() / 8, (code.abs() % 8) as f32 / 8.0);
    let size = if exponent == 0 { mantissa / 64.0 } else { (1.0 + mantissa) * 2f32.powi(exponent - 7) };
    if code < 0 { -size } else { size }
}

/// The level of a column's field in a row of packed codes, whose words `word` gives.
pub fn packed_level(levels: Levels, col: u64, word: impl FnOnce(u64) -> u32) -> f32 {
    let bits = u64::from(levels.field_bits());
    let field = (word(col * bits / 32) >> (col * bits % 32)) as i32 & ((1 << bits) - 1);
    match levels {
        Levels::Int3 | Levels::Int4 => (field - 8) as f32,
        Levels::Iq4 => Levels::IQ4[field as usize],
        Levels::Int8 => (field - 128) as f32,
        Levels::Fp8 => e4m3(if field < 128 { field } else { 128 - field }),
    }
}

/// Every code of a set with its level, rising. The references search these tables, where the kernels compute.
fn table(levels: Levels) -> &'static [(i32, f32)] {
    static TABLES: LazyLock<[Vec<(i32, f32)>; 5]> = LazyLock::new(|| {
        let integers = |half: i32| (-half..half).map(|code| (code, code as f32)).collect();
        let e4m3 = |code: i32| (code, e4m3(code));
        [integers(4), integers(8), integers(128), (-8..).zip(Levels::IQ4).collect(), (-126..=126).map(e4m3).collect()]
    });
    &TABLES[levels as usize]
}

fn ends(levels: Levels) -> [(i32, f32); 2] {
    [table(levels)[0], table(levels)[table(levels).len() - 1]]
}

/// The entry of the whole code that is nearest to a loose one.
fn whole(levels: Levels, code: f32) -> (i32, f32) {
    let [(lowest, _), (highest, _)] = ends(levels);
    // The cast makes 0 of NaN.
    table(levels)[((code.round_ties_even() as i32).clamp(lowest, highest) - lowest) as usize]
}

/// The entry of the level that is nearest to `x`.
fn nearest(levels: Levels, x: f32) -> (i32, f32) {
    if x.is_nan() {
        return whole(levels, 0.0);
    }
    let is_passed = |pair: &&[(i32, f32)]| {
        let middle = pair[0].1.midpoint(pair[1].1);
        x > middle || (x == middle && levels != Levels::Iq4 && pair[1].0 % 2 == 0)
    };
    table(levels)[table(levels).windows(2).take_while(is_passed).count()]
}

fn storable(scale: f32) -> f32 {
    let [smallest, largest] = Levels::SCALES;
    let size = if scale.is_nan() { smallest } else { scale.abs().clamp(smallest, largest) };
    let size = f16::from_f32(bf16::from_f32(size).to_f32()).to_f32();
    if scale < 0.0 { -size } else { size }
}

/// The first of the numbers with 3 significant bits that reaches `size`.
fn unit_from(size: f32) -> f32 {
    let [smallest, largest] = Levels::UNITS;
    let mut units = (0..).map(|step| smallest * 2f32.powi(step / 4) * (1.0 + (step % 4) as f32 / 4.0));
    units.find(|&unit| unit >= size || unit == largest).unwrap_or(largest)
}

fn nearest_multiple(scale: f32, unit: f32) -> f32 {
    // The cast makes 0 of NaN.
    let multiple = ((scale / unit).abs().round_ties_even() as u32).clamp(1, Levels::MAX_MULTIPLE as u32) as f32;
    if scale < 0.0 { -multiple * unit } else { multiple * unit }
}

/// Adam's direction for one element, whose moments it updates.
fn adam([momentum, variance]: [Matrix; 2], (row, col): (u64, u64), g: f32, [beta1, beta2]: [f32; 2]) -> f32 {
    let m = beta1.mul_add(momentum.value(row, col), (1.0 - beta1) * g);
    let v = beta2.mul_add(variance.value(row, col), ((1.0 - beta2) * g) * g);
    momentum.put(row, col, m);
    variance.put(row, col, v);
    m / (v.sqrt() + OptimizerStep::EPSILON)
}

/// Whether `layer` is f32 and not empty of columns, and `scales` has an f32 for each of some equal groups of its rows.
fn scales_groups(scales: Matrix, layer: Matrix) -> bool {
    is(layer, &[F32], (layer.rows, layer.cols.clamp(1, u32::MAX.into())))
        && is(scales, &[F32], (layer.rows, scales.cols))
        && layer.cols.is_multiple_of(scales.cols)
}

/// Whether, moreover, no chunk of 8 weights has two scales.
fn scales_chunks(scales: Matrix, layer: Matrix) -> bool {
    scales_groups(scales, layer) && (scales.cols == 1 || (layer.cols / scales.cols).is_multiple_of(8))
}

impl Operation for ScaleSearch {
    fn is_valid(&self) -> bool {
        scales_groups(self.scales, self.weights)
            && is(self.importance, &[F32], (1, self.weights.cols))
            && absent_or(self.codes, &[F32], shape(self.weights))
            && self.scales.cols.is_multiple_of(self.super_block.max(1).into())
    }

    unsafe fn reference(self) {
        let Self { weights, importance, scales, codes, levels, ratios, tries, super_block, is_signed } = self;
        let (size, [(_, lo), (_, hi)]) = (weights.cols / scales.cols, ends(levels));
        scales.put_all(|row, group| {
            let weight = |member: u64| weights.value(row, group * size + member);
            let numbers = || (0..size).map(weight).filter(|w| !w.is_nan());
            let (p, n) = (numbers().fold(0.0, f32::max), numbers().fold(0.0, f32::min));
            let covers = [(p / hi).max(n / lo), (p / lo).min(n / hi)];
            let error = |scale: f32| {
                group_sum(size, |sum, member| {
                    let (_, level) = nearest(levels, weight(member) * scale.recip());
                    let e = (-level).mul_add(scale, weight(member)) * importance.value(0, group * size + member);
                    e.mul_add(e, sum)
                })
            };
            let unit = (super_block > 0).then(|| {
                let span = u64::from(super_block) * size;
                let sizes = (0..span).map(|member| weights.value(row, group * size / span * span + member).abs());
                unit_from(sizes.fold(0.0, f32::max) / (if is_signed { -lo } else { hi } * Levels::MAX_MULTIPLE))
            });
            let rounded = |free: f32| unit.map_or(storable(free), |unit| nearest_multiple(free, unit));
            let tried = covers[..1 + usize::from(is_signed)]
                .iter()
                .flat_map(|cover| (0..tries).map(move |t| rounded(cover * (t as f32).mul_add(ratios[1], ratios[0]))));
            let finite = tried.map(|scale| (scale, error(scale))).filter(|(_, error)| error.is_finite());
            finite.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(Levels::SCALES[0], |(scale, _)| scale)
        });
        codes.put_all(|row, col| {
            nearest(levels, weights.value(row, col) * scales.value(row, col / size).recip()).0 as f32
        });
    }
}

impl Operation for GptqSweep {
    fn is_valid(&self) -> bool {
        let width = self.weights.cols.min(GptqSweep::MAX_WIDTH.into());
        scales_groups(self.scales, self.layer)
            && all(&[self.weights, self.errors], &[F32], (self.layer.rows, width))
            && is(self.factor, &[F32], (width, width))
            && is(self.order, &[U32], (1, width))
    }

    unsafe fn reference(self) {
        let Self { weights, factor, order, scales, layer, errors, levels } = self;
        errors.put_all(|row, col| {
            let place = u64::from(order.word(0, col)).min(layer.cols - 1);
            let (weight, scale) = (weights.value(row, col), scales.value(row, place / (layer.cols / scales.cols)));
            let (code, level) =
                nearest(levels, if layer.value(row, place) == 0.0 { 0.0 } else { weight * scale.recip() });
            let error = (-level).mul_add(scale, weight) * factor.value(col, col).recip();
            weights.put(row, col, code as f32);
            for later in col + 1..weights.cols {
                weights.put(row, later, (-error).mul_add(factor.value(col, later), weights.value(row, later)));
            }
            error
        });
    }
}

impl Operation for Dequantize {
    fn is_valid(&self) -> bool {
        scales_chunks(self.scales, self.codes)
            && is(self.weights, FLOAT, shape(self.codes))
            && absent_or(self.bytes, &[U8], shape(self.codes))
    }

    unsafe fn reference(self) {
        let Self { codes, scales, weights, bytes, levels } = self;
        weights.put_all(|row, col| {
            let (code, level) = whole(levels, codes.value(row, col));
            if bytes.is_present() {
                bytes.put_word(row, col, code as u32);
            }
            level * scales.value(row, col / (codes.cols / scales.cols))
        });
    }
}

/// Whether these are the packed codes and the scales of so many rows of so many fields.
fn are_packed(codes: Matrix, scales: Matrix, levels: Levels, (rows, width): (u64, u64)) -> bool {
    let size = width / scales.cols.max(1);
    (1..1 << 30).contains(&width)
        && width.is_multiple_of(QuantizedLinear::STEP / 2)
        && is(codes, &[U32], (rows, width * u64::from(levels.field_bits()) / 32))
        && is(scales, &[Bf16], (rows, width / size.max(1)))
        && size * scales.cols == width
        && (scales.cols == 1 || (size.is_power_of_two() && size >= QuantizedLinear::SMALLEST_GROUP))
}

impl Operation for Decompress {
    fn is_valid(&self) -> bool {
        is(self.weights, &[Bf16], shape(self.weights))
            && are_packed(self.codes, self.scales, self.levels, shape(self.weights))
    }

    unsafe fn reference(self) {
        let Self { codes, scales, weights, levels } = self;
        weights.put_all(|row, col| {
            let scale = scales.value(row, col / (weights.cols / scales.cols));
            packed_level(levels, col, |index| codes.word(row, index)).mul_add(scale, 0.0)
        });
    }
}

impl Operation for QuantizedLinear {
    fn is_valid(&self) -> bool {
        let fields = self.input.cols >> u32::from(self.indices.is_present());
        are_packed(self.codes, self.scales, self.levels, (self.out.cols, fields))
            && [self.codes, self.scales].iter().all(has_usual_rows)
            && self.expanded(Matrix { cols: fields, stride: fields, dtype: Bf16, ..self.codes }).is_valid()
    }

    unsafe fn reference(self) {
        let Self { input, codes, indices, scales, out, levels, accumulate } = self;
        let fields = input.cols >> u32::from(indices.is_present());
        out.put_all(|token, feature| {
            (0..fields).fold(if accumulate { out.value(token, feature) } else { 0.0 }, |sum, field| {
                let scale = scales.value(feature, field / (fields / scales.cols));
                let level = packed_level(levels, field, |index| codes.word(feature, index));
                (level * scale).mul_add(input.value(token, input_of(indices, feature, field)), sum)
            })
        });
    }
}

impl Operation for RoundToFp8 {
    fn is_valid(&self) -> bool {
        let (tokens, width) = shape(self.input);
        is(self.input, &[Bf16], (tokens, width.min(1 << 30) / 8 * 8))
            && is(self.codes, &[U32], (tokens, width / 4))
            && is(self.scales, &[F32], (tokens, 1))
            && [self.input, self.codes].iter().all(Matrix::has_aligned_rows)
    }

    unsafe fn reference(self) {
        let Self { input, codes, scales } = self;
        scales.put_all(|row, _| {
            (0..input.cols).map(|col| input.value(row, col).abs()).fold(Self::SMALLEST_RANGE, f32::max) / Self::LARGEST
        });
        for (row, index) in (0..codes.rows).flat_map(|row| (0..codes.cols).map(move |index| (row, index))) {
            let scaled = |member| input.value(row, 4 * index + member) * scales.value(row, 0).recip();
            codes.put_word(row, index, fp8_word(scaled));
        }
    }
}

/// The codes that are nearest to four numbers.
fn fp8_word(number: impl Fn(u64) -> f32) -> u32 {
    let byte = |x: f32| nearest(Levels::Fp8, x.abs()).0 as u8 | u8::from(x.is_sign_negative()) << 7;
    u32::from_le_bytes([0, 1, 2, 3].map(|member| byte(number(member))))
}

impl Operation for ColumnMax {
    fn is_valid(&self) -> bool {
        is(self.input, &[Bf16], shape(self.input)) && is(self.out, &[Bf16], (self.out.rows, self.input.cols))
    }

    unsafe fn reference(self) {
        let Self { input, out } = self;
        out.put_all(|first, col| {
            let magnitudes = (first..input.rows).step_by(out.rows as usize).map(|row| input.value(row, col).abs());
            magnitudes.max_by(f32::total_cmp).unwrap_or(0.0)
        });
    }
}

impl Operation for TransposeToFp8 {
    fn is_valid(&self) -> bool {
        let (depth, width) = shape(self.input);
        is(self.input, &[Bf16], (depth.clamp(1, 1 << 30), width / 8 * 8))
            && is(self.largest, &[Bf16], (1, width))
            && is(self.codes, &[U32], (width, depth.next_multiple_of(Self::TILE) / 4))
            && is(self.scales, FLOAT, (width, 1))
            && [self.input, self.codes].iter().all(Matrix::has_aligned_rows)
    }

    unsafe fn reference(self) {
        let Self { input, largest, codes, scales } = self;
        for col in 0..input.cols {
            let mut powers = (-100..128).rev().map(|exponent| 2f32.powi(exponent));
            let scale = powers.find(|&power| power <= largest.value(0, col)).unwrap_or(2f32.powi(-100)) / 128.0;
            let scaled = |row| if row < input.rows { input.value(row, col) / scale } else { 0.0 };
            (0..codes.cols).for_each(|index| codes.put_word(col, index, fp8_word(|member| scaled(4 * index + member))));
            scales.put(col, 0, scale);
        }
    }
}

impl Operation for Fp8Linear {
    fn is_valid(&self) -> bool {
        let in_bf16 = |codes: Matrix| Matrix { cols: 4 * codes.cols, stride: 4 * codes.cols, dtype: Bf16, ..codes };
        [self.input, self.codes]
            .iter()
            .all(|own| is(*own, &[U32], (own.rows, own.cols.min(1 << 30))) && has_usual_rows(own))
            && is(self.input_scales, &[F32], (self.out.rows, 1))
            && is(self.scales, &[Bf16], (self.out.cols, 1))
            && Linear { input: in_bf16(self.input), weights: in_bf16(self.codes), ..self.codes_as_linear() }.is_valid()
    }

    unsafe fn reference(self) {
        let Self { input, input_scales, codes, indices, scales, out, accumulate } = self;
        let number = |all: Matrix, row, col| packed_level(Levels::Fp8, col, |index| all.word(row, index));
        out.put_all(|token, feature| {
            let sum = (0..4 * codes.cols).fold(0.0, |sum, stored| {
                number(codes, feature, stored).mul_add(number(input, token, input_of(indices, feature, stored)), sum)
            });
            let scaled = sum * (input_scales.value(token, 0) * scales.value(feature, 0));
            if accumulate { out.value(token, feature) + scaled } else { scaled }
        });
    }
}

impl Operation for CodeStep {
    fn is_valid(&self) -> bool {
        scales_chunks(self.scales, self.codes)
            && is(self.gradient, &[F32], shape(self.codes))
            && all(&[self.momentum, self.variance], &[Bf16], shape(self.codes))
            && is(self.weights, FLOAT, shape(self.codes))
    }

    unsafe fn reference(self) {
        let Self { gradient, scales, codes, momentum, variance, weights, levels, learning_rate, betas, pull } = self;
        let [(lowest, _), (highest, _)] = ends(levels);
        codes.put_all(|row, col| {
            let (code, g) = (codes.value(row, col), gradient.value(row, col));
            let is_negative = scales.value(row, col / (codes.cols / scales.cols)) < 0.0;
            let direction = adam([momentum, variance], (row, col), if is_negative { -g } else { g }, betas);
            let pulled = pull.mul_add(whole(levels, code).0 as f32 - code, code);
            (-learning_rate).mul_add(direction, pulled).clamp(lowest as f32 - 0.5, highest as f32 + 0.5)
        });
        // SAFETY: these are this operation's own matrices, with the shapes that the other one needs.
        unsafe { Dequantize { codes, scales, weights, bytes: Matrix::ABSENT, levels }.reference() };
    }
}

impl Operation for ScaleStep {
    fn is_valid(&self) -> bool {
        scales_groups(self.scales, self.codes)
            && is(self.gradient, &[F32], shape(self.codes))
            && absent_or(self.units, &[F32], (self.scales.rows, self.units.cols))
            && (!self.units.is_present() || self.scales.cols.is_multiple_of(self.units.cols))
            && is(self.master, &[F32], shape(self.scales))
            && all(&[self.momentum, self.variance], &[Bf16], shape(self.scales))
    }

    unsafe fn reference(self) {
        let Self { gradient, codes, units, master, momentum, variance, scales, levels, learning_rate, betas } = self;
        let size = codes.cols / scales.cols;
        master.put_all(|row, group| {
            let g = group_sum(size, |sum, member| {
                let col = group * size + member;
                gradient.value(row, col).mul_add(whole(levels, codes.value(row, col)).1, sum)
            });
            let scale = master.value(row, group);
            let direction = adam([momentum, variance], (row, group), if scale < 0.0 { -g } else { g }, betas);
            scale * (-learning_rate).mul_add(direction, 1.0)
        });
        scales.put_all(|row, group| match units.is_present() {
            true => nearest_multiple(master.value(row, group), units.value(row, group / (scales.cols / units.cols))),
            false => storable(master.value(row, group)),
        });
    }
}
