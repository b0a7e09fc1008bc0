use crate::PerItem;
use crate::intrinsics::add_if_above;
use crate::matrix::{CHUNK, DType, Matrix};
use crate::select::{Nm, score_key};

/// Keeps the N largest signed scores in every M. A partial last group is ignored.
///
/// Ties keep the lower index. NaN counts as larger than any number, so a mask always has exactly N bits.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NmMaskGeneric {
    /// 1 x n, any float.
    pub scores: Matrix,
    /// Output: 1 x n/M, of the pattern's mask type.
    pub mask: Matrix,
    /// N and M.
    pub pattern: Nm,
}

per_item_entry!(nm_mask_generic: NmMaskGeneric);

/// The scores that a thread holds. It takes as many whole groups as fit, or one larger group.
const HELD: usize = 2 * CHUNK;

/// Evaluates `$small` with the constant `$size` if the groups have at most [`HELD`] members, and else `$large`.
macro_rules! by_size {
    ($pattern:expr, |$size:ident| $small:expr, $large:expr) => {
        by_size!($pattern, $size, $small, $large, 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16)
    };
    ($pattern:expr, $size:ident, $small:expr, $large:expr, $($members:literal)*) => {
        match $pattern.m {
            $($members => {
                const $size: usize = $members;
                $small
            })*
            _ => $large,
        }
    };
}

impl PerItem for NmMaskGeneric {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (1, by_size!(self.pattern, |M| self.mask.cols.div_ceil((HELD / M) as u64), self.mask.cols))
    }

    #[inline(always)]
    unsafe fn item(&self, _: u64, index: u64) {
        by_size!(self.pattern, |M| self.small_groups::<M>(index), {
            let first = index * u64::from(self.pattern.m);
            let mask = self.pattern.highest(|member| score_key(self.scores.get(0, first + u64::from(member))));
            self.mask.set_bits(0, index, mask);
        })
    }
}

impl NmMaskGeneric {
    /// # Safety
    ///
    /// The contract of [`PerItem::item`] holds, and the pattern's groups have `M` members.
    #[inline(always)]
    unsafe fn small_groups<const M: usize>(&self, index: u64) {
        let (groups, mut scores) = (HELD / M, [0.0; HELD]);
        let (first, mask) = (index * groups as u64, self.mask.known(Nm { n: 1, m: M as u32 }.mask_dtype()));
        let is_inside = |group: usize| group == 0 || first + (group as u64) < mask.cols;
        if groups * M == HELD {
            let chunks = self.scores.load_two(0, first * M as u64);
            (0..HELD).for_each(|at| scores[at] = chunks[at / CHUNK][at % CHUNK]);
        } else {
            // Past the last group, the first is read again.
            let col = |at: usize| first * M as u64 + (if is_inside(at / M) { at } else { at % M }) as u64;
            let mut load = |dtype| (0..groups * M).for_each(|at| scores[at] = self.scores.known(dtype).get(0, col(at)));
            match self.scores.dtype {
                DType::F16 => load(DType::F16),
                DType::Bf16 => load(DType::Bf16),
                _ => load(DType::F32),
            }
        }
        for group in 0..groups {
            let kept = highest::<M>(core::array::from_fn(|member| scores[group * M + member]), self.pattern.n);
            if is_inside(group) {
                mask.set_bits(0, first + group as u64, kept);
            }
        }
    }
}

/// The mask of the `n` highest of up to 16 scores, with one comparison and one addition for each pair.
///
/// A member's rank starts as its index, and each pair that is out of order moves one from the later to the earlier. The
/// ranks are nibbles. There is a word of them for each two fours of members, so that one word holds both of any pair.
#[inline(always)]
fn highest<const M: usize>(scores: [f32; M], n: u32) -> u32 {
    /// A nibble moves by at most 7 within its word.
    const START: u32 = 0x8888;
    let (fours, mut words) = (M.div_ceil(4), [[START << 16 | START; 4]; 4]);
    for later in 0..M {
        for earlier in 0..M {
            // A pair within one four goes to the word that this shares with a neighbour.
            let high = (later / 4).max(earlier / 4 + 1).min(fours - 1);
            let low = (earlier / 4).min(high.saturating_sub(1));
            let one = |member: usize| 1u32 << (4 * (member % 4) + if member / 4 == low { 0 } else { 16 });
            if earlier < later {
                let term = one(earlier).wrapping_sub(one(later));
                words[low][high] = add_if_above(words[low][high], term, scores[later], scores[earlier]);
            }
        }
    }
    let mut ranks = [0x3210u32, 0x7654, 0xba98, 0xfedc];
    for (low, high) in (0..16).map(|index| (index / 4, index % 4)) {
        ranks[low] = ranks[low].wrapping_add(words[low][high] & 0xffff).wrapping_sub(START);
        ranks[high] = ranks[high].wrapping_add(words[low][high] >> 16).wrapping_sub(START);
    }
    (0..fours).fold(0, |mask, four| {
        // Each rank in a byte, whose top bit then says whether it is below `n`. The product gathers those bits.
        let bytes = (ranks[four] | ranks[four] << 12) & 0x0f0f_0f0f;
        let is_kept = (0x7f7f_7f7f + n * 0x0101_0101 - bytes) & 0x8080_8080;
        mask | (is_kept >> 7).wrapping_mul(0x1040_2080) >> 28 << (4 * four)
    }) & ((1 << M) - 1)
}
