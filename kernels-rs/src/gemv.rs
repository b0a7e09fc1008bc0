//! A linear layer of a few tokens in any format, with the small operations around it, whatever loads its weights.
//!
//! Each multiprocessor has one block, which keeps the tokens in shared memory and takes 16 features at a time. Its warps
//! split each tile of weights along K. Shared memory starts with their sums, then has a ring of tiles, then the tokens.

use core::marker::PhantomData;

use crate::gemv_fusion::Fusion;
use crate::gemv_inputs::Inputs;
use crate::gemv_words::{self, START_SPAN};
use crate::intrinsics::*;
use crate::ops::AnyLinear;
use crate::weight_tile::{Tiling, Variant, WeightTile};
use crate::{CHUNK, DType, SLOTS};

/// The warps that multiply, which are the block's first.
pub const WARPS: u32 = 8;
pub const THREADS: u32 = WARPS * WARP;
const _: () = assert!(THREADS as usize == SLOTS, "a norm has a thread for each slot");
/// The N of one `mma`.
const MAX_TOKENS: u32 = 8;
/// The warps' sums are kept for so many tokens and tiles together.
const SUM_SLOTS: u32 = 8;
/// The offset of the ring.
pub const RING_AT: u32 = 4 * SUM_SLOTS * WARPS * 16;
const _: () = assert!(SUM_SLOTS >= MAX_TOKENS && RING_AT >= 4 * THREADS, "there is room for a tile, and for a norm");
/// A lane's sums, in parts that do not wait for each other.
type Sums = [[f32; 4]; 4];

/// The tiles for fields of `BITS`.
#[derive(Clone, Copy, Debug)]
pub struct Tiles<const BITS: u32, const IS_SPARSE: bool>;

impl<const BITS: u32, const IS_SPARSE: bool> Tiling for Tiles<BITS, IS_SPARSE> {
    const BITS: u32 = BITS;
    const IS_SPARSE: bool = IS_SPARSE;
    const ROWS: u32 = 16;
    const MAX_DEPTH: u32 = 256 * WARPS;
    const BOXES: u32 = WARPS;
}

/// What brings a block's tiles into shared memory, each along K. They are every [`GemvPlan::blocks`]-th, from
/// the block's own number on.
pub trait Feed {
    /// Waits for the next tile, and gives its address.
    ///
    /// # Safety
    ///
    /// All [`THREADS`] call it, once for each tile.
    unsafe fn wait(&mut self) -> u32;

    /// Gives that tile back.
    ///
    /// # Safety
    ///
    /// All [`THREADS`] call it, after their last read of the tile.
    #[inline(always)]
    unsafe fn release(&mut self) {}
}

/// A layer and its grid.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct GemvPlan<T> {
    pub op: AnyLinear,
    fusion: Fusion,
    pub blocks: u32,
    /// The offset of the tokens in shared memory.
    pub tokens_at: u32,
    tiling: PhantomData<T>,
}

impl<T: Tiling> GemvPlan<T> {
    /// Whether [`gemv_words`] multiplies. Otherwise the weights become the usual fragments.
    const TAKES_WHOLE_WORDS: bool = T::BITS < 16 && !T::IS_SPARSE;
    /// A warp's steps of K in a tile.
    const WARP_DEPTH: u32 = T::DEPTH / WARPS;

    /// Plans a layer in the tiles' format, with its tokens just before the `end` of shared memory. It gives the bytes that
    /// are left for the ring too, or `None` if the layer has too many tokens or scales.
    pub fn new(op: &AnyLinear, fusion: Fusion, multiprocessors: u32, end: u32) -> Option<(Self, u32)> {
        let out = op.linear.out;
        // Even idle blocks keep their places. Otherwise the next kernel would put two blocks on some multiprocessors.
        let blocks = if out.rows * out.cols > 0 { multiprocessors } else { 0 };
        let plan = Self { op: *op, fusion, blocks, tokens_at: 0, tiling: PhantomData };
        let left = u64::from(end - RING_AT).checked_sub(out.rows * u64::from(plan.pitch()))? as u32;
        let most = if Self::TAKES_WHOLE_WORDS { gemv_words::MAX_TOKENS } else { MAX_TOKENS };
        let fits = out.rows <= most.into() && WeightTile::<T>::holds_scales(op);
        fits.then_some((Self { tokens_at: RING_AT + left, ..plan }, left))
    }

    /// The tiles along the features.
    #[inline(always)]
    pub fn tiles(&self) -> u32 {
        (self.op.linear.out.cols as u32).div_ceil(T::ROWS)
    }

    /// The tiles along K.
    #[inline(always)]
    pub fn steps(&self) -> u32 {
        (self.op.linear.input.cols as u32).div_ceil(T::DEPTH)
    }

    /// The first of a tile's upper eight features and of its lower eight, which are their partners.
    #[inline(always)]
    pub fn first_features(&self, tile: u32) -> [u32; 2] {
        let in_run = (self.fusion.gap / 8).max(1);
        let upper = 8 * (tile + tile / in_run * in_run);
        [upper, upper + self.fusion.gap]
    }

    /// The inputs of a token in shared memory, with zeros up to a whole number for each warp that stages them.
    #[inline(always)]
    fn padded_depth(&self) -> u32 {
        (self.op.linear.input.cols as u32).next_multiple_of(WARP * CHUNK as u32)
    }

    /// The bytes from one token to the next, which put two tokens in different banks. Any starts follow its inputs.
    #[inline(always)]
    fn pitch(&self) -> u32 {
        let starts = if Self::TAKES_WHOLE_WORDS { 4 * self.padded_depth() / START_SPAN } else { 0 };
        2 * self.padded_depth() + (starts | 64)
    }

    #[inline(always)]
    fn token_at(&self, token: u32) -> u32 {
        shared_base() + self.tokens_at + token * self.pitch()
    }

    /// Puts a token's `index`-th eight inputs where the lanes find them as whole B fragments.
    ///
    /// # Safety
    ///
    /// The whole warp calls it, with consecutive inputs of a token of the layer. No other thread uses them before a barrier.
    #[inline(always)]
    unsafe fn place(&self, token: u32, index: u32, words: [u32; 4]) {
        if !Self::TAKES_WHOLE_WORDS {
            let first = self.token_at(token) + index / 4 * 64 + index % 4 * 4;
            return (0..4).for_each(|lane| store_shared(first + 16 * lane as u32, words[lane]));
        }
        let (each, within) = (Self::WARP_DEPTH / 32, index % (Self::WARP_DEPTH / 8));
        let place = index - within + within % each * 4 + within / each;
        store_shared_128(self.token_at(token) + 16 * place, gemv_words::lifted(self.op.levels, words));
        let start = gemv_words::start::<T>(self.op.levels, WeightTile::<T>::span(&self.op), words);
        if index.is_multiple_of(2) {
            store_shared(self.starts_at(token, index * CHUNK as u32), start.to_bits());
        }
    }

    #[inline(always)]
    fn starts_at(&self, token: u32, input: u32) -> u32 {
        self.token_at(token) + 2 * self.padded_depth() + 4 * (input / START_SPAN)
    }

    /// Whether a warp's inputs from the `first` eight on have places. Asking for a whole warp keeps its loops uniform.
    #[inline(always)]
    fn is_placed(&self, first: u32) -> bool {
        first < self.padded_depth() / CHUNK as u32
    }

    /// Brings a token into shared memory.
    ///
    /// # Safety
    ///
    /// All [`THREADS`] call it with a token of the layer, under the contract of [`Self::run`].
    #[inline(always)]
    unsafe fn stage(&self, token: u32) {
        const IN_FLIGHT: usize = 6;
        let (input, mut first) = (self.op.linear.input.known(DType::Bf16), uniform_warp() * WARP);
        while self.is_placed(first) {
            let (index, mut words) = (|turn: usize| first + turn as u32 * THREADS, [[0; 4]; IN_FLIGHT]);
            let lane = fresh_thread_index() % WARP;
            for turn in 0..IN_FLIGHT {
                let col = u64::from(index(turn) + lane) * CHUNK as u64;
                if col < input.cols {
                    words[turn] = load_128(input.at(token.into(), col));
                }
            }
            for turn in 0..IN_FLIGHT {
                if self.is_placed(index(turn)) {
                    self.place(token, index(turn) + lane, words[turn]);
                }
            }
            first += IN_FLIGHT as u32 * THREADS;
        }
    }

    /// The same through the norm, whose result the first block also stores.
    ///
    /// # Safety
    ///
    /// The contract of [`Self::stage`] holds, and there is a norm.
    #[inline(always)]
    unsafe fn stage_normed(&self, token: u32) {
        let (run, mut index) = (self.fusion.norm.whole_row(token.into()), fresh_thread_index());
        let col = |index: u32| u64::from(index) * CHUNK as u64;
        // Two chunks are always on their way, the first while the statistics are found.
        let fetch = |index: u32| run.aligned_operands(col(index).min(run.input.cols - CHUNK as u64));
        let mut fetched = [fetch(index), fetch(index + THREADS)];
        let statistics = run.statistics_by_block();
        let mut first = uniform_warp() * WARP;
        while self.is_placed(first) {
            let (operands, mut words) = (fetched[0], [0; 4]);
            fetched[0] = fetched[1];
            if col(index + 2 * THREADS) < run.input.cols {
                fetched[1] = fetch(index + 2 * THREADS);
            }
            if col(index) < run.input.cols {
                let (_, x) = run.results(col(index), operands, statistics);
                words = [0, 2, 4, 6].map(|pair| pack_bf16(x[pair], x[pair + 1]));
                if block_index() == 0 {
                    store_128(run.out.known(DType::Bf16).at(0, col(index)), words);
                }
            }
            self.place(token, index, words);
            (first, index) = (first + THREADS, index + THREADS);
        }
    }

    /// Multiplies a warp's part of a tile, as the usual fragments.
    ///
    /// # Safety
    ///
    /// The whole warp calls it on a filled tile, with its number and the layer's variant.
    #[inline(always)]
    unsafe fn multiply(sums: &mut Sums, variant: Variant, tile: WeightTile<T>, warp: u32, inputs: &mut Inputs) {
        let runs = (T::FIELDS / WARPS / 32) as usize;
        for first in (0..runs / 2).map(|pair| 2 * pair) {
            let a = tile.fragments(variant, 0, warp * runs as u32 + first as u32, 2);
            for (even, run) in (0..2).map(|index| (2 * index, first + index)) {
                if T::IS_SPARSE {
                    let indices = tile.indices(variant, 0, warp * runs as u32 + run as u32);
                    mma_sparse::<0>(&mut sums[even], a[even], inputs.run(2 * run), indices);
                    mma_sparse::<1>(&mut sums[even + 1], a[even + 1], inputs.run(2 * run + 1), indices);
                } else {
                    let x = inputs.run(run);
                    mma(&mut sums[even], a[even], [x[0], x[1]]);
                    mma(&mut sums[even + 1], a[even + 1], [x[2], x[3]]);
                }
            }
        }
    }

    /// Where a warp has the sums of a pair of features.
    #[inline(always)]
    fn sums_at(slot: u32, warp: u32, pair: u32) -> SharedFloats {
        SharedFloats(shared_base()).skip((slot * WARPS + warp) * 16 + 2 * pair)
    }

    /// Puts a warp's sums of a tile into the slots from `first` on.
    ///
    /// # Safety
    ///
    /// The whole warp calls it with its number and its lanes', and there is a free slot for each token.
    #[inline(always)]
    unsafe fn keep(&self, sums: Sums, first: u32, [warp, lane]: [u32; 2]) {
        let put = |token: u32, half: usize, sum: f32| {
            if token < self.op.linear.out.rows as u32 {
                Self::sums_at(first + token, warp, lane / 4).set(half as u32, sum);
            }
        };
        if Self::TAKES_WHOLE_WORDS {
            // Two neighbours trade, so that each has the whole sum of one row.
            let [upper, lower] = [sums[0][0] + sums[0][1], sums[0][2] + sums[0][3]];
            let is_lower = lane % 2 == 1;
            let sum = select(is_lower, lower, upper) + shuffle_xor(select(is_lower, upper, lower), 1);
            return put(lane % 4 / 2, is_lower.into(), sum);
        }
        for index in 0..4 {
            let sum = (sums[0][index] + sums[1][index]) + (sums[2][index] + sums[3][index]);
            put(lane % 4 * 2 + index as u32 % 2, index / 2, sum);
        }
    }

    /// Adds up the warps' sums in so many slots, in order, and stores them. The last slots are those of `tile`.
    ///
    /// # Safety
    ///
    /// All [`THREADS`] call it, under the contract of [`Self::run`], after each warp has filled those slots.
    #[inline(always)]
    unsafe fn store(&self, tile: u32, slots: u32) {
        let (tokens, slot, pair) =
            ((self.op.linear.out.rows as u32).max(1), fresh_thread_index() / 8, fresh_thread_index() % 8);
        sync_first::<THREADS>();
        let of_warps = (0..WARPS).map(|warp| Self::sums_at(slot.min(slots - 1), warp, pair).get2(0));
        let sums = of_warps.fold([0.0; 2], |sums, [upper, lower]| [sums[0] + upper, sums[1] + lower]);
        sync_first::<THREADS>();
        if slot < slots {
            let feature = self.first_features(tile - (slots - 1 - slot) / tokens * self.blocks)[0] + pair;
            self.fusion.finish(
                &self.op.linear,
                (slot % tokens).into(),
                feature,
                sums.map(|sum| sum * self.op.factor()),
            );
        }
        // Unless the lanes meet here, the assembler takes the whole main loop for divergent.
        sync_warp();
    }

    /// Computes the block's features.
    ///
    /// # Safety
    ///
    /// The block's first [`THREADS`] call it, with the shared memory of the plan. The layer and what is fused into it
    /// meet their contracts once the kernel before this one has ended.
    #[inline(always)]
    pub unsafe fn run(&self, mut feed: impl Feed) {
        self.fusion.norm.prefetch_by_block();
        wait_for_prior_grid();
        if block_index() >= self.tiles() {
            return;
        }
        let tokens = self.op.linear.out.rows as u32;
        let position = self.fusion.position((thread_index() / 8 % tokens.max(1)).into());
        for token in 0..tokens {
            if self.fusion.norm.out.is_present() { self.stage_normed(token) } else { self.stage(token) }
        }
        self.fusion.prefetch_angles(position);
        sync_first::<THREADS>();
        let (warp, mut tile) = (uniform_warp(), block_index());
        while tile < self.tiles() {
            let mut slots = 0;
            WeightTile::<T>::specialized(
                &self.op,
                #[inline(always)]
                |variant| {
                    while tile < self.tiles() && slots + tokens <= SUM_SLOTS {
                        self.add_tile(&mut feed, variant, warp, slots);
                        (tile, slots) = (tile + self.blocks, slots + tokens);
                    }
                },
            );
            self.store(tile - self.blocks, slots);
        }
    }

    /// Multiplies the next tile of features along all of K, and keeps its sums in the slots from `first_slot` on.
    ///
    /// # Safety
    ///
    /// All [`THREADS`] call it with the layer's variant and their warp, once the tokens are staged. There is a free slot
    /// for each.
    #[inline(always)]
    unsafe fn add_tile(&self, feed: &mut impl Feed, variant: Variant, warp: u32, first_slot: u32) {
        let (lane, tokens) = (variant.lane, self.op.linear.out.rows as u32);
        let (gives, token) = if Self::TAKES_WHOLE_WORDS { gemv_words::own_column(lane) } else { (true, lane / 4) };
        let (mut first, mut sums) = (warp * Self::WARP_DEPTH, Sums::default());
        let address = self.token_at(token) + lane % 4 * 16 + 2 * first;
        let mut inputs = Inputs { address, are_there: gives && token < tokens, ..Inputs::default() };
        let mut starts = self.starts_at((lane % 4 / 2).min(tokens - 1), first);
        for step in 0..self.steps() {
            let weights = WeightTile::new(&self.op, feed.wait(), step);
            if first < self.op.linear.input.cols as u32 {
                match Self::TAKES_WHOLE_WORDS {
                    true => gemv_words::multiply(&mut sums, variant, weights, warp, &mut inputs, starts),
                    false => Self::multiply(&mut sums, variant, weights, warp, &mut inputs),
                }
            }
            feed.release();
            (first, starts) = (first + T::DEPTH, starts + 4 * T::DEPTH / START_SPAN);
            inputs.address += 2 * T::DEPTH;
        }
        self.keep(sums, first_slot, [warp, lane]);
    }
}
