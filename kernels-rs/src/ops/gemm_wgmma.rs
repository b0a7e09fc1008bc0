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
//! Tiles are only 192 or 128 wide where those fill the card's waves better. Each sum has the same order at any width.
//!
//! A long K with few tiles, as a small model's weight gradients have, would leave most of the card idle. Such a GEMM
//! runs as split-K: each part of K has a cluster for each tile, and [`SplitKReduce`] adds their results in order.
//!
//! [`GatedGemm`] also computes the [`Activate`] that follows an MLP's first GEMM. Half of its tile is the gate's and half
//! the up projection's, so each thread has both factors.

use super::{Activate, Gemm, SplitKReduce};
use crate::Activation;
use crate::intrinsics::WARPGROUP_WARPS;
use crate::matrix::{DType, Matrix};
use crate::panel;
use crate::pipeline::{self, Pipeline};
use crate::scheduler::{GemmTiles, SplitKTiles, TileOrder, TileScheduler};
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

/// The kernel for one pair of layouts, and for tiles of so many columns.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct GemmWgmma<const A_MN_MAJOR: bool, const B_MN_MAJOR: bool, const WIDTH: u32>(pub GemmPlan);

/// A GEMM of K-major operands whose output is a gate and an up projection, with their [`Activate`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct GatedGemm {
    hidden: TensorMap,
    plan: GemmPlan,
    /// The columns of the gate.
    gap: u32,
    function: Activation,
    /// Whether the GEMM's own output is stored, which is two thirds of all stores.
    stores_factors: bool,
}

/// Rows of a cluster's tile, and the most columns.
const TILE: u32 = 256;
const CLUSTER: u32 = 2;
/// Panels of A in a stage, which is one panel long in K.
const A_PANELS: u32 = TILE / CLUSTER / panel::SIDE;
const CONSUMER_WARPS: u32 = A_PANELS * WARPGROUP_WARPS;
/// Panels in all stages together.
const RING_PANELS: u32 = 24;

/// The epilogue of a warp stores 16 rows by 128 bytes at a time, from two boxes in turn.
const OUT_BOX_ROWS: u32 = 16;
const OUT_BOX_BYTES: u32 = OUT_BOX_ROWS * panel::ROW_BYTES;
const OUT_BOXES_AT: u32 = RING_PANELS * panel::BYTES;
const _: () = assert!(OUT_BOX_ROWS * CONSUMER_WARPS * CLUSTER == TILE, "the warps' rows cover the tile");
const _: () = assert!(OUT_BOX_BYTES.is_multiple_of(panel::ALIGNMENT), "each box is swizzled from its own start");
const _: () = assert!(panel::SIDE <= MAX_BOX_ROWS, "a panel is one TMA box");

/// A split with fewer steps would not repay writing and adding its results.
const MIN_SPLIT_STEPS: u32 = 8;

/// The pipeline of both operands.
#[derive(Clone, Copy)]
struct Operands<const WIDTH: u32>;

impl<const WIDTH: u32> Pipeline for Operands<WIDTH> {
    const STAGES: u32 = RING_PANELS * panel::BYTES / Self::STAGE_BYTES;
    const STAGE_BYTES: u32 = (A_PANELS + WIDTH / panel::SIDE) * panel::BYTES;
    const STAGES_AT: u32 = 0;
    const BARRIERS_AT: u32 = OUT_BOXES_AT + CONSUMER_WARPS * 2 * OUT_BOX_BYTES;
    const CONSUMER_WARPS: u32 = CONSUMER_WARPS;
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

    /// The width of tile with which a GEMM ends soonest. A tile takes as long as if it had one more panel of B.
    pub fn best_width(gemm: &Gemm, multiprocessors: u32) -> u32 {
        let time = |&width: &u32| {
            let order = Self::order(gemm, width, multiprocessors);
            let waves = order.count().div_ceil((multiprocessors / CLUSTER).max(1));
            u64::from(waves) * u64::from(width + panel::SIDE) * gemm.depth().div_ceil(order.splits.into())
        };
        [TILE, 192, 128].into_iter().filter(|&width| width == TILE || !gemm.lower_only).min_by_key(time).unwrap_or(TILE)
    }

    fn order(gemm: &Gemm, width: u32, multiprocessors: u32) -> SplitKTiles {
        let (out, k_steps) = (gemm.out, gemm.depth().div_ceil(panel::SIDE.into()) as u32);
        let tiles = GemmTiles { cols: out.cols.div_ceil(width.into()) as u32, ..gemm.tiles::<{ TILE as u64 }>() };
        // Only a K that runs over tokens is split: one token's result must not depend on the size of its batch.
        let may_split = gemm.a_mn_major && out.dtype == DType::F32;
        let room =
            if may_split { Self::WORKSPACE_BYTES / (4 * out.rows.next_multiple_of(TILE.into()) * out.cols) } else { 1 };
        let splits = (multiprocessors / CLUSTER / tiles.count()).min(k_steps / MIN_SPLIT_STEPS).min(room as u32).max(1);
        SplitKTiles { tiles, splits }
    }

    /// Plans a supported GEMM for the kernel of one width, and for split-K the kernel that must follow it. `encode`
    /// makes the [`TensorMap`] of a matrix, for boxes of so many rows.
    pub fn new<E>(
        gemm: &Gemm,
        width: u32,
        multiprocessors: u32,
        workspace: u64,
        encode: impl Fn(&Matrix, u32) -> Result<TensorMap, E>,
    ) -> Result<(Self, Option<SplitKReduce>), E> {
        let (SplitKTiles { tiles, splits }, out) = (Self::order(gemm, width, multiprocessors), gemm.out);
        let k_steps = gemm.depth().div_ceil(panel::SIDE.into()) as u32;
        let split_rows = out.rows.next_multiple_of(TILE.into());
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

impl GatedGemm {
    /// Whether the activation reads the two halves of the GEMM's output, in whole half tiles that are best this wide.
    pub fn supports(gemm: &Gemm, activate: &Activate, multiprocessors: u32) -> bool {
        let (out, gap) = (gemm.out, activate.gate.cols);
        let is_half =
            |own: Matrix, first| (own.address, own.rows, own.stride) == (out.at(0, first), out.rows, out.stride);
        GemmPlan::supports(gemm)
            && tma::can_store(&activate.out)
            && !(gemm.a_mn_major || gemm.b_mn_major || gemm.lower_only)
            && (out.dtype, out.cols) == (DType::Bf16, 2 * gap)
            && out.cols.is_multiple_of(TILE.into())
            && is_half(activate.gate, 0)
            && is_half(activate.up, gap)
            && GemmPlan::best_width(gemm, multiprocessors) == TILE
    }

    /// Plans a pair that it supports.
    pub fn new<E>(
        gemm: &Gemm,
        activate: &Activate,
        multiprocessors: u32,
        encode: impl Fn(&Matrix, u32) -> Result<TensorMap, E>,
    ) -> Result<Self, E> {
        let (hidden, (plan, _)) =
            (encode(&activate.out, OUT_BOX_ROWS)?, GemmPlan::new(gemm, TILE, multiprocessors, 0, encode)?);
        let Activate { gate, function, is_last_reader, .. } = *activate;
        Ok(Self { hidden, plan, gap: gate.cols as u32, function, stores_factors: !is_last_reader })
    }
}

macro_rules! entries {
    ($($name:ident: $a:literal, $b:literal, $width:literal;)*) => {$(
        tma_entry!($name: GemmWgmma<$a, $b, $width>, threads = Operands::<$width>::THREADS, resident = 1,
            cluster = CLUSTER, shared = pipeline::shared_bytes::<Operands<$width>>(),
            blocks = |this| this.0.scheduler.blocks(), run = device::run);
    )*};
}

entries! {
    gemm_wgmma_nt: false, false, 256;
    gemm_wgmma_nn: false, true, 256;
    gemm_wgmma_tt: true, false, 256;
    gemm_wgmma_tn: true, true, 256;
    gemm_wgmma_nt_192: false, false, 192;
    gemm_wgmma_nn_192: false, true, 192;
    gemm_wgmma_tt_192: true, false, 192;
    gemm_wgmma_tn_192: true, true, 192;
    gemm_wgmma_nt_128: false, false, 128;
    gemm_wgmma_nn_128: false, true, 128;
    gemm_wgmma_tt_128: true, false, 128;
    gemm_wgmma_tn_128: true, true, 128;
}

tma_entry!(gemm_wgmma_gated: GatedGemm, threads = Operands::<TILE>::THREADS, resident = 1, cluster = CLUSTER,
    shared = pipeline::shared_bytes::<Operands<TILE>>(), blocks = |this| this.plan.scheduler.blocks(),
    run = device::run_gated);

#[cfg(target_feature = "sm_90a")]
mod device {
    use core::mem::offset_of;

    use super::*;
    use crate::intrinsics::hopper::*;
    use crate::intrinsics::*;
    use crate::matrix::chunk_of;
    use crate::panel::swizzle;
    use crate::pipeline::{Consumer, Producer, warp_specialize};
    use crate::scheduler::{GemmTile, SplitKTile};

    /// # Safety
    ///
    /// The launch has the shape of the kernel's `Entry`, and `params` is its argument, whose tensor maps describe live
    /// matrices.
    #[inline(always)]
    pub unsafe fn run<const A_MN_MAJOR: bool, const B_MN_MAJOR: bool, const WIDTH: u32>(
        GemmWgmma(plan): &GemmWgmma<A_MN_MAJOR, B_MN_MAJOR, WIDTH>,
        params: Params,
    ) {
        let a = params.tensor_map::<{ offset_of!(GemmPlan, a) }>();
        let b = params.tensor_map::<{ offset_of!(GemmPlan, b) }>();
        let out = params.tensor_map::<{ offset_of!(GemmPlan, out) }>();
        let column = |tile: u32, panel: u32| tile * WIDTH + panel * panel::SIDE;
        warp_specialize(
            |producer, _| produce::<A_MN_MAJOR, B_MN_MAJOR, WIDTH>(plan, producer, [a, b], column),
            |consumer, warp| {
                consume::<A_MN_MAJOR, B_MN_MAJOR, WIDTH>(plan, consumer, warp, |sums, row, tile| {
                    let col = tile * WIDTH;
                    epilogue::<WIDTH>(plan, sums, warp, out, Corner { row, col })
                })
            },
        );
    }

    /// # Safety
    ///
    /// The contract of [`run`] holds.
    #[inline(always)]
    pub unsafe fn run_gated(GatedGemm { plan, gap, function, stores_factors, .. }: &GatedGemm, params: Params) {
        let hidden = params.tensor_map::<{ offset_of!(GatedGemm, hidden) }>();
        let a = params.tensor_map::<{ offset_of!(GatedGemm, plan.a) }>();
        let b = params.tensor_map::<{ offset_of!(GatedGemm, plan.b) }>();
        let out = params.tensor_map::<{ offset_of!(GatedGemm, plan.out) }>();
        // The panels are the gate's and the up projection's in turn.
        let column = |tile: u32, panel: u32| (2 * tile + panel / 2) * panel::SIDE + panel % 2 * gap;
        let epilogue = |warp, sums: &mut [f32; 128], row, tile| {
            for pair in 0..2 {
                let [gate, up] = [2 * pair, 2 * pair + 1].map(|panel| rounded(sums, panel));
                let corner = |half: usize| Corner { row, col: column(tile, (2 * pair + half) as u32) };
                // These take one box each, so the product's box is the same without them.
                if *stores_factors {
                    store_bf16(warp, 3 * pair, gate, out, corner(0));
                    store_bf16(warp, 3 * pair + 1, up, out, corner(1));
                }
                let mut products = [[0; 4]; 4];
                for square in 0..4 {
                    let widen = |words: [u32; 4]| chunk_of(|i| f32::from_bits(words[i / 2] >> (i % 2 * 16) << 16));
                    let (values, up) = (function.values(widen(gate[square])), widen(up[square]));
                    products[square] = [0, 2, 4, 6].map(|i| pack_bf16(values[i] * up[i], values[i + 1] * up[i + 1]));
                }
                store_bf16(warp, 3 * pair + 2, products, hidden, corner(0));
            }
            // The next `wgmma` names the accumulators as inputs, which would keep their registers from the code above.
            *sums = const { [0.0; 128] };
        };
        warp_specialize(
            |producer, _| produce::<false, false, TILE>(plan, producer, [a, b], column),
            |consumer, warp| {
                consume::<false, false, TILE>(plan, consumer, warp, |sums, row, tile| epilogue(warp, sums, row, tile))
            },
        );
    }

    /// The first row of this block's half of a tile.
    #[inline(always)]
    fn own_top(tile: GemmTile) -> u32 {
        tile.row * TILE + block_index() % CLUSTER * (TILE / CLUSTER)
    }

    /// `column` gives the output's column at which a panel of a column of tiles starts.
    ///
    /// # Safety
    ///
    /// Only the producer thread calls it, within [`run`], with the tensor maps of A and B.
    #[inline(always)]
    unsafe fn produce<const A_MN_MAJOR: bool, const B_MN_MAJOR: bool, const WIDTH: u32>(
        plan: &GemmPlan,
        mut producer: Producer<Operands<WIDTH>>,
        [a, b]: [Tma; 2],
        column: impl Fn(u32, u32) -> u32,
    ) {
        plan.scheduler.for_tiles_of(block_index(), |SplitKTile { split, tile }| {
            for step in split * plan.k_steps..(split + 1) * plan.k_steps {
                let corner = |mn_major: bool, mn: u32| {
                    let k = step * panel::SIDE;
                    if mn_major { Corner { row: k, col: mn } } else { Corner { row: mn, col: k } }
                };
                let stage = producer.acquire(Operands::<WIDTH>::STAGE_BYTES);
                for panel in 0..A_PANELS {
                    let top = own_top(tile) + panel * panel::SIDE;
                    a.load(stage.panels().skip(panel).0, corner(A_MN_MAJOR, top), stage.full());
                    let panel = panel * CLUSTER + block_index() % CLUSTER;
                    if panel < WIDTH / panel::SIDE {
                        let destination = stage.panels().skip(A_PANELS + panel).0;
                        b.multicast::<CLUSTER>(destination, corner(B_MN_MAJOR, column(tile.col, panel)), stage.full());
                    }
                }
            }
        });
    }

    /// `epilogue` gets a warp's sums, their first row and their column of tiles. A lane's `sums[4 j..4 j + 4]` are two
    /// columns of the `j`-th eight, in row `lane / 4` and in the row eight below it.
    ///
    /// # Safety
    ///
    /// Every consumer warp calls it, within [`run`], with its own number.
    #[inline(always)]
    unsafe fn consume<const A_MN_MAJOR: bool, const B_MN_MAJOR: bool, const WIDTH: u32>(
        plan: &GemmPlan,
        mut consumer: Consumer<Operands<WIDTH>>,
        warp: u32,
        epilogue: impl Fn(&mut [f32; 128], u32, u32),
    ) {
        let mut sums = const { [0.0; 128] };
        plan.scheduler.for_tiles_of(block_index(), |SplitKTile { split, tile }| {
            for step in 0..plan.k_steps {
                consumer.mma_step(step == 0, |stage| {
                    wgmma_fence();
                    for k16 in 0..panel::SIDE / 16 {
                        let a = stage.panels().skip(warp / WARPGROUP_WARPS).descriptor::<A_MN_MAJOR>(k16);
                        let b = stage.panels().skip(A_PANELS).descriptor::<B_MN_MAJOR>(k16);
                        wgmma_wide::<WIDTH, A_MN_MAJOR, B_MN_MAJOR>(&mut sums, a, b, k16 > 0 || step > 0);
                    }
                });
            }
            consumer.mma_tail(&mut sums);
            epilogue(&mut sums, split * plan.split_rows + own_top(tile) + warp * OUT_BOX_ROWS, tile.col);
        });
        tma_store_wait_read::<0>();
    }

    /// Stores a warp's results from `corner` on.
    ///
    /// # Safety
    ///
    /// The contract of [`store_box`] holds.
    #[inline(always)]
    unsafe fn epilogue<const WIDTH: u32>(plan: &GemmPlan, sums: &[f32; 128], warp: u32, out: Tma, corner: Corner) {
        let at = |col: usize| Corner { col: corner.col + col as u32, ..corner };
        if plan.out_is_f32 {
            for index in 0..WIDTH as usize / 32 {
                store_box(warp, index, out, at(32 * index), plan.accumulate, |staged| {
                    for pair in 0..8 {
                        let (row, chunk) = (lane() / 4 + pair % 2 * 8, pair / 2 * 2 + lane() / 2 % 2);
                        let at = 16 * index + 2 * pair as usize;
                        store_shared_pair(staged + swizzle(row, chunk) + lane() % 2 * 8, sums[at], sums[at + 1]);
                    }
                });
            }
        } else {
            // After an odd number of boxes, this tile starts with the one that the last tile stored from last.
            if WIDTH / 64 % 2 == 1 {
                tma_store_wait_read::<0>();
            }
            for index in 0..WIDTH as usize / 64 {
                store_bf16(warp, index, rounded(sums, index), out, at(64 * index));
            }
        }
    }

    /// A lane's sums of 64 columns in bf16, as `stmatrix` takes each 16 of them.
    #[inline(always)]
    fn rounded(sums: &[f32; 128], panel: usize) -> [[u32; 4]; 4] {
        let mut words = [[0; 4]; 4];
        for word in 0..16 {
            words[word / 4][word % 4] = pack_bf16(sums[32 * panel + 2 * word], sums[32 * panel + 2 * word + 1]);
        }
        words
    }

    /// # Safety
    ///
    /// The contract of [`store_box`] holds.
    #[inline(always)]
    unsafe fn store_bf16(warp: u32, index: usize, words: [[u32; 4]; 4], out: Tma, corner: Corner) {
        store_box(warp, index, out, corner, false, |staged| {
            for square in 0..4 {
                stmatrix(staged + swizzle(lane() % 16, 2 * square + lane() / 16), words[square as usize]);
            }
        });
    }

    /// Lets `fill` write one of a warp's two boxes, and starts storing that.
    ///
    /// # Safety
    ///
    /// The whole warp calls it with its own number, and waits for its TMA stores before it exits. `index` is even and
    /// odd in turn, unless the warp has waited for them in between.
    #[inline(always)]
    unsafe fn store_box(warp: u32, index: usize, out: Tma, corner: Corner, accumulate: bool, fill: impl FnOnce(u32)) {
        tma_store_wait_read::<1>();
        sync_warp();
        let staged = shared_base() + OUT_BOXES_AT + (2 * warp + index as u32 % 2) * OUT_BOX_BYTES;
        fill(staged);
        fence_proxy_async();
        sync_warp();
        // Given the same test twice, LLVM would copy the warp-wide instructions between the two into both of its branches.
        if fresh_thread_index().is_multiple_of(WARP) {
            out.store(corner, staged, accumulate);
        }
    }
}
