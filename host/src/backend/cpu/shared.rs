//! Kernels that are written for any device run here as they are, an item or a row at a time.

use tb_kernels::{Alone, CHUNK, PerItem, PerRow};

use super::Tier;

const ITEMS_IN_TASK: u64 = 2048;

/// # Safety
///
/// That of [`Kernel::run`](tb_kernels::Kernel::run).
pub unsafe fn items<K: PerItem + Sync>(tier: Tier, kernel: &K) {
    let (rows, items) = kernel.extent();
    let tasks_in_row = items.div_ceil(ITEMS_IN_TASK);
    tier.for_each(
        rows * tasks_in_row,
        items * CHUNK as u64,
        #[inline(always)]
        |task| {
            // A copy that no store can alias, so that its fields stay in registers.
            let kernel = *kernel;
            let (row, first) = (task / tasks_in_row, task % tasks_in_row * ITEMS_IN_TASK);
            for index in first..items.min(first + ITEMS_IN_TASK) {
                // SAFETY: the caller's contract; items write to different elements.
                unsafe { kernel.item(row, index) };
            }
        },
    );
}

/// # Safety
///
/// That of [`Kernel::run`](tb_kernels::Kernel::run).
pub unsafe fn rows<K: PerRow + Sync>(tier: Tier, kernel: &K) {
    let (rows, cols) = kernel.extent();
    tier.for_each(
        rows,
        cols,
        #[inline(always)]
        // SAFETY: the caller's contract; a task has its own row.
        |row| unsafe { { *kernel }.row::<Alone>(row) },
    );
}
