use crate::PerItem;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// The largest magnitudes of columns. Row `r` of the output takes the input's rows that are `r` modulo its own number of
/// rows, so applied again to its output it covers all rows. Magnitudes compare by their bits, from +0 up.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ColumnMax {
    /// bf16.
    pub input: Matrix,
    /// Output: as many columns, bf16.
    pub out: Matrix,
}

/// The rows that a thread has in flight.
const IN_FLIGHT: usize = 8;

per_item_entry!(column_max: ColumnMax, resident = 3);

impl PerItem for ColumnMax {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.out.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, first: u64, index: u64) {
        let (input, col, step) = (self.input.known(DType::Bf16), index * CHUNK as u64, self.out.rows);
        let (mut largest, mut top) = ([0; CHUNK], first);
        while top < input.rows {
            // A row past the end stands for the first one again.
            let row = |turn: usize| Some(top + turn as u64 * step).filter(|&row| row < input.rows).unwrap_or(top);
            for values in input.load_rows::<IN_FLIGHT>(col, row) {
                let values = input.widen(values);
                (0..CHUNK).for_each(|i| largest[i] = values[i].abs().to_bits().max(largest[i]));
            }
            top += IN_FLIGHT as u64 * step;
        }
        self.out.known(DType::Bf16).store(first, col, chunk_of(|i| f32::from_bits(largest[i])));
    }
}
