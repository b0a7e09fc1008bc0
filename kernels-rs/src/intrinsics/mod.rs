//! Every intrinsic and every line of inline PTX, and their counterparts for the host.

#[cfg(target_feature = "sm_90a")]
pub mod hopper;
#[cfg(not(target_arch = "nvptx64"))]
mod host;
#[cfg(target_arch = "nvptx64")]
mod ptx;
#[cfg(target_feature = "sm_90a")]
mod wgmma;

#[cfg(not(target_arch = "nvptx64"))]
pub use host::*;
#[cfg(target_arch = "nvptx64")]
pub use ptx::*;

/// Threads in a warp.
pub const WARP: u32 = 32;
/// Warps in a warpgroup, which issues a `wgmma` together.
pub const WARPGROUP_WARPS: u32 = 4;

/// This thread's place in its warp.
#[inline(always)]
pub fn lane() -> u32 {
    thread_index() % WARP
}

/// This warp's place in its block.
#[inline(always)]
pub fn warp() -> u32 {
    thread_index() / WARP
}

/// [`warp`], through a shuffle: the assembler then knows that the lanes agree, and uses uniform registers.
///
/// # Safety
///
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn uniform_warp() -> u32 {
    shuffle(warp(), 0)
}

/// The `value` of the lane whose number differs from this one's by the bits of `distance`.
///
/// # Safety
///
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn shuffle_xor(value: f32, distance: u32) -> f32 {
    f32::from_bits(shuffle(value.to_bits(), lane() ^ distance))
}

/// The most groups that [`cp_async_wait_for`] leaves on their way.
pub const MAX_PENDING: u32 = 5;

/// [`cp_async_wait`] for a number that need not be a constant.
#[inline(always)]
pub fn cp_async_wait_for(pending: u32) {
    match pending {
        0 => cp_async_wait::<0>(),
        1 => cp_async_wait::<1>(),
        2 => cp_async_wait::<2>(),
        3 => cp_async_wait::<3>(),
        4 => cp_async_wait::<4>(),
        MAX_PENDING.. => cp_async_wait::<{ MAX_PENDING as usize }>(),
    }
}

/// An array of `f32` in shared memory, by its address.
#[derive(Clone, Copy)]
pub struct SharedFloats(pub u32);

impl SharedFloats {
    /// # Safety
    ///
    /// The element is at a valid shared address.
    #[inline(always)]
    pub unsafe fn get(self, index: u32) -> f32 {
        f32::from_bits(load_shared(self.0 + 4 * index))
    }

    /// Two values from an even index.
    ///
    /// # Safety
    ///
    /// Both elements are at a valid shared address of 8 bytes.
    #[inline(always)]
    pub unsafe fn get2(self, index: u32) -> [f32; 2] {
        load_shared_64(self.0 + 4 * index).map(f32::from_bits)
    }

    /// Four values from an index that 4 divides.
    ///
    /// # Safety
    ///
    /// The four elements are at a valid shared address of 16 bytes.
    #[inline(always)]
    pub unsafe fn get4(self, index: u32) -> [f32; 4] {
        let [a, b, c, d] = load_shared_128(self.0 + 4 * index);
        [f32::from_bits(a), f32::from_bits(b), f32::from_bits(c), f32::from_bits(d)]
    }

    /// # Safety
    ///
    /// The element is at a valid shared address.
    #[inline(always)]
    pub unsafe fn set(self, index: u32, value: f32) {
        store_shared(self.0 + 4 * index, value.to_bits());
    }

    /// The array that starts at `index`.
    #[inline(always)]
    pub fn skip(self, index: u32) -> Self {
        Self(self.0 + 4 * index)
    }
}

/// Among each four lanes, word `j` of lane `i` becomes word `i` of lane `j`.
///
/// # Safety
///
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn transpose_quad(mut words: [u32; 4]) -> [u32; 4] {
    for (distance, low, high) in [(1, 0, 1), (1, 2, 3), (2, 0, 2), (2, 1, 3)] {
        let is_upper = lane() & distance != 0;
        let choose = |yes: u32, no: u32| select(is_upper, f32::from_bits(yes), f32::from_bits(no)).to_bits();
        let traded = shuffle(choose(words[low], words[high]), lane() ^ distance);
        (words[low], words[high]) = (choose(traded, words[low]), choose(words[high], traded));
    }
    words
}
