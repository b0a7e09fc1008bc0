//! The default way to run a [`PerItem`] or [`PerRow`] kernel: the GPU's own code, in a parallel loop.

use tb_kernels::{CHUNK, PerItem, PerRow, SingleThread};

use super::tier::Tier;

const ITEMS_IN_TASK: u64 = 2048;

/// Runs a kernel on each of its items.
///
/// # Safety
///
/// The kernel's matrices are allocated in host memory with the shapes and types that it documents, and no output
/// overlaps another argument.
pub unsafe fn per_item<K: PerItem + Sync>(tier: Tier, kernel: &K) {
    let (rows, items) = kernel.extent();
    let tasks_in_row = items.div_ceil(ITEMS_IN_TASK);
    tier.for_each(
        rows * tasks_in_row,
        items * CHUNK as u64,
        #[inline(always)]
        |task| {
            // No store can alias this copy, so its fields stay in registers.
            let kernel = *kernel;
            let (row, first) = (task / tasks_in_row, task % tasks_in_row * ITEMS_IN_TASK);
            for index in first..items.min(first + ITEMS_IN_TASK) {
                // SAFETY: the caller guarantees the contract, and items write to different elements.
                unsafe { kernel.item(row, index) };
            }
        },
    );
}

/// Runs a kernel on each of its rows.
///
/// # Safety
///
/// The kernel's matrices are allocated in host memory with the shapes and types that it documents, and no output
/// overlaps another argument.
pub unsafe fn per_row<K: PerRow + Sync>(tier: Tier, kernel: &K) {
    let (rows, cols) = kernel.extent();
    tier.for_each(
        rows,
        cols,
        #[inline(always)]
        // SAFETY: the caller guarantees the contract, and a task has its own row.
        |row| unsafe { { *kernel }.row::<SingleThread>(row) },
    );
}
