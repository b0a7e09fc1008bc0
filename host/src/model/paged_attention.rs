//! Attention over a paged KV cache, for a batch that mixes single tokens with chunks of prompts.

use std::ops::Range;

use tb_kernels::ops::{Attention, AttentionDecode, GatherRows, KvCacheStore};

use crate::device::{Engine, View};
use crate::types::{DType, Matrix, Result};

/// The tokens in a page of the KV cache.
pub const PAGE: usize = AttentionDecode::PAGE as usize;

/// Several tokens of one sequence, which start a page.
pub struct Chunk {
    /// Their rows in the batch.
    pub rows: Range<u64>,
    /// The rows of the page table that have the sequence's pages, up to the chunk's last.
    pub pages: Range<u64>,
    /// The position of the first.
    pub position: u64,
}

/// How a pass uses one block's KV cache. The batch is one token of each of some sequences, and then the chunks.
#[derive(Clone, Copy)]
pub struct KvAccess<'a> {
    /// All pages. A row is one token's keys and then its values, or its latent.
    pub cache: Matrix,
    /// A recurrent block's state, with a row for each sequence that may run.
    pub state: Matrix,
    /// For each sequence of the batch, its row of that, u32.
    pub state_slots: Matrix,
    /// Each token's position, u32.
    pub positions: Matrix,
    /// Each token's row in the cache, u32.
    pub slots: Matrix,
    /// For each token, where its sequence's pages start in the page table.
    pub first_pages: Matrix,
    /// The pages of one sequence after another, u32.
    pub page_table: Matrix,
    /// The rest of the batch.
    pub chunks: &'a [Chunk],
    /// Room for one sequence's pages, if a chunk may have earlier ones.
    pub gathered: Matrix,
}

/// The keys and the values in rows of a cache.
fn split(rows: Matrix) -> [Matrix; 2] {
    [rows.cols_in(0..rows.cols / 2), rows.cols_in(rows.cols / 2..rows.cols)]
}

impl KvAccess<'_> {
    /// Adds the batch's keys and values to the cache, and attends to it. `op.window` is the longest sequence, and `source`
    /// has the keys and then the values, unless another block has stored them.
    ///
    /// All are stored first, so a sequence may share pages that another fills in the same pass.
    pub(super) fn attend(self, engine: &Engine, op: Attention, source: Matrix, small_batch: bool) -> Result<()> {
        if source.is_present() {
            engine.run(KvCacheStore { source, slots: self.slots, cache: self.cache })?;
        }
        self.decode(engine, op, split(self.cache), self.singles(), small_batch)?;
        self.chunks.iter().try_for_each(|chunk| self.attend_chunk(engine, op, chunk))
    }

    /// The same for a cache of latents, which are `op`'s keys and its values. Each token of a chunk reads the pages in place too.
    pub(super) fn attend_to_latents(self, engine: &Engine, op: Attention, small_batch: bool) -> Result<()> {
        engine.run(KvCacheStore { source: op.keys, slots: self.slots, cache: self.cache })?;
        self.decode(engine, op, [self.cache; 2], self.slots.rows, small_batch)
    }

    /// The tokens that are in no chunk.
    fn singles(self) -> u64 {
        self.chunks.first().map_or(self.slots.rows, |chunk| chunk.rows.start)
    }

    /// The batch in parts whose sequences are equally long: their rows, and their places among the sequences.
    pub(super) fn equal_parts(self) -> impl Iterator<Item = (Range<u64>, Range<u64>)> {
        let chunks =
            (self.singles()..).zip(self.chunks).map(|(number, chunk)| (chunk.rows.clone(), number..number + 1));
        (self.singles() > 0).then(|| (0..self.singles(), 0..self.singles())).into_iter().chain(chunks)
    }

    /// Attends from so many of the first tokens, each on its own.
    fn decode(
        self,
        engine: &Engine,
        op: Attention,
        [keys, values]: [Matrix; 2],
        tokens: u64,
        small_batch: bool,
    ) -> Result<()> {
        if tokens == 0 {
            return Ok(());
        }
        let (Attention { window: capacity, head_dim, scale, sliding_window, cap, .. }, page_table) =
            (op, self.page_table);
        let [queries, out, positions, first_pages] =
            [op.queries, op.out, self.positions, self.first_pages].map(|all| all.top(tokens));
        engine.run(AttentionDecode {
            queries,
            keys,
            values,
            positions,
            first_pages,
            page_table,
            out,
            capacity,
            head_dim,
            scale,
            sliding_window,
            cap,
            small_batch,
        })
    }

    /// The kernels for many queries load their keys by rows, so earlier pages are gathered for them. That copy reads
    /// each key once, where those kernels read it for every tile of queries.
    fn attend_chunk(self, engine: &Engine, op: Attention, chunk: &Chunk) -> Result<()> {
        let [queries, mut keys, mut values, out] =
            [op.queries, op.keys, op.values, op.out].map(|all| all.rows_in(chunk.rows.clone()));
        if chunk.position > 0 {
            let (picks, width) = (self.page_table.rows_in(chunk.pages.clone()), self.cache.cols);
            let by_page = |rows: Matrix, pages| rows.reused(DType::Bf16, pages, PAGE as u64 * width);
            let [table, out] = [by_page(self.cache, self.cache.rows / PAGE as u64), by_page(self.gathered, picks.rows)];
            engine.run(GatherRows { table, picks, weights: Matrix::ABSENT, out, scale: 1.0, accumulate: false })?;
            [keys, values] = split(self.gathered.reused(DType::Bf16, chunk.position + queries.rows, width));
        }
        let (window, past) = (queries.rows as u32, chunk.position as u32);
        engine.run(Attention { queries, keys, values, out, window, past, ..op })
    }
}
