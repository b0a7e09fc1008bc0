//! The rows of a matrix in host memory, as slices.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use crate::types::Matrix;

/// The elements of one row.
///
/// # Safety
///
/// The matrix is allocated in host memory, `T` has the size of its elements, the row exists, and nothing writes to the
/// row while the slice lives.
#[inline(always)]
pub unsafe fn row<'a, T>(matrix: &Matrix, row: u64) -> &'a [T] {
    // SAFETY: the caller guarantees `cols` readable elements at this address.
    unsafe { std::slice::from_raw_parts(with_exposed_provenance(matrix.at(row, 0) as usize), matrix.cols as usize) }
}

/// The elements of one row, for writing.
///
/// # Safety
///
/// The matrix is allocated in host memory, `T` has the size of its elements, the row exists, and nothing else reads or
/// writes the row while the slice lives.
#[inline(always)]
pub unsafe fn row_mut<'a, T>(matrix: &Matrix, row: u64) -> &'a mut [T] {
    let start = with_exposed_provenance_mut(matrix.at(row, 0) as usize);
    // SAFETY: the caller guarantees exclusive access to `cols` elements at this address.
    unsafe { std::slice::from_raw_parts_mut(start, matrix.cols as usize) }
}
