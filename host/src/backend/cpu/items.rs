//! Kernels whose threads never cooperate run here as they are, one item after another.

use tb_kernels::{CHUNK, PerItem};

use super::Tier;

const ITEMS_IN_TASK: u64 = 2048;

/// # Safety
///
/// That of [`Kernel::run`](tb_kernels::Kernel::run).
pub unsafe fn run<K: PerItem + Sync>(tier: Tier, kernel: &K) {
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
