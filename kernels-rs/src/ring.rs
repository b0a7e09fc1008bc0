//! A ring of stages in shared memory, which the copy engine fills for the tensor cores.

use crate::intrinsics::hopper::Barrier;
use crate::intrinsics::shared_base;

/// One use of a stage, by the count of uses so far. The ring's barriers are `16 STAGES` bytes from `BARRIERS_AT` on.
#[derive(Clone, Copy)]
pub struct Turn<const STAGES: u32, const BARRIERS_AT: u32>(pub u32);

impl<const STAGES: u32, const BARRIERS_AT: u32> Turn<STAGES, BARRIERS_AT> {
    #[inline(always)]
    pub fn at(uses: u32) -> Self {
        Self(uses)
    }

    #[inline(always)]
    pub fn previous(self) -> Self {
        Self(self.0 - 1)
    }

    /// One thread calls it, for stages that so many warps read.
    #[inline(always)]
    pub unsafe fn init(readers: u32) {
        for stage in 0..STAGES {
            Self(stage).full().init(1);
            Self(stage).empty().init(readers);
        }
    }

    #[inline(always)]
    pub fn stage(self) -> u32 {
        self.0 % STAGES
    }

    /// Passed when the stage's bytes have landed.
    #[inline(always)]
    unsafe fn full(self) -> Barrier {
        Barrier(shared_base() + BARRIERS_AT + self.stage() * 8)
    }

    /// Passed when all its readers have arrived.
    #[inline(always)]
    pub unsafe fn empty(self) -> Barrier {
        Barrier(self.full().0 + STAGES * 8)
    }

    /// Waits until the stage is free, and gives the barrier for copies of so many bytes into it.
    #[inline(always)]
    pub unsafe fn claim(self, bytes: u32) -> Barrier {
        self.empty().wait((self.0 / STAGES % 2) ^ 1);
        self.full().arrive_expecting(bytes);
        self.full()
    }

    /// Waits until those have landed.
    #[inline(always)]
    pub unsafe fn receive(self) {
        self.full().wait(self.0 / STAGES % 2);
    }
}
