use crate::PerItem;
use crate::intrinsics::fma;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// A [`Rope`](super::Rope) in which `x` is an even channel, and `y` the next one.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct InterleavedRope {
    /// Updated: tokens x (heads x head_dim), bf16.
    pub heads: Matrix,
    /// window x the width that turns, f32: the cosines of a position, then its sines.
    pub angles: Matrix,
    /// Optional: tokens x 1, u32. Without it, a row's number is its position. Both count modulo the window.
    pub positions: Matrix,
    /// At least the width that turns.
    pub head_dim: u32,
    /// Whether to negate the sines, which is the backward pass.
    pub inverse: bool,
}

per_item_entry!(interleaved_rope: InterleavedRope);

impl InterleavedRope {
    /// An item is a chunk of pairs, so that it loads whole chunks of angles.
    #[inline(always)]
    fn items_in_head(&self) -> u64 {
        (self.angles.cols / 2).div_ceil(CHUNK as u64)
    }
}

impl PerItem for InterleavedRope {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.heads.rows, self.heads.cols / u64::from(self.head_dim).max(1) * self.items_in_head())
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let (items, half) = (self.items_in_head().max(1), self.angles.cols / 2);
        let (start, pair) = (index / items * u64::from(self.head_dim), index % items * CHUNK as u64);
        let position =
            if self.positions.is_present() { self.positions.known(DType::U32).bits(row, 0).into() } else { row };
        let position = position % self.angles.rows.max(1);
        let angles = |which| self.angles.known(DType::F32).window(position, which * half, 1, half).load(0, pair);
        let (head, cos, sin) = (self.heads.known(DType::Bf16).window(row, start, 1, 2 * half), angles(0), angles(1));
        let sin = chunk_of(|i| if self.inverse { -sin[i] } else { sin[i] });
        let turned = |values: [f32; CHUNK], first: usize| {
            chunk_of(|i| {
                let (own, other, cos, sin) = (values[i], values[i ^ 1], cos[first + i / 2], sin[first + i / 2]);
                fma(own, cos, if i % 2 == 0 { -(other * sin) } else { other * sin })
            })
        };
        let [low, high] = head.load_two(0, 2 * pair);
        head.store(0, 2 * pair, turned(low, 0));
        if 2 * pair + (CHUNK as u64) < head.cols {
            head.store(0, 2 * pair + CHUNK as u64, turned(high, CHUNK / 2));
        }
    }
}
