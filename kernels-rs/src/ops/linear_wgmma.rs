//! A packed [`Linear`] by `wgmma.sp`, for Hopper.
//!
//! It is laid out as the dense product is, but transposed, because only the left operand can be sparse: a block takes
//! 128 features, and the two of a cluster share 256 tokens. Those pass through a ring of stages, 64 deep. The weights
//! of two stages fill one swizzled row, so they come with every other one, into slots of their own.

use super::gemm::Tiling;
use super::{Linear, TensorMap};
use crate::matrix::{DType, Matrix};
use crate::{Entry, panel};

/// The kernel, with what it needs of a [`Linear`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct LinearWgmma {
    /// Of the input, weights, indices and output. They come first, where the argument's own alignment holds.
    maps: [TensorMap; 4],
    tiling: Tiling,
    /// Pairs of stages.
    steps: u32,
    clusters: u32,
    out_is_f32: bool,
    accumulate: bool,
}

const TILE: u32 = 256;
const CLUSTER: u32 = 2;
const CONSUMER_WARPS: u32 = 8;
const THREADS: u32 = (CONSUMER_WARPS + 1) * 32;
const STAGES: u32 = 4;
const STAGE_BYTES: u32 = 4 * panel::BYTES;
/// A slot is filled when the stage of four turns ago is free, and so are its own two, which are older.
const SLOTS: u32 = 3;
/// Two panels of weights, then 16 bytes of indices for each of their rows.
const SLOT_BYTES: u32 = 2 * panel::BYTES + 128 * 16;
const SLOTS_AT: u32 = STAGES * STAGE_BYTES;
/// A warpgroup sends its results a panel's bytes at a time, from two buffers in turn.
const OUT_AT: u32 = SLOTS_AT + SLOTS * SLOT_BYTES;
const BARRIERS_AT: u32 = OUT_AT + 4 * panel::BYTES;

impl LinearWgmma {
    /// Whether the copy engine can address its matrices.
    #[inline]
    pub fn supports(op: &Linear) -> bool {
        op.indices.is_present() && super::WgmmaPlan::supports(&op.as_gemm())
    }

    /// Plans a supported one. `describe` is as for [`WgmmaPlan::new`](super::WgmmaPlan::new); a box of indices is 16
    /// bytes wide.
    pub fn new<E>(
        op: &Linear,
        multiprocessors: u32,
        describe: impl Fn(&Matrix, u32) -> Result<TensorMap, E>,
    ) -> Result<Self, E> {
        let (tiling, out_is_f32) = (op.as_gemm().tiling::<{ TILE as u64 }>(), op.out.dtype == DType::F32);
        Ok(Self {
            maps: [
                describe(&op.input, TILE / CLUSTER)?,
                describe(&op.weights, TILE / CLUSTER)?,
                describe(&op.indices, TILE / CLUSTER)?,
                describe(&op.out, if out_is_f32 { 32 } else { 64 })?,
            ],
            tiling,
            steps: op.input.cols.div_ceil(128) as u32,
            clusters: (multiprocessors / CLUSTER).clamp(1, tiling.count()),
            out_is_f32,
            accumulate: op.accumulate,
        })
    }
}

impl Entry for LinearWgmma {
    const NAME: &'static str = "linear_wgmma";
    const THREADS: u32 = THREADS;
    const SHARED_BYTES: u32 = BARRIERS_AT + 16 * STAGES;
    fn blocks(&self) -> u64 {
        (self.clusters * CLUSTER).into()
    }
}

#[cfg(target_feature = "sm_90a")]
mod device {
    use super::*;
    use crate::intrinsics::hopper::*;
    use crate::intrinsics::*;
    use crate::ops::linear_mma::ANY_INDICES;
    use crate::panel::{Panel, swizzle};

    type Turn = crate::ring::Turn<STAGES, BARRIERS_AT>;

    #[inline(always)]
    unsafe fn tokens(turn: Turn) -> Panel {
        Panel(shared_base() + turn.stage() * STAGE_BYTES)
    }

    #[inline(always)]
    unsafe fn weights(turn: Turn) -> Panel {
        Panel(shared_base() + SLOTS_AT + turn.0 / 2 % SLOTS * SLOT_BYTES)
    }

    #[unsafe(no_mangle)]
    unsafe extern "ptx-kernel" fn linear_wgmma(plan: LinearWgmma) {
        launch_bounds::<THREADS, 1>();
        cluster_size::<CLUSTER>();
        let maps = argument_address!(linear_wgmma);
        if thread_index() == 0 {
            Turn::init(CLUSTER * CONSUMER_WARPS);
        }
        sync_cluster();
        let warp = uniform_warp();
        if warp < CONSUMER_WARPS {
            consume(&plan, maps + 3 * TensorMap::BYTES, warp);
        } else if lane() == 0 {
            produce(&plan, maps);
        }
        // A block's barriers must outlive its partner's last arrival.
        sync_cluster();
    }

    /// Visits the first token and the first feature of this block's half of each of its cluster's tiles.
    #[inline(always)]
    unsafe fn for_own_tiles(plan: &LinearWgmma, mut visit: impl FnMut(u32, u32)) {
        let mut index = block_index() / CLUSTER;
        while index < plan.tiling.count() {
            let (row, col) = plan.tiling.tile(index);
            visit(row * TILE, col * TILE + block_index() % CLUSTER * (TILE / CLUSTER));
            index += plan.clusters;
        }
    }

    #[inline(always)]
    unsafe fn produce(plan: &LinearWgmma, maps: u64) {
        let (mut turn, rank) = (Turn::at(0), block_index() % CLUSTER);
        for_own_tiles(plan, |token, feature| {
            for step in 0..2 * plan.steps {
                let landed = turn.claim(STAGE_BYTES + if step % 2 == 0 { SLOT_BYTES } else { 0 });
                if step % 2 == 0 {
                    load_box(weights(turn).0, maps + TensorMap::BYTES, (32 * step, feature), landed);
                    load_box(weights(turn).skip(2).0, maps + 2 * TensorMap::BYTES, (4 * step, feature), landed);
                }
                load_box_for_pair(
                    tokens(turn).skip(2 * rank).0,
                    maps,
                    (64 * step, token + rank * (TILE / CLUSTER)),
                    landed,
                );
                turn.0 += 1;
            }
        });
    }

    #[inline(always)]
    unsafe fn consume(plan: &LinearWgmma, out: u64, warp: u32) {
        let release = |turn: Turn| {
            if lane() < CLUSTER {
                turn.empty().arrive_in(lane());
            }
        };
        let (mut turn, mut sums) = (Turn::at(0), const { [0.0; 128] });
        for_own_tiles(plan, |token, feature| {
            for step in 0..plan.steps {
                for half in 0..2 {
                    turn.receive();
                    let own = weights(turn).skip(2).0 + (16 * warp + lane() / 4) * 16 + (4 * half + lane() % 4) * 2;
                    // Outside the matrix the engine gives 0, and no valid indices are below these.
                    let [upper, lower] = [0, 8 * 16].map(|below| load_shared_16(own + below).max(ANY_INDICES));
                    let mut indices = upper | lower << 16;
                    pin_word(&mut indices);
                    let operands = |part: u32| {
                        [
                            weights(turn).skip(warp / 4).descriptor::<false>(2 * half + part),
                            tokens(turn).descriptor::<false>(2 * part),
                        ]
                    };
                    wgmma_fence();
                    wgmma_sparse::<0>(&mut sums, operands(0), indices, step + half > 0);
                    wgmma_sparse::<1>(&mut sums, operands(1), indices, true);
                    wgmma_commit();
                    wgmma_wait::<1>();
                    if step + half > 0 {
                        release(turn.previous());
                    }
                    turn.0 += 1;
                }
            }
            wgmma_wait::<0>();
            pin(&mut sums);
            release(turn.previous());
            write(plan, &sums, out, warp, (feature + warp / 4 * 64, token));
        });
        wait_boxes_read::<0>();
    }

    /// Sends a warpgroup's 64 features of 256 tokens. A lane's `sums[4 j..4 j + 4]` are two tokens of the `j`-th eight,
    /// for the warp's feature `lane / 4` and the one eight further on.
    #[inline(always)]
    unsafe fn write(plan: &LinearWgmma, sums: &[f32; 128], out: u64, warp: u32, (feature, token): (u32, u32)) {
        let (group, member) = (warp / 4, warp % 4);
        // Each half of an f32 buffer is a box with a sender of its own.
        let sends = lane() == 0 && member % 2 == 0 && (plan.out_is_f32 || member == 0);
        let claim = |index: usize| {
            wait_boxes_read::<1>();
            sync_named::<128>(1 + group);
            shared_base() + OUT_AT + (2 * group + index as u32 % 2) * panel::BYTES
        };
        let send = |staged: u32, corner: (u32, u32)| {
            fence_async();
            sync_named::<128>(1 + group);
            if sends {
                store_box(out, corner, staged, plan.accumulate);
            }
        };
        if plan.out_is_f32 {
            for index in 0..8 {
                let staged = claim(index) + member / 2 * (panel::BYTES / 2);
                for at in 0..16 {
                    let (row, col) =
                        (at / 4 * 8 + lane() % 4 * 2 + at % 2, member % 2 * 16 + at / 2 % 2 * 8 + lane() / 4);
                    store_shared(
                        staged + swizzle(row, col / 4) + col % 4 * 4,
                        sums[16 * index + at as usize].to_bits(),
                    );
                }
                send(staged, (feature + member / 2 * 32, token + 32 * index as u32));
            }
        } else {
            for index in 0..4 {
                let staged = claim(index);
                for square in 0..4 {
                    let at = 32 * index + 8 * square as usize;
                    let packed = [0, 2, 4, 6].map(|pair| pack_bf16(sums[at + pair], sums[at + pair + 1]));
                    let row = 16 * square + lane() / 16 * 8 + lane() % 8;
                    store_transposed(staged + swizzle(row, 2 * member + lane() / 8 % 2), packed);
                }
                send(staged, (feature, token + 64 * index as u32));
            }
        }
    }
}
