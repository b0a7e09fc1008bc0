//! What the scalar references share: access to one element at a time, and the orders of sums and of scores.

use std::cmp::Ordering;

use half::{bf16, f16};
use tb_kernels::{Nm, SLOTS};

use crate::device::rows;
use crate::types::{DType, Matrix};

/// Bounds-checked access to a matrix in host memory.
///
/// These methods are sound only on the arguments of a running `Operation::reference`, whose caller guarantees that
/// the memory exists. That is why the trait is visible only inside `device::ops`.
pub trait Elements {
    fn word(&self, row: u64, col: u64) -> u32;
    fn put_word(&self, row: u64, col: u64, word: u32);
    fn value(&self, row: u64, col: u64) -> f32;
    fn put(&self, row: u64, col: u64, value: f32);
    /// Sets each element to a function of its row and column.
    fn put_all(&self, value: impl Fn(u64, u64) -> f32);
}

impl Elements for Matrix {
    fn word(&self, row: u64, col: u64) -> u32 {
        assert!(row < self.rows);
        // SAFETY: the engine checked the matrix, the row exists, and one thread runs.
        unsafe {
            match self.dtype.bytes() {
                1 => rows::row::<u8>(self, row)[col as usize].into(),
                2 => rows::row::<u16>(self, row)[col as usize].into(),
                _ => rows::row::<u32>(self, row)[col as usize],
            }
        }
    }

    fn put_word(&self, row: u64, col: u64, word: u32) {
        assert!(row < self.rows);
        // SAFETY: the engine checked the matrix, the row exists, and one thread runs.
        unsafe {
            match self.dtype.bytes() {
                1 => rows::row_mut(self, row)[col as usize] = word as u8,
                2 => rows::row_mut(self, row)[col as usize] = word as u16,
                _ => rows::row_mut(self, row)[col as usize] = word,
            }
        }
    }

    fn value(&self, row: u64, col: u64) -> f32 {
        let word = self.word(row, col);
        match self.dtype {
            DType::F16 => f16::from_bits(word as u16).to_f32(),
            DType::Bf16 => bf16::from_bits(word as u16).to_f32(),
            _ => f32::from_bits(word),
        }
    }

    fn put(&self, row: u64, col: u64, value: f32) {
        let word = match self.dtype {
            DType::F16 => f16::from_f32(value).to_bits().into(),
            DType::Bf16 => bf16::from_f32(value).to_bits().into(),
            _ => value.to_bits(),
        };
        self.put_word(row, col, word);
    }

    fn put_all(&self, value: impl Fn(u64, u64) -> f32) {
        for row in 0..self.rows {
            (0..self.cols).for_each(|col| self.put(row, col, value(row, col)));
        }
    }
}

/// The sum of a row in the order of [`SLOTS`]; `add(sum, col)` adds one column's term.
pub fn slot_sum(cols: u64, add: impl Fn(f32, u64) -> f32) -> f32 {
    let mut slots = [0.0; SLOTS];
    for col in 0..cols {
        slots[col as usize % SLOTS] = add(slots[col as usize % SLOTS], col);
    }
    for distance in [4, 2, 1, 128, 64, 32, 16, 8] {
        for slot in (0..SLOTS).filter(|slot| slot & distance == 0) {
            slots[slot] += slots[slot + distance];
        }
    }
    slots[0]
}

/// A group's sum, in eight slots that are added in order. `add(sum, index)` adds the term of one member.
pub fn group_sum(size: u64, add: impl Fn(f32, u64) -> f32) -> f32 {
    (0..8).map(|slot| (slot..size).step_by(8).fold(0.0, &add)).fold(0.0, |total, sum| total + sum)
}

/// A row's largest number, and the first column that has it.
pub fn argmax(cols: u64, value: impl Fn(u64) -> f32) -> (f32, u64) {
    (0..cols)
        .map(|col| (value(col), col))
        .fold((f32::NEG_INFINITY, 0), |best, next| if next.0 > best.0 { next } else { best })
}

/// The mask of the N members that sort highest; the sort is stable, so ties keep the lower index.
pub fn highest(pattern: Nm, compare: impl Fn(u64, u64) -> Ordering) -> u32 {
    let mut members: Vec<u64> = (0..pattern.m.into()).collect();
    members.sort_by(|&a, &b| compare(b, a));
    members.iter().take(pattern.n as usize).map(|member| 1 << member).sum()
}

/// Orders scores by value, with NaN above every number.
pub fn by_score(a: f32, b: f32) -> Ordering {
    a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
}
