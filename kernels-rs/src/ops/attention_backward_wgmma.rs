//! [`AttentionBackward`] with heads of 64, 128 or 256, [for Hopper](crate::flash_wgmma).
//!
//! Each pass sums the gradients of its own tokens, so it computes the scores again and needs no atomics. Its own tokens
//! come in two matrices: the queries and `d_out`, or the keys and values. The other two pass through a ring, 64 tokens of
//! one matrix in a stage. The consumer warpgroups drift apart, so that one's GEMMs run beside the other's exponentials.

use super::AttentionBackward;
use crate::flash_wgmma::*;
use crate::matrix::Matrix;
use crate::panel::SIDE;
use crate::pipeline;
use crate::scheduler::{CausalTiles, TileScheduler};
use crate::tma::{self, TensorMap};

/// The pass for the queries' gradient and the deltas, which comes first.
pub const FOR_QUERIES: u32 = 0;
/// The pass for the keys' gradient.
pub const FOR_KEYS: u32 = 1;
/// The pass for the values' gradient. It can be one with that of the keys, except that heads of 256 lack the registers.
pub const FOR_VALUES: u32 = 2;

/// One pass, for heads of `64 PANELS`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BackwardWgmma<const PANELS: usize, const PASS: u32> {
    /// The queries, `d_out`, the keys, the values and the forward pass's output.
    maps: [TensorMap; 5],
    op: AttentionBackward,
    heads: Heads,
    scheduler: TileScheduler<CausalTiles, 1>,
}

/// The bytes of the LSE or the deltas that come with each stage of the ring. They lie after the last stage.
const STATISTICS_BYTES: u32 = 4 * SIDE;

head_pipeline!(
    /// For each warpgroup, its tokens of both matrices.
    Own: stages = if PANELS > 2 { 1 } else { 2 }, tokens = 2 * TOKENS, stages_at = 0,
    barriers_at = Ring::<PANELS>::STAGES_END + Ring::<PANELS>::STAGES * STATISTICS_BYTES
);
head_pipeline!(
    /// The other side's tokens. Each lane reads their statistics itself, so each says when it has done so.
    Ring: stages = if PANELS > 1 { 12 / PANELS as u32 } else { 8 }, tokens = SIDE,
    stages_at = Own::<PANELS>::STAGES_END, barriers_at = pipeline::shared_bytes::<Own<PANELS>>(),
    every_lane_releases = true
);

impl AttentionBackward {
    /// Whether [`BackwardWgmma`] computes it.
    #[inline]
    pub fn suits_wgmma(&self) -> bool {
        let others = [self.d_out, self.d_queries, self.d_keys, self.d_values, self.lse, self.deltas];
        Heads::are_addressable(&self.forward()) && self.window.is_multiple_of(SIDE) && others.iter().all(tma::can_load)
    }
}

impl<const PANELS: usize, const PASS: u32> BackwardWgmma<PANELS, PASS> {
    /// Plans a pass of a suitable operation. `encode` makes the [`TensorMap`] of a matrix, for boxes of so many rows.
    pub fn new<E>(
        op: &AttentionBackward,
        multiprocessors: u32,
        encode: impl Fn(&Matrix, u32) -> Result<TensorMap, E>,
    ) -> Result<Self, E> {
        let [a, b, c, d, e] = [op.queries, op.d_out, op.keys, op.values, op.out].map(|own| encode(&own, SIDE));
        let owners = op.forward().heads_in_all_windows() as u32 / if PASS == FOR_QUERIES { 1 } else { op.gqa_ratio() };
        let scheduler =
            TileScheduler::new(CausalTiles { heads: owners, tiles: op.window.div_ceil(TOKENS) }, multiprocessors);
        Ok(Self { maps: [a?, b?, c?, d?, e?], op: *op, heads: Heads::of(&op.forward()), scheduler })
    }
}

macro_rules! entries {
    ($($name:ident: $panels:literal, $pass:expr;)*) => {$(
        tma_entry!($name: BackwardWgmma<$panels, { $pass }>, threads = THREADS, resident = 1, cluster = 1,
            shared = pipeline::shared_bytes::<Ring<$panels>>(), blocks = |this| this.scheduler.blocks(),
            run = BackwardWgmma::run);
    )*};
}

entries! {
    attention_queries_wgmma_64: 1, FOR_QUERIES;
    attention_keys_wgmma_64: 1, FOR_KEYS | FOR_VALUES;
    attention_queries_wgmma_128: 2, FOR_QUERIES;
    attention_keys_wgmma_128: 2, FOR_KEYS | FOR_VALUES;
    attention_queries_wgmma_256: 4, FOR_QUERIES;
    attention_keys_wgmma_256: 4, FOR_KEYS;
    attention_values_wgmma_256: 4, FOR_VALUES;
}

#[cfg(target_feature = "sm_90a")]
mod device {
    use core::f32::consts::LOG2_E;

    use super::*;
    use crate::flash::{Tile, cap_scores, for_elements, mask_scores, row_dots, store_by_row};
    use crate::intrinsics::hopper::*;
    use crate::intrinsics::*;
    use crate::matrix::DType;
    use crate::panel::Panel;
    use crate::pipeline::{Consumer, Pipeline, Producer, Stage};
    use crate::scheduler::CausalTile;
    use crate::tile_gemm::{TileGemm, WHOLE, Wgmma};

    /// The tensor maps.
    const QUERIES: usize = 0;
    const D_OUT: usize = 1;
    const KEYS: usize = 2;
    const VALUES: usize = 3;
    const OUT: usize = 4;

    /// A block's task: 128 tokens of the query head `head` or of its KV head, and the other side's tokens that they meet.
    #[derive(Clone, Copy)]
    struct Task {
        head: u32,
        first: u32,
        others: [u32; 2],
    }

    /// The gradient that `ds` weights, and that of the values.
    type Sums<const PANELS: usize> = [[Tile; PANELS]; 2];

    #[inline(always)]
    fn statistics<const PANELS: usize>(stage: Stage<Ring<PANELS>>) -> SharedFloats {
        let index = stage.sequence % Ring::<PANELS>::STAGES;
        SharedFloats(shared_base() + Ring::<PANELS>::STAGES_END + index * STATISTICS_BYTES)
    }

    impl<const PANELS: usize, const PASS: u32> BackwardWgmma<PANELS, PASS> {
        const OWNS_KEYS: bool = PASS != FOR_QUERIES;
        const HAS_D_SCORES: bool = PASS != FOR_VALUES;
        const SUMS_VALUES: bool = PASS & FOR_VALUES != 0;

        /// # Safety
        ///
        /// The launch has the shape of the kernel's `Entry`, and `params` is its argument, whose matrices are live.
        #[inline(always)]
        pub unsafe fn run(&self, params: Params) {
            if thread_index() == 0 {
                pipeline::init::<Own<PANELS>>();
                pipeline::init::<Ring<PANELS>>();
            }
            take_roles(|| self.produce(params), |group| self.consume(group));
        }

        #[inline(always)]
        fn for_own_tasks(&self, mut visit: impl FnMut(Task)) {
            let op = self.op.forward();
            self.scheduler.for_tiles_of(block_index(), |CausalTile { head, rank }| {
                let first = if Self::OWNS_KEYS { rank } else { op.window.div_ceil(TOKENS) - 1 - rank } * TOKENS;
                let others = match Self::OWNS_KEYS {
                    true => [first, (first + TOKENS - 1).saturating_add(op.sliding_window).min(op.window)],
                    false => [op.earliest_key(first) / SIDE * SIDE, (first + TOKENS).min(op.window)],
                };
                visit(Task { head: head * self.members(), first, others });
            });
        }

        /// Query heads that add to one head of this pass's gradient.
        #[inline(always)]
        fn members(&self) -> u32 {
            if Self::OWNS_KEYS { self.heads.gqa_ratio } else { 1 }
        }

        /// Visits the query head, and the first of the other side's 64 tokens, of each step of a task.
        #[inline(always)]
        fn for_steps(&self, Task { head, others: [start, end], .. }: Task, mut visit: impl FnMut(u32, u32)) {
            let (mut member, mut other) = (0, start);
            while member < self.members() {
                visit(head + member, other);
                (member, other) = if other + SIDE < end { (member, other + SIDE) } else { (member + 1, start) };
            }
        }

        /// # Safety
        ///
        /// Only the producer thread calls it, within [`Self::run`], with that function's `params`.
        #[inline(always)]
        unsafe fn produce(&self, params: Params) {
            let (mut own, mut ring) = (Producer::<Own<PANELS>>::new(), Producer::<Ring<PANELS>>::new());
            let load = |map: usize, head: u32, token: u32, to: Panel, full: Mbarrier| {
                let corner = self.heads.corner(head, token, map == KEYS || map == VALUES);
                load_tokens::<PANELS>(params.nth_tensor_map(map), corner, to, 1, full);
            };
            let mut push = |map: usize, head: u32, token: u32| {
                let source = if map == D_OUT { self.op.deltas } else { self.op.lse }.known(DType::F32);
                let has_statistics = map != KEYS && map != VALUES && token < self.op.window;
                let stage = ring.acquire(Ring::<PANELS>::STAGE_BYTES + u32::from(has_statistics) * STATISTICS_BYTES);
                load(map, head, token, stage.panels(), stage.full());
                if has_statistics {
                    load_bulk(
                        statistics(stage).0,
                        source.at(head.into(), token.into()),
                        STATISTICS_BYTES,
                        stage.full(),
                    );
                }
            };
            self.for_own_tasks(|task| {
                let matrices = if Self::HAS_D_SCORES { 2 } else { 1 };
                let stage = own.acquire(Own::<PANELS>::STAGE_BYTES / 2 * matrices);
                for (group, matrix) in (0..2 * matrices).map(|index| (index % 2, index / 2)) {
                    let map = if Self::OWNS_KEYS { KEYS } else { QUERIES } + matrix as usize;
                    let to = stage.panels().skip((2 * group + matrix) * PANELS as u32);
                    load(map, task.head, task.first + group * SIDE, to, stage.full());
                }
                if !Self::OWNS_KEYS {
                    (0..2).for_each(|group| push(OUT, task.head, task.first + group * SIDE));
                }
                // The matrix that a step needs for longer comes second, because the ring frees its stages in order.
                self.for_steps(task, |head, other| {
                    let (first, second) = match PASS {
                        FOR_QUERIES => (VALUES, KEYS),
                        FOR_VALUES => (QUERIES, D_OUT),
                        _ => (D_OUT, QUERIES),
                    };
                    push(first, head, other);
                    push(second, head, other);
                });
            });
        }

        /// # Safety
        ///
        /// Both consumer warpgroups call it, within [`Self::run`], each with its own number.
        #[inline(always)]
        unsafe fn consume(&self, group: u32) {
            let (mut own, mut ring) = (Consumer::<Own<PANELS>>::new(), Consumer::<Ring<PANELS>>::new());
            let (op, own_row) = (&self.op, uniform_warp() % 4 * 16);
            self.for_own_tasks(|task| {
                let (tokens, first) = (own.wait().panels().skip(2 * group * PANELS as u32), task.first + group * SIDE);
                let mut of_rows = [[0.0; 2]; 2];
                if !Self::OWNS_KEYS {
                    let stages = [ring.wait(), ring.wait()];
                    let out = if group == 0 { stages[0] } else { stages[1] };
                    let lse = [0, 8].map(|below| statistics(out).get(own_row + lane() / 4 + below));
                    of_rows = [lse, row_dots::<PANELS>([tokens.skip(PANELS as u32), out.panels()], own_row)];
                    store_by_row(&op.deltas, task.head, first + own_row, of_rows[1]);
                    ring.release::<1>();
                    ring.release::<0>();
                }
                let mut sums = [[[[0.0; 4]; 8]; PANELS]; 2];
                self.for_steps(task, |_, other| {
                    let apart =
                        if Self::OWNS_KEYS { other.wrapping_sub(first) } else { first.wrapping_sub(other) } as i32;
                    let stages = [ring.wait(), ring.wait()];
                    if first < op.window && apart >= 0 && op.forward().sees((apart - 63).max(0)) {
                        self.step(&mut sums, tokens, stages, of_rows, apart, &ring);
                    } else {
                        ring.release::<1>();
                    }
                    ring.release::<0>();
                });
                own.release::<0>();
                let corner = self.heads.corner(task.head, first + own_row, Self::OWNS_KEYS);
                let rows = op.window.saturating_sub(first);
                if Self::HAS_D_SCORES {
                    let out = if Self::OWNS_KEYS { &op.d_keys } else { &op.d_queries };
                    store_rows(out, corner, rows, &sums[0], [op.scale; 2]);
                }
                if Self::SUMS_VALUES {
                    store_rows(&op.d_values, corner, rows, &sums[1], [1.0; 2]);
                }
            });
        }

        /// Adds what 64 of the other side's tokens give, and releases the first of their stages. The first query is `apart`
        /// tokens after the first key. Own queries bring their LSE and deltas in `of_rows`.
        ///
        /// # Safety
        ///
        /// The whole warpgroup calls it, with its own tokens and the ring's two newest stages.
        #[inline(always)]
        unsafe fn step(
            &self,
            sums: &mut Sums<PANELS>,
            own: Panel,
            [first, second]: [Stage<Ring<PANELS>>; 2],
            of_rows: [[f32; 2]; 2],
            apart: i32,
            ring: &Consumer<Ring<PANELS>>,
        ) {
            let (op, own_row) = (self.op.forward(), (uniform_warp() % 4 * 16) as i32);
            let [scored, weighted] = if Self::HAS_D_SCORES { [second, first] } else { [first, second] };
            // The LSE or the delta of an element. Queries are the columns of the keys' tiles.
            let statistic = |which: usize, j: usize, i: usize| match Self::OWNS_KEYS {
                true => statistics([scored, weighted][which]).get2(lane() % 4 * 2 + 8 * j as u32)[i % 2],
                false => of_rows[which][i / 2],
            };
            let weight = |score: f32, j: usize, i: usize| fast_exp2(fma(score, op.scale * LOG2_E, -statistic(0, j, i)));

            let [mut weights] = Wgmma::qk::<PANELS, 1>(own, scored.panels(), WHOLE);
            let mut d_scores = const { [[0.0; 4]; 8] };
            if Self::HAS_D_SCORES {
                [d_scores] = Wgmma::qk::<PANELS, 1>(own.skip(PANELS as u32), weighted.panels(), WHOLE);
                wgmma_wait::<1>();
            } else {
                wgmma_wait::<0>();
            }
            pin_tile(&mut weights);
            if op.cap != 0.0 {
                cap_scores(&mut weights, op.cap / op.scale);
            }
            if apart == 0 || !op.sees(apart + 63) {
                mask_scores(&mut weights, |ahead| {
                    !op.sees(if Self::OWNS_KEYS { apart + ahead - own_row } else { apart + own_row - ahead })
                });
            }
            // The cap's derivative needs the scores, which therefore stay until the other GEMM has ended.
            if op.cap == 0.0 || !Self::HAS_D_SCORES {
                for_elements(|j, i| weights[j][i] = weight(weights[j][i], j, i));
            }
            if Self::HAS_D_SCORES {
                pin_tile(&mut weights);
                Wgmma::wait::<0>(core::array::from_mut(&mut d_scores));
                for_elements(|j, i| d_scores[j][i] -= statistic(1, j, i));
                if op.cap != 0.0 {
                    for_elements(|j, i| {
                        d_scores[j][i] *= op.cap_slope(weights[j][i]);
                        weights[j][i] = weight(weights[j][i], j, i);
                    });
                }
                for_elements(|j, i| d_scores[j][i] *= weights[j][i]);
            }
            let needs_both = Self::HAS_D_SCORES && Self::SUMS_VALUES;
            if !needs_both {
                ring.release::<1>();
            }

            let (is_summed, mut operands) = ([Self::HAS_D_SCORES, Self::SUMS_VALUES], [[[0; 4]; 4]; 2]);
            for which in 0..2 {
                if is_summed[which] {
                    operands[which] = fragments(&[d_scores, weights][which]);
                    sums[which].iter_mut().for_each(pin_tile);
                }
            }
            wgmma_fence();
            for which in 0..2 {
                if is_summed[which] {
                    add_weighted(&mut sums[which], &operands[which], [scored, weighted][which].panels());
                }
            }
            wgmma_commit();
            wgmma_wait::<0>();
            for which in 0..2 {
                if is_summed[which] {
                    sums[which].iter_mut().for_each(pin_tile);
                }
            }
            if needs_both {
                ring.release::<1>();
            }
        }
    }
}
