//! A bf16 [`Gemm`] by `wgmma`, for Hopper.
//!
//! The grid is persistent, in clusters of two blocks that share a 256 x 256 tile:
//!
//! ```text
//!                 B: each block loads half, and multicasts it
//!               +------------------------------------+
//!   block 0  A  | warpgroup 0, 64 x 256              |   In each block one more warp is the producer of a
//!               | warpgroup 1                        |   four-stage TMA pipeline. The epilogue goes through shared
//!               +------------------------------------+   memory and TMA too, which clips ragged edges and does the
//!   block 1  A  | warpgroup 0                        |   adding of `Epilogue::Add`, once for each element.
//!               | warpgroup 1                        |
//!               +------------------------------------+
//! ```
//!
//! A long K with few tiles, as a small model's weight gradients have, would leave most of the card idle. Such a GEMM
//! runs as split-K: each part of K has a cluster for each tile, and [`SplitKReduce`] adds their results in order.

use super::{Gemm, SplitKReduce};
use crate::intrinsics::WARPGROUP_WARPS;
use crate::matrix::{DType, Matrix};
use crate::panel;
use crate::pipeline::{self, Pipeline};
use crate::scheduler::{SplitKTiles, TileOrder, TileScheduler};
use crate::tma::TensorMap;
use crate::tma::{self, MAX_BOX_ROWS};

/// What the kernel needs of a [`Gemm`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct GemmPlan {
    a: TensorMap,
    b: TensorMap,
    /// The output, or for split-K the workspace.
    out: TensorMap,
    scheduler: TileScheduler<SplitKTiles, CLUSTER>,
    /// Rows of the workspace from one split to the next.
    split_rows: u32,
    /// Pipeline stages in one split of K.
    k_steps: u32,
    out_is_f32: bool,
    accumulate: bool,
}

/// The kernel for one pair of layouts.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct GemmWgmma<const A_MN_MAJOR: bool, const B_MN_MAJOR: bool>(pub GemmPlan);

/// Rows, and columns, of a cluster's tile.
const TILE: u32 = 256;
const CLUSTER: u32 = 2;
/// Panels of A, and of B, in a stage, which is one panel long in K.
const A_PANELS: u32 = TILE / CLUSTER / panel::SIDE;
const B_PANELS: u32 = TILE / panel::SIDE;
const _: () = assert!(TILE == 256, "a warpgroup issues `wgmma_64x256`");
const _: () = assert!(A_PANELS * WARPGROUP_WARPS == Operands::CONSUMER_WARPS, "a warpgroup takes one panel of A");
const _: () = assert!(A_PANELS * CLUSTER == B_PANELS, "a block loads a panel of B with each panel of A");

/// The epilogue of a warp stores 16 rows by 128 bytes at a time, from two boxes in turn.
const OUT_BOX_ROWS: u32 = 16;
const OUT_BOX_BYTES: u32 = OUT_BOX_ROWS * panel::ROW_BYTES;
const OUT_BOXES_AT: u32 = Operands::STAGES_END;
const _: () = assert!(OUT_BOX_ROWS * Operands::CONSUMER_WARPS * CLUSTER == TILE, "the warps' rows cover the tile");
const _: () = assert!(OUT_BOX_BYTES.is_multiple_of(panel::ALIGNMENT), "each box is swizzled from its own start");
const _: () = assert!(panel::SIDE <= MAX_BOX_ROWS, "a panel is one TMA box");

/// A split with fewer steps would not repay writing and adding its results.
const MIN_SPLIT_STEPS: u32 = 8;

/// The pipeline of both operands.
#[derive(Clone, Copy)]
struct Operands;

impl Pipeline for Operands {
    const STAGES: u32 = 4;
    const STAGE_BYTES: u32 = (A_PANELS + B_PANELS) * panel::BYTES;
    const STAGES_AT: u32 = 0;
    const BARRIERS_AT: u32 = OUT_BOXES_AT + Self::CONSUMER_WARPS * 2 * OUT_BOX_BYTES;
    const CONSUMER_WARPS: u32 = 8;
    const CLUSTER: u32 = CLUSTER;
}

impl GemmPlan {
    /// Bytes of workspace that split-K may use.
    pub const WORKSPACE_BYTES: u64 = 32 << 20;

    /// Whether TMA can address this GEMM's matrices.
    #[inline]
    pub fn supports(gemm: &Gemm) -> bool {
        tma::can_load(&gemm.a) && tma::can_load(&gemm.b) && tma::can_store(&gemm.out)
    }

    /// Plans a supported GEMM, and for split-K the kernel that must follow it. `encode` makes the [`TensorMap`] of a
    /// matrix, for boxes of so many rows.
    pub fn new<E>(
        gemm: &Gemm,
        multiprocessors: u32,
        workspace: u64,
        encode: impl Fn(&Matrix, u32) -> Result<TensorMap, E>,
    ) -> Result<(Self, Option<SplitKReduce>), E> {
        let (tiles, out) = (gemm.tiles::<{ TILE as u64 }>(), gemm.out);
        let k_steps = gemm.depth().div_ceil(panel::SIDE.into()) as u32;
        let split_rows = out.rows.next_multiple_of(TILE.into());
        // Only a K that runs over tokens is split: one token's result must not depend on the size of its batch.
        let may_split = gemm.a_mn_major && out.dtype == DType::F32;
        let room = if may_split { Self::WORKSPACE_BYTES / (4 * split_rows * out.cols) } else { 1 };
        let splits = (multiprocessors / CLUSTER / tiles.count()).min(k_steps / MIN_SPLIT_STEPS).min(room as u32).max(1);
        let partials = Matrix { address: workspace, rows: split_rows * u64::from(splits), stride: out.cols, ..out };
        let reduction = (splits > 1).then_some(SplitKReduce { gemm: *gemm, partials, split_rows });
        let plan = Self {
            a: encode(&gemm.a, panel::SIDE)?,
            b: encode(&gemm.b, panel::SIDE)?,
            out: encode(if splits > 1 { &partials } else { &out }, OUT_BOX_ROWS)?,
            scheduler: TileScheduler::new(SplitKTiles { tiles, splits }, multiprocessors),
            split_rows: split_rows as u32,
            k_steps: k_steps.div_ceil(splits),
            out_is_f32: out.dtype == DType::F32,
            accumulate: gemm.epilogue.accumulates() && splits == 1,
        };
        Ok((plan, reduction))
    }
}

macro_rules! entries {
    ($($name:ident: $a:literal, $b:literal;)*) => {$(
        tma_entry!($name: GemmWgmma<$a, $b>, threads = Operands::THREADS, resident = 1, cluster = CLUSTER,
            shared = pipeline::shared_bytes::<Operands>(), blocks = |this| this.0.scheduler.blocks(),
            run = device::run);
    )*};
}

entries! {
    gemm_wgmma_nt: false, false;
    gemm_wgmma_nn: false, true;
    gemm_wgmma_tt: true, false;
    gemm_wgmma_tn: true, true;
}

#[cfg(target_feature = "sm_90a")]
mod device {
    use core::mem::offset_of;

    use super::*;
    use crate::intrinsics::hopper::*;
    use crate::intrinsics::*;
    use crate::panel::swizzle;
    use crate::pipeline::{Consumer, Producer, warp_specialize};
    use crate::scheduler::{GemmTile, SplitKTile};

    /// # Safety
    ///
    /// The launch has the shape of the kernel's `Entry`, and `params` is its argument, whose tensor maps describe live
    /// matrices.
    #[inline(always)]
    pub unsafe fn run<const A_MN_MAJOR: bool, const B_MN_MAJOR: bool>(
        GemmWgmma(plan): &GemmWgmma<A_MN_MAJOR, B_MN_MAJOR>,
        params: Params,
    ) {
        let a = params.tensor_map::<{ offset_of!(GemmPlan, a) }>();
        let b = params.tensor_map::<{ offset_of!(GemmPlan, b) }>();
        let out = params.tensor_map::<{ offset_of!(GemmPlan, out) }>();
        warp_specialize(
            |producer, _| produce::<A_MN_MAJOR, B_MN_MAJOR>(plan, producer, a, b),
            |consumer, warp| consume::<A_MN_MAJOR, B_MN_MAJOR>(plan, consumer, warp, out),
        );
    }

    /// The first row of this block's half of a tile.
    #[inline(always)]
    fn own_top(tile: GemmTile) -> u32 {
        tile.row * TILE + block_index() % CLUSTER * (TILE / CLUSTER)
    }

    /// # Safety
    ///
    /// Only the producer thread calls it, within [`run`], with the tensor maps of A and B.
    #[inline(always)]
    unsafe fn produce<const A_MN_MAJOR: bool, const B_MN_MAJOR: bool>(
        plan: &GemmPlan,
        mut producer: Producer<Operands>,
        a: Tma,
        b: Tma,
    ) {
        plan.scheduler.for_tiles_of(block_index(), |SplitKTile { split, tile }| {
            for step in split * plan.k_steps..(split + 1) * plan.k_steps {
                let corner = |mn_major: bool, first: u32, panel: u32| {
                    let (mn, k) = (first + panel * panel::SIDE, step * panel::SIDE);
                    if mn_major { Corner { row: k, col: mn } } else { Corner { row: mn, col: k } }
                };
                let stage = producer.acquire(Operands::STAGE_BYTES);
                for panel in 0..A_PANELS {
                    a.load(stage.panels().skip(panel).0, corner(A_MN_MAJOR, own_top(tile), panel), stage.full());
                    let panel = block_index() % CLUSTER * A_PANELS + panel;
                    let destination = stage.panels().skip(A_PANELS + panel).0;
                    b.multicast::<CLUSTER>(destination, corner(B_MN_MAJOR, tile.col * TILE, panel), stage.full());
                }
            }
        });
    }

    /// # Safety
    ///
    /// Every consumer warp calls it, within [`run`], with its own number and the output's tensor map.
    #[inline(always)]
    unsafe fn consume<const A_MN_MAJOR: bool, const B_MN_MAJOR: bool>(
        plan: &GemmPlan,
        mut consumer: Consumer<Operands>,
        warp: u32,
        out: Tma,
    ) {
        let mut sums = const { [0.0; 128] };
        plan.scheduler.for_tiles_of(block_index(), |SplitKTile { split, tile }| {
            for step in 0..plan.k_steps {
                consumer.mma_step(step == 0, |stage| {
                    wgmma_fence();
                    for k16 in 0..panel::SIDE / 16 {
                        let a = stage.panels().skip(warp / WARPGROUP_WARPS).descriptor::<A_MN_MAJOR>(k16);
                        let b = stage.panels().skip(A_PANELS).descriptor::<B_MN_MAJOR>(k16);
                        wgmma_64x256::<A_MN_MAJOR, B_MN_MAJOR>(&mut sums, a, b, k16 > 0 || step > 0);
                    }
                });
            }
            consumer.mma_tail(&mut sums);
            let row = split * plan.split_rows + own_top(tile) + warp * OUT_BOX_ROWS;
            epilogue(plan, &sums, warp, out, Corner { row, col: tile.col * TILE });
        });
        tma_store_wait_read::<0>();
    }

    /// Stores a warp's 16 x 256 results from `corner` on. A lane's `sums[4 j..4 j + 4]` are two columns of the `j`-th
    /// eight, in row `lane / 4` and in the row eight below it.
    ///
    /// # Safety
    ///
    /// The whole warp calls it with its own number, and waits for its TMA stores before it exits.
    #[inline(always)]
    unsafe fn epilogue(plan: &GemmPlan, sums: &[f32; 128], warp: u32, out: Tma, corner: Corner) {
        let acquire_box = |index: usize| {
            tma_store_wait_read::<1>();
            sync_warp();
            shared_base() + OUT_BOXES_AT + (2 * warp + index as u32 % 2) * OUT_BOX_BYTES
        };
        let store_box = |staged: u32, col: usize| {
            fence_proxy_async();
            sync_warp();
            if lane() == 0 {
                out.store(Corner { col: corner.col + col as u32, ..corner }, staged, plan.accumulate);
            }
        };
        if plan.out_is_f32 {
            for index in 0..8 {
                let staged = acquire_box(index);
                for pair in 0..8 {
                    let (row, chunk) = (lane() / 4 + pair % 2 * 8, pair / 2 * 2 + lane() / 2 % 2);
                    let at = 16 * index + 2 * pair as usize;
                    store_shared_pair(staged + swizzle(row, chunk) + lane() % 2 * 8, sums[at], sums[at + 1]);
                }
                store_box(staged, 32 * index);
            }
        } else {
            for index in 0..4 {
                let staged = acquire_box(index);
                for square in 0..4 {
                    let at = 32 * index + 8 * square as usize;
                    let packed = [0, 2, 4, 6].map(|pair| pack_bf16(sums[at + pair], sums[at + pair + 1]));
                    stmatrix(staged + swizzle(lane() % 16, 2 * square + lane() / 16), packed);
                }
                store_box(staged, 64 * index);
            }
        }
    }
}
