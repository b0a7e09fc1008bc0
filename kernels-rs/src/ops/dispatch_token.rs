use super::{GatherRows, Route, Router, SortSlots};
use crate::Kernel;
use crate::intrinsics::*;
use crate::math::{exp, sigmoid};
use crate::matrix::{CHUNK, DType};
use crate::reduce::Warp;

/// The [`Route`], the [`SortSlots`] and the [`GatherRows`] of a single token, with the same bits.
///
/// A thread for each expert counts the keys that outrank its own, where a warp would search for one choice after another.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DispatchToken {
    route: Route,
    sort: SortSlots,
    gather: GatherRows,
}

const THREADS: u32 = 16 * WARP;
/// In shared memory, the chosen experts follow a key for each thread.
const CHOSEN_AT: u32 = 4 * THREADS;

entry!(dispatch_token: DispatchToken, threads = THREADS, resident = 2, shared = CHOSEN_AT + 4 * WARP, blocks = |_this| 1);

impl DispatchToken {
    /// All three as one kernel, if each reads what the one before it writes, and the router has no groups.
    pub fn new(route: Route, sort: SortSlots, gather: GatherRows) -> Option<Self> {
        let (Router { experts, top_k, .. }, slots) = (route.router, route.choices.cols);
        let is_chain = [(route.choices, sort.choices), (route.weights, sort.weights)]
            .iter()
            .all(|(from, to)| (from.address, from.rows, from.cols) == (to.address, to.rows, to.cols))
            && (gather.picks.address, gather.picks.rows, gather.picks.cols) == (sort.tokens.address, top_k.into(), 1)
            && u64::from(sort.experts) == u64::from(experts) + slots - u64::from(top_k);
        let only_copies = !gather.weights.is_present() && !gather.accumulate && gather.scale == 1.0;
        let fits = route.logits.rows == 1 && gather.table.rows == 1 && experts <= THREADS && slots <= WARP.into();
        let has_runs_by_slot = slots < sort.experts.into();
        (is_chain && only_copies && fits && has_runs_by_slot && !route.groups.is_present()).then_some(Self {
            route,
            sort,
            gather,
        })
    }

    /// Leaves the chosen experts in shared memory, the best first.
    ///
    /// # Safety
    ///
    /// The whole block calls it, under the contract of [`Kernel::run`].
    #[inline(always)]
    unsafe fn choose(&self) {
        let (Route { logits, bias, router, .. }, own) = (self.route, thread_index());
        let (keys, mut key) = (SharedFloats(shared_base()), f32::NEG_INFINITY);
        if own < router.experts {
            key = logits.known(DType::F32).get(0, own.into());
            key = if router.is_sigmoid { sigmoid(key) + bias.known(DType::F32).get(0, own.into()) } else { key };
        }
        let key = if key.is_finite() { key } else { f32::NEG_INFINITY };
        keys.set(own, key);
        if own < WARP {
            store_shared(shared_base() + CHOSEN_AT + 4 * own, if own < router.top_k { 0 } else { router.experts });
        }
        sync_block();
        let mut rank = 0;
        for first in (0..if key.is_finite() { router.experts.div_ceil(4) } else { 0 }).map(|quad| 4 * quad) {
            let others = keys.get4(first);
            let outranks = |i: usize| (others[i] > key) | ((others[i] == key) & (first + (i as u32) < own));
            rank += (0..4).fold(0, |count, i| count + u32::from(outranks(i)));
        }
        if key.is_finite() && rank < router.top_k {
            store_shared(shared_base() + CHOSEN_AT + 4 * rank, own);
        }
        sync_block();
    }

    /// Weights and sorts the choices, a lane for each.
    ///
    /// # Safety
    ///
    /// One whole warp calls it, after [`Self::choose`].
    #[inline(always)]
    unsafe fn place(&self) {
        let (route, sort, Router { top_k, is_sigmoid, scale, .. }) = (&self.route, &self.sort, self.route.router);
        let (own, count) = (lane(), route.choices.cols as u32);
        let expert = load_shared(shared_base() + CHOSEN_AT + 4 * own);
        let logit = if own < top_k { route.logits.known(DType::F32).get(0, expert.into()) } else { 0.0 };
        let from = |value: f32, lane| f32::from_bits(shuffle(value.to_bits(), lane));
        let first = from(logit, 0);
        let score = if is_sigmoid { sigmoid(logit) } else { exp(logit - first) };
        let (mut chosen_total, [mut lower, mut equal, mut earlier]) = (1e-20, [0; 3]);
        for other in 0..count {
            let (their_score, their_expert) = (from(score, other), shuffle(expert, other));
            chosen_total = if other < top_k { chosen_total + their_score } else { chosen_total };
            lower += u32::from(their_expert < expert);
            equal += u32::from(their_expert == expert);
            earlier += u32::from((their_expert == expert) & (other < own));
        }
        let total = route.total::<Warp>(0, first, chosen_total);
        if own < count {
            let weight = if own < top_k { score * (scale / total) } else { route.shared_weight(0) };
            let (choice, slot) = (u64::from(own), u64::from(lower + earlier));
            let put = |all: crate::Matrix, row, col, word| all.known(DType::U32).set_bits(row, col, word);
            put(route.choices, 0, choice, expert);
            put(route.weights, 0, choice, weight.to_bits());
            put(sort.slots, 0, choice, slot as u32);
            put(sort.tokens, slot, 0, 0);
            put(sort.sorted_weights, slot, 0, weight.to_bits());
            put(sort.runs, slot, 0, expert);
            put(sort.runs, slot, 1, if earlier == 0 { equal } else { 0 });
        }
    }
}

impl Kernel for DispatchToken {
    #[inline(always)]
    unsafe fn run(&self) {
        self.choose();
        if uniform_warp() == 0 {
            return self.place();
        }
        let (GatherRows { table, out, .. }, mut col) = (self.gather, u64::from(thread_index() - WARP) * CHUNK as u64);
        while col < out.cols {
            // A sum from +0 has no -0.
            let values = table.load(0, col).map(|value| value + 0.0);
            (0..out.rows).for_each(|slot| out.store(slot, col, values));
            col += u64::from(THREADS - WARP) * CHUNK as u64;
        }
    }
}
