//! [`Attention`] with heads of 64, 128 or 256, [for Hopper](crate::flash_wgmma).
//!
//! There are three TMA pipelines: queries, keys and values. A warpgroup issues the next `Q Kᵀ` together with the last
//! `P V`, and the two warpgroups take turns at that (ping-pong), so one's softmax runs beside the other's GEMMs.

use super::Attention;
use crate::flash_wgmma::*;
use crate::matrix::Matrix;
use crate::panel::SIDE;
use crate::pipeline;
use crate::scheduler::{CausalTiles, TileScheduler};
use crate::tma::TensorMap;

/// What the kernel needs of an [`Attention`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AttentionPlan {
    /// The queries, keys and values.
    maps: [TensorMap; 3],
    op: Attention,
    heads: Heads,
    scheduler: TileScheduler<CausalTiles, 1>,
}

/// The kernel for heads of `64 PANELS`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct AttentionWgmma<const PANELS: usize>(pub AttentionPlan);

/// The keys or values in a stage. The sums of the widest heads leave registers for only 64 scores a query.
const fn stage_keys(panels: usize) -> u32 {
    if panels > 2 { SIDE } else { 2 * SIDE }
}

head_pipeline!(Queries: stages = 1, tokens = TOKENS, stages_at = 0, barriers_at = Values::<PANELS>::STAGES_END);
head_pipeline!(Keys: stages = 3, tokens = stage_keys(PANELS), stages_at = Queries::<PANELS>::STAGES_END,
    barriers_at = pipeline::shared_bytes::<Queries<PANELS>>());
head_pipeline!(Values: stages = if PANELS > 2 { 2 } else { 3 }, tokens = stage_keys(PANELS),
    stages_at = Keys::<PANELS>::STAGES_END, barriers_at = pipeline::shared_bytes::<Keys<PANELS>>());

impl AttentionPlan {
    /// Whether the kernel computes this operation.
    #[inline]
    pub fn supports(op: &Attention) -> bool {
        Heads::are_addressable(op) && op.past.is_multiple_of(TOKENS)
    }

    /// Plans a supported operation. `encode` makes the [`TensorMap`] of a matrix, for boxes of so many rows.
    pub fn new<E>(
        op: &Attention,
        multiprocessors: u32,
        encode: impl Fn(&Matrix, u32) -> Result<TensorMap, E>,
    ) -> Result<Self, E> {
        let tiles = CausalTiles { heads: op.heads_in_all_windows() as u32, tiles: op.window.div_ceil(TOKENS) };
        let maps = [encode(&op.queries, SIDE)?, encode(&op.keys, SIDE)?, encode(&op.values, SIDE)?];
        Ok(Self { maps, op: *op, heads: Heads::of(op), scheduler: TileScheduler::new(tiles, multiprocessors) })
    }
}

macro_rules! entries {
    ($($name:ident: $panels:literal;)*) => {$(
        tma_entry!($name: AttentionWgmma<$panels>, threads = THREADS, resident = 1, cluster = 1,
            shared = pipeline::shared_bytes::<Values<$panels>>(), blocks = |this| this.0.scheduler.blocks(),
            run = device::run::<$panels, { (stage_keys($panels) / SIDE) as usize }>);
    )*};
}

entries! {
    attention_wgmma_64: 1;
    attention_wgmma_128: 2;
    attention_wgmma_256: 4;
}

#[cfg(target_feature = "sm_90a")]
mod device {
    use core::array::from_fn;

    use super::*;
    use crate::flash::{OnlineSoftmax, Tile, cap_scores, mask_scores, rescale, store_by_row};
    use crate::intrinsics::hopper::*;
    use crate::intrinsics::*;
    use crate::panel::Panel;
    use crate::pipeline::{Consumer, Pipeline, Producer};
    use crate::scheduler::CausalTile;

    /// A stage has `TILES` times 64 keys.
    ///
    /// # Safety
    ///
    /// The launch has the shape of the kernel's `Entry`, and `params` is its argument, whose tensor maps and outputs
    /// are live matrices.
    #[inline(always)]
    pub unsafe fn run<const PANELS: usize, const TILES: usize>(kernel: &AttentionWgmma<PANELS>, params: Params) {
        if thread_index() == 0 {
            pipeline::init::<Queries<PANELS>>();
            pipeline::init::<Keys<PANELS>>();
            pipeline::init::<Values<PANELS>>();
        }
        take_roles(|| produce::<PANELS>(&kernel.0, params), |group| consume::<PANELS, TILES>(&kernel.0, group));
    }

    /// Visits each of this block's tasks: its head, its first query, and its number of stages. The keys of those run from
    /// the diagonal backward.
    #[inline(always)]
    fn for_own_tiles<const PANELS: usize>(plan: &AttentionPlan, mut visit: impl FnMut(u32, u32, u32)) {
        let last = plan.op.window.div_ceil(TOKENS) - 1;
        plan.scheduler.for_tiles_of(block_index(), |CausalTile { head, rank }| {
            let first = (last - rank) * TOKENS;
            let diagonal = plan.op.past + first;
            visit(head, first, (diagonal + TOKENS - plan.op.earliest_key(diagonal)).div_ceil(stage_keys(PANELS)));
        });
    }

    /// # Safety
    ///
    /// Only the producer thread calls it, within [`run`], with that function's `params`.
    #[inline(always)]
    unsafe fn produce<const PANELS: usize>(plan: &AttentionPlan, params: Params) {
        let (mut queries, mut keys, mut values) =
            (Producer::<Queries<PANELS>>::new(), Producer::<Keys<PANELS>>::new(), Producer::<Values<PANELS>>::new());
        for_own_tiles::<PANELS>(plan, |head, first, steps| {
            for step in 0..steps {
                let first_key = plan.op.past + first + TOKENS - (step + 1) * stage_keys(PANELS);
                let corner = plan.heads.corner(head, first_key, true);
                load_stage::<PANELS, _>(&mut keys, params.nth_tensor_map(1), corner, true);
                if step == 0 {
                    let corner = plan.heads.corner(head, first, false);
                    load_stage::<PANELS, _>(&mut queries, params.nth_tensor_map(0), corner, false);
                }
                load_stage::<PANELS, _>(&mut values, params.nth_tensor_map(2), corner, false);
            }
        });
    }

    /// Fills the next stage with tokens of a head. All channels of 64 tokens lie together, unless it goes `by_channels`:
    /// `Q Kᵀ` reads a panel's channels of all its keys at once.
    ///
    /// # Safety
    ///
    /// The ring is initialized and has no other producer.
    #[inline(always)]
    unsafe fn load_stage<const PANELS: usize, P: Pipeline>(
        producer: &mut Producer<P>,
        source: Tma,
        first: Corner,
        by_channels: bool,
    ) {
        let (stage, tiles) = (producer.acquire(P::STAGE_BYTES), P::STAGE_BYTES / crate::panel::BYTES / PANELS as u32);
        for tile in 0..tiles {
            let (place, spacing) = if by_channels { (tile, tiles) } else { (tile * PANELS as u32, 1) };
            let corner = Corner { row: first.row + tile * SIDE, ..first };
            load_tokens::<PANELS>(source, corner, stage.panels().skip(place), spacing, stage.full());
        }
    }

    /// Starts `S = Q Kᵀ` for a warpgroup's queries.
    ///
    /// # Safety
    ///
    /// The whole warpgroup calls it with full stages, and uses the scores only after [`finish`].
    #[inline(always)]
    unsafe fn start_qk<const PANELS: usize, const TILES: usize>(queries: Panel, keys: Panel) -> [Tile; TILES] {
        let mut scores = const { [[[0.0; 4]; 8]; TILES] };
        wgmma_fence();
        for (panel, k16) in (0..4 * PANELS as u32).map(|slice| (slice / 4, slice % 4)) {
            let [a, b] = [queries.skip(panel), keys.skip(TILES as u32 * panel)].map(|own| own.descriptor::<false>(k16));
            match &mut scores[..] {
                [one] => wgmma_64x64(one, a, b, panel + k16 > 0),
                [left, right] => wgmma_64x128([left, right], a, b, panel + k16 > 0),
                _ => {}
            }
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
    unsafe fn start_pv<const PANELS: usize, const TILES: usize>(
        sums: &mut [Tile; PANELS],
        weights: &[[[u32; 4]; 4]; TILES],
        values: Panel,
    ) {
        wgmma_fence();
        (0..TILES).for_each(|tile| add_weighted(sums, &weights[tile], values.skip((tile * PANELS) as u32)));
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
    fn pv_operands<const TILES: usize>(scores: &[Tile; TILES], sums: &mut [Tile]) -> [[[u32; 4]; 4]; TILES] {
        let weights = from_fn(|tile| fragments(&scores[tile]));
        sums.iter_mut().for_each(pin_tile);
        weights
    }

    /// Applies the soft cap and the mask to a warp's scores, whose first query is `apart` tokens after their first key.
    #[inline(always)]
    fn cap_and_mask<const TILES: usize>(op: &Attention, scores: &mut [Tile; TILES], apart: i32) {
        if op.cap != 0.0 {
            scores.iter_mut().for_each(|tile| cap_scores(tile, op.cap / op.scale));
        }
        if !op.sees(apart + 1 - 64 * TILES as i32) || !op.sees(apart + 15) {
            (0..TILES)
                .for_each(|tile| mask_scores(&mut scores[tile], |ahead| !op.sees(apart - 64 * tile as i32 - ahead)));
        }
    }

    /// # Safety
    ///
    /// Both consumer warpgroups call it, within [`run`], each with its own number.
    #[inline(always)]
    unsafe fn consume<const PANELS: usize, const TILES: usize>(plan: &AttentionPlan, group: u32) {
        const BOTH: u32 = CONSUMER_WARPS * WARP;
        let (wait_for_turn, pass_turn) = (|| sync_named::<BOTH>(1 + group), || arrive_named::<BOTH>(2 - group));
        if group == 1 {
            pass_turn();
        }
        let (mut queries, mut keys, mut values) =
            (Consumer::<Queries<PANELS>>::new(), Consumer::<Keys<PANELS>>::new(), Consumer::<Values<PANELS>>::new());
        let op = &plan.op;
        for_own_tiles::<PANELS>(plan, |head, first, steps| {
            // Found anew for each task, or ptxas would keep every element's distance from the diagonal in a register.
            let own_row = 16 * uniform_warp();
            let apart = |step: u32| (own_row + (step + 1) * stage_keys(PANELS)) as i32 - TOKENS as i32;
            let (mut softmax, mut sums) = (OnlineSoftmax::new(op.scale), [[[0.0; 4]; 8]; PANELS]);
            let own_queries = queries.wait().panels().skip(group * PANELS as u32);
            let stage = keys.wait().panels();
            wait_for_turn();
            let mut scores = start_qk::<PANELS, TILES>(own_queries, stage);
            pass_turn();
            finish::<0>(&mut scores, &keys);
            cap_and_mask(op, &mut scores, apart(0));
            (0..2).for_each(|half| _ = softmax.exponentiate(&mut scores, half));
            let mut weights = pv_operands(&scores, &mut sums);
            for step in 1..steps {
                let stage = keys.wait().panels();
                wait_for_turn();
                let mut scores = start_qk::<PANELS, TILES>(own_queries, stage);
                start_pv(&mut sums, &weights, values.wait().panels());
                pass_turn();
                finish::<1>(&mut scores, &keys);
                cap_and_mask(op, &mut scores, apart(step));
                let factors = [0, 1].map(|half| softmax.exponentiate(&mut scores, half));
                scores.iter_mut().for_each(pin_tile);
                finish::<0>(&mut sums, &values);
                (0..2).for_each(|half| rescale(&mut sums, half, factors[half]));
                weights = pv_operands(&scores, &mut sums);
            }
            queries.release::<0>();
            start_pv(&mut sums, &weights, values.wait().panels());
            let ((factors, lse), own) = (softmax.finish(), first + own_row);
            finish::<0>(&mut sums, &values);
            store_rows(&op.out, plan.heads.corner(head, own, false), op.window.saturating_sub(own), &sums, factors);
            store_by_row(&op.lse, head, own, lse);
        });
        if group == 0 {
            wait_for_turn();
        }
    }
}
