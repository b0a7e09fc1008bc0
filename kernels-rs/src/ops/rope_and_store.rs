use super::{KvCacheStore, Rope};
use crate::PerItem;
use crate::matrix::{CHUNK, DType};

/// A [`Rope`] of queries and keys, and then the [`KvCacheStore`] of those keys and of the values beside them.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RopeAndStore {
    rope: Rope,
    store: KvCacheStore,
    /// The heads before the first that is stored.
    query_heads: u32,
    /// Those and the stored ones.
    heads: u32,
}

per_item_entry!(rope_and_store: RopeAndStore);

impl RopeAndStore {
    /// Both as one kernel, if whole heads turn and the stored columns start among them and end after them.
    pub fn new(rope: Rope, store: KvCacheStore) -> Option<Self> {
        let (turned, source, head_dim) = (rope.heads, store.source, u64::from(rope.head_dim));
        let first = source.address.checked_sub(turned.address)? / DType::Bf16.bytes();
        let is_whole = rope.angles.cols == head_dim && head_dim > 0 && head_dim.is_multiple_of(2 * CHUNK as u64);
        let fits = (turned.rows, turned.stride) == (source.rows, source.stride)
            && [first, source.cols].iter().all(|cols| cols.is_multiple_of(head_dim))
            && (first..=first + source.cols).contains(&turned.cols)
            && first + source.cols <= turned.stride;
        let heads = |cols: u64| u32::try_from(cols.checked_div(head_dim)?).ok();
        (is_whole && fits).then_some(Self {
            rope,
            store,
            query_heads: heads(first)?,
            heads: heads(first + source.cols)?,
        })
    }
}

impl PerItem for RopeAndStore {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.rope.heads.rows, u64::from(self.heads) * self.rope.chunks_in_half())
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let (head_dim, chunks) = (u64::from(self.rope.head_dim), self.rope.chunks_in_half().max(1));
        let (head, col) = (index / chunks, index % chunks * CHUNK as u64);
        let [source, cache] = [self.store.source, self.store.cache].map(|all| all.known(DType::Bf16));
        let first = head.wrapping_sub(self.query_heads.into()).wrapping_mul(head_dim).wrapping_add(col);
        let halves = match head * head_dim < self.rope.heads.cols {
            true => self.rope.turn(row, head, col),
            false => [source.load(row, first), source.load(row, first + head_dim / 2)],
        };
        let slot = u64::from(self.store.slots.known(DType::U32).bits(row, 0));
        if head >= self.query_heads.into() && slot < cache.rows {
            cache.store(slot, first, halves[0]);
            cache.store(slot, first + head_dim / 2, halves[1]);
        }
    }
}
