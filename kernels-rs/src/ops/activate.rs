use crate::matrix::{CHUNK, DType, Matrix, chunk_of};
use crate::{Activation, PerItem};

/// The middle of an MLP: `out = f(gate) * up`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Activate {
    /// bf16.
    pub gate: Matrix,
    /// Optional: the same shape, bf16. Without it, 1.
    pub up: Matrix,
    /// Output: the same shape, bf16.
    pub out: Matrix,
    /// `f`.
    pub function: Activation,
    /// Whether nothing reads `gate` and `up` afterwards. A kernel that also computes them need then not store them.
    pub is_last_reader: bool,
}

per_item_entry!(activate: Activate);

impl PerItem for Activate {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.out.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let (col, [gate, up, out]) =
            (index * CHUNK as u64, [self.gate, self.up, self.out].map(|all| all.known(DType::Bf16)));
        let (gate, up) = (gate.load(row, col), if up.is_present() { up.load(row, col) } else { [1.0; CHUNK] });
        let values = self.function.values(gate);
        out.store(row, col, chunk_of(|i| values[i] * up[i]));
    }
}
