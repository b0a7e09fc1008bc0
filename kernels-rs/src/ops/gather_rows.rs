use crate::PerItem;
use crate::intrinsics::fma;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// Weighted sums of a table's rows: from the old output or +0, `sum = fma(scale * weight, table[pick], sum)` for each
/// of a row's picks in turn. A pick that the table lacks adds nothing.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct GatherRows {
    /// Any float.
    pub table: Matrix,
    /// A row for each of `out`, u32.
    pub picks: Matrix,
    /// Optional: the shape of `picks`, f32. Without it, ones.
    pub weights: Matrix,
    /// Output: the table's columns, any float.
    pub out: Matrix,
    /// Multiplies each weight.
    pub scale: f32,
    /// Whether the output's old values count.
    pub accumulate: bool,
}

const IN_FLIGHT: usize = 4;

per_item_entry!(gather_rows: GatherRows);

impl PerItem for GatherRows {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.out.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let col = index * CHUNK as u64;
        let mut sums = if self.accumulate { self.out.load(row, col) } else { [0.0; CHUNK] };
        let pick = |choice| u64::from(self.picks.known(DType::U32).bits(row, choice));
        let mut add = |choice, values: [f32; CHUNK]| {
            let weight = if self.weights.is_present() { self.weights.known(DType::F32).get(row, choice) } else { 1.0 };
            sums = chunk_of(|i| fma(self.scale * weight, values[i], sums[i]));
        };
        let (table, mut choice) = (self.table.known(DType::Bf16), 0);
        // The sum of one token's experts has too few threads to hide a load after another.
        while self.table.dtype == DType::Bf16 && choice + IN_FLIGHT as u64 <= self.picks.cols {
            let picks: [u64; IN_FLIGHT] = core::array::from_fn(|turn| pick(choice + turn as u64));
            if (0..IN_FLIGHT).any(|turn| picks[turn] >= table.rows) {
                break;
            }
            let rows = table.load_rows::<IN_FLIGHT>(col, |turn| picks[turn]);
            (0..IN_FLIGHT).for_each(|turn| add(choice + turn as u64, table.widen(rows[turn])));
            choice += IN_FLIGHT as u64;
        }
        for choice in choice..self.picks.cols {
            if pick(choice) < self.table.rows {
                add(choice, self.table.load(pick(choice), col));
            }
        }
        self.out.store(row, col, sums);
    }
}
