use crate::PerItem;
use crate::intrinsics::fma;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// Rotary position embedding of the start of each head, in place.
///
/// With `x` from the first half of that part and `y` from the second, `x = fma(x, cos, -(y * sin))` and
/// `y = fma(y, cos, x * sin)`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Rope {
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

per_item_entry!(rope: Rope);

impl PerItem for Rope {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.heads.rows, self.heads.cols / u64::from(self.head_dim).max(1) * self.chunks_in_half())
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let chunks = self.chunks_in_half().max(1);
        self.turn(row, index / chunks, index % chunks * CHUNK as u64);
    }
}

impl Rope {
    #[inline(always)]
    pub(super) fn chunks_in_half(&self) -> u64 {
        (self.angles.cols / 2).div_ceil(CHUNK as u64)
    }

    /// The cosines and the sines by which a row's pairs turn, from the pair `first` on.
    ///
    /// # Safety
    ///
    /// The angles and any positions are live, and have that row and that pair.
    #[inline(always)]
    pub(super) unsafe fn angles_of(&self, row: u64, first: u64) -> [[f32; CHUNK]; 2] {
        let position =
            if self.positions.is_present() { self.positions.known(DType::U32).bits(row, 0).into() } else { row };
        let (position, half) = (position % self.angles.rows.max(1), self.angles.cols / 2);
        let angles = |which| self.angles.known(DType::F32).window(position, which * half, 1, half).load(0, first);
        let (cos, sin) = (angles(0), angles(1));
        [cos, chunk_of(|i| if self.inverse { -sin[i] } else { sin[i] })]
    }

    /// Turns the chunk at `col` of both halves of a head, and gives the two before they are rounded.
    ///
    /// # Safety
    ///
    /// The matrices are live and have that chunk, and no other thread turns it.
    #[inline(always)]
    pub(super) unsafe fn turn(&self, row: u64, head: u64, col: u64) -> [[f32; CHUNK]; 2] {
        let (start, half) = (head * u64::from(self.head_dim), self.angles.cols / 2);
        let heads = |which| self.heads.known(DType::Bf16).window(row, start + which * half, 1, half);
        let (x, y, [cos, sin]) = (heads(0).load(0, col), heads(1).load(0, col), self.angles_of(row, col));
        let turned =
            [chunk_of(|i| fma(x[i], cos[i], -(y[i] * sin[i]))), chunk_of(|i| fma(y[i], cos[i], x[i] * sin[i]))];
        heads(0).store(0, col, turned[0]);
        heads(1).store(0, col, turned[1]);
        turned
    }
}
