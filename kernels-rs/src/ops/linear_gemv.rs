//! The [GEMV](crate::gemv) for any card from sm_80 up, whose threads load its weights by `cp.async`.

use super::AnyLinear;
use crate::gemv::{Feed, GemvPlan, RING_AT, THREADS, Tiles};
use crate::gemv_fusion::Fusion;
use crate::intrinsics::*;
use crate::launch::PORTABLE_SHARED_BYTES;
use crate::weight_tile::{Tiling, WeightTile};
use crate::{Entry, Kernel};

/// The kernel for fields of `BITS`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Gemv<const BITS: u32, const IS_SPARSE: bool> {
    plan: GemvPlan<Tiles<BITS, IS_SPARSE>>,
    /// The tiles in its ring.
    stages: u32,
}

macro_rules! entries {
    ($($name:ident: $bits:literal, $is_sparse:literal;)*) => {$(
        entry!($name: Gemv<$bits, $is_sparse>, threads = THREADS, resident = 1, shared = PORTABLE_SHARED_BYTES,
            blocks = |this| this.plan.blocks.into());
    )*};
}

entries! {
    gemv_4: 4, false;
    gemv_8: 8, false;
    gemv_16: 16, false;
    gemv_sparse_4: 4, true;
    gemv_sparse_8: 8, true;
    gemv_sparse_16: 16, true;
}

impl<const BITS: u32, const IS_SPARSE: bool> Gemv<BITS, IS_SPARSE> {
    /// Plans a layer in the kernel's format, unless its tokens leave the ring too little shared memory.
    pub fn new(op: &AnyLinear, fusion: Fusion, multiprocessors: u32) -> Option<Self> {
        let (plan, left) = GemvPlan::new(op, fusion, multiprocessors, PORTABLE_SHARED_BYTES)?;
        let stages = (left / Tiles::<BITS, IS_SPARSE>::BYTES).min(MAX_PENDING + 2);
        (stages >= 3).then_some(Self { plan, stages })
    }
}

/// A ring that is all on its way but for the tile that is being multiplied.
struct Ring<'a, T> {
    plan: &'a GemvPlan<T>,
    stages: u32,
    /// The stage that is filled next, with this step of this tile.
    stage: u32,
    step: u32,
    tile: u32,
    first_features: [u32; 2],
}

impl<T: Tiling> Ring<'_, T> {
    #[inline(always)]
    fn address(&self) -> u32 {
        shared_base() + RING_AT + self.stage * T::BYTES
    }

    /// # Safety
    ///
    /// The whole block calls it, under the contract of [`Kernel::run`], and nothing uses the next stage.
    #[inline(always)]
    unsafe fn fetch(&mut self) {
        let (plan, [upper, lower]) = (self.plan, self.first_features);
        if self.tile < plan.tiles() {
            let feature_of = |row: u32| row % 8 + if row < 8 { upper } else { lower };
            WeightTile::<T>::new(&plan.op, self.address(), self.step).fill::<THREADS>(&plan.op, feature_of);
            self.step += 1;
            if self.step == plan.steps() {
                (self.tile, self.step) = (self.tile + plan.blocks, 0);
                self.first_features = plan.first_features(self.tile);
            }
        }
        cp_async_commit();
        self.stage = if self.stage + 1 == self.stages { 0 } else { self.stage + 1 };
    }
}

impl<T: Tiling> Feed for Ring<'_, T> {
    #[inline(always)]
    unsafe fn wait(&mut self) -> u32 {
        cp_async_wait_for(self.stages - 2);
        sync_block();
        self.fetch();
        self.address()
    }
}

impl<const BITS: u32, const IS_SPARSE: bool> Kernel for Gemv<BITS, IS_SPARSE>
where
    Self: Entry,
{
    #[inline(always)]
    unsafe fn run(&self) {
        let (plan, stages, tile) = (&self.plan, self.stages, block_index());
        let mut ring = Ring { plan, stages, stage: 0, step: 0, tile, first_features: plan.first_features(tile) };
        (1..stages).for_each(|_| ring.fetch());
        plan.run(ring);
    }
}
