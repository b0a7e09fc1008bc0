//! Random matrices for a case, in random layouts.

use fastrand::Rng;
use tb_kernels::{MAX_GROUP, Nm};

use super::image::{Image, encode, places};
use crate::types::DType::{Bf16, F16, F32, U32};
use crate::types::{DType, Matrix};

/// A large, finite, negative number in every float type.
const POISON: u32 = 0xcdcd_cdcd;

/// The distribution of a case's inputs.
#[derive(Clone, Copy, PartialEq)]
pub enum Values {
    /// Around 1 in size.
    Ordinary,
    /// From -4 to 4: full of ties, and summed exactly.
    SmallIntegers,
    /// Ordinary, with a rare hostile one, so that long sums stay informative.
    Sprinkled,
    /// Any bits, signed zeros, subnormals, infinities and NaN.
    Hostile,
}

pub struct Builder {
    pub rng: Rng,
    pub image: Image,
    pub values: Values,
    /// Whether rows start on 16 bytes, which the fast paths need.
    pub aligned: bool,
}

impl Builder {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let values = [Values::Ordinary, Values::SmallIntegers, Values::Sprinkled, Values::Hostile][rng.usize(..4)];
        Self { aligned: rng.u32(..3) > 0, rng, image: Image::new(), values }
    }

    /// A mask with exactly N bits in each group.
    pub fn valid_mask(&mut self, pattern: Nm, cols: u64) -> Matrix {
        self.matrix(pattern.mask_dtype(), 1, cols / u64::from(pattern.m), |this, _| {
            this.rng.choose_multiple(0..pattern.m, pattern.n as usize).into_iter().map(|member| 1 << member).sum()
        })
    }

    /// One row of values without their signs.
    pub fn magnitudes(&mut self, dtype: DType, cols: u64) -> Matrix {
        self.matrix(dtype, 1, cols, |this, _| this.word(dtype) & !(1 << (8 * dtype.bytes() - 1)))
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    pub fn float(&mut self) -> DType {
        self.pick(&[F32, F16, Bf16])
    }

    pub fn pattern(&mut self) -> Nm {
        let any = self.rng.u32(2..=MAX_GROUP);
        match self.pick(&[0, 0, 0, 4, 8, 16, 32, any, any]) {
            0 => Nm::TWO_OF_FOUR,
            m => Nm { n: self.rng.u32(1..m), m },
        }
    }

    pub fn word(&mut self, dtype: DType) -> u32 {
        let sign = 1 << (8 * dtype.bytes() - 1);
        match self.values {
            Values::SmallIntegers => encode(dtype, self.rng.i32(-4..=4) as f32),
            Values::Hostile | Values::Sprinkled if self.values == Values::Hostile || self.rng.u32(..500) == 0 => {
                let (infinity, any, subnormal) = (encode(dtype, f32::INFINITY), self.rng.u32(..), self.rng.u32(1..100));
                let size =
                    self.pick(&[0, subnormal, infinity - 1, infinity, infinity + 1, encode(dtype, 1.0), any, any, any]);
                size ^ self.pick(&[0, sign])
            }
            _ => encode(dtype, (self.rng.f32() + self.rng.f32() - 1.0) * 2.0),
        }
    }

    pub fn matrix(
        &mut self,
        dtype: DType,
        rows: u64,
        cols: u64,
        mut word: impl FnMut(&mut Self, (u64, u64)) -> u32,
    ) -> Matrix {
        let (stride, skew) = match self.aligned {
            true => (cols.next_multiple_of(8) + self.pick(&[0, 0, 8]), 0),
            false => (cols + self.rng.u64(..3), self.rng.u64(..8)),
        };
        let matrix = self.image.grow(dtype, rows, cols, stride, skew);
        for place in places(matrix) {
            let word = word(self, place);
            self.image.set_word(matrix, place, word);
        }
        matrix
    }

    /// A matrix of random values.
    pub fn input(&mut self, dtype: DType, rows: u64, cols: u64) -> Matrix {
        self.matrix(dtype, rows, cols, |this, _| this.word(dtype))
    }

    /// A matrix of poison, so that an element that is never written shows.
    pub fn output(&mut self, dtype: DType, rows: u64, cols: u64) -> Matrix {
        self.matrix(dtype, rows, cols, |_, _| POISON)
    }

    /// An input of a random float type.
    pub fn any_input(&mut self, rows: u64, cols: u64) -> Matrix {
        let dtype = self.float();
        self.input(dtype, rows, cols)
    }

    /// An output of a random float type.
    pub fn any_output(&mut self, rows: u64, cols: u64) -> Matrix {
        let dtype = self.float();
        self.output(dtype, rows, cols)
    }

    /// An optional argument, which is absent one time in three.
    pub fn maybe(&mut self, matrix: impl FnOnce(&mut Self) -> Matrix) -> Matrix {
        if self.rng.u32(..3) == 0 { Matrix::ABSENT } else { matrix(self) }
    }

    pub fn scalar(&mut self) -> f32 {
        f32::from_bits(self.word(F32))
    }

    /// Token ids, now and then one past the vocabulary.
    pub fn tokens(&mut self, count: u64, vocabulary: u64) -> Matrix {
        self.matrix(U32, count, 1, |this, _| this.rng.u32(..=vocabulary as u32))
    }

    pub fn mask_output(&mut self, pattern: Nm, rows: u64, cols: u64) -> Matrix {
        self.output(pattern.mask_dtype(), rows, cols / u64::from(pattern.m))
    }

    pub fn mask_input(&mut self, pattern: Nm, rows: u64, cols: u64) -> Matrix {
        self.matrix(pattern.mask_dtype(), rows, cols / u64::from(pattern.m), |this, _| this.rng.u32(..))
    }

    /// Draws only finite values from now on, because an error bound says nothing about infinities and NaN.
    pub fn finite_values(&mut self) {
        self.values = self.pick(&[Values::Ordinary, Values::SmallIntegers]);
    }
}
