//! The KV cache: for each block, a fixed run of rows for each sequence, with one row for each position.

use crate::device::{Arena, View};
use crate::model::{KvAccess, Spec};
use crate::types::{DType, Matrix};

pub struct KvCache {
    blocks: Vec<Matrix>,
    /// The positions of one sequence.
    capacity: u64,
}

impl KvCache {
    pub fn new(arena: &mut Arena, spec: &Spec, sequences: u64, capacity: u64) -> Self {
        let rows = sequences * capacity;
        let blocks = spec.blocks.iter().map(|block| arena.matrix(DType::Bf16, rows, block.kv_cache_width()));
        Self { blocks: blocks.collect(), capacity }
    }

    /// For each block, the access of a pass over the first so many tokens of one sequence.
    pub fn prefill(&self, sequence: u64, tokens: u64) -> impl Iterator<Item = KvAccess> {
        let top = sequence * self.capacity;
        self.blocks.iter().map(move |cache| KvAccess::Prefill(cache.rows_in(top..top + tokens)))
    }

    /// For each block, the access of a pass over one token of each of the first sequences, at these positions.
    pub fn decode(&self, positions: Matrix) -> impl Iterator<Item = KvAccess> {
        let rows = positions.rows * self.capacity;
        self.blocks.iter().map(move |cache| KvAccess::Decode { cache: cache.top(rows), positions })
    }
}
