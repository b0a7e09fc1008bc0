//! Global memory in which the blocks of one kernel hand partial results to later blocks.
//!
//! A block waits only for earlier ones, which the card has started before it, so it cannot wait for ever.

use crate::intrinsics::*;

/// Room for a grid of at most one block for each multiprocessor. Its flags are 0 between kernels.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Workspace {
    values: u64,
    flags: u64,
}

impl Workspace {
    /// The bytes of values for each block.
    pub(crate) const BLOCK_BYTES: u32 = 64 << 10;
    /// The bytes from a lane's slot to its next one.
    pub(crate) const SLOT_BYTES: u64 = 16 * WARP as u64;
    /// The flags for each block, one for each of its first warps.
    pub(crate) const WARPS: u32 = 8;

    /// Its size on a card, a multiple of 16.
    pub fn bytes(multiprocessors: u32) -> u64 {
        u64::from(multiprocessors) * u64::from(Self::BLOCK_BYTES + 4 * Self::WARPS)
    }

    /// The workspace in [so many](Self::bytes) zeros, which start on 16 bytes.
    pub fn at(address: u64, multiprocessors: u32) -> Self {
        Self { values: address, flags: address + u64::from(multiprocessors) * u64::from(Self::BLOCK_BYTES) }
    }

    /// The address of a lane's first 16 bytes, in a warp of a block.
    #[inline(always)]
    pub(crate) fn slot(self, block: u32, warp: u32) -> u64 {
        let own =
            block * Self::BLOCK_BYTES + warp * (Self::BLOCK_BYTES / Self::WARPS) + fresh_thread_index() % WARP * 16;
        self.values + u64::from(own)
    }

    #[inline(always)]
    fn flag(self, block: u32, warp: u32) -> u64 {
        self.flags + u64::from(4 * (block * Self::WARPS + warp))
    }

    /// Announces what a warp has stored in its slots.
    ///
    /// # Safety
    ///
    /// The whole warp calls it, with its number and once in a kernel. Exactly one later block [collects](Self::collect).
    #[inline(always)]
    pub(crate) unsafe fn publish(self, warp: u32) {
        sync_warp();
        if lane() == 0 {
            store_release(self.flag(block_index(), warp), 1);
        }
    }

    /// Waits for the warp of this number in so many earlier blocks, which lie `apart` from this one and one another.
    ///
    /// # Safety
    ///
    /// The whole warp calls it, with its number. There are at most 32 such warps, and each [publishes](Self::publish).
    #[inline(always)]
    pub(crate) unsafe fn collect(self, warp: u32, blocks: u32, apart: u32) {
        if blocks == 0 {
            return;
        }
        // The lanes spin together, or the assembler would take the caller's loops for divergent.
        let flag = self.flag(block_index() - (lane() + 1).min(blocks) * apart, warp);
        while ballot(load_acquire(flag) == 0) != 0 {}
        sync_warp();
        if lane() < blocks {
            store_32(flag, 0);
        }
    }
}
