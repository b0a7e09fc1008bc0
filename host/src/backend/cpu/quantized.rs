//! The operands of rough products, in 16-bit integers, of which x86 multiplies twice as many at once as of floats.
//!
//! Each run of [`SIDE`] depths of a row is scaled by the power of two that brings its length just under 2^15. By the
//! Cauchy-Schwarz inequality no sum can then overflow, and small integers stay exact. Integer sums have no order, so
//! all tiers give the same bits.

use rayon::prelude::*;
use tb_kernels::math::power_of_two;

use super::Tier;
use super::packed::Line;
use super::tile::{self, PANEL, ROWS, SIDE, widen_row};
use crate::types::Matrix;

/// One run of [`PANEL`] rows, in the VNNI layout.
#[derive(Clone, Copy)]
pub struct Panel {
    pub lines: [Line; SIDE / 2],
    /// What a row's 1 stands for.
    pub units: [f32; PANEL],
}

/// Panels that are made, and that the widest kernel reads, together.
pub const TOGETHER: usize = 4;

/// An operand in integers: for each run, its panels.
#[derive(Default)]
pub struct Quantized {
    panels: Vec<[Panel; TOGETHER]>,
    in_run: usize,
}

impl Quantized {
    /// Becomes an operand, in the memory that it has if that suffices.
    ///
    /// # Safety
    ///
    /// That of [`widen_row`], for all rows.
    pub unsafe fn fill(&mut self, tier: Tier, source: Matrix, is_depth_major: bool) {
        let (outer, depth) = if is_depth_major { (source.cols, source.rows) } else { (source.rows, source.cols) };
        let in_run = (outer as usize).div_ceil(TOGETHER * PANEL);
        let count = in_run * (depth as usize).div_ceil(SIDE);
        let empty = Panel { lines: [Line([[0; 2]; PANEL]); SIDE / 2], units: [0.0; PANEL] };
        self.panels.resize(count.max(self.panels.len()), [empty; TOGETHER]);
        self.in_run = in_run;
        self.panels[..count].par_iter_mut().with_max_len(8).enumerate().for_each(|(number, panels)| {
            let (top, first) = ((number % in_run * TOGETHER * PANEL) as u64, (number / in_run * SIDE) as u64);
            let (rows, length) = ((outer - top).min((TOGETHER * PANEL) as u64), (depth - first).min(SIDE as u64));
            tier.run(
                #[inline(always)]
                // SAFETY: the caller's contract, and each window lies inside the source.
                || unsafe {
                    match is_depth_major {
                        true => quantize_columns(&source.window(first, top, length, rows), panels),
                        false => quantize_rows(tier, &source.window(top, first, rows, length), panels),
                    }
                },
            );
        });
    }

    #[inline(always)]
    pub fn run(&self, number: usize) -> &[Panel] {
        self.panels[number * self.in_run..][..self.in_run].as_flattened()
    }
}

/// The factor that brings a run of this squared length under 2^15, and its inverse, which is NaN if there is none.
#[inline(always)]
fn scales(square: f32) -> (f32, f32) {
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

#[inline(always)]
unsafe fn quantize_columns(source: &Matrix, panels: &mut [Panel; TOGETHER]) {
    const WIDTH: usize = TOGETHER * PANEL;
    let (mut squares, mut factors, mut pair) = ([0.0; WIDTH], [0.0; WIDTH], [[0.0; WIDTH]; 2]);
    for row in 0..source.rows {
        tile::prefetch_row(source, row + 16);
        // SAFETY: the caller's contract.
        unsafe { widen_row(source, row, 0, &mut pair[0]) };
        squares.iter_mut().zip(&pair[0]).for_each(|(sum, value): (&mut f32, _)| *sum = value.mul_add(*value, *sum));
    }
    for col in 0..WIDTH {
        (factors[col], panels[col / PANEL].units[col % PANEL]) = scales(squares[col]);
    }
    for index in 0..source.rows.div_ceil(2) {
        for (row, values) in (2 * index..).zip(&mut pair) {
            // SAFETY: as above.
            if row < source.rows { unsafe { widen_row(source, row, 0, values) } } else { values.fill(0.0) }
        }
        let mut words = [0; WIDTH];
        (0..WIDTH).for_each(|col| words[col] = word(pair[0][col], pair[1][col], factors[col]));
        for (panel, words) in panels.iter_mut().zip(words.as_chunks::<PANEL>().0) {
            panel.lines[index as usize] = bytemuck::cast(*words);
        }
    }
}

#[inline(always)]
unsafe fn quantize_rows(tier: Tier, source: &Matrix, panels: &mut [Panel; TOGETHER]) {
    let (mut values, mut words) = ([0.0; SIDE], [[0.0; ROWS]; 8]);
    for top in (0..source.rows as usize).step_by(8) {
        let panel = &mut panels[top / PANEL];
        for (row, words) in (top as u64..source.rows).zip(&mut words) {
            tile::prefetch_row(source, row + 8);
            // SAFETY: the caller's contract.
            unsafe { widen_row(source, row, 0, &mut values) };
            let mut squares = [0.0f32; 32];
            for chunk in values.as_chunks::<32>().0 {
                (0..32).for_each(|lane| squares[lane] = chunk[lane].mul_add(chunk[lane], squares[lane]));
            }
            let factor;
            (factor, panel.units[row as usize % PANEL]) = scales(tile::fold_halves(squares, |a, b| a + b));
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
    fn a_run_of_any_length_fills_15_bits_and_no_more() {
        for length in (-400..600).map(|step| 1.07f32.powi(step)) {
            let (factor, unit) = scales(length * length);
            assert!((16_300.0..32_767.0).contains(&(length * factor)) && factor * unit == 1.0, "{length}");
        }
        assert!(scales(f32::INFINITY).1.is_nan() && scales(f32::NAN).1.is_nan() && scales(0.0).1 > 0.0);
    }
}
