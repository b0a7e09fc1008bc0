//! A lane's B fragments in the GEMV, which come from shared memory just before they are multiplied.

use crate::intrinsics::*;

/// The fragments that may be on their way at once.
const IN_FLIGHT: usize = 3;

/// A lane's 16 bytes for each 32 steps of K, from some step on.
#[derive(Clone, Copy, Default)]
pub struct Inputs {
    pub address: u32,
    /// Whether the lane has any. Otherwise it gives zeros, and loads nothing.
    pub are_there: bool,
    pub words: [[u32; 4]; IN_FLIGHT],
}

impl Inputs {
    /// The `index`-th 16 bytes.
    ///
    /// # Safety
    ///
    /// They have been staged, if they [are there](Self::are_there).
    #[inline(always)]
    pub unsafe fn run(&mut self, index: usize) -> [u32; 4] {
        load_shared_128_if(self.are_there, self.address + 64 * index as u32, &mut self.words[index % IN_FLIGHT]);
        self.words[index % IN_FLIGHT]
    }
}
