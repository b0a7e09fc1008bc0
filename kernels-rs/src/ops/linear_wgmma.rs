//! A packed [`Linear`] or any [`Fp8Linear`] of many tokens by `wgmma`, for Hopper.
//!
//! Only the A operand of `wgmma` can be sparse, so the kernel computes the transpose of the output: a block takes 128
//! features, and the two blocks of a cluster share 256 tokens. The tokens pass through the TMA pipeline, 128 bytes of
//! each in a stage. The kept 2:4 weights of two stages fill one swizzled row, so they come with every other stage, into
//! slots of their own:
//!
//! ```text
//!   tokens    | stage 0 | stage 1 | stage 2 | stage 3 | stage 0 | stage 1 | stage 2 | stage 3 |   -> K
//!   weights   |      slot 0       |      slot 1       |      slot 2       |      slot 0       |
//! ```

use super::{Fp8Linear, Linear};
use crate::intrinsics::WARPGROUP_WARPS;
use crate::matrix::{DType, Matrix};
use crate::panel;
use crate::pipeline::{self, Pipeline};
use crate::scheduler::{GemmTiles, TileScheduler};
use crate::tma::{self, MAX_BOX_ROWS, TensorMap};

/// The kernel for bf16 or fp8, and dense or 2:4 weights.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct LinearWgmma<const IS_FP8: bool, const IS_SPARSE: bool>(LinearPlan);

/// What the kernel needs of a layer.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
struct LinearPlan {
    input: TensorMap,
    weights: TensorMap,
    indices: TensorMap,
    out: TensorMap,
    /// For fp8: those of the tokens and of the features.
    scales: [Matrix; 2],
    scheduler: TileScheduler<GemmTiles, CLUSTER>,
    /// Slots of weights along K.
    k_steps: u32,
    out_is_f32: bool,
    accumulate: bool,
}

/// Tokens, and features, of a cluster's tile.
const TILE: u32 = 256;
const CLUSTER: u32 = 2;
/// The features of a block, and also the tokens that it loads for its cluster.
const BLOCK_ROWS: u32 = TILE / CLUSTER;
const BLOCK_PANELS: u32 = BLOCK_ROWS / panel::SIDE;
const WARPGROUPS: u32 = 2;
const _: () = assert!(TILE == 256, "a warpgroup issues `wgmma`s of 64 x 256");
const _: () = assert!(BLOCK_PANELS == WARPGROUPS, "a warpgroup takes one panel of weights");
const _: () = assert!(BLOCK_ROWS <= MAX_BOX_ROWS, "a block's rows are one TMA box");

/// The pipeline of the tokens.
impl<const IS_FP8: bool, const IS_SPARSE: bool> Pipeline for LinearWgmma<IS_FP8, IS_SPARSE> {
    const STAGES: u32 = 4;
    const STAGE_BYTES: u32 = TILE * panel::ROW_BYTES;
    const STAGES_AT: u32 = 0;
    const BARRIERS_AT: u32 = Self::OUT_AT + WARPGROUPS * 2 * panel::BYTES;
    const CONSUMER_WARPS: u32 = WARPGROUPS * WARPGROUP_WARPS;
    const CLUSTER: u32 = CLUSTER;
}

impl<const IS_FP8: bool, const IS_SPARSE: bool> LinearWgmma<IS_FP8, IS_SPARSE> {
    /// The stages that read one slot.
    const STAGES_IN_SLOT: u32 = 1 + IS_SPARSE as u32;
    /// Slots have no barriers of their own: one is refilled when the stage that it comes with is free. There are enough
    /// that all stages which last read it are then free too.
    const SLOTS: u32 = (Self::STAGES - 1).div_ceil(Self::STAGES_IN_SLOT) + 1;
    /// The bytes of indices for a row of a slot.
    const INDEX_BYTES: u32 = if IS_SPARSE { 16 << IS_FP8 as u32 } else { 0 };
    /// The panels of weights, then their indices.
    const SLOT_BYTES: u32 = BLOCK_PANELS * panel::BYTES + BLOCK_ROWS * Self::INDEX_BYTES;
    /// The epilogue of a warpgroup stores a panel's bytes at a time, from two buffers in turn.
    const OUT_AT: u32 = Self::STAGES_END + Self::SLOTS * Self::SLOT_BYTES;

    /// Whether TMA can address a layer's matrices, and its weights are as sparse as the kernel's.
    #[inline]
    pub fn supports(op: &Linear) -> bool {
        let is_addressable = tma::can_load(&op.input) && tma::can_load(&op.weights) && tma::can_store(&op.out);
        is_addressable && op.indices.is_present() == IS_SPARSE
    }

    fn plan<E>(
        op: &Linear,
        scales: [Matrix; 2],
        multiprocessors: u32,
        encode: impl Fn(&Matrix, u32, u32) -> Result<TensorMap, E>,
    ) -> Result<Self, E> {
        const { assert!(Self::SLOT_BYTES.is_multiple_of(panel::ALIGNMENT), "slots hold swizzled panels") };
        let (out_is_f32, weights) = (op.out.dtype == DType::F32, encode(&op.weights, BLOCK_ROWS, panel::ROW_BYTES)?);
        Ok(Self(LinearPlan {
            input: encode(&op.input, BLOCK_ROWS, panel::ROW_BYTES)?,
            weights,
            indices: if IS_SPARSE { encode(&op.indices, BLOCK_ROWS, Self::INDEX_BYTES)? } else { weights },
            out: encode(&op.out, if out_is_f32 { 32 } else { 64 }, panel::ROW_BYTES)?,
            scales,
            scheduler: TileScheduler::new(op.as_gemm().tiles::<{ TILE as u64 }>(), multiprocessors),
            k_steps: (op.weights.cols * op.weights.dtype.bytes()).div_ceil(panel::ROW_BYTES.into()) as u32,
            out_is_f32,
            accumulate: op.accumulate,
        }))
    }
}

impl LinearWgmma<false, true> {
    /// Plans a supported layer. `encode` makes the [`TensorMap`] of a matrix, for boxes of so many rows and bytes.
    pub fn new<E>(
        op: &Linear,
        multiprocessors: u32,
        encode: impl Fn(&Matrix, u32, u32) -> Result<TensorMap, E>,
    ) -> Result<Self, E> {
        Self::plan(op, [Matrix::ABSENT; 2], multiprocessors, encode)
    }
}

impl<const IS_SPARSE: bool> LinearWgmma<true, IS_SPARSE> {
    /// The same for a layer of fp8 whose codes are supported.
    pub fn for_fp8<E>(
        op: &Fp8Linear,
        multiprocessors: u32,
        encode: impl Fn(&Matrix, u32, u32) -> Result<TensorMap, E>,
    ) -> Result<Self, E> {
        Self::plan(&op.codes_as_linear(), [op.input_scales, op.scales], multiprocessors, encode)
    }
}

macro_rules! entries {
    ($($name:ident: $is_fp8:literal, $is_sparse:literal;)*) => {$(
        tma_entry!($name: LinearWgmma<$is_fp8, $is_sparse>,
            threads = <LinearWgmma<$is_fp8, $is_sparse> as Pipeline>::THREADS, resident = 1, cluster = CLUSTER,
            shared = pipeline::shared_bytes::<Self>(), blocks = |this| this.0.scheduler.blocks(), run = LinearWgmma::run);
    )*};
}

entries! {
    linear_wgmma_sparse: false, true;
    linear_wgmma_fp8: true, false;
    linear_wgmma_sparse_fp8: true, true;
}

#[cfg(target_feature = "sm_90a")]
mod device {
    use core::mem::offset_of;

    use super::*;
    use crate::intrinsics::hopper::*;
    use crate::intrinsics::*;
    use crate::panel::{Panel, swizzle};
    use crate::pipeline::{Consumer, Producer, Stage, warp_specialize};
    use crate::scheduler::GemmTile;

    /// The first feature of this block's half of a tile.
    #[inline(always)]
    fn own_feature(tile: GemmTile) -> u32 {
        tile.col * TILE + block_index() % CLUSTER * BLOCK_ROWS
    }

    impl<const IS_FP8: bool, const IS_SPARSE: bool> LinearWgmma<IS_FP8, IS_SPARSE> {
        /// # Safety
        ///
        /// The launch has the shape of the kernel's `Entry`, and `params` is its argument, whose matrices are live.
        #[inline(always)]
        pub unsafe fn run(&self, params: Params) {
            warp_specialize(
                |producer, _| self.produce(producer, params),
                |consumer, warp| self.consume(consumer, warp, params.tensor_map::<{ offset_of!(LinearPlan, out) }>()),
            );
        }

        /// The slot of weights that goes with a stage.
        #[inline(always)]
        fn slot(stage: Stage<Self>) -> Panel {
            Panel(
                shared_base()
                    + Self::STAGES_END
                    + stage.sequence / Self::STAGES_IN_SLOT % Self::SLOTS * Self::SLOT_BYTES,
            )
        }

        /// # Safety
        ///
        /// Only the producer thread calls it, within [`Self::run`], with that function's `params`.
        #[inline(always)]
        unsafe fn produce(&self, mut producer: Producer<Self>, params: Params) {
            let input = params.tensor_map::<{ offset_of!(LinearPlan, input) }>();
            let weights = params.tensor_map::<{ offset_of!(LinearPlan, weights) }>();
            let indices = params.tensor_map::<{ offset_of!(LinearPlan, indices) }>();
            // TMA counts columns, and four codes of fp8 are one.
            let (rank, box_cols) = (block_index() % CLUSTER, panel::ROW_BYTES / if IS_FP8 { 4 } else { 2 });
            self.0.scheduler.for_tiles_of(block_index(), |tile| {
                for step in 0..Self::STAGES_IN_SLOT * self.0.k_steps {
                    let (slots, has_slot) = (step / Self::STAGES_IN_SLOT, step % Self::STAGES_IN_SLOT == 0);
                    let stage = producer.acquire(Self::STAGE_BYTES + if has_slot { Self::SLOT_BYTES } else { 0 });
                    let (row, slot) = (own_feature(tile), Self::slot(stage));
                    if has_slot {
                        weights.load(slot.0, Corner { row, col: box_cols * slots }, stage.full());
                    }
                    if has_slot && IS_SPARSE {
                        let col = Self::INDEX_BYTES / 2 * slots;
                        indices.load(slot.skip(BLOCK_PANELS).0, Corner { row, col }, stage.full());
                    }
                    let corner = Corner { row: tile.row * TILE + rank * BLOCK_ROWS, col: box_cols * step };
                    input.multicast::<CLUSTER>(stage.panels().skip(BLOCK_PANELS * rank).0, corner, stage.full());
                }
            });
        }

        /// # Safety
        ///
        /// Every consumer warp calls it, within [`Self::run`], with its own number and the output's tensor map.
        #[inline(always)]
        unsafe fn consume(&self, mut consumer: Consumer<Self>, warp: u32, out: Tma) {
            let (plan, mut sums) = (&self.0, const { [0.0; 128] });
            plan.scheduler.for_tiles_of(block_index(), |tile| {
                let (token, feature) = (tile.row * TILE, own_feature(tile));
                let scales = if IS_FP8 { Some(Scales::load(plan.scales, token, feature + 16 * warp)) } else { None };
                for step in 0..plan.k_steps {
                    for half in 0..Self::STAGES_IN_SLOT {
                        let is_first = step + half == 0;
                        consumer.mma_step(is_first, |stage| Self::multiply(&mut sums, stage, warp, half, !is_first));
                    }
                }
                consumer.mma_tail(&mut sums);
                if let Some(scales) = scales {
                    scales.apply(&mut sums);
                }
                let corner = Corner { row: token, col: feature + warp / WARPGROUP_WARPS * panel::SIDE };
                epilogue(plan, &sums, warp, shared_base() + Self::OUT_AT, out, corner);
            });
            tma_store_wait_read::<0>();
        }

        /// Starts the `wgmma`s of a stage, which is this `half` of its slot if the weights are 2:4.
        ///
        /// # Safety
        ///
        /// The whole warpgroup calls it on a full stage, each warp with its own number.
        #[inline(always)]
        unsafe fn multiply(sums: &mut [f32; 128], stage: Stage<Self>, warp: u32, half: u32, accumulate: bool) {
            let a = |quarter: u32| Self::slot(stage).skip(warp / WARPGROUP_WARPS).descriptor::<false>(quarter);
            let b = |quarter: u32| stage.panels().descriptor::<false>(quarter);
            if !IS_SPARSE {
                wgmma_fence();
                return (0..4).for_each(|index| wgmma_fp8_64x256(sums, a(index), b(index), accumulate || index > 0));
            }
            let own_row = Self::slot(stage).skip(BLOCK_PANELS).0 + (16 * warp + lane() / 4) * Self::INDEX_BYTES;
            // TMA gives 0 outside the matrix, and all valid indices are at least the padding's.
            let mut indices = if IS_FP8 {
                // Rows of 32 bytes are swizzled: the halves of every second four rows are swapped.
                let own =
                    own_row + lane() % 2 * 8 * Self::INDEX_BYTES + 16 * (half ^ (lane() / 16)) + lane() / 2 % 2 * 4;
                [0, 8].map(|byte| load_shared(own + byte).max(Linear::PADDING_INDICES * 0x1_0001))
            } else {
                let own = own_row + (4 * half + lane() % 4) * 2;
                let [upper, lower] = [0, 8 * 16].map(|below| load_shared_16(own + below).max(Linear::PADDING_INDICES));
                [upper | lower << 16, 0]
            };
            indices[..1 + usize::from(IS_FP8)].iter_mut().for_each(pin_word);
            wgmma_fence();
            if IS_FP8 {
                wgmma_sparse_fp8_64x256(sums, a(2 * half), b(0), indices[0], accumulate);
                wgmma_sparse_fp8_64x256(sums, a(2 * half + 1), b(2), indices[1], true);
            } else {
                wgmma_sparse_64x256::<0>(sums, a(2 * half), b(0), indices[0], accumulate);
                wgmma_sparse_64x256::<1>(sums, a(2 * half + 1), b(2), indices[0], true);
            }
        }
    }

    /// The scales of a tile of fp8. They are loaded before its main loop, so that the epilogue need not wait for them.
    #[derive(Clone, Copy)]
    struct Scales {
        /// The warp has those of all tokens between its lanes.
        tokens: [f32; (TILE / WARP) as usize],
        features: [f32; 2],
    }

    impl Scales {
        /// # Safety
        ///
        /// Both matrices are live, and not empty.
        #[inline(always)]
        unsafe fn load([tokens, features]: [Matrix; 2], token: u32, feature: u32) -> Self {
            let get = |all: Matrix, row: u32| all.get(row.min(all.rows as u32 - 1).into(), 0);
            Self {
                tokens: core::array::from_fn(|index| {
                    get(tokens.known(DType::F32), token + WARP * index as u32 + lane())
                }),
                features: [0, 8].map(|below| get(features.known(DType::Bf16), feature + lane() / 4 + below)),
            }
        }

        /// # Safety
        ///
        /// The whole warp calls it.
        #[inline(always)]
        unsafe fn apply(self, sums: &mut [f32; 128]) {
            for (eight, odd) in (0..64).map(|index| (index / 2, index % 2)) {
                let source = (eight % 4 * 8 + odd) as u32 + lane() % 4 * 2;
                let token = f32::from_bits(shuffle(self.tokens[eight / 4].to_bits(), source));
                (0..2).for_each(|half| sums[4 * eight + 2 * half + odd] *= token * self.features[half]);
            }
        }
    }

    /// Stores a warpgroup's 64 features of 256 tokens, from `corner` on. A lane's `sums[4 j..4 j + 4]` are two tokens
    /// of the `j`-th eight, for the warp's feature `lane / 4` and for the one eight further on.
    ///
    /// # Safety
    ///
    /// The whole warpgroup calls it, each warp with its own number, and waits for its TMA stores before it exits.
    #[inline(always)]
    unsafe fn epilogue(plan: &LinearPlan, sums: &[f32; 128], warp: u32, buffers: u32, out: Tma, corner: Corner) {
        let Corner { row: token, col: feature } = corner;
        let (group, member) = (warp / WARPGROUP_WARPS, warp % WARPGROUP_WARPS);
        // Each half of an f32 buffer is a TMA box, which a thread of its own stores.
        let stores = lane() == 0 && member % 2 == 0 && (plan.out_is_f32 || member == 0);
        let acquire_buffer = |index: usize| {
            tma_store_wait_read::<1>();
            sync_named::<128>(1 + group);
            buffers + (2 * group + index as u32 % 2) * panel::BYTES
        };
        let store_buffer = |staged: u32, corner: Corner| {
            fence_proxy_async();
            sync_named::<128>(1 + group);
            if stores {
                out.store(corner, staged, plan.accumulate);
            }
        };
        if plan.out_is_f32 {
            for index in 0..8 {
                let staged = acquire_buffer(index) + member / 2 * (panel::BYTES / 2);
                for at in 0..16 {
                    let (row, col) =
                        (at / 4 * 8 + lane() % 4 * 2 + at % 2, member % 2 * 16 + at / 2 % 2 * 8 + lane() / 4);
                    store_shared(
                        staged + swizzle(row, col / 4) + col % 4 * 4,
                        sums[16 * index + at as usize].to_bits(),
                    );
                }
                store_buffer(staged, Corner { row: token + 32 * index as u32, col: feature + member / 2 * 32 });
            }
        } else {
            for index in 0..4 {
                let staged = acquire_buffer(index);
                for square in 0..4 {
                    let at = 32 * index + 8 * square as usize;
                    let packed = [0, 2, 4, 6].map(|pair| pack_bf16(sums[at + pair], sums[at + pair + 1]));
                    let row = 16 * square + lane() / 16 * 8 + lane() % 8;
                    stmatrix_transposed(staged + swizzle(row, 2 * member + lane() / 8 % 2), packed);
                }
                store_buffer(staged, Corner { row: token + 64 * index as u32, col: feature });
            }
        }
    }
}
