use crate::PerItem;
use crate::matrix::{CHUNK, DType, Matrix};

/// Puts each token's keys and values in its row of a KV cache. A slot beyond the cache stores nothing.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct KvCacheStore {
    /// A row for each token, bf16.
    pub source: Matrix,
    /// tokens x 1, u32: rows of the cache. Of tokens that have the same one, any may end up there.
    pub slots: Matrix,
    /// Updated: the columns of `source`, bf16.
    pub cache: Matrix,
}

per_item_entry!(kv_cache_store: KvCacheStore);

impl PerItem for KvCacheStore {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.source.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let (col, slot) = (index * CHUNK as u64, u64::from(self.slots.known(DType::U32).bits(row, 0)));
        let words = self.source.known(DType::Bf16).load_words(row, col);
        if slot < self.cache.rows {
            self.cache.known(DType::Bf16).store_words(slot, col, words);
        }
    }
}
