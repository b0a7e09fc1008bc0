use crate::Kernel;
use crate::intrinsics::*;
use crate::matrix::{DType, Matrix};

/// Sorts the choices of all tokens by their experts, and those of one expert by their order. A choice's place is its slot.
///
/// An expert that is out of range stands for the last one. The runs are as a [`GroupedLinear`](super::GroupedLinear) reads
/// them. They have a row for each expert. If there are fewer slots than experts, they have one for each slot instead, with
/// its expert and, in that expert's first, the number of its slots.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SortSlots {
    /// tokens x choices, u32, without gaps between its rows.
    pub choices: Matrix,
    /// The same in f32.
    pub weights: Matrix,
    /// Output: the same in u32.
    pub slots: Matrix,
    /// Output: slots x 1, u32. Each one's token.
    pub tokens: Matrix,
    /// Output: slots x 1, f32. Each one's weight.
    pub sorted_weights: Matrix,
    /// Output: the fewer of experts and slots x 2, u32.
    pub runs: Matrix,
    /// Their number, with any shared one.
    pub experts: u32,
}

const WARPS: u32 = 16;
/// The choices that a lane has in flight.
const IN_FLIGHT: usize = 8;

entry!(sort_slots: SortSlots, threads = WARPS * WARP, resident = 2, shared = 8 * WARPS,
    blocks = |this| if this.tokens.rows > 0 { this.experts.into() } else { 0 });

impl SortSlots {
    /// Visits this warp's stretch of the choices, a lane for each, with its number and its expert. Past the end, that is above all.
    ///
    /// # Safety
    ///
    /// The whole warp calls it, and the choices are live.
    #[inline(always)]
    unsafe fn for_choices(&self, mut visit: impl FnMut(u32, u32)) {
        let count = self.tokens.rows as u32;
        let stretch = count.div_ceil(WARPS * WARP) * WARP;
        let mut first = uniform_warp() * stretch;
        let end = count.min(first + stretch);
        while first < end {
            let index = |turn: usize| first + turn as u32 * WARP + lane();
            let load = |turn: usize| load_32(self.choices.address + 4 * u64::from(index(turn).min(end - 1)));
            let experts: [u32; IN_FLIGHT] = core::array::from_fn(load);
            for turn in 0..IN_FLIGHT {
                visit(index(turn), if index(turn) < end { experts[turn].min(self.experts - 1) } else { u32::MAX });
            }
            first += IN_FLIGHT as u32 * WARP;
        }
    }
}

impl Kernel for SortSlots {
    /// A block takes an expert. It counts the choices that come before that one's, and then places its own.
    #[inline(always)]
    unsafe fn run(&self) {
        let (own, mut counts) = (block_index(), [0; 2]);
        self.for_choices(|_, expert| {
            counts = [counts[0] + ballot(expert < own).count_ones(), counts[1] + ballot(expert == own).count_ones()];
        });
        if lane() == 0 {
            (0..2).for_each(|which| store_shared(shared_base() + 8 * warp() + 4 * which as u32, counts[which]));
        }
        sync_block();
        let [mut start, mut count, mut next] = [0; 3];
        for other in 0..WARPS {
            let [lower, equal] = load_shared_64(shared_base() + 8 * other);
            (start, count, next) =
                (start + lower, count + equal, next + lower + if other < warp() { equal } else { 0 });
        }
        let (runs, is_by_slot) = (self.runs.known(DType::U32), self.runs.rows < self.experts.into());
        let put_run = |row: u32, count| {
            [(0, own), (1, count)].into_iter().for_each(|(col, word)| runs.set_bits(row.into(), col, word))
        };
        if !is_by_slot && thread_index() == 0 {
            put_run(own, count);
        }
        self.for_choices(|index, expert| {
            let members = ballot(expert == own);
            let slot = next + (members & ((1 << lane()) - 1)).count_ones();
            next += members.count_ones();
            if expert == own {
                let weight = load_32(self.weights.address + 4 * u64::from(index));
                store_32(self.slots.address + 4 * u64::from(index), slot);
                self.tokens.known(DType::U32).set_bits(slot.into(), 0, index / (self.choices.cols as u32).max(1));
                self.sorted_weights.known(DType::F32).set_bits(slot.into(), 0, weight);
                if is_by_slot {
                    put_run(slot, if slot == start { count } else { 0 });
                }
            }
        });
    }
}
