//! The operands of the int16 GEMM, rounded to 16-bit integers and packed in the VNNI layout.
//!
//! K is cut into blocks of [`SIDE`]. Within a block, each row is scaled by the power of two that brings its L2 norm
//! just under 2^15. By the Cauchy-Schwarz inequality no i32 sum can then overflow, and small integers stay exact.
//! Integer addition is associative, so all tiers give the same bits.

use rayon::prelude::*;
use tb_kernels::math::power_of_two;

use super::convert::widen_row;
use super::pack_bf16::Line;
use super::reduce::reduce_lanes;
use super::tier::Tier;
use super::tile::{self, PANEL, ROWS, SIDE};
use crate::types::Matrix;

// Rounding moves each value by at most 1/2, and so adds at most sqrt(SIDE) / 2 to a norm.
const _: () = assert!(((1 << 15) + SIDE.isqrt()).pow(2) <= i32::MAX as usize, "a block's dot product must fit an i32");

/// One K block of [`PANEL`] rows.
#[derive(Clone, Copy)]
pub struct Panel {
    pub lines: [Line; SIDE / 2],
    /// For each row, the value of the integer 1.
    pub scales: [f32; PANEL],
}

/// Panels that are packed together. The widest micro-kernel reads this many at once.
pub const PANELS_IN_GROUP: usize = 4;

/// An operand in int16, with the panels of each K block side by side.
#[derive(Default)]
pub struct PackedInt16 {
    panels: Vec<[Panel; PANELS_IN_GROUP]>,
    groups_in_block: usize,
}

impl PackedInt16 {
    /// Packs `source`, whose rows are K if it `is_mn_major`. Memory is reused where it suffices.
    ///
    /// # Safety
    ///
    /// `source` is a float matrix in host memory that nothing writes during the call.
    pub unsafe fn pack(&mut self, tier: Tier, source: Matrix, is_mn_major: bool) {
        let (outer, depth) = if is_mn_major { (source.cols, source.rows) } else { (source.rows, source.cols) };
        let groups_in_block = (outer as usize).div_ceil(PANELS_IN_GROUP * PANEL);
        let count = groups_in_block * (depth as usize).div_ceil(SIDE);
        let empty = Panel { lines: [Line([[0; 2]; PANEL]); SIDE / 2], scales: [0.0; PANEL] };
        self.panels.resize(count.max(self.panels.len()), [empty; PANELS_IN_GROUP]);
        self.groups_in_block = groups_in_block;
        self.panels[..count].par_iter_mut().with_max_len(8).enumerate().for_each(|(number, panels)| {
            let (top, first) =
                ((number % groups_in_block * PANELS_IN_GROUP * PANEL) as u64, (number / groups_in_block * SIDE) as u64);
            let (rows, length) =
                ((outer - top).min((PANELS_IN_GROUP * PANEL) as u64), (depth - first).min(SIDE as u64));
            tier.run(
                #[inline(always)]
                // SAFETY: the caller guarantees that `source` is readable, and each window lies inside it.
                || unsafe {
                    match is_mn_major {
                        true => pack_mn_major(&source.window(first, top, length, rows), panels),
                        false => pack_k_major(tier, &source.window(top, first, rows, length), panels),
                    }
                },
            );
        });
    }

    /// The panels of one K block.
    #[inline(always)]
    pub fn block(&self, number: usize) -> &[Panel] {
        self.panels[number * self.groups_in_block..][..self.groups_in_block].as_flattened()
    }
}

/// The power of two that brings a row of this squared norm under 2^15, and its inverse, which is NaN if the norm is not
/// finite.
#[inline(always)]
fn factor_and_scale(square: f32) -> (f32, f32) {
    // The margin covers the rounding of the square. Below the floor, squares would underflow.
    let square = (square + 1e-30) * 1.001;
    let exponent = ((square.to_bits() >> 23 & 0xff) as i32 - 127).div_euclid(2) - 14;
    (power_of_two(-exponent), if square.is_finite() { power_of_two(exponent) } else { f32::NAN })
}

/// Two values, rounded to the nearest i16, in one word.
#[inline(always)]
fn word(even: f32, odd: f32, factor: f32) -> u32 {
    // Adding 1.5 x 2^23 rounds to an integer and leaves it in the low bits.
    let round = |value: f32| value.mul_add(factor, 12_582_912.0).to_bits();
    round(even) & 0xffff | round(odd) << 16
}

/// Packs one K block of a group of panels from a source whose rows are K.
///
/// # Safety
///
/// `source` is a float matrix in host memory that nothing writes during the call.
#[inline(always)]
unsafe fn pack_mn_major(source: &Matrix, panels: &mut [Panel; PANELS_IN_GROUP]) {
    const WIDTH: usize = PANELS_IN_GROUP * PANEL;
    let (mut squares, mut factors, mut pair) = ([0.0; WIDTH], [0.0; WIDTH], [[0.0; WIDTH]; 2]);
    for row in 0..source.rows {
        tile::prefetch_row(source, row + 16);
        // SAFETY: the caller guarantees that `source` is readable, and the row exists.
        unsafe { widen_row(source, row, 0, &mut pair[0]) };
        squares.iter_mut().zip(&pair[0]).for_each(|(sum, value): (&mut f32, _)| *sum = value.mul_add(*value, *sum));
    }
    for col in 0..WIDTH {
        (factors[col], panels[col / PANEL].scales[col % PANEL]) = factor_and_scale(squares[col]);
    }
    for index in 0..source.rows.div_ceil(2) {
        for (row, values) in (2 * index..).zip(&mut pair) {
            // SAFETY: the caller guarantees that `source` is readable, and the row exists.
            if row < source.rows { unsafe { widen_row(source, row, 0, values) } } else { values.fill(0.0) }
        }
        let mut words = [0; WIDTH];
        (0..WIDTH).for_each(|col| words[col] = word(pair[0][col], pair[1][col], factors[col]));
        for (panel, words) in panels.iter_mut().zip(words.as_chunks::<PANEL>().0) {
            panel.lines[index as usize] = bytemuck::cast(*words);
        }
    }
}

/// Packs one K block of a group of panels from a source whose columns are K.
///
/// # Safety
///
/// `source` is a float matrix in host memory that nothing writes during the call.
#[inline(always)]
unsafe fn pack_k_major(tier: Tier, source: &Matrix, panels: &mut [Panel; PANELS_IN_GROUP]) {
    let (mut values, mut words) = ([0.0; SIDE], [[0.0; ROWS]; 8]);
    for top in (0..source.rows as usize).step_by(8) {
        let panel = &mut panels[top / PANEL];
        for (row, words) in (top as u64..source.rows).zip(&mut words) {
            tile::prefetch_row(source, row + 8);
            // SAFETY: the caller guarantees that `source` is readable, and the row exists.
            unsafe { widen_row(source, row, 0, &mut values) };
            let mut squares = [0.0f32; 32];
            for chunk in values.as_chunks::<32>().0 {
                (0..32).for_each(|lane| squares[lane] = chunk[lane].mul_add(chunk[lane], squares[lane]));
            }
            let factor;
            (factor, panel.scales[row as usize % PANEL]) = factor_and_scale(reduce_lanes(squares, |a, b| a + b));
            for (out, &[even, odd]) in words.iter_mut().zip(values.as_chunks().0) {
                *out = f32::from_bits(word(even, odd, factor));
            }
        }
        for (left, lines) in (0..).step_by(8).zip(panel.lines.as_chunks_mut::<8>().0) {
            for (line, words) in lines.iter_mut().zip(&tile::transposed(tier, &words, left)) {
                line.0[top % PANEL..][..8].copy_from_slice(bytemuck::cast_slice(words));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_of_any_norm_fills_15_bits_and_no_more() {
        for length in (-400..600).map(|step| 1.07f32.powi(step)) {
            let (factor, scale) = factor_and_scale(length * length);
            assert!((16_300.0..32_767.0).contains(&(length * factor)) && factor * scale == 1.0, "{length}");
        }
        assert!(
            factor_and_scale(f32::INFINITY).1.is_nan()
                && factor_and_scale(f32::NAN).1.is_nan()
                && factor_and_scale(0.0).1 > 0.0
        );
    }
}
