use crate::PerItem;
use crate::intrinsics::{WARP, in_register, store_128};
use crate::levels::pack_e4m3;
use crate::math::power_of_two;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// Rounds each column to e4m3 under a scale of its own, and stores it as a row, since fp8 `wgmma` reads only K-major operands.
///
/// A scale is 2^-7 of the power of two at or below the column's largest magnitude, or of 2^-100 if that is more. A code is
/// the number nearest to `input / scale`, with ties to even and with the input's sign. The inputs are finite, 8 divides
/// their width, and the rows of inputs and codes start on 16 bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct TransposeToFp8 {
    /// K x N, bf16.
    pub input: Matrix,
    /// 1 x N, bf16, from [`ColumnMax`](super::ColumnMax).
    pub largest: Matrix,
    /// Output: N x K/4, u32, with zeros up to a K that [`Self::TILE`] divides.
    pub codes: Matrix,
    /// Output: N x 1, any float.
    pub scales: Matrix,
}

impl TransposeToFp8 {
    /// The rows, and the columns, of a warp. It reads 128 bytes of each row, and writes 64 of each column.
    pub const TILE: u64 = 64;
}

/// The rows of a thread, whose codes are one store for each column.
const ROWS: usize = 16;
/// The lanes that lie side by side.
const ACROSS: u64 = TransposeToFp8::TILE / CHUNK as u64;
const _: () = assert!(WARP as u64 / ACROSS * ROWS as u64 == TransposeToFp8::TILE, "the lanes cover a tile");

per_item_entry!(transpose_to_fp8: TransposeToFp8, threads = 128, resident = 3);

impl PerItem for TransposeToFp8 {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.input.rows.div_ceil(Self::TILE), self.input.cols.div_ceil(Self::TILE) * u64::from(WARP))
    }

    #[inline(always)]
    unsafe fn item(&self, band: u64, index: u64) {
        let (input, tile, lane) = (self.input.known(DType::Bf16), index / u64::from(WARP), index % u64::from(WARP));
        let (top, col) =
            (band * Self::TILE + lane / ACROSS * ROWS as u64, (tile * ACROSS + lane % ACROSS) * CHUNK as u64);
        if col >= input.cols {
            return;
        }
        let mut rows = input.load_rows::<ROWS>(col, |turn| (top + turn as u64).min(input.rows - 1));
        let (mut largest, count) = (self.largest.known(DType::Bf16).load(0, col), input.rows.saturating_sub(top));
        // Cards before Hopper round to e4m3 in software, and lack the registers for an unrolled loop. So each turn takes the
        // first column, and moves the others up.
        let members = if cfg!(target_feature = "sm_90a") { CHUNK as u32 } else { in_register(CHUNK as u32) };
        for member in 0..members {
            let exponent = ((largest[0].to_bits() >> 23 & 255) as i32 - 127).max(-100) - 7;
            let scaled = |row: usize| {
                let value = f32::from_bits(rows[row][0] >> (member % 2 * 16) << 16);
                if (row as u64) < count { value * power_of_two(-exponent) } else { 0.0 }
            };
            let pair = |row: usize| pack_e4m3(scaled(row), scaled(row + 1));
            let words = [0, 4, 8, 12].map(|row| pair(row) | pair(row + 2) << 16);
            store_128(self.codes.known(DType::U32).at(col + u64::from(member), top / 4), words);
            if top == 0 {
                self.scales.set(col + u64::from(member), 0, power_of_two(exponent));
            }
            largest = chunk_of(|i| largest[(i + 1) % CHUNK]);
            if member % 2 == 1 {
                (0..ROWS).for_each(|row| rows[row] = [rows[row][1], rows[row][2], rows[row][3], 0, 0, 0, 0, 0]);
            }
        }
    }
}
