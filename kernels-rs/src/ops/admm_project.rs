use crate::Kernel;
use crate::intrinsics::*;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};
use crate::select::{Nm, highest_two};

/// All of an ADMM round but its GEMM: choose the mask, project, update the dual, and lay out the GEMM's input.
///
/// In each group the N largest `|v|` are safe, by their bits, with ties to the lower index. The rest of a row are its
/// candidates. If `drop` is not [`Self::KEEP_MASK`], the row drops its `drop` smallest candidates and all others of
/// the same [level](Self::level) as the last of them. Then
///
/// - where kept: `step = v - w`, `v = w`;
/// - where dropped: `step = -v - w`, `v = w + v`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AdmmProject {
    /// `w`, the dense weights: f32, with a width that M divides.
    pub dense: Matrix,
    /// Updated: `v`, the estimate plus the dual. The same shape, f32.
    pub state: Matrix,
    /// Output: the same shape, bf16.
    pub step: Matrix,
    /// Output, or input with [`Self::KEEP_MASK`]: rows x width/M, of the pattern's mask type.
    pub mask: Matrix,
    /// N and M.
    pub pattern: Nm,
    /// From 1 to the number of a row's candidates, or [`Self::KEEP_MASK`].
    pub drop: u32,
}

const THREADS: u32 = 128;
const LEVELS: u32 = 1 << 12;
const LEVELS_OF_THREAD: u32 = LEVELS / THREADS;
/// One word of padding after each thread's levels keeps the threads in different banks.
const HISTOGRAM_BYTES: u32 = (LEVELS + THREADS) * 4;
const _: () = assert!(LEVELS == (u32::MAX >> 1 >> 19) + 1, "the histogram has a counter for each level");
const _: () = assert!(LEVELS.is_multiple_of(THREADS), "the threads share the levels evenly");
const _: () = assert!(4 * (THREADS / WARP + 1) <= 32, "the warps' totals and the cut fit after the histogram");

entry!(admm_project: AdmmProject, threads = THREADS, resident = 6, shared = HISTOGRAM_BYTES + 32,
    blocks = |this| this.state.rows);

impl Kernel for AdmmProject {
    /// A block takes a row. One histogram of its candidates finds the cut, and the row is then still in the cache.
    #[inline(always)]
    unsafe fn run(&self) {
        let row = u64::from(block_index());
        if self.pattern == Nm::TWO_OF_FOUR { self.two_of_four(row) } else { self.any_pattern(row) }
    }
}

impl AdmmProject {
    /// The value of `drop` that leaves the mask as it is.
    pub const KEEP_MASK: u32 = 0;

    /// A magnitude's exponent and the four bits after it.
    #[inline(always)]
    pub fn level(value: f32) -> u32 {
        value.abs().to_bits() >> 19
    }

    /// # Safety
    ///
    /// The whole block calls it, under the contract of [`Kernel::run`], for its own row of a 2:4 operation.
    #[inline(always)]
    unsafe fn two_of_four(&self, row: u64) {
        let (state, mask) = (self.state.known(DType::F32), self.mask.known(DType::U8));
        let safe_of = |v: [f32; CHUNK]| {
            let key = |i: usize| v[i].abs().to_bits();
            highest_two([key(0), key(1), key(2), key(3)]) | highest_two([key(4), key(5), key(6), key(7)]) << 4
        };
        let cut = self.find_cut(|| {
            for_own(state.chunks().1, |chunk| {
                let col = chunk * CHUNK as u64;
                let (v, count) = (state.load(row, col), state.count_from(col));
                let safe = safe_of(v);
                (0..CHUNK).filter(|&i| i < count && safe >> i & 1 == 0).for_each(|i| tally(v[i]));
            });
        });
        for_own(state.chunks().1, |chunk| {
            let (col, group) = (chunk * CHUNK as u64, 2 * chunk);
            let (v, w) = (state.load(row, col), self.dense.known(DType::F32).load(row, col));
            let both = group + 1 < mask.cols;
            let kept = if self.drop == Self::KEEP_MASK {
                mask.bits(row, group) & 15 | if both { mask.bits(row, group + 1) << 4 } else { 0 }
            } else {
                let kept = (0..CHUNK).fold(safe_of(v), |kept, i| kept | u32::from(Self::level(v[i]) > cut) << i);
                mask.set_bits(row, group, kept & 15);
                if both {
                    mask.set_bits(row, group + 1, kept >> 4);
                }
                kept
            };
            self.step.known(DType::Bf16).store(row, col, chunk_of(|i| project(v[i], w[i], kept >> i & 1).0));
            state.store(row, col, chunk_of(|i| project(v[i], w[i], kept >> i & 1).1));
        });
    }

    /// # Safety
    ///
    /// The whole block calls it, under the contract of [`Kernel::run`], for its own row.
    #[inline(always)]
    unsafe fn any_pattern(&self, row: u64) {
        let (state, m) = (self.state.known(DType::F32), self.pattern.m);
        let column = |group: u64, member: u32| group * u64::from(m) + u64::from(member);
        let cut = self.find_cut(|| {
            for_own(self.mask.cols, |group| {
                let value = |member| state.get(row, column(group, member));
                let safe = self.pattern.highest(|member| value(member).abs().to_bits());
                self.mask.set_bits(row, group, safe);
                (0..m).filter(|member| safe >> member & 1 == 0).for_each(|member| tally(value(member)));
            });
        });
        for_own(self.mask.cols, |group| {
            let mut kept = self.mask.bits(row, group);
            for member in 0..m {
                let col = column(group, member);
                let v = state.get(row, col);
                kept |= u32::from(Self::level(v) > cut) << member;
                let (step, v) = project(v, self.dense.known(DType::F32).get(row, col), kept >> member & 1);
                self.step.known(DType::Bf16).set(row, col, step);
                state.set(row, col, v);
            }
            self.mask.set_bits(row, group, kept);
        });
    }

    /// The level of the `drop`-th smallest of the candidates that the block's threads tally; none is above it with
    /// [`Self::KEEP_MASK`].
    ///
    /// # Safety
    ///
    /// The whole block calls it, under the contract of [`Kernel::run`].
    #[inline(always)]
    unsafe fn find_cut(&self, tally_candidates: impl FnOnce()) -> u32 {
        if self.drop == Self::KEEP_MASK {
            return LEVELS;
        }
        let first_level = thread_index() * LEVELS_OF_THREAD;
        let counter = |step: u32| counter_of(first_level) + 4 * step;
        let warp_totals = shared_base() + HISTOGRAM_BYTES;
        let answer = warp_totals + 4 * (THREADS / WARP);
        (0..LEVELS_OF_THREAD).for_each(|step| store_shared(counter(step), 0));
        sync_block();
        tally_candidates();
        sync_block();

        let own: u32 = (0..LEVELS_OF_THREAD).map(|step| load_shared(counter(step))).sum();
        let mut through_own = own;
        for distance in [1, 2, 4, 8, 16] {
            let lower = shuffle(through_own, lane().wrapping_sub(distance));
            through_own += if lane() >= distance { lower } else { 0 };
        }
        if lane() == WARP - 1 {
            store_shared(warp_totals + 4 * warp(), through_own);
        }
        sync_block();
        through_own += (0..warp()).map(|earlier| load_shared(warp_totals + 4 * earlier)).sum::<u32>();
        let mut below = through_own - own;
        if below < self.drop && self.drop <= through_own {
            let mut cut = first_level;
            for step in 0..LEVELS_OF_THREAD {
                below += load_shared(counter(step));
                cut += u32::from(below < self.drop);
            }
            store_shared(answer, cut);
        }
        sync_block();
        load_shared(answer)
    }
}

/// The new `step` and `v`.
#[inline(always)]
fn project(v: f32, w: f32, kept: u32) -> (f32, f32) {
    if kept == 1 { (v - w, w) } else { (-v - w, w + v) }
}

#[inline(always)]
fn counter_of(level: u32) -> u32 {
    shared_base() + 4 * (level + level / LEVELS_OF_THREAD)
}

/// # Safety
///
/// It is called from the closure of [`AdmmProject::find_cut`], which has cleared the block's histogram.
#[inline(always)]
unsafe fn tally(candidate: f32) {
    increment_shared(counter_of(AdmmProject::level(candidate)));
}

/// Visits this thread's share of `0..count`.
#[inline(always)]
fn for_own(count: u64, mut visit: impl FnMut(u64)) {
    let mut index = u64::from(thread_index());
    while index < count {
        visit(index);
        index += u64::from(THREADS);
    }
}
