use crate::PerItem;
use crate::matrix::{CHUNK, DType, Matrix};

/// Puts each sequence's new keys and values in its part of a KV cache. A position beyond that part stores nothing.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct KvCacheStore {
    /// A row for each sequence, bf16.
    pub source: Matrix,
    /// sequences x 1, u32.
    pub positions: Matrix,
    /// Updated: `capacity` rows for each sequence, bf16.
    pub cache: Matrix,
    /// Rows of the KV cache for each sequence.
    pub capacity: u32,
}

per_item_entry!(kv_cache_store: KvCacheStore);

impl PerItem for KvCacheStore {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.source.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let (col, position) = (index * CHUNK as u64, self.positions.known(DType::U32).bits(row, 0));
        let words = self.source.known(DType::Bf16).load_words(row, col);
        if position < self.capacity {
            self.cache.known(DType::Bf16).store_words(row * u64::from(self.capacity) + u64::from(position), col, words);
        }
    }
}
