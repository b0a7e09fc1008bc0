//! A linear layer of a few tokens in any format, which memory bounds, with the small operations around it.
//!
//! Each multiprocessor has one block, which keeps the tokens in shared memory and takes 16 features at a time. Its warps
//! split K. Each streams its weights through a ring of its own, so they rarely meet at a barrier. A block takes less
//! than half a multiprocessor. So on Hopper the next layer's block starts beside it, and fills its rings meanwhile.

use super::AnyLinear;
use crate::expander::{for_levels, paired_like};
use crate::gemv_fusion::Fusion;
use crate::intrinsics::*;
use crate::launch::PORTABLE_SHARED_BYTES;
use crate::levels::Levels;
use crate::weight_tile::{Tiling, WeightTile};
use crate::{CHUNK, DType, Entry, Kernel, SLOTS};

/// The kernel for fields of `BITS`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Gemv<const BITS: u32, const IS_SPARSE: bool> {
    op: AnyLinear,
    fusion: Fusion,
    blocks: u32,
    /// The tiles in a warp's ring.
    stages: u32,
}

const WARPS: u32 = 8;
const THREADS: u32 = WARPS * WARP;
const _: () = assert!(THREADS as usize == SLOTS, "a norm has a thread for each slot");
/// The N of one `mma`.
const MAX_TOKENS: u32 = 8;
/// Shared memory starts with the warps' sums, for so many tokens and tiles together. Then come the rings and the tokens.
const SUM_SLOTS: u32 = 8;
const RINGS_AT: u32 = 4 * SUM_SLOTS * WARPS * 16;
const _: () = assert!(SUM_SLOTS >= MAX_TOKENS && RINGS_AT >= 4 * THREADS, "there is room for a tile, and for a norm");
/// A lane's inputs for one tile, 16 bytes for each 32 steps of K.
type Inputs = [[u32; 4]; 8];

impl<const BITS: u32, const IS_SPARSE: bool> Tiling for Gemv<BITS, IS_SPARSE> {
    const BITS: u32 = BITS;
    const IS_SPARSE: bool = IS_SPARSE;
    const ROWS: u32 = 16;
    const MAX_DEPTH: u32 = 256;
}

macro_rules! entries {
    ($($name:ident: $bits:literal, $is_sparse:literal;)*) => {$(
        entry!($name: Gemv<$bits, $is_sparse>, threads = THREADS, resident = 2, shared = PORTABLE_SHARED_BYTES,
            blocks = |this| this.blocks.into());
    )*};
}

entries! {
    gemv_4: 4, false;
    gemv_8: 8, false;
    gemv_16: 16, false;
    gemv_sparse_4: 4, true;
    gemv_sparse_8: 8, true;
    gemv_sparse_16: 16, true;
}

impl<const BITS: u32, const IS_SPARSE: bool> Gemv<BITS, IS_SPARSE> {
    /// Whether each lane expands 32 whole bytes of a row, which takes the fewest instructions. That leaves it with other
    /// steps of K than `mma` expects, but a dot product may take its terms in any order.
    const TAKES_WHOLE_WORDS: bool = BITS < 16 && !IS_SPARSE;

    /// Plans a layer in the kernel's format, unless its tokens leave the rings too little shared memory.
    pub fn new(op: &AnyLinear, fusion: Fusion, multiprocessors: u32) -> Option<Self> {
        let (out, mut this) = (op.linear.out, Self { op: *op, fusion, blocks: 0, stages: 0 });
        let free = u64::from(PORTABLE_SHARED_BYTES - RINGS_AT).saturating_sub(out.rows * u64::from(this.pitch()));
        this.stages = (free as u32 / (WARPS * Self::BYTES)).min(MAX_PENDING + 1);
        let tiles = if out.rows > 0 { this.tiles() } else { 0 };
        this.blocks = tiles.div_ceil(tiles.div_ceil(multiprocessors).max(1));
        (out.rows <= MAX_TOKENS.into() && this.stages >= 2 && WeightTile::<Self>::holds_scales(op)).then_some(this)
    }

    #[inline(always)]
    fn tiles(&self) -> u32 {
        (self.op.linear.out.cols as u32).div_ceil(Self::ROWS)
    }

    #[inline(always)]
    fn steps(&self) -> u32 {
        (self.op.linear.input.cols as u32).div_ceil(Self::DEPTH)
    }

    /// The bytes from one token to the next in shared memory, which put two tokens in different banks.
    #[inline(always)]
    fn pitch(&self) -> u32 {
        2 * self.steps() * Self::DEPTH + 64
    }

    #[inline(always)]
    fn token_at(&self, token: u32) -> u32 {
        shared_base() + RINGS_AT + self.stages * WARPS * Self::BYTES + token * self.pitch()
    }

    /// The first of a tile's upper eight features. Its lower eight are their partners.
    #[inline(always)]
    fn first_feature(&self, tile: u32) -> u32 {
        let in_run = (self.fusion.gap / 8).max(1);
        8 * (tile + tile / in_run * in_run)
    }

    /// Puts a token's `index`-th eight inputs where the lanes find them as whole B fragments.
    ///
    /// # Safety
    ///
    /// The layer has that token, the inputs lie within its steps, and no other thread uses them before a barrier.
    #[inline(always)]
    unsafe fn place(&self, token: u32, index: u32, words: [u32; 4]) {
        if !Self::TAKES_WHOLE_WORDS {
            let first = self.token_at(token) + index / 4 * 64 + index % 4 * 4;
            return (0..4).for_each(|lane| store_shared(first + 16 * lane as u32, words[lane]));
        }
        let (each, within) = (Self::DEPTH / 32, index % (Self::DEPTH / 8));
        let place = index - within + within % each * 4 + within / each;
        store_shared_128(self.token_at(token) + 16 * place, paired_like(self.op.levels, words));
    }

    /// Brings the tokens into shared memory, through the norm if there is one, with zeros up to a whole step.
    ///
    /// # Safety
    ///
    /// The whole block calls it, under the contract of [`Kernel::run`].
    #[inline(always)]
    unsafe fn stage_tokens(&self) {
        const IN_FLIGHT: usize = 6;
        let (input, padded) = (self.op.linear.input.known(DType::Bf16), self.steps() * Self::DEPTH / CHUNK as u32);
        let col = |index: u32| u64::from(index) * CHUNK as u64;
        for token in 0..input.rows as u32 {
            let mut first = thread_index();
            if self.fusion.norm.out.is_present() {
                let mut run = self.fusion.norm.run_at(token.into());
                run.input = run.input.known(DType::F32);
                let statistics = run.statistics_by_block();
                while col(first) < input.cols {
                    let (_, x) = run.results(col(first), statistics);
                    let words = [0, 2, 4, 6].map(|pair| pack_bf16(x[pair], x[pair + 1]));
                    self.place(token, first, words);
                    if block_index() == 0 {
                        store_128(input.at(token.into(), col(first)), words);
                    }
                    first += THREADS;
                }
            }
            while first < padded {
                let (index, mut words) = (|turn: usize| first + turn as u32 * THREADS, [[0; 4]; IN_FLIGHT]);
                for turn in 0..IN_FLIGHT {
                    if col(index(turn)) < input.cols {
                        words[turn] = load_128(input.at(token.into(), col(index(turn))));
                    }
                }
                for turn in 0..IN_FLIGHT {
                    if index(turn) < padded {
                        self.place(token, index(turn), words[turn]);
                    }
                }
                first += IN_FLIGHT as u32 * THREADS;
            }
        }
        sync_block();
    }

    /// Multiplies a tile, into two sums that do not wait for each other.
    ///
    /// # Safety
    ///
    /// The whole warp calls it on a filled tile, with the layer's levels.
    #[inline(always)]
    unsafe fn multiply([even, odd]: &mut [[f32; 4]; 2], levels: Levels, tile: WeightTile<Self>, x: &Inputs) {
        let runs = Self::FIELDS as usize / 32;
        if Self::TAKES_WHOLE_WORDS {
            for half in 0..2 {
                let byte = lane() % 4 * 32 + 16 * half as u32;
                let (words, expanders) = (tile.fields(0, byte), tile.expanders(levels, 0, byte * 8 / BITS));
                for eight in 0..runs / 2 {
                    let (first, x) = (eight * BITS as usize / 4, x[half * runs / 2 + eight]);
                    let [upper, lower] =
                        [0, 1].map(|row| expanders[row].all_pairs([words[row][first], words[row][first | 1]]));
                    mma(even, [upper[0], lower[0], upper[1], lower[1]], [x[0], x[1]]);
                    mma(odd, [upper[2], lower[2], upper[3], lower[3]], [x[2], x[3]]);
                }
            }
            return;
        }
        let a = tile.eight_fragments(levels, 0, 0);
        for run in 0..runs.min(4) {
            if IS_SPARSE {
                let indices = tile.indices(0, run as u32);
                mma_sparse::<0>(even, a[2 * run], x[2 * run], indices);
                mma_sparse::<1>(odd, a[2 * run + 1], x[2 * run + 1], indices);
            } else {
                mma(even, a[2 * run], [x[run][0], x[run][1]]);
                mma(odd, a[2 * run + 1], [x[run][2], x[run][3]]);
            }
        }
    }

    /// Where a warp has the sums of a pair of features.
    #[inline(always)]
    fn sums_at(slot: u32, warp: u32, pair: u32) -> SharedFloats {
        SharedFloats(shared_base()).skip((slot * WARPS + warp) * 16 + 2 * pair)
    }

    /// Adds up the warps' sums in so many slots, in order, and stores them. The last slots are those of `tile`.
    ///
    /// # Safety
    ///
    /// The whole block calls it, under the contract of [`Kernel::run`], after each warp has filled those slots.
    #[inline(always)]
    unsafe fn store(&self, tile: u32, slots: u32) {
        let (tokens, slot, pair) = ((self.op.linear.out.rows as u32).max(1), thread_index() / 8, thread_index() % 8);
        sync_block();
        let mut sums = [0.0; 2];
        if slot < slots {
            let of_warps = (0..WARPS).map(|warp| Self::sums_at(slot, warp, pair).get2(0));
            sums = of_warps.fold(sums, |sums, [upper, lower]| [sums[0] + upper, sums[1] + lower]);
        }
        sync_block();
        if slot < slots {
            let feature = self.first_feature(tile - (slots - 1 - slot) / tokens * self.blocks) + pair;
            self.fusion.finish(
                &self.op.linear,
                (slot % tokens).into(),
                feature,
                sums.map(|sum| sum * self.op.factor()),
            );
        }
    }
}

impl<const BITS: u32, const IS_SPARSE: bool> Kernel for Gemv<BITS, IS_SPARSE>
where
    Self: Entry,
{
    const READS_WEIGHTS_EARLY: bool = true;

    #[inline(always)]
    unsafe fn run(&self) {
        let (warp, tiles, steps, tokens) = (uniform_warp(), self.tiles(), self.steps(), self.op.linear.out.rows as u32);
        let ring = shared_base() + RINGS_AT + warp * self.stages * Self::BYTES;
        let tile_at = |stage: u32, step: u32| WeightTile::<Self>::new(&self.op, ring + stage * Self::BYTES, step);
        let (mut next_tile, mut next_step) = (if warp < steps { block_index() } else { tiles }, warp);
        let mut next_feature = self.first_feature(next_tile);
        let mut fetch_into = |stage: u32| {
            if next_tile < tiles {
                let feature_of = |row: u32| next_feature + row % 8 + row / 8 * self.fusion.gap;
                tile_at(stage, next_step).fill::<WARP>(&self.op, lane(), feature_of);
                next_step += WARPS;
                if next_step >= steps {
                    (next_tile, next_step) = (next_tile + self.blocks, warp);
                    next_feature = self.first_feature(next_tile);
                }
            }
            cp_async_commit();
        };
        (0..self.stages).for_each(&mut fetch_into);
        self.fusion.norm.prefetch_by_block();
        wait_for_prior_grid();
        self.stage_tokens();

        // The lanes of tokens that are not there skip their loads. No sum of another token depends on them.
        let (own_inputs, mut x) = (self.token_at(lane() / 4) + lane() % 4 * 16, Inputs::default());
        let (mut tile, mut stage, mut slots) = (block_index(), 0, 0);
        while tile < tiles {
            let (mut sums, mut step) = ([[0.0; 4]; 2], warp);
            while step < steps {
                if lane() / 4 < tokens {
                    let first = own_inputs + 2 * step * Self::DEPTH;
                    (0..Self::DEPTH / 32).for_each(|run| x[run as usize] = load_shared_128(first + 64 * run));
                }
                cp_async_wait_for(self.stages - 1);
                sync_warp();
                let weights = tile_at(stage, step);
                for_levels::<BITS, _>(
                    self.op.levels,
                    #[inline(always)]
                    |levels| Self::multiply(&mut sums, levels, weights, &x),
                );
                sync_warp();
                fetch_into(stage);
                (stage, step) = (if stage + 1 == self.stages { 0 } else { stage + 1 }, step + WARPS);
            }
            for index in 0..4 {
                let (token, sum) = (lane() % 4 * 2 + index as u32 % 2, sums[0][index] + sums[1][index]);
                if token < tokens {
                    Self::sums_at(slots + token, warp, lane() / 4).set(index as u32 / 2, sum);
                }
            }
            slots += tokens;
            if slots + tokens > SUM_SLOTS || tile + self.blocks >= tiles {
                self.store(tile, core::mem::take(&mut slots));
            }
            tile += self.blocks;
        }
    }
}
