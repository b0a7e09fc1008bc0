use super::Rope;
use crate::PerItem;
use crate::intrinsics::fma;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// A [`Rope`] in which `x` is an even channel, and `y` the next one.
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
    /// The same arguments for halves, which have as many items and the same angles.
    #[inline(always)]
    pub fn with_halves(&self) -> Rope {
        let Self { heads, angles, positions, head_dim, inverse } = *self;
        Rope { heads, angles, positions, head_dim, inverse }
    }
}

impl PerItem for InterleavedRope {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.with_halves().extent()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let items = self.with_halves().chunks_in_half().max(1);
        let (start, pair) = (index / items * u64::from(self.head_dim), index % items * CHUNK as u64);
        let head = self.heads.known(DType::Bf16).window(row, start, 1, self.angles.cols);
        let [cos, sin] = self.with_halves().angles_of(row, pair);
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
