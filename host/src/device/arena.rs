//! Planning memory before it exists.

use crate::types::{DType, Matrix};

/// Lays out matrices one after another. It holds no memory: an [`Engine`](super::Engine) reserves its peak afterwards.
#[derive(Clone, Debug)]
pub struct Arena {
    next: u64,
    peak: u64,
}

impl Default for Arena {
    fn default() -> Self {
        // Offset 0 stands for an absent matrix.
        Self { next: Self::ALIGNMENT, peak: Self::ALIGNMENT }
    }
}

impl Arena {
    /// Every matrix starts on a multiple of this.
    pub const ALIGNMENT: u64 = 256;

    /// A place for a matrix with no gaps between its rows.
    pub fn matrix(&mut self, dtype: DType, rows: u64, cols: u64) -> Matrix {
        let address = self.next;
        // An absurd size saturates, and is then refused as too large for the device.
        let end = address.saturating_add(rows.saturating_mul(cols).saturating_mul(dtype.bytes()));
        self.next = end.checked_next_multiple_of(Self::ALIGNMENT).unwrap_or(u64::MAX);
        self.peak = self.peak.max(self.next);
        Matrix { address, rows, cols, stride: cols, dtype }
    }

    /// A place for a matrix if it is wanted, else an absent one.
    pub fn optional(&mut self, is_wanted: bool, dtype: DType, rows: u64, cols: u64) -> Matrix {
        if is_wanted { self.matrix(dtype, rows, cols) } else { Matrix::ABSENT }
    }

    /// A place for a matrix of another's shape.
    pub fn like(&mut self, shape: Matrix, dtype: DType) -> Matrix {
        self.matrix(dtype, shape.rows, shape.cols)
    }

    /// Lays out the matrices of one phase of work, whose places are given out again afterwards.
    pub fn phase<T>(&mut self, lay_out: impl FnOnce(&mut Self) -> T) -> T {
        let start = self.next;
        let matrices = lay_out(self);
        self.next = start;
        matrices
    }

    /// Lays out the first of some choices that ends within `room`, or else the last.
    pub fn first_fit<C, T>(
        &mut self,
        room: u64,
        choices: impl IntoIterator<Item = C>,
        lay_out: impl Fn(&mut Self, C) -> T,
    ) -> T {
        let mut choices = choices.into_iter().peekable();
        loop {
            let mut trial = Self { peak: self.next, ..*self };
            let matrices = lay_out(&mut trial, choices.next().expect("there is a choice"));
            if trial.peak <= room || choices.peek().is_none() {
                *self = Self { peak: self.peak.max(trial.peak), ..trial };
                return matrices;
            }
        }
    }

    /// The bytes that hold everything laid out so far.
    pub fn peak(&self) -> u64 {
        self.peak
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matrices_are_aligned_and_phases_share_their_places() {
        let mut arena = Arena::default();
        let kept = arena.matrix(DType::Bf16, 3, 5);
        let first = arena.phase(|arena| arena.matrix(DType::F32, 10, 10));
        let second = arena.phase(|arena| arena.matrix(DType::U8, 1, 1));
        assert_eq!([kept.address, first.address, second.address, arena.peak()], [256, 512, 512, 1024]);
    }
}
