use core::f32::consts::LOG2_E;

use super::{AttentionDecode, QueryGroup};
use crate::flash::soft_capped;
use crate::intrinsics::*;
use crate::matrix::{CHUNK, Matrix, chunk_of};
use crate::workspace::Workspace;
use crate::{Entry, Kernel};

/// Any [`AttentionDecode`] of heads up to `8 LANES` wide, with a block for each query, so that many warps fetch its KV
/// cache at once. In a small batch, several blocks split a long context.
///
/// `LANES` lanes share a key, and keep an online softmax of their own. All results are merged in a fixed order.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DecodeByBlock<const LANES: u32> {
    op: AttentionDecode,
    workspace: Workspace,
    /// The blocks of each query.
    splits: u32,
    blocks: u64,
}

const WARPS: u32 = Workspace::WARPS;
const THREADS: u32 = WARPS * WARP;
const MAX_SPLITS: u32 = 8;
/// The fewest keys in a block's part. Fewer take less time than merging two blocks does.
const MIN_KEYS: u32 = 64;
/// The keys, and the values, that a lane has in flight.
const IN_FLIGHT: usize = 6;
/// Stands for a row that is not loaded.
const NO_ROW: u32 = u32::MAX;
/// For each warp in shared memory: its sums, its largest score and its total.
const PITCH: u32 = THREADS + 2;
const _: () = assert!(THREADS >= 32 * CHUNK as u32, "the merge has a thread for each channel");

macro_rules! entries {
    ($($name:ident: $lanes:literal;)*) => {$(
        entry!($name: DecodeByBlock<$lanes>, threads = THREADS, resident = 2, shared = WARPS * PITCH * 4,
            takes_half = true, blocks = |this| this.blocks);
    )*};
}

entries! {
    attention_decode_block_64: 8;
    attention_decode_block_128: 16;
    attention_decode_block_256: 32;
}

/// A softmax over some keys, applied to one channel of their values.
#[derive(Clone, Copy)]
struct Partial {
    /// The largest score, in base 2. It is finite, so that no keys have a weight of 0 and not NaN.
    max: f32,
    total: f32,
    sum: f32,
}

impl Partial {
    const EMPTY: Self = Self { max: f32::MIN, total: 0.0, sum: 0.0 };

    #[inline(always)]
    fn merged<const COUNT: usize>(parts: [Self; COUNT]) -> Self {
        let max = parts.iter().fold(f32::MIN, |max, part| max.max(part.max));
        parts.iter().fold(Self { max, ..Self::EMPTY }, |all, part| {
            let factor = fast_exp2(part.max - max);
            Self { max, total: fma(part.total, factor, all.total), sum: fma(part.sum, factor, all.sum) }
        })
    }
}

impl<const LANES: u32> DecodeByBlock<LANES> {
    /// The keys that the block takes at once.
    const ROUND: u32 = THREADS / LANES;

    /// Plans an operation whose heads it holds.
    pub fn new(op: &AttentionDecode, multiprocessors: u32, workspace: Workspace) -> Self {
        let whole = Self { op: *op, workspace, splits: 1, blocks: 0 };
        let most = MAX_SPLITS.min(op.capacity.min(op.sliding_window) / MIN_KEYS);
        let idle = if op.small_batch { u64::from(multiprocessors) / whole.queries().max(1) } else { 1 };
        let splits = (idle as u32).min(most).max(1);
        // Even idle blocks keep their places. Otherwise the next kernel would put two blocks on some multiprocessors.
        let blocks =
            (whole.queries() * u64::from(splits)).max(if whole.queries() > 0 { multiprocessors.into() } else { 0 });
        Self { splits, blocks, ..whole }
    }

    #[inline(always)]
    fn queries_in_group(&self) -> u64 {
        self.op.gqa_ratio().clamp(1, AttentionDecode::GROUP)
    }

    #[inline(always)]
    fn queries(&self) -> u64 {
        self.op.groups() * self.queries_in_group()
    }

    #[inline(always)]
    fn is_idle(&self) -> bool {
        u64::from(block_index() / self.splits.max(1)) >= self.queries()
    }

    /// The block's row in its group, that group, and which of its query's blocks it is.
    ///
    /// # Safety
    ///
    /// The positions and the first pages are allocated, and the block is not idle.
    #[inline(always)]
    unsafe fn own_query(&self) -> (u64, QueryGroup, u32) {
        let (splits, members) = (self.splits.max(1), self.queries_in_group() as u32);
        let (query, split) = (block_index() / splits, block_index() % splits);
        ((query % members).into(), self.op.group((query / members).into()), split)
    }

    /// How many of a query's blocks have keys, and the positions at which this one's start and end.
    #[inline(always)]
    fn own_keys(&self, group: &QueryGroup, split: u32) -> (u32, [u32; 2]) {
        let count = group.end - group.start;
        let parts = (count / MIN_KEYS).min(self.splits).max(1);
        (parts, [split, split + 1].map(|part| group.start + (part * count.div_ceil(parts)).min(count)))
    }

    /// This lane's eight channels of some rows, with zeros for [`NO_ROW`]. They stay bf16, because widening would wait
    /// for the loads.
    ///
    /// # Safety
    ///
    /// `head` is a live matrix of bf16 that has those rows.
    #[inline(always)]
    unsafe fn rows<const COUNT: usize>(head: &Matrix, picks: [u32; COUNT]) -> [[u32; CHUNK]; COUNT] {
        let (col, mut rows) = (u64::from(lane() % LANES) * CHUNK as u64, [[0; CHUNK]; COUNT]);
        let end = if col < head.cols { NO_ROW } else { 0 };
        // One test for all rows keeps their loads together.
        if head.has_aligned_rows() && head.cols.is_multiple_of(CHUNK as u64) {
            for turn in 0..COUNT {
                if picks[turn] < end {
                    let [a, b, c, d] = load_128(head.at(picks[turn].into(), col));
                    rows[turn] = [a, b, c, d, 0, 0, 0, 0];
                }
            }
        } else {
            for turn in 0..COUNT {
                if picks[turn] < end {
                    rows[turn] = head.load_words(picks[turn].into(), col);
                }
            }
        }
        rows
    }

    /// Attends to the keys from `start` to `end`. Each thread gets the result for the channel of its number.
    ///
    /// # Safety
    ///
    /// The whole block calls it, with a live group that has this row.
    #[inline(always)]
    unsafe fn attend(&self, group: &QueryGroup, row: u32, [start, end]: [u32; 2]) -> Partial {
        let (op, QueryGroup { keys, values, .. }, [query]) = (&self.op, group, Self::rows(&group.queries, [row]));
        let (mut max, mut total, mut sums, mut first) = (f32::MIN, 0.0, [0.0; CHUNK], start);
        while first < end {
            let own = first + thread_index() / LANES;
            let mut slots = [0; IN_FLIGHT];
            for turn in 0..IN_FLIGHT {
                let position = own + turn as u32 * Self::ROUND;
                slots[turn] = group.slot(position) | if position < end { 0 } else { NO_ROW };
            }
            let [key, value] = [Self::rows(keys, slots), Self::rows(values, slots)];
            let mut scores = [0.0; IN_FLIGHT];
            for turn in 0..IN_FLIGHT {
                let (query, key) = (keys.widen(query), keys.widen(key[turn]));
                let dot = (0..CHUNK).fold(0.0, |sum, i| fma(query[i], key[i], sum));
                scores[turn] = (0..LANES.ilog2()).fold(dot, |sum, bit| sum + shuffle_xor(sum, 1 << bit));
            }
            if op.cap != 0.0 {
                scores = scores.map(|dot| soft_capped(dot, op.cap / op.scale));
            }
            for turn in 0..IN_FLIGHT {
                let is_inside = own + turn as u32 * Self::ROUND < end;
                scores[turn] = select(is_inside, scores[turn] * (op.scale * LOG2_E), f32::NEG_INFINITY);
            }
            let new_max = scores.iter().fold(max, |max, &score| max.max(score));
            let factor = fast_exp2(max - new_max);
            (max, total, sums) = (new_max, total * factor, chunk_of(|i| sums[i] * factor));
            for turn in 0..IN_FLIGHT {
                let (weight, value) = (fast_exp2(scores[turn] - max), values.widen(value[turn]));
                (total, sums) = (total + weight, chunk_of(|i| fma(weight, value[i], sums[i])));
            }
            first += IN_FLIGHT as u32 * Self::ROUND;
        }

        let other_keys = || (LANES.ilog2()..WARP.ilog2()).map(|bit| 1 << bit);
        let warp_max = other_keys().fold(max, |max, distance| max.max(shuffle_xor(max, distance)));
        let factor = fast_exp2(max - warp_max);
        let joined = |value: f32| other_keys().fold(value * factor, |sum, distance| sum + shuffle_xor(sum, distance));
        let of_warp = |warp: u32| SharedFloats(shared_base()).skip(warp * PITCH);
        let (sums, total) = (sums.map(joined), joined(total));
        if lane() < LANES {
            (0..CHUNK).for_each(|i| of_warp(warp()).set(lane() * CHUNK as u32 + i as u32, sums[i]));
        }
        if lane() == 0 {
            of_warp(warp()).set(PITCH - 2, warp_max);
            of_warp(warp()).set(PITCH - 1, total);
        }
        sync_block();
        Partial::merged::<{ WARPS as usize }>(core::array::from_fn(|warp| {
            let ([max, total], channel) = (of_warp(warp as u32).get2(PITCH - 2), thread_index() % (8 * LANES));
            Partial { max, total, sum: of_warp(warp as u32).get(channel) }
        }))
    }
}

impl<const LANES: u32> Kernel for DecodeByBlock<LANES>
where
    Self: Entry,
{
    #[inline(always)]
    unsafe fn run(&self) {
        if self.is_idle() {
            return;
        }
        let (row, group, split) = self.own_query();
        let ((parts, ends), out, workspace) = (self.own_keys(&group, split), group.out, self.workspace);
        if row >= out.rows || split >= parts {
            return;
        }
        let mut result = self.attend(&group, row as u32, ends);
        if split + 1 < parts {
            let words = [result.max, result.total, result.sum, 0.0].map(f32::to_bits);
            store_128(workspace.slot(block_index(), warp()), words);
            return workspace.publish(warp());
        }
        if split > 0 {
            workspace.collect(warp(), split, 1);
            let mut all = [Partial::EMPTY; MAX_SPLITS as usize];
            all[0] = result;
            for back in 1..MAX_SPLITS {
                if back <= split {
                    let words = load_128_from_l2(workspace.slot(block_index() - back, warp()));
                    let [max, total, sum, _] = words.map(f32::from_bits);
                    all[back as usize] = Partial { max, total, sum };
                }
            }
            result = Partial::merged(all);
        }
        if u64::from(thread_index()) < out.cols {
            out.set(row, thread_index().into(), result.sum / result.total);
        }
    }

    /// Prefetches its first keys and values, whose rows would otherwise each wait behind the next GEMM's weights.
    #[inline(always)]
    unsafe fn prefetch(&self) {
        if self.is_idle() {
            return;
        }
        let (_, group, split) = self.own_query();
        let (_, [start, end]) = self.own_keys(&group, split);
        let position = start + thread_index();
        let slot = group.slot(position);
        for col in [0, 64, 128, 192] {
            if position < end && col < group.keys.cols {
                [group.keys, group.values].iter().for_each(|head| prefetch_line(head.at(slot.into(), col)));
            }
        }
    }
}
