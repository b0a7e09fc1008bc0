//! The [GEMV](crate::gemv) for Hopper, where TMA loads its weights: one producer each half of a tile's rows.
//!
//! A block takes less than half a multiprocessor. So the next layer's block starts beside it, and fills its ring while
//! this one ends.

use super::AnyLinear;
use crate::gemv::{self, GemvPlan, RING_AT, Tiles};
use crate::gemv_fusion::Fusion;
use crate::launch::HALF_SHARED_BYTES;
use crate::matrix::Matrix;
use crate::pipeline::{self, Pipeline};
use crate::tma::{self, TensorMap};
use crate::weight_tile::{Tiling, WeightTile};

/// The kernel for fields of `BITS`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct GemvTma<const BITS: u32, const IS_SPARSE: bool> {
    /// The three parts of the weights.
    maps: [TensorMap; 3],
    plan: GemvPlan<Tiles<BITS, IS_SPARSE>>,
}

/// For more tokens, stream-K is faster on Hopper, because each block here stages every token.
const MAX_TOKENS: u64 = 2;
/// The ring leaves the tokens at least this much, which holds one of 12,288 inputs in any format.
const TOKEN_BYTES: u32 = 29 << 10;

impl<const BITS: u32, const IS_SPARSE: bool> Pipeline for GemvTma<BITS, IS_SPARSE> {
    const STAGES: u32 = (HALF_SHARED_BYTES - RING_AT - TOKEN_BYTES) / Self::STAGE_BYTES;
    const STAGE_BYTES: u32 = Tiles::<BITS, IS_SPARSE>::BYTES;
    const STAGES_AT: u32 = RING_AT;
    const BARRIERS_AT: u32 = Self::STAGES_END;
    const CONSUMER_WARPS: u32 = gemv::WARPS;
    const PRODUCER_WARPS: u32 = 2;
    const CLUSTER: u32 = 1;
}

impl<const BITS: u32, const IS_SPARSE: bool> GemvTma<BITS, IS_SPARSE> {
    /// Plans a layer in the kernel's format, unless its tokens do not fit. `encode` makes the [`TensorMap`] of a matrix,
    /// for boxes of so many rows and bytes.
    pub fn new<E>(
        op: &AnyLinear,
        fusion: Fusion,
        multiprocessors: u32,
        encode: impl Fn(&Matrix, u32, u32) -> Result<TensorMap, E>,
    ) -> Option<Result<Self, E>> {
        let (plan, _) = GemvPlan::new(op, fusion, multiprocessors, HALF_SHARED_BYTES)?;
        let fits = op.linear.out.rows <= MAX_TOKENS
            && plan.tokens_at >= pipeline::shared_bytes::<Self>()
            && tma::can_load(&op.linear.weights);
        fits.then(|| WeightTile::<Tiles<BITS, IS_SPARSE>>::tensor_maps(op, 8, encode).map(|maps| Self { maps, plan }))
    }
}

macro_rules! entries {
    ($($name:ident: $bits:literal, $is_sparse:literal;)*) => {$(
        tma_entry!($name: GemvTma<$bits, $is_sparse>, threads = <GemvTma<$bits, $is_sparse> as Pipeline>::THREADS,
            resident = 2, cluster = 1, shared = HALF_SHARED_BYTES, blocks = |this| this.plan.blocks.into(),
            run = GemvTma::run);
    )*};
}

entries! {
    gemv_tma_4: 4, false;
    gemv_tma_8: 8, false;
    gemv_tma_16: 16, false;
    gemv_tma_sparse_4: 4, true;
    gemv_tma_sparse_8: 8, true;
    gemv_tma_sparse_16: 16, true;
}

#[cfg(target_feature = "sm_90a")]
mod device {
    use super::*;
    use crate::gemv::Feed;
    use crate::intrinsics::hopper::*;
    use crate::intrinsics::{block_index, sync_warp};
    use crate::pipeline::{Consumer, Producer, warp_specialize};

    impl<P: Pipeline> Feed for Consumer<P> {
        #[inline(always)]
        unsafe fn wait(&mut self) -> u32 {
            Consumer::wait(self).panels().0
        }

        #[inline(always)]
        unsafe fn release(&mut self) {
            sync_warp();
            Consumer::release::<0>(self);
        }
    }

    impl<const BITS: u32, const IS_SPARSE: bool> GemvTma<BITS, IS_SPARSE> {
        /// # Safety
        ///
        /// The launch has the shape of the kernel's `Entry`, and `params` is its argument, whose matrices are live. No
        /// kernel that it may overlap writes the weights.
        #[inline(always)]
        pub unsafe fn run(&self, params: Params) {
            launch_dependent_grids();
            warp_specialize(
                |producer, half| self.produce(producer, half, params),
                |consumer, _| self.plan.run(consumer),
            );
        }

        /// # Safety
        ///
        /// Only the producer thread of this half calls it, within [`Self::run`], with that function's `params`.
        #[inline(always)]
        unsafe fn produce(&self, mut producer: Producer<Self>, half: u32, params: Params) {
            let (plan, mut tile) = (&self.plan, block_index());
            while tile < plan.tiles() {
                let [upper, lower] = plan.first_features(tile);
                for step in 0..plan.steps() {
                    let (stage, row) = (producer.acquire(Self::STAGE_BYTES / 2), if half == 0 { upper } else { lower });
                    let weights = WeightTile::<Tiles<BITS, IS_SPARSE>>::new(&plan.op, stage.panels().0, step);
                    weights.for_boxes(&plan.op, 8 * half, |part, address, col| {
                        params.nth_tensor_map(part).stream(address, Corner { row, col }, stage.full());
                    });
                }
                tile += plan.blocks;
            }
        }
    }
}
