//! A bf16 [`Gemm`] by `wgmma`, for Hopper.
//!
//! The grid is persistent, in clusters of two blocks that share a 256 x 256 tile:
//!
//! ```text
//!                 b: each block fetches half, for both
//!               +------------------------------------+
//!   block 0  a  | warpgroup 0, 64 x 256              |   In each block one more warp feeds a ring of four
//!               | warpgroup 1                        |   stages through the copy engine. Results leave through
//!               +------------------------------------+   shared memory and the copy engine too, which clips
//!   block 1  a  | warpgroup 0                        |   ragged edges and does the adding of `Epilogue::Add`,
//!               | warpgroup 1                        |   once for each element.
//!               +------------------------------------+
//! ```
//!
//! A sum over many tokens into few tiles, as a small model's weight gradients are, would leave most of the card idle.
//! Its depth is cut into slices, each with a cluster for each tile, and [`SumSlices`] adds them.

use super::SumSlices;
use super::gemm::{Gemm, Tiling};
use crate::Entry;
use crate::matrix::{DType, Matrix};
use crate::panel;

/// The driver's description of a matrix for the copy engine, with 128-byte swizzling unless it holds indices.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug)]
pub struct TensorMap(pub [u64; 16]);

impl TensorMap {
    /// From one in an array to the next.
    pub const BYTES: u64 = size_of::<Self>() as u64;
}

/// What the kernel needs of a [`Gemm`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct WgmmaPlan {
    /// Of `a`, `b` and `out`. They come first, where the argument's own alignment holds.
    maps: [TensorMap; 3],
    tiling: Tiling,
    slices: u32,
    /// Output rows from one slice to the next.
    pitch: u32,
    /// Of one slice.
    steps: u32,
    clusters: u32,
    out_is_f32: bool,
    accumulate: bool,
}

/// The kernel for one pair of layouts.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct GemmWgmma<const A_MN_MAJOR: bool, const B_MN_MAJOR: bool>(pub WgmmaPlan);

const TILE: u32 = 256;
const CLUSTER: u32 = 2;
const CONSUMER_WARPS: u32 = 8;
const THREADS: u32 = (CONSUMER_WARPS + 1) * 32;
const STAGES: u32 = 4;
/// Fewer steps would not repay writing and adding their sums.
const SHORTEST_SLICE: u32 = 8;
/// Two panels of `a`, then four of `b`.
const STAGE_BYTES: u32 = 6 * panel::BYTES;
/// A warp sends its results 16 rows by 128 bytes at a time, from two boxes in turn.
const OUT_BOX_ROWS: u32 = 16;
const OUT_BOX_BYTES: u32 = OUT_BOX_ROWS * 128;
const OUT_BOXES_AT: u32 = STAGES * STAGE_BYTES;
const BARRIERS_AT: u32 = OUT_BOXES_AT + CONSUMER_WARPS * 2 * OUT_BOX_BYTES;

impl WgmmaPlan {
    /// Whether the copy engine can address this product's matrices.
    #[inline]
    pub fn supports(product: &Gemm) -> bool {
        let addressable = |matrix: &Matrix| {
            matrix.has_aligned_rows() && [matrix.rows, matrix.cols].iter().all(|side| (1..1 << 30).contains(side))
        };
        // The engine stores whole 16-byte pieces, so a row of the output must also end on one.
        let whole_pieces = (product.out.cols * product.out.dtype.bytes()).is_multiple_of(16);
        whole_pieces && [product.a, product.b, product.out].iter().all(addressable)
    }

    /// Bytes of memory that the slices of any product fit in.
    pub const SCRATCH_BYTES: u64 = 32 << 20;

    /// Plans a supported product, and the kernel that must follow if it is sliced. `describe` makes the map of a
    /// matrix, for boxes of so many rows by 128 bytes.
    pub fn new<E>(
        product: &Gemm,
        multiprocessors: u32,
        scratch: u64,
        describe: impl Fn(&Matrix, u32) -> Result<TensorMap, E>,
    ) -> Result<(Self, Option<SumSlices>), E> {
        let (tiling, clusters) = (product.tiling::<{ TILE as u64 }>(), (multiprocessors / CLUSTER).max(1));
        let (steps, out) = (product.depth().div_ceil(panel::SIDE.into()) as u32, product.out);
        let pitch = out.rows.next_multiple_of(TILE.into());
        // Only sums over tokens: one token's result must not depend on how many others are in its batch.
        let room = if product.a_mn_major && out.dtype == DType::F32 {
            Self::SCRATCH_BYTES / (4 * pitch * out.cols)
        } else {
            1
        };
        let slices = (clusters / tiling.count()).min(steps / SHORTEST_SLICE).min(room as u32).max(1);
        let partial = Matrix { address: scratch, rows: pitch * u64::from(slices), stride: out.cols, ..out };
        let sum = (slices > 1).then_some(SumSlices { product: *product, partial, pitch });
        let plan = Self {
            maps: [
                describe(&product.a, panel::SIDE)?,
                describe(&product.b, panel::SIDE)?,
                describe(&sum.map_or(out, |sum| sum.partial), OUT_BOX_ROWS)?,
            ],
            tiling,
            slices,
            pitch: pitch as u32,
            steps: steps.div_ceil(slices),
            clusters: clusters.min(tiling.count() * slices),
            out_is_f32: out.dtype == DType::F32,
            accumulate: product.epilogue.accumulates() && slices == 1,
        };
        Ok((plan, sum))
    }
}

macro_rules! entries {
    ($($name:ident: $a:literal, $b:literal;)*) => {$(
        impl Entry for GemmWgmma<$a, $b> {
            const NAME: &'static str = stringify!($name);
            const THREADS: u32 = THREADS;
            const SHARED_BYTES: u32 = BARRIERS_AT + 2 * STAGES * 8;

            fn blocks(&self) -> u64 {
                (self.0.clusters * CLUSTER).into()
            }
        }

        #[cfg(target_feature = "sm_90a")]
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(args: GemmWgmma<$a, $b>) {
            device::run::<$a, $b>(&args.0, crate::intrinsics::hopper::argument_address!($name));
        }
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
    use super::*;
    use crate::intrinsics::hopper::*;
    use crate::intrinsics::*;
    use crate::panel::{Panel, swizzle};

    /// The consumers of both blocks read each stage, because either block's copies write to both.
    type Turn = crate::ring::Turn<STAGES, BARRIERS_AT>;

    #[inline(always)]
    unsafe fn panels(turn: Turn) -> Panel {
        Panel(shared_base() + turn.stage() * STAGE_BYTES)
    }

    #[inline(always)]
    pub unsafe fn run<const A_MN_MAJOR: bool, const B_MN_MAJOR: bool>(plan: &WgmmaPlan, maps: u64) {
        launch_bounds::<THREADS, 1>();
        cluster_size::<CLUSTER>();
        if thread_index() == 0 {
            Turn::init(CLUSTER * CONSUMER_WARPS);
        }
        sync_cluster();

        let warp = uniform_warp();
        if warp < CONSUMER_WARPS {
            consume::<A_MN_MAJOR, B_MN_MAJOR>(plan, maps + 2 * TensorMap::BYTES, warp);
        } else if lane() == 0 {
            produce::<A_MN_MAJOR, B_MN_MAJOR>(plan, maps, maps + TensorMap::BYTES);
        }
        // A block's barriers must outlive its partner's last arrival.
        sync_cluster();
    }

    /// Visits the corner of this block's half of each of its cluster's tiles, with the tile's slice.
    #[inline(always)]
    unsafe fn for_own_tiles(plan: &WgmmaPlan, mut visit: impl FnMut(u32, u32, u32)) {
        let (mut index, tiles) = (block_index() / CLUSTER, plan.tiling.count().max(1));
        while index < tiles * plan.slices {
            let (row, col) = plan.tiling.tile(index % tiles);
            visit(row * TILE + block_index() % CLUSTER * (TILE / CLUSTER), col * TILE, index / tiles);
            index += plan.clusters;
        }
    }

    #[inline(always)]
    unsafe fn produce<const A_MN_MAJOR: bool, const B_MN_MAJOR: bool>(plan: &WgmmaPlan, a: u64, b: u64) {
        let mut turn = Turn::at(0);
        for_own_tiles(plan, |top, left, slice| {
            for step in slice * plan.steps..(slice + 1) * plan.steps {
                let corner = |depth_major: bool, first: u32, panel: u32| {
                    let (outer, depth) = (first + panel * panel::SIDE, step * panel::SIDE);
                    if depth_major { (outer, depth) } else { (depth, outer) }
                };
                let landed = turn.claim(STAGE_BYTES);
                for half in 0..2 {
                    load_box(panels(turn).skip(half).0, a, corner(A_MN_MAJOR, top, half), landed);
                    let quarter = block_index() % CLUSTER * 2 + half;
                    load_box_for_pair(panels(turn).skip(2 + quarter).0, b, corner(B_MN_MAJOR, left, quarter), landed);
                }
                turn.0 += 1;
            }
        });
    }

    #[inline(always)]
    unsafe fn consume<const A_MN_MAJOR: bool, const B_MN_MAJOR: bool>(plan: &WgmmaPlan, out: u64, warp: u32) {
        let release = |turn: Turn| {
            if lane() < CLUSTER {
                turn.empty().arrive_in(lane());
            }
        };
        let mut turn = Turn::at(0);
        let mut sums = const { [0.0; 128] };
        for_own_tiles(plan, |top, left, slice| {
            for step in 0..plan.steps {
                turn.receive();
                wgmma_fence();
                for part in 0..4 {
                    let a = panels(turn).skip(warp / 4).descriptor::<A_MN_MAJOR>(part);
                    let b = panels(turn).skip(2).descriptor::<B_MN_MAJOR>(part);
                    wgmma_64x256::<A_MN_MAJOR, B_MN_MAJOR>(&mut sums, a, b, part > 0 || step > 0);
                }
                wgmma_commit();
                // One batch stays in flight, so the tensor cores never wait for this thread.
                wgmma_wait::<1>();
                if step > 0 {
                    release(turn.previous());
                }
                turn.0 += 1;
            }
            wgmma_wait::<0>();
            pin(&mut sums);
            release(turn.previous());
            write_rows(plan, &sums, out, warp, (left, slice * plan.pitch + top + warp * OUT_BOX_ROWS));
        });
        wait_boxes_read::<0>();
    }

    /// Sends a warp's 16 x 256 results. A lane's `sums[4 j..4 j + 4]` are two columns of the `j`-th eight, in rows
    /// `lane / 4` and eight below it.
    #[inline(always)]
    unsafe fn write_rows(plan: &WgmmaPlan, sums: &[f32; 128], out: u64, warp: u32, (left, top): (u32, u32)) {
        let claim = |index: usize| {
            wait_boxes_read::<1>();
            sync_warp();
            shared_base() + OUT_BOXES_AT + (2 * warp + index as u32 % 2) * OUT_BOX_BYTES
        };
        let send = |staged: u32, col: usize| {
            fence_async();
            sync_warp();
            if lane() == 0 {
                store_box(out, (left + col as u32, top), staged, plan.accumulate);
            }
        };
        if plan.out_is_f32 {
            for index in 0..8 {
                let staged = claim(index);
                for pair in 0..8 {
                    let (row, chunk) = (lane() / 4 + pair % 2 * 8, pair / 2 * 2 + lane() / 2 % 2);
                    let at = 16 * index + 2 * pair as usize;
                    store_shared_pair(staged + swizzle(row, chunk) + lane() % 2 * 8, sums[at], sums[at + 1]);
                }
                send(staged, 32 * index);
            }
        } else {
            for index in 0..4 {
                let staged = claim(index);
                for square in 0..4 {
                    let at = 32 * index + 8 * square as usize;
                    let packed = [0, 2, 4, 6].map(|pair| pack_bf16(sums[at + pair], sums[at + pair + 1]));
                    store_matrices(staged + swizzle(lane() % 16, 2 * square + lane() / 16), packed);
                }
                send(staged, 64 * index);
            }
        }
    }
}
