//! A packed [`Linear`] by `wgmma.sp`, for Hopper.
//!
//! Only the A operand of `wgmma` can be sparse, so the kernel computes the transpose of the output: a block takes 128
//! features, and the two blocks of a cluster share 256 tokens. The tokens pass through the TMA pipeline, 64 of K in a
//! stage. The kept weights of two stages fill one swizzled row, so they come with every other stage, into slots of
//! their own:
//!
//! ```text
//!   tokens    | stage 0 | stage 1 | stage 2 | stage 3 | stage 0 | stage 1 | stage 2 | stage 3 |   -> K
//!   weights   |      slot 0       |      slot 1       |      slot 2       |      slot 0       |
//! ```

use super::Linear;
use crate::intrinsics::WARPGROUP_WARPS;
use crate::matrix::{DType, Matrix};
use crate::panel;
use crate::pipeline::{self, Pipeline};
use crate::scheduler::{GemmTiles, TileScheduler};
use crate::tma::{self, MAX_BOX_ROWS, TensorMap};

/// The kernel, with what it needs of a [`Linear`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct LinearWgmma {
    input: TensorMap,
    weights: TensorMap,
    indices: TensorMap,
    out: TensorMap,
    scheduler: TileScheduler<GemmTiles, CLUSTER>,
    /// Pairs of pipeline stages along K.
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
const WARPGROUPS: u32 = Tokens::CONSUMER_WARPS / WARPGROUP_WARPS;
const _: () = assert!(TILE == 256, "a warpgroup issues `wgmma_sparse_64x256`");
const _: () = assert!(BLOCK_PANELS == WARPGROUPS, "a warpgroup takes one panel of weights");
const _: () = assert!(BLOCK_ROWS <= MAX_BOX_ROWS, "a block's rows are one TMA box");

/// Slots have no barriers of their own: one is refilled when the stage that it comes with is free.
const SLOTS: u32 = 3;
/// The panels of weights, then 16 bytes of indices for each of their rows.
const SLOT_BYTES: u32 = BLOCK_PANELS * panel::BYTES + BLOCK_ROWS * 16;
const SLOTS_AT: u32 = Tokens::STAGES_END;
const _: () = assert!(2 * SLOTS > Tokens::STAGES, "both stages that last read a slot are free before it is refilled");
const _: () = assert!(SLOT_BYTES.is_multiple_of(panel::ALIGNMENT), "slots hold swizzled panels");

/// The epilogue of a warpgroup stores a panel's bytes at a time, from two buffers in turn.
const OUT_AT: u32 = SLOTS_AT + SLOTS * SLOT_BYTES;

/// The pipeline of the input.
#[derive(Clone, Copy)]
struct Tokens;

impl Pipeline for Tokens {
    const STAGES: u32 = 4;
    const STAGE_BYTES: u32 = TILE * panel::ROW_BYTES;
    const STAGES_AT: u32 = 0;
    const BARRIERS_AT: u32 = OUT_AT + WARPGROUPS * 2 * panel::BYTES;
    const CONSUMER_WARPS: u32 = 8;
    const CLUSTER: u32 = CLUSTER;
}

impl LinearWgmma {
    /// Whether the weights are packed, and TMA can address the matrices.
    #[inline]
    pub fn supports(op: &Linear) -> bool {
        op.indices.is_present() && tma::can_load(&op.input) && tma::can_load(&op.weights) && tma::can_store(&op.out)
    }

    /// Plans a supported operation. `encode` makes the [`TensorMap`] of a matrix, for boxes of so many rows.
    pub fn new<E>(
        op: &Linear,
        multiprocessors: u32,
        encode: impl Fn(&Matrix, u32) -> Result<TensorMap, E>,
    ) -> Result<Self, E> {
        let out_is_f32 = op.out.dtype == DType::F32;
        Ok(Self {
            input: encode(&op.input, BLOCK_ROWS)?,
            weights: encode(&op.weights, BLOCK_ROWS)?,
            indices: encode(&op.indices, BLOCK_ROWS)?,
            out: encode(&op.out, if out_is_f32 { 32 } else { 64 })?,
            scheduler: TileScheduler::new(op.as_gemm().tiles::<{ TILE as u64 }>(), multiprocessors),
            k_steps: op.input.cols.div_ceil(2 * u64::from(panel::SIDE)) as u32,
            out_is_f32,
            accumulate: op.accumulate,
        })
    }
}

tma_entry!(linear_wgmma: LinearWgmma, threads = Tokens::THREADS, resident = 1, cluster = CLUSTER,
    shared = pipeline::shared_bytes::<Tokens>(), blocks = |this| this.scheduler.blocks(), run = device::run);

#[cfg(target_feature = "sm_90a")]
mod device {
    use core::mem::offset_of;

    use super::*;
    use crate::intrinsics::hopper::*;
    use crate::intrinsics::*;
    use crate::panel::{Panel, swizzle};
    use crate::pipeline::{Consumer, Producer, Stage, warp_specialize};
    use crate::scheduler::GemmTile;

    /// # Safety
    ///
    /// The launch has the shape of the kernel's `Entry`, and `params` is its argument, whose tensor maps describe live
    /// matrices.
    #[inline(always)]
    pub unsafe fn run(plan: &LinearWgmma, params: Params) {
        warp_specialize(
            |producer, _| produce(plan, producer, params),
            |consumer, warp| consume(plan, consumer, warp, params.tensor_map::<{ offset_of!(LinearWgmma, out) }>()),
        );
    }

    /// The slot of weights that goes with a stage.
    #[inline(always)]
    fn slot(stage: Stage<Tokens>) -> Panel {
        Panel(shared_base() + SLOTS_AT + stage.sequence / 2 % SLOTS * SLOT_BYTES)
    }

    /// The first feature of this block's half of a tile.
    #[inline(always)]
    fn own_feature(tile: GemmTile) -> u32 {
        tile.col * TILE + block_index() % CLUSTER * BLOCK_ROWS
    }

    /// # Safety
    ///
    /// Only the producer thread calls it, within [`run`], with that function's `params`.
    #[inline(always)]
    unsafe fn produce(plan: &LinearWgmma, mut producer: Producer<Tokens>, params: Params) {
        let input = params.tensor_map::<{ offset_of!(LinearWgmma, input) }>();
        let weights = params.tensor_map::<{ offset_of!(LinearWgmma, weights) }>();
        let indices = params.tensor_map::<{ offset_of!(LinearWgmma, indices) }>();
        let rank = block_index() % CLUSTER;
        plan.scheduler.for_tiles_of(block_index(), |tile| {
            for step in 0..2 * plan.k_steps {
                let stage = producer.acquire(Tokens::STAGE_BYTES + if step % 2 == 0 { SLOT_BYTES } else { 0 });
                if step % 2 == 0 {
                    let row = own_feature(tile);
                    weights.load(slot(stage).0, Corner { row, col: 32 * step }, stage.full());
                    indices.load(slot(stage).skip(BLOCK_PANELS).0, Corner { row, col: 4 * step }, stage.full());
                }
                let corner = Corner { row: tile.row * TILE + rank * BLOCK_ROWS, col: panel::SIDE * step };
                input.multicast::<CLUSTER>(stage.panels().skip(BLOCK_PANELS * rank).0, corner, stage.full());
            }
        });
    }

    /// # Safety
    ///
    /// Every consumer warp calls it, within [`run`], with its own number and the output's tensor map.
    #[inline(always)]
    unsafe fn consume(plan: &LinearWgmma, mut consumer: Consumer<Tokens>, warp: u32, out: Tma) {
        let (group, mut sums) = (warp / WARPGROUP_WARPS, const { [0.0; 128] });
        plan.scheduler.for_tiles_of(block_index(), |tile| {
            for step in 0..plan.k_steps {
                for half in 0..2 {
                    consumer.mma_step(step + half == 0, |stage| {
                        let own_row = slot(stage).skip(BLOCK_PANELS).0 + (16 * warp + lane() / 4) * 16;
                        let own = own_row + (4 * half + lane() % 4) * 2;
                        // TMA gives 0 outside the matrix, and all valid indices are at least the padding's.
                        let [upper, lower] =
                            [0, 8 * 16].map(|below| load_shared_16(own + below).max(Linear::PADDING_INDICES));
                        let mut indices = upper | lower << 16;
                        pin_word(&mut indices);
                        let a = |k32: u32| slot(stage).skip(group).descriptor::<false>(2 * half + k32);
                        let b = |k32: u32| stage.panels().descriptor::<false>(2 * k32);
                        wgmma_fence();
                        wgmma_sparse_64x256::<0>(&mut sums, a(0), b(0), indices, step + half > 0);
                        wgmma_sparse_64x256::<1>(&mut sums, a(1), b(1), indices, true);
                    });
                }
            }
            consumer.mma_tail(&mut sums);
            let corner = Corner { row: tile.row * TILE, col: own_feature(tile) + group * panel::SIDE };
            epilogue(plan, &sums, warp, out, corner);
        });
        tma_store_wait_read::<0>();
    }

    /// Stores a warpgroup's 64 features of 256 tokens, from `corner` on. A lane's `sums[4 j..4 j + 4]` are two tokens
    /// of the `j`-th eight, for the warp's feature `lane / 4` and for the one eight further on.
    ///
    /// # Safety
    ///
    /// The whole warpgroup calls it, each warp with its own number, and waits for its TMA stores before it exits.
    #[inline(always)]
    unsafe fn epilogue(plan: &LinearWgmma, sums: &[f32; 128], warp: u32, out: Tma, corner: Corner) {
        let Corner { row: token, col: feature } = corner;
        let (group, member) = (warp / WARPGROUP_WARPS, warp % WARPGROUP_WARPS);
        // Each half of an f32 buffer is a TMA box, which a thread of its own stores.
        let stores = lane() == 0 && member % 2 == 0 && (plan.out_is_f32 || member == 0);
        let acquire_buffer = |index: usize| {
            tma_store_wait_read::<1>();
            sync_named::<128>(1 + group);
            shared_base() + OUT_AT + (2 * group + index as u32 % 2) * panel::BYTES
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
