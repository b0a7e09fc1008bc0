use crate::PerItem;
use crate::intrinsics::fma;
use crate::levels::{Levels, group_shift};
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// Expands the fields of a [`QuantizedLinear`](super::QuantizedLinear): `weight = fma(level, scale, 0)`. Those of 2:4
/// weights become the values of a packed [`Linear`](super::Linear).
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Decompress {
    /// u32, as for that operation.
    pub codes: Matrix,
    /// rows x groups, bf16, as for that operation.
    pub scales: Matrix,
    /// Output: a bf16 for each field.
    pub weights: Matrix,
    /// The levels that the codes name.
    pub levels: Levels,
}

per_item_entry!(decompress: Decompress);

impl PerItem for Decompress {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.weights.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let (codes, col) = (self.codes.known(DType::U32), index * CHUNK as u64);
        let group = col as u32 >> group_shift(self.weights.cols, self.scales.cols);
        let scale = self.scales.known(DType::Bf16).get(row, group.into());
        let weights = self.levels.specialized(
            #[inline(always)]
            |levels| {
                let bits = levels.field_bits();
                let words = match bits {
                    4 => [codes.bits(row, index), 0],
                    _ => [codes.bits(row, 2 * index), codes.bits(row, 2 * index + 1)],
                };
                let field = |i: u32| if i * bits < 32 { words[0] >> (i * bits) } else { words[1] >> (i * bits - 32) };
                chunk_of(|i| fma(levels.level_of_field(field(i as u32)), scale, 0.0))
            },
        );
        self.weights.known(DType::Bf16).store(row, col, weights);
    }
}
