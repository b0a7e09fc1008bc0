use crate::PerItem;
use crate::intrinsics::{store_8, store_32};
use crate::matrix::{CHUNK, Matrix};

/// Keeps the two scores of largest magnitude in every four. A partial last group is ignored.
///
/// Each winner starts as the lowest free index and is replaced, scanning upward, by any strictly larger magnitude. So
/// ties keep the lower index, and a NaN neither replaces nor is replaced.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NmMask24 {
    /// 1 x n, any float.
    pub scores: Matrix,
    /// Output: 1 x n/4, u8.
    pub mask: Matrix,
}

per_item_entry!(nm_mask_2_4: NmMask24);

impl PerItem for NmMask24 {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (1, self.mask.cols.div_ceil(4))
    }

    #[inline(always)]
    unsafe fn item(&self, _: u64, index: u64) {
        let chunks = self.scores.load_two(0, 2 * CHUNK as u64 * index);
        let mut masks = 0;
        for half in 0..2 {
            let [a, b, c, d, e, f, g, h] = chunks[half];
            masks |= (two_largest(a, b, c, d) | two_largest(e, f, g, h) << 8) << (16 * half);
        }
        let (address, groups) = (self.mask.address + 4 * index, self.mask.cols - 4 * index);
        if groups >= 4 && address.is_multiple_of(4) {
            return store_32(address, masks);
        }
        for group in 0..groups.min(4) {
            store_8(address + group, masks >> (8 * group));
        }
    }
}

#[inline(always)]
fn two_largest(a: f32, b: f32, c: f32, d: f32) -> u32 {
    let scan = |(best, best_bit): (f32, u32), (value, bit): (f32, u32)| {
        if value.abs() > best.abs() { (value, bit) } else { (best, best_bit) }
    };
    let (a, b, c, d) = ((a, 1), (b, 2), (c, 4), (d, 8));
    let (_, first) = scan(scan(scan(a, b), c), d);
    // The three that are left, in order.
    let rest = (if first == 1 { b } else { a }, if first <= 2 { c } else { b }, if first <= 4 { d } else { c });
    first | scan(scan(rest.0, rest.1), rest.2).1
}
