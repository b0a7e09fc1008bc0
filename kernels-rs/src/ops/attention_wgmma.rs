//! A plain [`Attention`] with heads of 64 or 128, for Hopper.
//!
//! The grid is persistent. One warp feeds rings of keys and of values through the copy engine, 128 tokens a stage, and
//! two warpgroups take 64 queries each. A warpgroup starts the next scores together with the last weighted sum, and
//! the two take turns at that, so one's softmax runs beside the other's products.

use super::{Attention, TensorMap};
use crate::{Entry, panel};

/// What the kernel needs of an [`Attention`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AttentionPlan {
    /// Of the queries, keys and values. They come first, where the argument's own alignment holds.
    maps: [TensorMap; 3],
    op: Attention,
    heads: u32,
    sharing: u32,
    all_heads: u32,
    blocks: u32,
}

/// The kernel for heads of `64 PANELS`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct AttentionWgmma<const PANELS: usize>(pub AttentionPlan);

const TOKENS: u32 = 2 * panel::SIDE;
const THREADS: u32 = 3 * 128;
const STAGES: u32 = 3;
/// The queries, and then the stages of keys and those of values, each with room for the widest head.
const SLOT_BYTES: u32 = 4 * panel::BYTES;
const BARRIERS_AT: u32 = (1 + 2 * STAGES) * SLOT_BYTES;

impl AttentionPlan {
    /// Whether the kernel computes it. A box of the copy engine must not reach into the next head.
    #[inline]
    pub fn supports(op: &Attention) -> bool {
        let is_addressable = [op.queries, op.keys, op.values, op.out].iter().all(|matrix| matrix.has_aligned_rows());
        op.is_plain() && op.head_dim.is_multiple_of(64) && is_addressable && (1..1 << 30).contains(&op.queries.rows)
    }

    /// Plans a supported one. `describe` is as for [`WgmmaPlan::new`](super::WgmmaPlan::new).
    pub fn new<E>(
        op: &Attention,
        multiprocessors: u32,
        describe: impl Fn(&crate::Matrix, u32) -> Result<TensorMap, E>,
    ) -> Result<Self, E> {
        let all_heads = op.heads_in_all_windows() as u32;
        Ok(Self {
            maps: [
                describe(&op.queries, panel::SIDE)?,
                describe(&op.keys, panel::SIDE)?,
                describe(&op.values, panel::SIDE)?,
            ],
            op: *op,
            heads: op.queries.cols as u32 / op.head_dim,
            sharing: (op.queries.cols / op.keys.cols) as u32,
            all_heads,
            blocks: multiprocessors.min(all_heads * op.window.div_ceil(TOKENS)),
        })
    }
}

macro_rules! entries {
    ($($name:ident: $panels:literal;)*) => {$(
        impl Entry for AttentionWgmma<$panels> {
            const NAME: &'static str = stringify!($name);
            const THREADS: u32 = THREADS;
            const SHARED_BYTES: u32 = BARRIERS_AT + 16 * (1 + 2 * STAGES);
            fn blocks(&self) -> u64 {
                self.0.blocks.into()
            }
        }

        #[cfg(target_feature = "sm_90a")]
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(args: AttentionWgmma<$panels>) {
            device::run::<$panels>(&args.0, crate::intrinsics::hopper::argument_address!($name));
        }
    )*};
}

entries! {
    attention_wgmma_64: 1;
    attention_wgmma_128: 2;
}

#[cfg(target_feature = "sm_90a")]
mod device {
    use core::array::from_fn;

    use super::*;
    use crate::flash::{RunningSoftmax, Tile, head_and_rank, hide, shrink, store_by_row};
    use crate::intrinsics::hopper::*;
    use crate::intrinsics::*;
    use crate::matrix::DType;
    use crate::panel::{Panel, SIDE};
    use crate::ring::Turn;
    use crate::tile_product::packed;

    type Queries = Turn<1, BARRIERS_AT>;
    type Keys = Turn<STAGES, { BARRIERS_AT + 16 }>;
    type Values = Turn<STAGES, { BARRIERS_AT + 16 + 16 * STAGES }>;

    #[inline(always)]
    unsafe fn slot(index: u32) -> Panel {
        Panel(shared_base() + index * SLOT_BYTES)
    }

    #[inline(always)]
    pub unsafe fn run<const PANELS: usize>(plan: &AttentionPlan, maps: u64) {
        launch_bounds::<THREADS, 1>();
        if thread_index() == 0 {
            Queries::init(8);
            Keys::init(8);
            Values::init(8);
        }
        sync_block();
        let group = uniform_warp() / 4;
        if group == 2 {
            give_registers::<40>();
            if thread_index() == 256 {
                produce::<PANELS>(plan, maps);
            }
        } else {
            take_registers::<232>();
            consume::<PANELS>(plan, group);
        }
    }

    /// Visits the head and the tile of queries of each of this block's tasks.
    #[inline(always)]
    unsafe fn for_own_tasks(plan: &AttentionPlan, mut visit: impl FnMut(u32, u32)) {
        let (tiles, mut round) = (plan.op.window.div_ceil(TOKENS), 0);
        loop {
            // Tasks get shorter through a band of heads, so blocks that take them back and forth get equal shares.
            let index =
                round * plan.blocks + if round % 2 == 0 { block_index() } else { plan.blocks - 1 - block_index() };
            if index >= tiles * plan.all_heads {
                return;
            }
            let (head, rank) = head_and_rank(index, plan.all_heads, tiles);
            visit(head, tiles - 1 - rank);
            round += 1;
        }
    }

    #[inline(always)]
    unsafe fn produce<const PANELS: usize>(plan: &AttentionPlan, maps: u64) {
        let (mut task, mut turn, bytes) = (0, 0, 2 * PANELS as u32 * panel::BYTES);
        for_own_tasks(plan, |head, tile| {
            let (top, head) = (head / plan.heads.max(1) * plan.op.window, head % plan.heads.max(1));
            // Scores read all 128 tokens of a panel at once, and weighted sums all panels of a token.
            let load = |which: u64, to: Panel, head: u32, tile: u32, landed: Barrier| {
                for (half, panel) in (0..2 * PANELS as u32).map(|index| (index % 2, index / 2)) {
                    let place = if which == 2 { half * PANELS as u32 + panel } else { 2 * panel + half };
                    let corner = ((head * PANELS as u32 + panel) * SIDE, top + tile * TOKENS + half * SIDE);
                    load_box(to.skip(place).0, maps + which * TensorMap::BYTES, corner, landed);
                }
            };
            for step in 0..tile + 1 {
                let (key_head, stage) = (head / plan.sharing.max(1), turn % STAGES);
                load(1, slot(1 + stage), key_head, tile - step, Keys::at(turn).claim(bytes));
                if step == 0 {
                    load(0, slot(0), head, tile, Queries::at(task).claim(bytes));
                }
                load(2, slot(1 + STAGES + stage), key_head, tile - step, Values::at(turn).claim(bytes));
                turn += 1;
            }
            task += 1;
        });
    }

    #[inline(always)]
    unsafe fn start_scores<const PANELS: usize>(group: u32, turn: u32) -> [Tile; 2] {
        let mut scores = const { [[[0.0; 4]; 8]; 2] };
        wgmma_fence();
        for (panel, part) in (0..4 * PANELS as u32).map(|slice| (slice / 4, slice % 4)) {
            let [a, b] =
                [slot(0).skip(group), slot(1 + turn % STAGES)].map(|run| run.skip(2 * panel).descriptor::<false>(part));
            wgmma_64x128(&mut scores, a, b, panel + part > 0);
        }
        wgmma_commit();
        scores
    }

    #[inline(always)]
    unsafe fn start_sums<const PANELS: usize>(sums: &mut [Tile; PANELS], weights: &[[u32; 4]; 8], turn: u32) {
        Values::at(turn).receive();
        wgmma_fence();
        for part in 0..8 {
            let values =
                slot(1 + STAGES + turn % STAGES).skip((part / 4 * PANELS) as u32).descriptor::<true>(part as u32 % 4);
            match &mut sums[..] {
                [one] => wgmma_64x64_from_registers(one, weights[part], values),
                [left, right] => wgmma_64x128_from_registers([left, right], weights[part], values),
                _ => {}
            }
        }
        wgmma_commit();
    }

    #[inline(always)]
    unsafe fn settle<const PENDING: u32>(tiles: &mut [Tile], read: Barrier) {
        wgmma_wait::<PENDING>();
        tiles.iter_mut().for_each(|tile| pin_tile(tile));
        release(read);
    }

    #[inline(always)]
    unsafe fn release(read: Barrier) {
        if lane() == 0 {
            read.arrive();
        }
    }

    /// The next weighted sum's operands, in their registers before its fence.
    #[inline(always)]
    unsafe fn operands(scores: &[Tile; 2], sums: &mut [Tile]) -> [[u32; 4]; 8] {
        let mut weights = from_fn(|part| packed(&scores[part / 4], part % 4));
        weights.iter_mut().for_each(|words| pin_words(words));
        sums.iter_mut().for_each(|tile| pin_tile(tile));
        weights
    }

    #[inline(always)]
    unsafe fn consume<const PANELS: usize>(plan: &AttentionPlan, group: u32) {
        let (wait_for_turn, pass_turn) = (|| sync_named::<256>(1 + group), || arrive_named::<256>(2 - group));
        if group == 1 {
            pass_turn();
        }
        let (mut task, mut turn) = (0, 0);
        for_own_tasks(plan, |head, tile| {
            let (mut softmax, mut sums) = (RunningSoftmax::new(plan.op.scale), [[[0.0; 4]; 8]; PANELS]);
            Queries::at(task).receive();
            Keys::at(turn).receive();
            wait_for_turn();
            let mut scores = start_scores::<PANELS>(group, turn);
            pass_turn();
            settle::<0>(&mut scores, Keys::at(turn).empty());
            // The diagonal comes first.
            for half in 0..2 {
                hide(&mut scores[half], |ahead| ahead + 64 * half as i32 > 16 * warp() as i32);
            }
            (0..2).for_each(|half| _ = softmax.weigh(&mut scores, half));
            let mut weights = operands(&scores, &mut sums);
            for _ in 0..tile {
                Keys::at(turn + 1).receive();
                wait_for_turn();
                let mut scores = start_scores::<PANELS>(group, turn + 1);
                start_sums(&mut sums, &weights, turn);
                pass_turn();
                settle::<1>(&mut scores, Keys::at(turn + 1).empty());
                let factors = [0, 1].map(|half| softmax.weigh(&mut scores, half));
                scores.iter_mut().for_each(|tile| pin_tile(tile));
                settle::<0>(&mut sums, Values::at(turn).empty());
                (0..2).for_each(|half| shrink(&mut sums, half, factors[half]));
                weights = operands(&scores, &mut sums);
                turn += 1;
            }
            release(Queries::at(task).empty());
            start_sums(&mut sums, &weights, turn);
            let (factors, lse) = softmax.finish();
            settle::<0>(&mut sums, Values::at(turn).empty());
            store(plan, head, tile * TOKENS + 16 * warp(), &sums, factors);
            store_by_row(&plan.op.lse, head, tile * TOKENS + 16 * warp(), lse);
            (task, turn) = (task + 1, turn + 1);
        });
        if group == 0 {
            wait_for_turn();
        }
    }

    /// The four lanes of a row trade pairs, so that each stores 16 bytes at once.
    #[inline(always)]
    unsafe fn store<const PANELS: usize>(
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
                let words = transposed_in_quad(from_fn(|j| pack_bf16(pair(j)[0], pair(j)[1])));
                if row < plan.op.window {
                    store_128(start + 64 * quad as u64, words);
                }
            }
        }
    }
}
