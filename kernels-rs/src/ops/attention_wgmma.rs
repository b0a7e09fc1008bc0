//! A plain [`Attention`] with heads of 64 or 128, for Hopper.
//!
//! The grid is persistent. One producer thread feeds three TMA pipelines: queries, keys and values, with 128 tokens in
//! a stage. Two consumer warpgroups take 64 queries each. A warpgroup issues the next `Q Kᵀ` together with the last
//! `P V`, and the two warpgroups take turns at that (ping-pong), so one's softmax runs beside the other's GEMMs.

use super::Attention;
use crate::intrinsics::{WARP, WARPGROUP_WARPS};
use crate::matrix::Matrix;
use crate::panel;
use crate::pipeline::{self, Pipeline};
use crate::scheduler::{CausalTiles, TileScheduler};
use crate::tma::{self, TensorMap};

/// What the kernel needs of an [`Attention`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AttentionPlan {
    queries: TensorMap,
    keys: TensorMap,
    values: TensorMap,
    op: Attention,
    /// Query heads in one window.
    heads: u32,
    /// Query heads for each KV head.
    gqa_ratio: u32,
    scheduler: TileScheduler<CausalTiles, 1>,
}

/// The kernel for heads of `64 PANELS`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct AttentionWgmma<const PANELS: usize>(pub AttentionPlan);

/// Queries in a tile, and keys or values in a stage.
const TOKENS: u32 = 2 * panel::SIDE;
const CONSUMER_WARPS: u32 = 2 * WARPGROUP_WARPS;
/// The producer has a whole warpgroup, because only warpgroups can hand registers to each other.
const THREADS: u32 = (CONSUMER_WARPS + WARPGROUP_WARPS) * WARP;
const PRODUCER_REGISTERS: u32 = 40;
const CONSUMER_REGISTERS: u32 = 232;
const _: () = assert!(16 * CONSUMER_WARPS == TOKENS, "a warp takes 16 queries");
const _: () = assert!(
    (WARPGROUP_WARPS * PRODUCER_REGISTERS + CONSUMER_WARPS * CONSUMER_REGISTERS) * WARP <= 1 << 16,
    "the roles fit in a multiprocessor's registers"
);

/// Declares a pipeline whose stages have room for the widest head.
macro_rules! pipeline {
    ($name:ident: stages = $stages:expr, stages_at = $stages_at:expr, barriers_at = $barriers_at:expr) => {
        #[derive(Clone, Copy)]
        struct $name;

        impl Pipeline for $name {
            const STAGES: u32 = $stages;
            const STAGE_BYTES: u32 = 2 * TOKENS * panel::ROW_BYTES;
            const STAGES_AT: u32 = $stages_at;
            const BARRIERS_AT: u32 = $barriers_at;
            const CONSUMER_WARPS: u32 = CONSUMER_WARPS;
            const CLUSTER: u32 = 1;
        }
    };
}

pipeline!(Queries: stages = 1, stages_at = 0, barriers_at = Values::STAGES_END);
pipeline!(Keys: stages = 3, stages_at = Queries::STAGES_END, barriers_at = pipeline::shared_bytes::<Queries>());
pipeline!(Values: stages = 3, stages_at = Keys::STAGES_END, barriers_at = pipeline::shared_bytes::<Keys>());

impl AttentionPlan {
    /// Whether the kernel computes this operation. A TMA box must not reach into the next head.
    #[inline]
    pub fn supports(op: &Attention) -> bool {
        let is_addressable = [op.queries, op.keys, op.values].iter().all(tma::can_load) && op.out.has_aligned_rows();
        op.is_plain() && op.head_dim.is_multiple_of(panel::SIDE) && is_addressable
    }

    /// Plans a supported operation. `encode` makes the [`TensorMap`] of a matrix, for boxes of so many rows.
    pub fn new<E>(
        op: &Attention,
        multiprocessors: u32,
        encode: impl Fn(&Matrix, u32) -> Result<TensorMap, E>,
    ) -> Result<Self, E> {
        let tiles = CausalTiles { heads: op.heads_in_all_windows() as u32, tiles: op.window.div_ceil(TOKENS) };
        Ok(Self {
            queries: encode(&op.queries, panel::SIDE)?,
            keys: encode(&op.keys, panel::SIDE)?,
            values: encode(&op.values, panel::SIDE)?,
            op: *op,
            heads: op.queries.cols as u32 / op.head_dim,
            gqa_ratio: (op.queries.cols / op.keys.cols) as u32,
            scheduler: TileScheduler::new(tiles, multiprocessors),
        })
    }
}

macro_rules! entries {
    ($($name:ident: $panels:literal;)*) => {$(
        tma_entry!($name: AttentionWgmma<$panels>, threads = THREADS, resident = 1, cluster = 1,
            shared = pipeline::shared_bytes::<Values>(), blocks = |this| this.0.scheduler.blocks(), run = device::run);
    )*};
}

entries! {
    attention_wgmma_64: 1;
    attention_wgmma_128: 2;
}

#[cfg(target_feature = "sm_90a")]
mod device {
    use core::array::from_fn;
    use core::mem::offset_of;

    use super::*;
    use crate::flash::{OnlineSoftmax, Tile, mask_scores, rescale, store_by_row};
    use crate::intrinsics::hopper::*;
    use crate::intrinsics::*;
    use crate::matrix::DType;
    use crate::panel::{Panel, SIDE};
    use crate::pipeline::{Consumer, Producer, Stage};
    use crate::scheduler::CausalTile;
    use crate::tile_gemm::as_a_fragment;

    /// # Safety
    ///
    /// The launch has the shape of the kernel's `Entry`, and `params` is its argument, whose tensor maps and outputs
    /// are live matrices.
    #[inline(always)]
    pub unsafe fn run<const PANELS: usize>(AttentionWgmma(plan): &AttentionWgmma<PANELS>, params: Params) {
        const { assert!(PANELS as u32 * TOKENS * panel::ROW_BYTES <= Keys::STAGE_BYTES, "a stage holds a head") };
        if thread_index() == 0 {
            pipeline::init::<Queries>();
            pipeline::init::<Keys>();
            pipeline::init::<Values>();
        }
        sync_block();
        let group = uniform_warp() / WARPGROUP_WARPS;
        if group == CONSUMER_WARPS / WARPGROUP_WARPS {
            setmaxnreg_dec::<PRODUCER_REGISTERS>();
            if thread_index() == CONSUMER_WARPS * WARP {
                produce::<PANELS>(plan, params);
            }
        } else {
            setmaxnreg_inc::<CONSUMER_REGISTERS>();
            consume::<PANELS>(plan, group);
        }
    }

    /// Visits the head and the tile of queries of each of this block's tasks. Later queries see more keys.
    #[inline(always)]
    fn for_own_tiles(plan: &AttentionPlan, mut visit: impl FnMut(u32, u32)) {
        let last = plan.op.window.div_ceil(TOKENS) - 1;
        plan.scheduler.for_tiles_of(block_index(), |CausalTile { head, rank }| visit(head, last - rank));
    }

    /// # Safety
    ///
    /// Only the producer thread calls it, within [`run`], with that function's `params`.
    #[inline(always)]
    unsafe fn produce<const PANELS: usize>(plan: &AttentionPlan, params: Params) {
        let q = params.tensor_map::<{ offset_of!(AttentionPlan, queries) }>();
        let k = params.tensor_map::<{ offset_of!(AttentionPlan, keys) }>();
        let v = params.tensor_map::<{ offset_of!(AttentionPlan, values) }>();
        let (mut queries, mut keys, mut values) =
            (Producer::<Queries>::new(), Producer::<Keys>::new(), Producer::<Values>::new());
        for_own_tiles(plan, |head, tile| {
            let (top, head) = (head / plan.heads.max(1) * plan.op.window, head % plan.heads.max(1));
            let corner = |head: u32, tile: u32| Corner { row: top + tile * TOKENS, col: head * PANELS as u32 * SIDE };
            // `Q Kᵀ` reads all 128 tokens of a panel's channels at once, and `P V` all channels of 64 tokens.
            let by_channels = |half: u32, panel: u32| 2 * panel + half;
            let by_tokens = |half: u32, panel: u32| half * PANELS as u32 + panel;
            for step in 0..tile + 1 {
                let kv_corner = corner(head / plan.gqa_ratio.max(1), tile - step);
                load_stage::<PANELS>(&mut keys, k, kv_corner, by_channels);
                if step == 0 {
                    load_stage::<PANELS>(&mut queries, q, corner(head, tile), by_channels);
                }
                load_stage::<PANELS>(&mut values, v, kv_corner, by_tokens);
            }
        });
    }

    /// Fills the next stage with 128 tokens of a head. `place` says where each half of the tokens has each panel.
    ///
    /// # Safety
    ///
    /// The ring is initialized and has no other producer, and `place` stays within a stage.
    #[inline(always)]
    unsafe fn load_stage<const PANELS: usize>(
        producer: &mut Producer<impl Pipeline>,
        source: Tma,
        first: Corner,
        place: impl Fn(u32, u32) -> u32,
    ) {
        let stage = producer.acquire(2 * PANELS as u32 * panel::BYTES);
        for (half, panel) in (0..2 * PANELS as u32).map(|index| (index % 2, index / 2)) {
            let corner = Corner { row: first.row + half * SIDE, col: first.col + panel * SIDE };
            source.load(stage.panels().skip(place(half, panel)).0, corner, stage.full());
        }
    }

    /// Starts `S = Q Kᵀ` for a warpgroup's queries.
    ///
    /// # Safety
    ///
    /// The whole warpgroup calls it with full stages, and uses the scores only after [`finish`].
    #[inline(always)]
    unsafe fn start_qk<const PANELS: usize>(queries: Panel, keys: Stage<Keys>) -> [Tile; 2] {
        let mut scores = const { [[[0.0; 4]; 8]; 2] };
        wgmma_fence();
        for (panel, k16) in (0..4 * PANELS as u32).map(|slice| (slice / 4, slice % 4)) {
            let [a, b] = [queries, keys.panels()].map(|first| first.skip(2 * panel).descriptor::<false>(k16));
            wgmma_64x128(&mut scores, a, b, panel + k16 > 0);
        }
        wgmma_commit();
        scores
    }

    /// Starts `O += P V`.
    ///
    /// # Safety
    ///
    /// The whole warpgroup calls it with a full stage, and touches the sums and weights only after [`finish`].
    #[inline(always)]
    unsafe fn start_pv<const PANELS: usize>(sums: &mut [Tile; PANELS], weights: &[[u32; 4]; 8], values: Stage<Values>) {
        wgmma_fence();
        for k16 in 0..8 {
            let values = values.panels().skip((k16 / 4 * PANELS) as u32).descriptor::<true>(k16 as u32 % 4);
            match &mut sums[..] {
                [one] => wgmma_64x64_from_registers(one, weights[k16], values),
                [left, right] => wgmma_64x128_from_registers([left, right], weights[k16], values),
                _ => {}
            }
        }
        wgmma_commit();
    }

    /// Waits for the GEMM that writes `tiles`, and releases the stage that it read.
    ///
    /// # Safety
    ///
    /// The whole warpgroup calls it. `PENDING` GEMMs were started after that one, which read the newest stage of
    /// `operand`.
    #[inline(always)]
    unsafe fn finish<const PENDING: u32>(tiles: &mut [Tile], operand: &Consumer<impl Pipeline>) {
        wgmma_wait::<PENDING>();
        tiles.iter_mut().for_each(pin_tile);
        operand.release::<0>();
    }

    /// Packs `P`, and puts all operands of the next `P V` in their registers before its fence.
    #[inline(always)]
    fn pv_operands(scores: &[Tile; 2], sums: &mut [Tile]) -> [[u32; 4]; 8] {
        let mut weights = from_fn(|k16| as_a_fragment(&scores[k16 / 4], k16 % 4));
        weights.iter_mut().for_each(pin_words);
        sums.iter_mut().for_each(pin_tile);
        weights
    }

    /// # Safety
    ///
    /// Both consumer warpgroups call it, within [`run`], each with its own number.
    #[inline(always)]
    unsafe fn consume<const PANELS: usize>(plan: &AttentionPlan, group: u32) {
        const BOTH: u32 = CONSUMER_WARPS * WARP;
        let (wait_for_turn, pass_turn) = (|| sync_named::<BOTH>(1 + group), || arrive_named::<BOTH>(2 - group));
        if group == 1 {
            pass_turn();
        }
        let (mut queries, mut keys, mut values) =
            (Consumer::<Queries>::new(), Consumer::<Keys>::new(), Consumer::<Values>::new());
        for_own_tiles(plan, |head, tile| {
            let (mut softmax, mut sums) = (OnlineSoftmax::new(plan.op.scale), [[[0.0; 4]; 8]; PANELS]);
            let own_queries = queries.wait().panels().skip(group);
            let stage = keys.wait();
            wait_for_turn();
            let mut scores = start_qk::<PANELS>(own_queries, stage);
            pass_turn();
            finish::<0>(&mut scores, &keys);
            // The keys come from the diagonal backward, so only the first tile needs the causal mask.
            for half in 0..2 {
                mask_scores(&mut scores[half], |ahead| ahead + 64 * half as i32 > 16 * warp() as i32);
            }
            (0..2).for_each(|half| _ = softmax.exponentiate(&mut scores, half));
            let mut weights = pv_operands(&scores, &mut sums);
            for _ in 0..tile {
                let stage = keys.wait();
                wait_for_turn();
                let mut scores = start_qk::<PANELS>(own_queries, stage);
                start_pv(&mut sums, &weights, values.wait());
                pass_turn();
                finish::<1>(&mut scores, &keys);
                let factors = [0, 1].map(|half| softmax.exponentiate(&mut scores, half));
                scores.iter_mut().for_each(pin_tile);
                finish::<0>(&mut sums, &values);
                (0..2).for_each(|half| rescale(&mut sums, half, factors[half]));
                weights = pv_operands(&scores, &mut sums);
            }
            queries.release::<0>();
            start_pv(&mut sums, &weights, values.wait());
            let (factors, lse) = softmax.finish();
            finish::<0>(&mut sums, &values);
            epilogue(plan, head, tile * TOKENS + 16 * warp(), &sums, factors);
            store_by_row(&plan.op.lse, head, tile * TOKENS + 16 * warp(), lse);
        });
        if group == 0 {
            wait_for_turn();
        }
    }

    /// Stores a warp's 16 rows from `first` on. The four lanes of a row trade pairs, so each stores 16 bytes at once.
    ///
    /// # Safety
    ///
    /// The whole warp calls it, with a head of the plan's operation, whose output is live.
    #[inline(always)]
    unsafe fn epilogue<const PANELS: usize>(
        plan: &AttentionPlan,
        head: u32,
        first: u32,
        sums: &[Tile; PANELS],
        factors: [f32; 2],
    ) {
        let (top, left) = (head / plan.heads.max(1) * plan.op.window, head % plan.heads.max(1) * plan.op.head_dim);
        for half in 0..2 {
            let row = first + lane() / 4 + 8 * half as u32;
            let start = plan.op.out.known(DType::Bf16).at((top + row).into(), (left + lane() % 4 * 8).into());
            for quad in 0..2 * PANELS {
                let pair = |j: usize| [0, 1].map(|c| sums[quad / 2][quad % 2 * 4 + j][2 * half + c] * factors[half]);
                let words = transpose_quad(from_fn(|j| pack_bf16(pair(j)[0], pair(j)[1])));
                if row < plan.op.window {
                    store_128(start + 64 * quad as u64, words);
                }
            }
        }
    }
}
