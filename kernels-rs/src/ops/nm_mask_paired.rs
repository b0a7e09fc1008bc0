use super::NmMaskGeneric;
use crate::PerItem;
use crate::intrinsics::*;
use crate::matrix::DType;
use crate::select::{outranks, score_key};

/// [`NmMaskGeneric`] for 16-bit scores in groups of `M`, with two groups in each register.
///
/// Such scores arrive twice as fast as f32 ones, and comparing each pair of them on its own cannot keep up.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct NmMaskPaired<const M: usize>(pub NmMaskGeneric);

macro_rules! entries {
    ($($name:ident: $m:literal;)*) => {$(per_item_entry!($name: NmMaskPaired<$m>);)*};
}

entries! {
    nm_mask_paired_5: 5;
    nm_mask_paired_6: 6;
    nm_mask_paired_7: 7;
    nm_mask_paired_8: 8;
    nm_mask_paired_9: 9;
    nm_mask_paired_10: 10;
    nm_mask_paired_11: 11;
    nm_mask_paired_12: 12;
    nm_mask_paired_13: 13;
    nm_mask_paired_14: 14;
    nm_mask_paired_15: 15;
    nm_mask_paired_16: 16;
}

/// The most words of scores that a thread holds.
const HELD: usize = 16;

impl NmMaskGeneric {
    /// Whether its matrices have the types and the alignment that [`NmMaskPaired`] needs.
    #[inline]
    pub fn suits_pairs(&self) -> bool {
        self.scores.dtype != DType::F32 && (self.scores.address | self.mask.address).is_multiple_of(16)
    }
}

impl<const M: usize> PerItem for NmMaskPaired<M>
where
    Self: crate::Kernel,
{
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (1, self.0.mask.cols.div_ceil(2 * Self::PAIRS as u64))
    }

    #[inline(always)]
    unsafe fn item(&self, _: u64, index: u64) {
        let (NmMaskGeneric { scores, mask, pattern }, count) = (self.0, 2 * Self::PAIRS as u64);
        let first = index * count;
        if first + count <= mask.cols && self.finite_groups(first) {
            return;
        }
        // This is rare, so it is written to take few registers.
        for group in first..mask.cols.min(first + count) {
            let key = |member: u32| score_key(scores.get(0, group * M as u64 + u64::from(member)));
            let rank = |own| (0..pattern.m).filter(|&other| outranks(key(other), other, key(own), own)).count() as u32;
            mask.set_bits(0, group, (0..pattern.m).map(|own| u32::from(rank(own) < pattern.n) << own).sum());
        }
    }
}

impl<const M: usize> NmMaskPaired<M> {
    /// The pairs of groups that a thread takes.
    const PAIRS: usize = HELD / M;

    /// Computes a thread's groups, unless a score is not finite or is near bf16's largest.
    ///
    /// # Safety
    ///
    /// The contract of [`PerItem::item`] holds, and the mask has all of the item's groups, from `first` on.
    #[inline(always)]
    unsafe fn finite_groups(&self, first: u64) -> bool {
        let (address, count, mut words) = (self.0.scores.address + 2 * first * M as u64, Self::PAIRS * M, [0; HELD]);
        for at in 0..count {
            if !count.is_multiple_of(4) {
                words[at] = load_32(address + 4 * at as u64);
            } else if at % 4 == 0 {
                [words[at], words[at + 1], words[at + 2], words[at + 3]] = load_128(address + 4 * at as u64);
            }
        }
        // The bits of f16 sort as those of bf16 do. Times 128 plus 0, there is no -0, and f16's infinity and NaN overflow.
        let mut zeros = 0;
        for at in 0..count {
            words[at] = fma_bf16x2(words[at], both_halves(0x4300), 0);
            zeros = fma_bf16x2(words[at], 0, zeros);
        }
        if zeros != 0 {
            return false;
        }
        for pair in 0..Self::PAIRS {
            let mut scores = [0; M];
            for member in 0..M {
                let (low, high) = (2 * pair * M + member, (2 * pair + 1) * M + member);
                let places = 0x5410 + 0x22 * (low % 2) + 0x2200 * (high % 2);
                scores[member] = permute(words[low / 2], words[high / 2], places as u32);
            }
            let ([low, high], group) = (highest_in_halves(scores, self.0.pattern.n), first + 2 * pair as u64);
            match M {
                ..=8 => store_16(self.0.mask.address + group, low | high << 8),
                _ => store_32(self.0.mask.address + 2 * group, low | high << 16),
            }
        }
        true
    }
}

/// Batcher's odd-even merge sort of 16 values. Without the pairs that reach past its end, it sorts any shorter list.
const SORTING_NETWORK: [[usize; 2]; 63] = {
    let (mut pairs, mut count, mut run) = ([[0; 2]; 63], 0, 1);
    while run < HELD {
        let mut gap = run;
        while gap > 0 {
            let mut low = gap % run;
            while low + gap < HELD {
                if (low - gap % run) % (2 * gap) < gap && low / (2 * run) == (low + gap) / (2 * run) {
                    (pairs[count], count) = ([low, low + gap], count + 1);
                }
                low += 1;
            }
            gap /= 2;
        }
        run *= 2;
    }
    pairs
};

/// The masks of two groups at once, whose finite bf16 scores lie in the halves of the words, with no -0 among them.
///
/// Sorting finds each group's `n`-th highest score. All that reach it are kept, and then the last ties are dropped.
#[inline(always)]
fn highest_in_halves<const M: usize>(scores: [u32; M], n: u32) -> [u32; 2] {
    let mut sorted = scores;
    for index in 0..SORTING_NETWORK.len() {
        let [low, high] = SORTING_NETWORK[index];
        if high < M {
            (sorted[low], sorted[high]) =
                (max_bf16x2(sorted[low], sorted[high]), min_bf16x2(sorted[low], sorted[high]));
        }
    }
    let mut least = f32::from_bits(sorted[0]);
    (1..M - 1).for_each(|rank| least = select(rank as u32 + 1 == n, f32::from_bits(sorted[rank]), least));
    let minus = |a: u32, b: u32| fma_bf16x2(b, both_halves(0xbf80), a);
    let (mut below, mut above) = (0, 0);
    for member in 0..M {
        below = below >> 1 | minus(scores[member], least.to_bits()) & 0x8000_8000;
        above = above >> 1 | minus(least.to_bits(), scores[member]) & 0x8000_8000;
    }
    [0, 16].map(|shift| {
        let own = |signs: u32| signs >> (shift + 16 - M) & ((1 << M) - 1);
        let mut kept = own(!below);
        while kept.count_ones() > n {
            kept ^= 0x8000_0000 >> (kept & !own(above)).leading_zeros();
        }
        kept
    })
}
