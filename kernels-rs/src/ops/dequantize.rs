use crate::PerItem;
use crate::levels::Levels;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// `weights = level * scale`, with each code first made [whole](Levels::whole_code).
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Dequantize {
    /// f32.
    pub codes: Matrix,
    /// rows x groups, f32. A group is a whole row, or whole chunks of 8.
    pub scales: Matrix,
    /// Output: the shape of `codes`, any float.
    pub weights: Matrix,
    /// Optional output: the same shape, u8. The whole codes in two's complement.
    pub bytes: Matrix,
    /// The levels that the codes name.
    pub levels: Levels,
}

per_item_entry!(dequantize: Dequantize);

impl PerItem for Dequantize {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.codes.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let (col, codes) = (index * CHUNK as u64, self.codes.known(DType::F32));
        let (scale, loose) = (scale_at(self.scales, codes.cols, row, col), codes.load(row, col));
        let whole = chunk_of(|i| self.levels.whole_code(loose[i]));
        let weights = self.levels.specialized(|levels| chunk_of(|i| levels.level(whole[i]) * scale));
        self.weights.store(row, col, weights);
        for i in 0..CHUNK {
            if self.bytes.is_present() && i < codes.count_from(col) {
                self.bytes.known(DType::U8).set_bits(row, col + i as u64, whole[i] as i32 as u32);
            }
        }
    }
}

/// The scale of a weight, in a layer of this width.
///
/// # Safety
///
/// `scales` is live and f32, and has that row. Its columns divide the width, which is below 2^32 and above `col`.
#[inline(always)]
pub(super) unsafe fn scale_at(scales: Matrix, width: u64, row: u64, col: u64) -> f32 {
    let group_size = width as u32 / (scales.cols as u32).max(1);
    scales.known(DType::F32).get(row, (col as u32 / group_size.max(1)).into())
}
