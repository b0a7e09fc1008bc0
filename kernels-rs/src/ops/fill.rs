use crate::PerItem;
use crate::matrix::{CHUNK, Matrix};

/// Sets every element to one value.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Fill {
    /// Output: any float.
    pub out: Matrix,
    /// The value.
    pub value: f32,
}

per_item_entry!(fill: Fill);

impl PerItem for Fill {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.out.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        self.out.store(row, index * CHUNK as u64, [self.value; CHUNK]);
    }
}
