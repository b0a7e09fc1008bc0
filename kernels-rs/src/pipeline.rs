//! The TMA pipeline of the `wgmma` kernels: a ring of stages in shared memory, each with two mbarriers.
//!
//! ```text
//!                 TMA writes the stage, and counts its bytes on `full`
//!              +------------------------------------------------------+
//!              |                                                      v
//!   Producer::acquire      [stage 0] [stage 1] [stage 2] ...     Consumer::wait
//!   (one thread)                                                 (whole warps, which start `wgmma`)
//!              ^                                                      |
//!              +------------------------------------------------------+
//!                 Consumer::release: each warp arrives on `empty`, in every block of the cluster
//! ```
//!
//! Both roles count the stages that they have taken. That count gives the place in the ring and the phase of its
//! barriers, and it runs on from one tile to the next, so the loads of a tile overlap the epilogue of the last.
//!
//! A kernel describes its ring by implementing [`Pipeline`], and checks it with [`shared_bytes`]. A GEMM then needs
//! only `warp_specialize`, `Producer::acquire`, `Consumer::mma_step` and `Consumer::mma_tail`.

#[cfg(target_feature = "sm_90a")]
pub use roles::*;

use crate::intrinsics::{WARP, WARPGROUP_WARPS};
use crate::panel;

const BARRIER_BYTES: u32 = 8;

/// The layout of a ring. Offsets are bytes from the start of the block's shared memory.
pub trait Pipeline: Copy {
    /// Stages in the ring.
    const STAGES: u32;
    /// Bytes from one stage to the next.
    const STAGE_BYTES: u32;
    /// The offset of the first stage.
    const STAGES_AT: u32;
    /// The offset of the barriers: each stage's `full`, and then each stage's `empty`.
    const BARRIERS_AT: u32;
    /// Warps of one block that read each stage.
    const CONSUMER_WARPS: u32;
    /// Blocks of a cluster that multicast into each other's stages. A stage is free once all of them have read it.
    const CLUSTER: u32;

    /// Warps whose first thread fills a part of each stage.
    const PRODUCER_WARPS: u32 = 1;
    /// Whether each lane of a lone block releases a stage for itself. Otherwise one does so for its whole warp.
    const EVERY_LANE_RELEASES: bool = false;

    /// The offset after the last stage.
    const STAGES_END: u32 = Self::STAGES_AT + Self::STAGES * Self::STAGE_BYTES;
    /// The offset after the last barrier.
    const BARRIERS_END: u32 = Self::BARRIERS_AT + 2 * Self::STAGES * BARRIER_BYTES;
    /// Threads of a block that has the consumers and the producers.
    const THREADS: u32 = (Self::CONSUMER_WARPS + Self::PRODUCER_WARPS) * WARP;
}

/// The shared memory up to the end of a ring's barriers. A layout that the hardware cannot run fails to compile.
pub const fn shared_bytes<P: Pipeline>() -> u32 {
    const {
        assert!(P::STAGES > 0 && P::STAGES_END <= P::BARRIERS_AT, "the barriers come after the stages");
        assert!((P::STAGES_AT | P::STAGE_BYTES).is_multiple_of(panel::ALIGNMENT), "stages hold swizzled panels");
        assert!(P::BARRIERS_AT.is_multiple_of(BARRIER_BYTES), "an mbarrier is aligned to its size");
        assert!(P::CONSUMER_WARPS.is_multiple_of(WARPGROUP_WARPS), "whole warpgroups issue `wgmma`");
        assert!(P::CLUSTER >= 1 && P::CLUSTER <= 8, "a portable cluster has at most eight blocks");
        assert!(P::CLUSTER == 1 || !P::EVERY_LANE_RELEASES, "in a cluster, a lane releases for one block");
        P::BARRIERS_END
    }
}

#[cfg(target_feature = "sm_90a")]
mod roles {
    use core::marker::PhantomData;

    use super::{BARRIER_BYTES, Pipeline, WARP};
    use crate::intrinsics::hopper::*;
    use crate::intrinsics::{lane, shared_base, sync_block, thread_index, uniform_warp};
    use crate::panel::Panel;

    /// One use of a stage of the ring `P`.
    #[derive(Clone, Copy)]
    pub struct Stage<P> {
        /// How many stages the kernel used before this one.
        pub sequence: u32,
        ring: PhantomData<P>,
    }

    impl<P: Pipeline> Stage<P> {
        #[inline(always)]
        fn at(sequence: u32) -> Self {
            Self { sequence, ring: PhantomData }
        }

        /// The first of its panels.
        #[inline(always)]
        pub fn panels(self) -> Panel {
            Panel(shared_base() + P::STAGES_AT + self.sequence % P::STAGES * P::STAGE_BYTES)
        }

        /// The barrier on which TMA loads into the stage count their bytes.
        #[inline(always)]
        pub fn full(self) -> Mbarrier {
            Mbarrier(shared_base() + P::BARRIERS_AT + self.sequence % P::STAGES * BARRIER_BYTES)
        }

        #[inline(always)]
        fn empty(self) -> Mbarrier {
            Mbarrier(self.full().0 + P::STAGES * BARRIER_BYTES)
        }

        /// The parity of the lap of the ring that it belongs to.
        #[inline(always)]
        fn phase(self) -> u32 {
            self.sequence / P::STAGES % 2
        }
    }

    /// Initializes the barriers of a ring.
    ///
    /// # Safety
    ///
    /// One thread of each block calls it, and the cluster (or the lone block) synchronizes before it uses the ring.
    /// The launch has at least [`shared_bytes`](super::shared_bytes) of shared memory.
    #[inline(always)]
    pub unsafe fn init<P: Pipeline>() {
        for sequence in 0..P::STAGES {
            Stage::<P>::at(sequence).full().init(P::PRODUCER_WARPS);
            Stage::<P>::at(sequence)
                .empty()
                .init(P::CONSUMER_WARPS * if P::EVERY_LANE_RELEASES { WARP } else { P::CLUSTER });
        }
    }

    /// Runs a kernel that has one ring: the first warps `consume` and the others `produce`, each with its number.
    ///
    /// # Safety
    ///
    /// Every thread of the cluster calls it, in blocks of [`Pipeline::THREADS`] with the shared memory of
    /// [`shared_bytes`](super::shared_bytes). All roles of the cluster take the same number of stages.
    #[inline(always)]
    pub unsafe fn warp_specialize<P: Pipeline>(
        produce: impl FnOnce(Producer<P>, u32),
        consume: impl FnOnce(Consumer<P>, u32),
    ) {
        if thread_index() == 0 {
            init::<P>();
        }
        if P::CLUSTER > 1 {
            sync_cluster()
        } else {
            sync_block()
        }
        let warp = uniform_warp();
        if warp < P::CONSUMER_WARPS {
            consume(Consumer::new(), warp);
        } else if lane() == 0 {
            produce(Producer::new(), warp - P::CONSUMER_WARPS);
        }
        // A block's barriers must outlive the last arrival from the other blocks of its cluster.
        if P::CLUSTER > 1 {
            meet_cluster();
        }
    }

    /// The role that fills stages. One thread of each of [`Pipeline::PRODUCER_WARPS`] warps has it.
    pub struct Producer<P>(Stage<P>);

    impl<P: Pipeline> Producer<P> {
        #[inline(always)]
        pub fn new() -> Self {
            Self(Stage::at(0))
        }

        /// Waits until the next stage is free, and gives it to be filled.
        ///
        /// # Safety
        ///
        /// The ring is initialized, and each of its producers takes every stage. This one's TMA loads of exactly
        /// `bytes`, with those that other blocks multicast, then complete on the stage's [`full`](Stage::full) barrier.
        #[inline(always)]
        pub unsafe fn acquire(&mut self, bytes: u32) -> Stage<P> {
            let stage = self.0;
            // A new barrier counts as having finished the odd phase, so the first lap does not wait.
            stage.empty().wait(stage.phase() ^ 1);
            stage.full().arrive_expect_tx(bytes);
            self.0.sequence += 1;
            stage
        }
    }

    /// The role that reads stages. Every thread of [`Pipeline::CONSUMER_WARPS`] warps has it.
    pub struct Consumer<P>(Stage<P>);

    impl<P: Pipeline> Consumer<P> {
        #[inline(always)]
        pub fn new() -> Self {
            Self(Stage::at(0))
        }

        /// Waits until the next stage is full, and gives it to be read.
        ///
        /// # Safety
        ///
        /// The ring is initialized, and this warp has released the use of that stage one lap earlier.
        #[inline(always)]
        pub unsafe fn wait(&mut self) -> Stage<P> {
            let stage = self.0;
            stage.full().wait(stage.phase());
            self.0.sequence += 1;
            stage
        }

        /// Gives back the stage that came before the newest `PENDING` ones.
        ///
        /// # Safety
        ///
        /// The whole warp calls it, once for each stage, after all its reads of that stage have finished.
        #[inline(always)]
        pub unsafe fn release<const PENDING: u32>(&self) {
            const { assert!(PENDING < P::STAGES, "the producer needs a stage that no consumer holds") };
            if P::EVERY_LANE_RELEASES || lane() < P::CLUSTER {
                let empty = Stage::<P>::at(self.0.sequence - 1 - PENDING).empty();
                if P::CLUSTER == 1 { empty.arrive() } else { empty.arrive_in(lane()) }
            }
        }

        /// One K step of a GEMM's main loop. It waits for a stage, lets `issue` fence and start the `wgmma`s that read
        /// it, and releases the stage of the step before. One batch stays in flight, so the tensor cores never idle.
        ///
        /// # Safety
        ///
        /// The ring is initialized, and the whole warpgroup calls it. `is_first` holds for just the first step of a
        /// tile, and [`Self::mma_tail`] follows the last.
        #[inline(always)]
        pub unsafe fn mma_step(&mut self, is_first: bool, issue: impl FnOnce(Stage<P>)) {
            issue(self.wait());
            wgmma_commit();
            wgmma_wait::<1>();
            if !is_first {
                self.release::<1>();
            }
        }

        /// Ends a tile's main loop, after which the epilogue may read the accumulators.
        ///
        /// # Safety
        ///
        /// The whole warpgroup calls it, after at least one [`Self::mma_step`] of this tile.
        #[inline(always)]
        pub unsafe fn mma_tail<const N: usize>(&self, accumulators: &mut [f32; N]) {
            wgmma_wait::<0>();
            pin(accumulators);
            self.release::<0>();
        }
    }
}
