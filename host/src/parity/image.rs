//! The bytes of an arena, on the host.

use half::{bf16, f16};

use crate::device::Arena;
use crate::types::{DType, Matrix};

/// NaN in every float type, so that a read outside a matrix shows.
const GAP: u8 = 0xff;

#[derive(Clone, PartialEq)]
pub struct Image(Vec<u8>);

impl Image {
    pub fn new() -> Self {
        Self(vec![GAP; 2 * Arena::ALIGNMENT as usize])
    }

    pub fn len(&self) -> u64 {
        self.0.len() as u64
    }

    /// All bytes but the first few, which an arena does not give out.
    pub fn contents(&self) -> &[u8] {
        &self.0[Arena::ALIGNMENT as usize..]
    }

    pub fn contents_mut(&mut self) -> &mut [u8] {
        &mut self.0[Arena::ALIGNMENT as usize..]
    }

    /// Adds room for a matrix that starts `skew` elements past an aligned address, and a gap after it.
    pub fn grow(&mut self, dtype: DType, rows: u64, cols: u64, stride: u64, skew: u64) -> Matrix {
        let matrix = Matrix { address: self.len() + skew * dtype.bytes(), rows, cols, stride, dtype };
        self.0.resize((matrix.at(rows, 0) + 64).next_multiple_of(Arena::ALIGNMENT) as usize, GAP);
        matrix
    }

    pub fn word(&self, matrix: Matrix, (row, col): (u64, u64)) -> u32 {
        let bytes = &self.0[matrix.at(row, col) as usize..][..matrix.dtype.bytes() as usize];
        bytes.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte))
    }

    pub fn set_word(&mut self, matrix: Matrix, (row, col): (u64, u64), word: u32) {
        let size = matrix.dtype.bytes() as usize;
        self.0[matrix.at(row, col) as usize..][..size].copy_from_slice(&word.to_le_bytes()[..size]);
    }

    pub fn value(&self, matrix: Matrix, place: (u64, u64)) -> f32 {
        decode(matrix.dtype, self.word(matrix, place))
    }

    /// Whether an element has the same bits in both images. Any NaN equals any NaN.
    pub fn same_as(&self, other: &Self, matrix: Matrix, place: (u64, u64)) -> bool {
        self.word(matrix, place) == other.word(matrix, place)
            || (self.value(matrix, place).is_nan() && other.value(matrix, place).is_nan())
    }

    pub fn show(&self, matrix: Matrix, place: (u64, u64)) -> String {
        format!("{:#x} ({:e})", self.word(matrix, place), self.value(matrix, place))
    }
}

pub fn encode(dtype: DType, value: f32) -> u32 {
    match dtype {
        DType::F16 => f16::from_f32(value).to_bits().into(),
        DType::Bf16 => bf16::from_f32(value).to_bits().into(),
        _ => value.to_bits(),
    }
}

pub fn decode(dtype: DType, word: u32) -> f32 {
    match dtype {
        DType::F16 => f16::from_bits(word as u16).to_f32(),
        DType::Bf16 => bf16::from_bits(word as u16).to_f32(),
        DType::F32 => f32::from_bits(word),
        _ => word as f32,
    }
}

/// The row and column of each element, row by row.
pub fn places(matrix: Matrix) -> impl Iterator<Item = (u64, u64)> {
    (0..matrix.rows).flat_map(move |row| (0..matrix.cols).map(move |col| (row, col)))
}
