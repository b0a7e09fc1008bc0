use core::f32::consts::LOG2_E;
use core::ops::Range;

use super::Attention;
use crate::flash::*;
use crate::intrinsics::*;
use crate::matrix::{DType, Matrix};
use crate::scheduler::{CausalTile, CausalTiles, TileOrder};
use crate::tile_gemm::{TensorCores, TileGemm, WHOLE};
use crate::{Entry, Kernel, panel};

/// The gradients of [`Attention`], whose arguments and outputs it takes.
///
/// With `p = 2^(score log2 e - lse)`, `delta = d_out · out` and `ds = p (d_out · value - delta) scale`, a query
/// gets `Σ ds key`, a key `Σ ds query` and a value `Σ p d_out`. With a soft cap, `ds` also has the factor
/// `1 - (score / cap)²`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each is the forward pass's, or has the shape and type of what it is the gradient of")]
pub struct AttentionBackward {
    pub queries: Matrix,
    pub keys: Matrix,
    pub values: Matrix,
    pub out: Matrix,
    pub lse: Matrix,
    pub d_out: Matrix,
    pub d_queries: Matrix,
    pub d_keys: Matrix,
    pub d_values: Matrix,
    /// Output: the shape of `lse`, f32.
    pub deltas: Matrix,
    pub window: u32,
    pub head_dim: u32,
    pub scale: f32,
    pub sliding_window: u32,
    pub cap: f32,
}

impl AttentionBackward {
    /// The forward operation that this is the backward pass of.
    #[inline(always)]
    pub fn forward(&self) -> Attention {
        let Self { queries, keys, values, out, lse, window, head_dim, scale, sliding_window, cap, .. } = *self;
        Attention { queries, keys, values, out, lse, window, past: 0, head_dim, scale, sliding_window, cap }
    }

    /// The gradients of the four matrices that [`Attention::head`] gives.
    #[inline(always)]
    pub fn gradients_of_head(&self, index: u64) -> [Matrix; 4] {
        Attention {
            queries: self.d_queries,
            keys: self.d_keys,
            values: self.d_values,
            out: self.d_out,
            ..self.forward()
        }
        .head(index)
    }

    /// The GQA ratio: query heads for each KV head.
    #[inline(always)]
    pub fn gqa_ratio(&self) -> u32 {
        ((self.queries.cols / self.keys.cols.max(1)) as u32).max(1)
    }
}

/// One half of a plain [`AttentionBackward`]: first the queries' gradients and the deltas, then `OWNS_KEYS` the others.
///
/// Both halves compute the scores again. That costs two GEMMs in seven, and spares the atomics that would make the
/// sums' order vary. A block owns 64 queries or keys, and the other side passes by through two stages.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct FlashBackward<const PANELS: usize, const OWNS_KEYS: bool>(pub AttentionBackward);

const THREADS: u32 = 4 * WARP;
const SIDE: u32 = panel::SIDE;
const _: () = assert!(THREADS / WARP * 16 == SIDE, "the warps' strips cover a tile");
const _: () = assert!(THREADS == 2 * SIDE, "each thread fetches one LSE or one delta of a stage");

macro_rules! entries {
    ($($name:ident: $panels:literal, $for_keys:literal, $resident:literal;)*) => {$(
        entry!($name: FlashBackward<$panels, $for_keys>, threads = THREADS, resident = $resident,
            shared = 6 * $panels * panel::BYTES + 2 * THREADS * 4,
            blocks = |this| u64::from(this.owners()) * u64::from(this.0.window.div_ceil(SIDE)));
    )*};
}

entries! {
    attention_backward_queries_64: 1, false, 3;
    attention_backward_keys_64: 1, true, 2;
    attention_backward_queries_128: 2, false, 2;
    attention_backward_keys_128: 2, true, 2;
}

impl<const PANELS: usize, const OWNS_KEYS: bool> Kernel for FlashBackward<PANELS, OWNS_KEYS>
where
    Self: Entry,
{
    #[inline(always)]
    unsafe fn run(&self) {
        let (block, heads, tiles) = (block_index(), self.owners(), self.0.window.div_ceil(SIDE));
        let CausalTile { head: owner, rank } = CausalTiles { heads, tiles }.tile(block);
        if OWNS_KEYS { self.for_keys(owner * self.0.gqa_ratio(), rank) } else { self.for_queries(owner, rank) }
    }
}

impl<const PANELS: usize, const OWNS_KEYS: bool> FlashBackward<PANELS, OWNS_KEYS> {
    /// Heads whose gradients this half computes.
    #[inline(always)]
    fn owners(&self) -> u32 {
        self.0.forward().heads_in_all_windows() as u32 / if OWNS_KEYS { self.0.gqa_ratio() } else { 1 }
    }

    /// This warp's head and first token, found again after the loop, which has no registers to keep them in.
    #[inline(always)]
    fn find_own_strip(&self) -> (u32, u32) {
        let tiles = self.0.window.div_ceil(SIDE);
        let (block, heads) = (fresh_block_index(), self.owners());
        let CausalTile { head: owner, rank } = CausalTiles { heads, tiles }.tile(block);
        (owner, if OWNS_KEYS { rank } else { tiles - 1 - rank } * SIDE + fresh_thread_index() / WARP * 16)
    }

    /// # Safety
    ///
    /// The whole block calls it, under the contract of [`Kernel::run`], for its own tile.
    #[inline(always)]
    unsafe fn for_queries(&self, head: u32, rank: u32) {
        let [queries, keys, values, out] = self.0.forward().head(head.into());
        let [.., d_out] = self.0.gradients_of_head(head.into());
        let (tile, own_row) = (self.0.window.div_ceil(SIDE) - 1 - rank, uniform_warp() * 16);
        let first = tile * SIDE + own_row;
        // The outputs borrow the second stage until the deltas are known.
        for (index, source, token) in
            [(0, queries, tile), (1, d_out, tile), (4, out, tile), (2, keys, 0), (3, values, 0)]
        {
            fill_buffer::<PANELS>(THREADS, index, &source, token * SIDE);
        }
        cp_async_commit();
        let lse = [0, 8].map(|row| statistic(&self.0.lse, head, first + lane() / 4 + row));
        TensorCores::wait_for_loads();
        let deltas = row_dots::<PANELS>([1, 4].map(buffer::<PANELS>), own_row);
        store_by_row(&self.0.deltas, head, first, deltas);

        let mut sums = [[[[0.0; 4]; 8]; PANELS]];
        for step in 0..tile + 1 {
            TensorCores::wait_for_loads();
            let (stage, next) = (2 + step % 2 * 2, 4 - step % 2 * 2);
            let fetch = || {
                if step < tile {
                    fill_buffer::<PANELS>(THREADS, next, &keys, (step + 1) * SIDE);
                    fill_buffer::<PANELS>(THREADS, next + 1, &values, (step + 1) * SIDE);
                }
                cp_async_commit();
            };
            let [mut weights, mut d_scores] =
                TensorCores::overlap(|| [Self::start_gemm(0, stage, WHOLE), Self::start_gemm(1, stage, WHOLE)], fetch);
            self.finish_weights(&mut weights, WHOLE, step == tile, |_| lse);
            TensorCores::wait::<0>(&mut d_scores);
            Self::finish_d_scores(&mut d_scores, WHOLE, &weights, |_| deltas);
            TensorCores::add_pv(&mut sums, &d_scores, buffer::<PANELS>(stage), WHOLE);
            TensorCores::wait::<0>(&mut sums[0]);
        }
        let (head, first) = self.find_own_strip();
        store_strip(&self.0.gradients_of_head(head.into())[0], first, &sums[0], [self.0.scale; 2]);
    }

    /// # Safety
    ///
    /// The whole block calls it, under the contract of [`Kernel::run`], for its own tile.
    #[inline(always)]
    unsafe fn for_keys(&self, first_head: u32, tile: u32) {
        let [queries, keys, values, _] = self.0.forward().head(first_head.into());
        let [.., d_out] = self.0.gradients_of_head(first_head.into());
        let tiles = self.0.window.div_ceil(SIDE);
        fill_buffer::<PANELS>(THREADS, 0, &keys, tile * SIDE);
        fill_buffer::<PANELS>(THREADS, 1, &values, tile * SIDE);
        // For each stage, its queries' LSE and then their deltas.
        let statistics = |step: u32| SharedFloats(buffer::<PANELS>(6).0).skip(step % 2 * THREADS);

        let [mut key_sums, mut value_sums] = [[[[[0.0; 4]; 8]; PANELS]]; 2];
        let steps = (tiles - tile) * self.0.gqa_ratio();
        let (mut member, mut next_tile, mut on_diagonal) = (0, tile, false);
        for ahead in 0..steps + 1 {
            TensorCores::wait_for_loads();
            let mut fetched = 0.0;
            if ahead < steps {
                let of_member =
                    |head: Matrix| Matrix { address: head.at(0, (member * self.0.head_dim).into()), ..head };
                fill_buffer::<PANELS>(THREADS, 2 + ahead % 2 * 2, &of_member(queries), next_tile * SIDE);
                fill_buffer::<PANELS>(THREADS, 3 + ahead % 2 * 2, &of_member(d_out), next_tile * SIDE);
                let source = if thread_index() < SIDE { self.0.lse } else { self.0.deltas };
                fetched = statistic(&source, first_head + member, next_tile * SIDE + thread_index() % SIDE);
            }
            cp_async_commit();
            if ahead > 0 {
                let (stage, own) = (4 - ahead % 2 * 2, statistics(ahead - 1).skip(lane() % 4 * 2));
                // Beside `mma`'s operands, wide heads leave registers for only a quarter of a tile at a time.
                let parts = if TensorCores::IS_ASYNC { 1 } else { PANELS * PANELS };
                for quarters in (0..parts).map(|part| 4 * part / parts..4 * (part + 1) / parts) {
                    let mut weights = Self::start_gemm(0, stage, quarters.clone());
                    let mut d_scores = if TensorCores::IS_ASYNC { Self::start_gemm(1, stage, WHOLE) } else { weights };
                    self.finish_weights(&mut weights, quarters.clone(), on_diagonal, |j| own.get2(8 * j as u32));
                    TensorCores::add_pv(&mut value_sums, &weights, buffer::<PANELS>(stage + 1), quarters.clone());
                    if !TensorCores::IS_ASYNC {
                        d_scores = Self::start_gemm(1, stage, quarters.clone());
                    }
                    TensorCores::wait::<1>(&mut d_scores);
                    Self::finish_d_scores(&mut d_scores, quarters.clone(), &weights, |j| own.get2(SIDE + 8 * j as u32));
                    TensorCores::add_pv(&mut key_sums, &d_scores, buffer::<PANELS>(stage), quarters);
                }
                TensorCores::wait::<0>(&mut value_sums[0]);
                TensorCores::wait::<0>(&mut key_sums[0]);
            }
            statistics(ahead).set(thread_index(), fetched);
            on_diagonal = next_tile == tile;
            (member, next_tile) = if next_tile + 1 == tiles { (member + 1, tile) } else { (member, next_tile + 1) };
        }
        let (owner, first) = self.find_own_strip();
        let [_, d_keys, d_values, _] = self.0.gradients_of_head((owner * self.0.gqa_ratio()).into());
        store_strip(&d_keys, first, &key_sums[0], [self.0.scale; 2]);
        store_strip(&d_values, first, &value_sums[0], [1.0; 2]);
    }

    /// Starts a GEMM between the block's own tokens and a stage's: 0 gives the scores, and 1 gives `d_out · value`.
    ///
    /// # Safety
    ///
    /// The whole block calls it, with both buffers filled, and waits for the GEMM before it uses the result.
    #[inline(always)]
    unsafe fn start_gemm(which: u32, stage: u32, quarters: Range<usize>) -> [Tile; 1] {
        TensorCores::qk::<PANELS, 1>(buffer::<PANELS>(which), buffer::<PANELS>(stage + which), quarters)
    }

    /// Turns scores into `p`, while the GEMM of `d_out · value` is still in flight.
    ///
    /// # Safety
    ///
    /// The whole block calls it, and has started at most one GEMM since that of the scores.
    #[inline(always)]
    unsafe fn finish_weights(
        &self,
        tiles: &mut [Tile; 1],
        quarters: Range<usize>,
        on_diagonal: bool,
        lse: impl Fn(usize) -> [f32; 2],
    ) {
        TensorCores::wait::<1>(tiles);
        let ([tile], own_row) = (tiles, warp() as i32 * 16);
        if on_diagonal {
            mask_scores(tile, |ahead| if OWNS_KEYS { ahead < own_row } else { ahead > own_row });
        }
        for j in 2 * quarters.start..2 * quarters.end {
            let lse = lse(j);
            for index in 0..4 {
                tile[j][index] = fast_exp2(fma(tile[j][index], self.0.scale * LOG2_E, -lse[Self::query_of(index)]));
            }
        }
    }

    /// Turns `d_out · value` into `ds`, but for its factor `scale`.
    #[inline(always)]
    fn finish_d_scores(
        [tile]: &mut [Tile; 1],
        quarters: Range<usize>,
        [weights]: &[Tile; 1],
        deltas: impl Fn(usize) -> [f32; 2],
    ) {
        for j in 2 * quarters.start..2 * quarters.end {
            let deltas = deltas(j);
            for index in 0..4 {
                tile[j][index] = weights[j][index] * (tile[j][index] - deltas[Self::query_of(index)]);
            }
        }
    }

    /// Which of its two queries a lane's element belongs to: they are the columns of the keys' tiles.
    #[inline(always)]
    fn query_of(index: usize) -> usize {
        if OWNS_KEYS { index % 2 } else { index / 2 }
    }
}

/// A query's LSE or delta, or 0 past the window. The padding's queries and gradients are 0 too, so they add nothing.
///
/// # Safety
///
/// `source` is a live f32 matrix with a row for this head.
#[inline(always)]
pub(super) unsafe fn statistic(source: &Matrix, head: u32, query: u32) -> f32 {
    if u64::from(query) < source.cols { source.known(DType::F32).get(head.into(), query.into()) } else { 0.0 }
}
