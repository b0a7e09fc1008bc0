//! Pruning by a score, with no change to the weights that stay.

use tb_kernels::ops::{ApplyMask, EhapImportance, NmMask24, NmMaskGeneric};

use crate::device::{Arena, Engine, View};
use crate::types::{DType, Matrix, Pattern, Result};

/// Chooses and applies N:M masks on a device.
#[derive(Clone, Copy)]
pub struct Selector {
    pattern: Pattern,
    mask: Matrix,
    squares: Matrix,
}

impl Selector {
    /// Plans for up to `count` weights.
    pub fn new(arena: &mut Arena, pattern: Pattern, count: u64) -> Self {
        let mask = arena.matrix(pattern.nm().mask_dtype(), 1, count / u64::from(pattern.group()));
        // The 2:4 kernel compares magnitudes itself.
        let squares = arena.matrix(DType::F32, 1, if pattern == Pattern::TWO_OF_FOUR { 0 } else { count });
        Self { pattern, mask, squares }
    }

    /// A selector that writes its mask to `mask` in place of its own memory.
    pub fn with_mask(&self, mask: Matrix) -> Self {
        Self { mask, ..*self }
    }

    /// The mask of a matrix of weights, a row for each of its rows.
    pub fn mask_of(&self, weights: Matrix) -> Matrix {
        self.mask.reused(self.mask.dtype, weights.rows, weights.cols / u64::from(self.pattern.group()))
    }

    /// In each group, keeps the weights whose scores have the largest magnitude.
    pub fn keep_largest(&self, engine: &Engine, weights: Matrix, scores: Matrix) -> Result<()> {
        self.choose_largest(engine, scores)?;
        self.apply(engine, weights)
    }

    /// Makes the mask of the scores with the largest magnitude.
    pub fn choose_largest(&self, engine: &Engine, scores: Matrix) -> Result<Matrix> {
        if self.pattern == Pattern::TWO_OF_FOUR {
            return self.choose(engine, scores);
        }
        let (weights, scores) = (scores.flat(), self.squares.cols_in(0..scores.rows * scores.cols));
        engine.run(EhapImportance {
            weights,
            fisher: Matrix::ABSENT,
            scores,
            damping: 0.0,
            divisor: EhapImportance::UNDIVIDED,
        })?;
        self.choose(engine, scores)
    }

    /// Makes the mask of the largest scores, none of them negative.
    pub fn choose(&self, engine: &Engine, scores: Matrix) -> Result<Matrix> {
        let (scores, mask) = (scores.flat(), self.mask_of(scores).flat());
        match self.pattern {
            Pattern::TWO_OF_FOUR => engine.run(NmMask24 { scores, mask }),
            pattern => engine.run(NmMaskGeneric { scores, mask, pattern: pattern.nm() }),
        }?;
        Ok(mask)
    }

    /// Zeroes the weights that the mask drops.
    pub fn apply(&self, engine: &Engine, weights: Matrix) -> Result<()> {
        engine.run(ApplyMask {
            weights: weights.flat(),
            mask: self.mask_of(weights).flat(),
            pattern: self.pattern.nm(),
        })
    }
}
