//! Operations that depend on a token's position: RoPE, and storing into the KV cache.

use tb_kernels::ops::*;

use super::checks::{absent_or, is, shape};
use super::elements::Elements;
use super::operation::Operation;
use crate::types::DType::{Bf16, F32, U32};

impl Operation for Rope {
    fn is_valid(&self) -> bool {
        is(self.heads, &[Bf16], shape(self.heads))
            && is(self.angles, &[F32], (self.angles.rows.max(1), self.angles.cols.max(2) & !1))
            && absent_or(self.positions, &[U32], (self.heads.rows, 1))
            && self.angles.cols <= self.head_dim.into()
            && self.heads.cols.is_multiple_of(self.head_dim.into())
    }

    unsafe fn reference(self) {
        turn_pairs(self, |pair| [pair, pair + self.angles.cols / 2]);
    }
}

impl Operation for InterleavedRope {
    fn is_valid(&self) -> bool {
        self.with_halves().is_valid()
    }

    unsafe fn reference(self) {
        turn_pairs(self.with_halves(), |pair| [2 * pair, 2 * pair + 1]);
    }
}

/// RoPE of the two channels that `channels` gives for each pair of a head.
fn turn_pairs(Rope { heads, angles, positions, head_dim, inverse }: Rope, channels: impl Fn(u64) -> [u64; 2]) {
    let (half, width) = (angles.cols / 2, u64::from(head_dim));
    for row in 0..heads.rows {
        let position = if positions.is_present() { positions.word(row, 0).into() } else { row };
        for (head, pair) in (0..heads.cols / width).flat_map(|head| (0..half).map(move |pair| (head, pair))) {
            let [cos, sin] = [0, half].map(|skip| angles.value(position % angles.rows, pair + skip));
            let (sin, cols) = (if inverse { -sin } else { sin }, channels(pair).map(|col| head * width + col));
            let [x, y] = cols.map(|col| heads.value(row, col));
            heads.put(row, cols[0], x.mul_add(cos, -(y * sin)));
            heads.put(row, cols[1], y.mul_add(cos, x * sin));
        }
    }
}

impl Operation for KvCacheStore {
    fn is_valid(&self) -> bool {
        is(self.source, &[Bf16], shape(self.source))
            && is(self.slots, &[U32], (self.source.rows, 1))
            && is(self.cache, &[Bf16], (self.cache.rows.min(u32::MAX.into()), self.source.cols))
    }

    unsafe fn reference(self) {
        let Self { source, slots, cache } = self;
        for row in 0..source.rows {
            let slot = u64::from(slots.word(row, 0));
            if slot < cache.rows {
                (0..source.cols).for_each(|col| cache.put_word(slot, col, source.word(row, col)));
            }
        }
    }
}
