//! The host's side of Hopper's Tensor Memory Accelerator (TMA), which copies boxes of a matrix to and from shared
//! memory. The instructions are in `intrinsics::hopper`.

use crate::matrix::Matrix;

/// The driver's description of a matrix for TMA. Its boxes have the swizzle of their width, which for 128 bytes is that
/// of a `Panel`.
///
/// A kernel takes its tensor maps as the first fields of its argument, where they are aligned to 64 bytes.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug)]
pub struct TensorMap(pub [u64; 16]);

/// The most rows that a box may have.
pub const MAX_BOX_ROWS: u32 = 256;

/// Whether TMA can load boxes of a matrix. Coordinates are signed 32-bit numbers, and may pass the matrix's edge.
#[inline]
pub fn can_load(matrix: &Matrix) -> bool {
    matrix.has_aligned_rows() && [matrix.rows, matrix.cols].iter().all(|side| (1..1 << 30).contains(side))
}

/// Whether TMA can store boxes of a matrix. It stores whole 16-byte pieces, so each row must also end on one.
#[inline]
pub fn can_store(matrix: &Matrix) -> bool {
    can_load(matrix) && (matrix.cols * matrix.dtype.bytes()).is_multiple_of(16)
}
