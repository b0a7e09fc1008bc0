//! Fisher statistics, scores and masks.

use std::cmp::Ordering;

use tb_kernels::Nm;
use tb_kernels::ops::*;

use super::elements::Elements;

pub fn fisher_diagonal(FisherDiagonal { gradients, fisher }: FisherDiagonal) {
    if gradients.rows > 0 {
        let column = |col| (0..gradients.rows).map(move |row| gradients.value(row, col));
        fisher.put_all(|_, col| column(col).fold(0.0, |sum, g| g.mul_add(g, sum)));
    }
}

pub fn fisher_accumulate(FisherAccumulate { gradients, fisher, alpha, decay }: FisherAccumulate) {
    fisher.put_all(|_, col| {
        let g = gradients.value(0, col);
        (alpha * g).mul_add(g, fisher.value(0, col) * decay)
    });
}

pub fn ehap_importance(EhapImportance { weights, fisher, scores, damping, divisor }: EhapImportance) {
    scores.put_all(|_, col| {
        let square = weights.value(0, col) * weights.value(0, col);
        match fisher.is_present() {
            false => square,
            true if divisor == EhapImportance::UNDIVIDED => square * (fisher.value(0, col) + damping),
            true => square * (fisher.value(0, col) + damping) / (divisor[0] + divisor[1] * square),
        }
    });
}

pub fn nm_mask_2_4(NmMask24 { scores, mask }: NmMask24) {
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

/// The mask of the N members that sort highest; the sort is stable, so ties keep the lower index.
pub fn highest(pattern: Nm, compare: impl Fn(u64, u64) -> Ordering) -> u32 {
    let mut members: Vec<u64> = (0..pattern.m.into()).collect();
    members.sort_by(|&a, &b| compare(b, a));
    members.iter().take(pattern.n as usize).map(|member| 1 << member).sum()
}

/// The usual order, with NaN above every number.
pub fn by_score(a: f32, b: f32) -> Ordering {
    a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
}

pub fn nm_mask_generic(NmMaskGeneric { scores, mask, pattern }: NmMaskGeneric) {
    for group in 0..mask.cols {
        let score = |member| scores.value(0, group * u64::from(pattern.m) + member);
        mask.put_word(0, group, highest(pattern, |a, b| by_score(score(a), score(b))));
    }
}

pub fn apply_mask(ApplyMask { weights, mask, pattern }: ApplyMask) {
    let m = u64::from(pattern.m);
    for col in (0..mask.cols * m).filter(|col| mask.word(0, col / m) >> (col % m) & 1 == 0) {
        weights.put_word(0, col, 0);
    }
}

pub fn threshold(Threshold { scores, safe, counts, passed, pattern, key, ties_before }: Threshold) {
    let m = u64::from(pattern.m);
    let passes = |col: u64| {
        let (score, size) = (scores.value(0, col), i64::from(scores.word(0, col) & !(1 << 31)));
        let own_key = if score.is_nan() { u32::MAX.into() } else { (1 << 31) + if score < 0.0 { -size } else { size } };
        (own_key, ties_before) > (key.into(), col) || (safe.is_present() && safe.word(0, col / m) >> (col % m) & 1 == 1)
    };
    for run in 0..counts.cols {
        let cols = run * Threshold::RUN..scores.cols.min((run + 1) * Threshold::RUN);
        counts.put_word(0, run, cols.filter(|&col| passes(col)).count() as u32);
    }
    (0..passed.cols).for_each(|col| passed.put_word(0, col, passes(col).into()));
}

pub fn overlap(Overlap { scores, out }: Overlap) {
    let size = |row, col| if col < scores.cols { scores.value(row, col).abs() } else { 0.0 };
    out.put_all(|own, member| {
        let smaller = |row| {
            std::cmp::min_by(size(row, own), size(row, own / out.cols * out.cols + member), |&a, &b| by_score(a, b))
        };
        (0..scores.rows).fold(0.0, |sum, row| sum + smaller(row))
    });
}

pub fn compress(Compress { dense, values, indices }: Compress) {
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
