use crate::matrix::Matrix;

/// What a product does to its output.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Epilogue {
    /// `out = A B`.
    Assign,
    /// `out += A B`, for f32 outputs.
    Add,
    /// `out = -A B`, for f32 operands.
    AssignNegated,
    /// `out -= A B`, for f32 operands.
    Subtract,
}

impl Epilogue {
    /// Whether the output's old values count.
    #[inline(always)]
    pub fn accumulates(self) -> bool {
        matches!(self, Self::Add | Self::Subtract)
    }

    /// Whether the product's sign is turned.
    #[inline(always)]
    pub fn negates(self) -> bool {
        matches!(self, Self::AssignNegated | Self::Subtract)
    }
}

/// A matrix product of any shape, with f32 sums: `out[i][j]` takes `Σ a(i, k) b(j, k)`.
///
/// Each operand is stored outer x depth, as activations and weights are, or else depth-major.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    /// bf16 or f32.
    pub a: Matrix,
    /// The type of `a`.
    pub b: Matrix,
    /// Output: f32, or bf16 if the operands are.
    pub out: Matrix,
    /// Whether `a` is stored depth x outer.
    pub a_mn_major: bool,
    /// Whether `b` is stored depth x outer.
    pub b_mn_major: bool,
    /// What happens to `out`.
    pub epilogue: Epilogue,
    /// For a square output: tiles above the diagonal may be skipped, so what lies there is unspecified.
    pub lower_only: bool,
    /// For bf16 operands: each `a(i, k)` may first move by [`Self::INT16_TOLERANCE`] of the length of `a(i, ·)`, and `b`
    /// likewise. That suits statistics and iterations, whose errors count against those lengths anyway. A length counts
    /// as at least 1e-15, and one whose square overflows may give NaN.
    pub allow_int16: bool,
}

/// Rows of tiles that are walked together, column by column, so that the tiles in flight share operands in L2.
const BAND: u32 = 8;

impl Gemm {
    /// A little over 2^-15.
    pub const INT16_TOLERANCE: f64 = 1.001 / 32768.0;

    /// The length of each sum.
    #[inline(always)]
    pub fn depth(&self) -> u64 {
        if self.a_mn_major { self.a.rows } else { self.a.cols }
    }

    /// The square tiles that cover the output.
    #[inline(always)]
    pub(crate) fn tiling<const SIDE: u64>(&self) -> Tiling {
        let [rows, cols] = [self.out.rows, self.out.cols].map(|length| length.div_ceil(SIDE) as u32);
        Tiling { rows, cols, lower_only: self.lower_only }
    }
}

/// The order in which a product's tiles are computed.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiling {
    rows: u32,
    cols: u32,
    lower_only: bool,
}

impl Tiling {
    #[inline(always)]
    pub(crate) fn count(self) -> u32 {
        if self.lower_only { self.rows * (self.rows + 1) / 2 } else { self.rows * self.cols }
    }

    /// The row and column of tile `index`.
    #[inline(always)]
    pub(crate) fn tile(self, mut index: u32) -> (u32, u32) {
        if !self.lower_only {
            let top = index / (BAND * self.cols).max(1) * BAND;
            let (height, index) = ((self.rows - top).clamp(1, BAND), index - top * self.cols);
            return (top + index % height, index / height);
        }
        let mut top = 0;
        while (top + BAND) * (top + BAND + 1) / 2 <= index {
            top += BAND;
        }
        index -= top * (top + 1) / 2;
        let height = (self.rows - top).clamp(1, BAND);
        if index < top * height {
            return (top + index % height, index / height);
        }
        // The triangle at the band's end, row by row.
        let (mut row, mut col) = (0, index - top * height);
        while col > row {
            row += 1;
            col -= row;
        }
        (top + row, top + col)
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::Tiling;

    #[test]
    fn every_tile_is_visited_once() {
        let rectangles = (0..20).flat_map(|rows| (0..20).map(move |cols| Tiling { rows, cols, lower_only: false }));
        for tiling in rectangles.chain((0..50).map(|rows| Tiling { rows, cols: rows, lower_only: true })) {
            let mut visited: Vec<_> = (0..tiling.count()).map(|index| tiling.tile(index)).collect();
            visited.sort_unstable();
            let all = (0..tiling.rows).flat_map(|row| (0..tiling.cols).map(move |col| (row, col)));
            let wanted: Vec<_> = all.filter(|(row, col)| !tiling.lower_only || col <= row).collect();
            assert_eq!(visited, wanted, "{tiling:?}");
        }
    }
}
