//! Choosing and applying masks, and compressing 2:4 weights.

use tb_kernels::Nm;
use tb_kernels::ops::*;

use super::checks::{FLOAT, absent_or, is, masks_row, masks_whole_groups, shape};
use super::elements::{Elements, by_score, highest};
use super::operation::Operation;
use crate::types::DType::{Bf16, F32, U8, U16, U32};

impl Operation for NmMask24 {
    fn is_valid(&self) -> bool {
        masks_row(self.mask, self.scores, Nm::TWO_OF_FOUR)
    }

    unsafe fn reference(self) {
        let Self { scores, mask } = self;
        for group in 0..mask.cols {
            let size = |member: u64| scores.value(0, 4 * group + member).abs();
            let mut kept = 0;
            for _ in 0..2 {
                let free = (0..4).filter(|member| kept >> member & 1 == 0);
                let winner = free.reduce(|best, member| if size(member) > size(best) { member } else { best });
                kept |= winner.map_or(0, |member| 1 << member);
            }
            mask.put_word(0, group, kept);
        }
    }
}

impl Operation for NmMaskGeneric {
    fn is_valid(&self) -> bool {
        masks_row(self.mask, self.scores, self.pattern)
    }

    unsafe fn reference(self) {
        let Self { scores, mask, pattern } = self;
        for group in 0..mask.cols {
            let score = |member| scores.value(0, group * u64::from(pattern.m) + member);
            mask.put_word(0, group, highest(pattern, |a, b| by_score(score(a), score(b))));
        }
    }
}

impl Operation for ApplyMask {
    fn is_valid(&self) -> bool {
        masks_row(self.mask, self.weights, self.pattern)
    }

    unsafe fn reference(self) {
        let Self { weights, mask, pattern } = self;
        let m = u64::from(pattern.m);
        for col in (0..mask.cols * m).filter(|col| mask.word(0, col / m) >> (col % m) & 1 == 0) {
            weights.put_word(0, col, 0);
        }
    }
}

impl Operation for Threshold {
    fn is_valid(&self) -> bool {
        is(self.scores, &[F32], (1, self.scores.cols))
            && (!self.safe.is_present() || masks_whole_groups(self.safe, self.scores, self.pattern))
            && is(self.counts, &[U32], (1, self.scores.cols.div_ceil(Threshold::RUN)))
            && absent_or(self.passed, &[U8], shape(self.scores))
    }

    unsafe fn reference(self) {
        let Self { scores, safe, counts, passed, pattern, key, ties_before } = self;
        let m = u64::from(pattern.m);
        let passes = |col: u64| {
            let (score, size) = (scores.value(0, col), i64::from(scores.word(0, col) & !(1 << 31)));
            let own_key =
                if score.is_nan() { u32::MAX.into() } else { (1 << 31) + if score < 0.0 { -size } else { size } };
            (own_key, ties_before) > (key.into(), col)
                || (safe.is_present() && safe.word(0, col / m) >> (col % m) & 1 == 1)
        };
        for run in 0..counts.cols {
            let cols = run * Threshold::RUN..scores.cols.min((run + 1) * Threshold::RUN);
            counts.put_word(0, run, cols.filter(|&col| passes(col)).count() as u32);
        }
        (0..passed.cols).for_each(|col| passed.put_word(0, col, passes(col).into()));
    }
}

impl Operation for Overlap {
    fn is_valid(&self) -> bool {
        is(self.scores, FLOAT, shape(self.scores))
            && is(self.out, &[F32], (self.scores.cols, self.out.cols.max(1).next_multiple_of(8)))
    }

    unsafe fn reference(self) {
        let Self { scores, out } = self;
        let size = |row, col| if col < scores.cols { scores.value(row, col).abs() } else { 0.0 };
        out.put_all(|own, member| {
            let smaller = |row| {
                std::cmp::min_by(size(row, own), size(row, own / out.cols * out.cols + member), |&a, &b| by_score(a, b))
            };
            (0..scores.rows).fold(0.0, |sum, row| sum + smaller(row))
        });
    }
}

impl Operation for Compress {
    fn is_valid(&self) -> bool {
        let (rows, words) = shape(self.indices);
        is(self.dense, &[Bf16], (rows, 16 * words))
            && is(self.values, &[Bf16], (rows, 8 * words))
            && is(self.indices, &[U16], (rows, words))
    }

    unsafe fn reference(self) {
        let Self { dense, values, indices } = self;
        for (row, word) in (0..indices.rows).flat_map(|row| (0..indices.cols).map(move |word| (row, word))) {
            let size = |col: u64| dense.word(row, col) & 0x7fff;
            let is_kept = |&col: &u64| {
                highest(Nm::TWO_OF_FOUR, |a, b| size(col / 4 * 4 + a).cmp(&size(col / 4 * 4 + b))) >> (col % 4) & 1 == 1
            };
            let mut bits = 0;
            for (slot, col) in (0..).zip((16 * word..16 * word + 16).filter(is_kept)) {
                values.put_word(row, 8 * word + slot, dense.word(row, col));
                bits |= (col as u32 % 4) << (2 * slot);
            }
            indices.put_word(row, word, bits);
        }
    }
}
