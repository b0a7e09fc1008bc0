use crate::matrix::Matrix;
use crate::scheduler::GemmTiles;

/// What a GEMM does to its output.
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

    /// Whether `A B` is negated.
    #[inline(always)]
    pub fn negates(self) -> bool {
        matches!(self, Self::AssignNegated | Self::Subtract)
    }
}

/// A GEMM of any shape, with f32 sums: `out[i][j]` takes `Σ a(i, k) b(j, k)`.
///
/// An operand is K-major (M x K or N x K), as activations and weights are, or else MN-major (K x M or K x N).
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    /// bf16 or f32.
    pub a: Matrix,
    /// The type of `a`.
    pub b: Matrix,
    /// Output: f32, or bf16 if the operands are.
    pub out: Matrix,
    /// Whether `a` is stored K x M.
    pub a_mn_major: bool,
    /// Whether `b` is stored K x N.
    pub b_mn_major: bool,
    /// What happens to `out`.
    pub epilogue: Epilogue,
    /// For a square output: tiles above the diagonal may be skipped, so what lies there is unspecified.
    pub lower_only: bool,
    /// For bf16 operands: a back end may round them to int16, which moves each `a(i, k)` by up to
    /// [`Self::INT16_TOLERANCE`] of the length of `a(i, ·)`, and each `b(j, k)` by that share of `b(j, ·)`. That suits
    /// statistics and iterations, whose errors count against those lengths anyway. A length counts as at least 1e-15,
    /// and one whose square overflows may give NaN.
    pub allow_int16: bool,
}

impl Gemm {
    /// A little over 2^-15.
    pub const INT16_TOLERANCE: f64 = 1.001 / 32768.0;

    /// K, the length of each sum.
    #[inline(always)]
    pub fn depth(&self) -> u64 {
        if self.a_mn_major { self.a.rows } else { self.a.cols }
    }

    /// The square tiles that cover the output.
    #[inline(always)]
    pub(crate) fn tiles<const SIDE: u64>(&self) -> GemmTiles {
        let [rows, cols] = [self.out.rows, self.out.cols].map(|length| length.div_ceil(SIDE) as u32);
        GemmTiles { rows, cols, lower_only: self.lower_only }
    }
}
