//! 2:4 masks, a vector of groups at a time. The GPU kernel's code would branch on every comparison here.

use tb_kernels::ops::NmMask24;

use super::convert::widen_row;
use super::tier::Tier;
use crate::device::rows::row_mut;

const GROUPS_IN_TASK: usize = 512;

/// Marks the two largest magnitudes of each group of four.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn two_of_four(tier: Tier, op: &NmMask24) {
    tier.for_each(
        op.mask.cols.div_ceil(GROUPS_IN_TASK as u64),
        4 * GROUPS_IN_TASK as u64,
        #[inline(always)]
        |task| {
            let first = task * GROUPS_IN_TASK as u64;
            let (own, mut groups) = (
                op.mask.window(0, first, 1, (op.mask.cols - first).min(GROUPS_IN_TASK as u64)),
                [[0.0; 4]; GROUPS_IN_TASK],
            );
            // SAFETY: the caller guarantees the contract, and tasks have different parts of the mask.
            let masks = unsafe {
                widen_row(&op.scores, 0, 4 * first, groups.as_flattened_mut());
                row_mut::<u8>(&own, 0)
            };
            for (mask, &[a, b, c, d]) in masks.iter_mut().zip(&groups) {
                *mask = two_largest(a.abs(), b.abs(), c.abs(), d.abs());
            }
        },
    );
}

/// The mask of the two largest values, computed without branches. Ties keep the lower index.
#[inline(always)]
fn two_largest(a: f32, b: f32, c: f32, d: f32) -> u8 {
    let pick = |condition: bool, yes: u32, no: u32| no ^ (yes ^ no) & 0u32.wrapping_sub(condition.into());
    let either = |condition, yes: (f32, u32), no: (f32, u32)| {
        (f32::from_bits(pick(condition, yes.0.to_bits(), no.0.to_bits())), pick(condition, yes.1, no.1))
    };
    let scan = |best: (f32, u32), next: (f32, u32)| either(next.0 > best.0, next, best);
    let (a, b, c, d) = ((a, 1), (b, 2), (c, 4), (d, 8));
    let (_, first) = scan(scan(scan(a, b), c), d);
    (first | scan(scan(either(first == 1, b, a), either(first <= 2, c, b)), either(first <= 4, d, c)).1) as u8
}
