use crate::PerItem;
use crate::matrix::{CHUNK, Matrix, chunk_of};

/// Copies one part of each head between two layouts, and leaves the other columns as they are.
///
/// A head's part starts so many columns after that of the head before it. With 0 in the source, all heads get the same
/// values. With 0 in the output, the heads are added up in turn.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CopyHeads {
    /// Any float. It ends with the last head's part.
    pub source: Matrix,
    /// Updated: as many rows, any float. It ends likewise.
    pub out: Matrix,
    /// At least 1.
    pub heads: u32,
    /// The columns of a part.
    pub width: u32,
    /// From head to head in the source, and in the output: 0, or at least the width.
    pub pitches: [u32; 2],
}

per_item_entry!(copy_heads: CopyHeads);

impl CopyHeads {
    #[inline(always)]
    fn chunks_in_part(&self) -> u64 {
        u64::from(self.width).div_ceil(CHUNK as u64)
    }
}

impl PerItem for CopyHeads {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.out.rows, self.chunks_in_part() * if self.pitches[1] == 0 { 1 } else { self.heads.into() })
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let (chunks, [from, to]) = (self.chunks_in_part().max(1), self.pitches.map(u64::from));
        let (head, col) = (index / chunks, index % chunks * CHUNK as u64);
        let part = |all: Matrix, first| all.window(row, first, 1, self.width.into());
        let mut values = part(self.source, head * from).load(0, col);
        for other in 1..if to == 0 { self.heads.into() } else { 0 } {
            let more = part(self.source, other * from).load(0, col);
            values = chunk_of(|i| values[i] + more[i]);
        }
        part(self.out, head * to).store(0, col, values);
    }
}
