use crate::PerItem;
use crate::intrinsics::fma;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// Multiplies each head's inputs by a matrix of its own: from +0, `fma(input, weight, sum)` over rising inputs.
///
/// Latent attention decodes with two of these, in place of expanding its cache. Each of the three matrices ends with the last
/// head's part.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct HeadProduct {
    /// tokens x the heads' parts, bf16.
    pub input: Matrix,
    /// One head's matrix below another, bf16: inputs x outputs, or the other way round if it `is_k_major`.
    pub weights: Matrix,
    /// Updated: tokens x the heads' parts, bf16. Other columns stay as they are.
    pub out: Matrix,
    /// At least 1.
    pub heads: u32,
    /// The inputs and the outputs of a head, which 8 divides.
    pub widths: [u32; 2],
    /// From head to head: the columns of the input, the rows of the weights, and the columns of the output.
    pub pitches: [u32; 3],
    /// Whether a row of the weights runs along the inputs.
    pub is_k_major: bool,
}

per_item_entry!(head_product: HeadProduct, resident = 2);

impl PerItem for HeadProduct {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.out.rows, u64::from(self.heads) * u64::from(self.widths[1] / CHUNK as u32))
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let [input, weights, out] = [self.input, self.weights, self.out].map(|own| own.known(DType::Bf16));
        let chunks = u64::from(self.widths[1] / CHUNK as u32).max(1);
        let (head, col) = (index / chunks, index % chunks * CHUNK as u64);
        let [first, top, left] = self.pitches.map(|pitch| head * u64::from(pitch));
        let mut sums = [0.0; CHUNK];
        for k in (0..u64::from(self.widths[0] / CHUNK as u32)).map(|chunk| chunk * CHUNK as u64) {
            let (x, [down, across]) = (input.load(row, first + k), if self.is_k_major { [col, k] } else { [k, col] });
            let square = weights.load_rows::<CHUNK>(across, |turn| top + down + turn as u64);
            let weight = |row: usize, col: usize| f32::from_bits(square[row][col / 2] >> (col % 2 * 16) << 16);
            sums = match self.is_k_major {
                true => chunk_of(|i| (0..CHUNK).fold(sums[i], |sum, j| fma(x[j], weight(i, j), sum))),
                false => chunk_of(|i| (0..CHUNK).fold(sums[i], |sum, j| fma(x[j], weight(j, i), sum))),
            };
        }
        out.store(row, left + col, sums);
    }
}
