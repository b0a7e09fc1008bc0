//! Optimizer steps, with a fixed mask or a moving one.

use tb_kernels::ops::*;

use super::checks::{FLOAT, absent_or, all, is, masks_whole_groups, shape};
use super::elements::{Elements, by_score, highest};
use super::operation::Operation;
use crate::types::DType::{Bf16, F32};
use crate::types::Matrix;

impl Operation for OptimizerStep {
    fn is_valid(&self) -> bool {
        let kept =
            (1, if self.mask.is_present() { self.mask.cols * u64::from(self.pattern.n) } else { self.weights.cols });
        is(self.weights, FLOAT, (1, self.weights.cols))
            && is(self.gradient, &[F32], shape(self.weights))
            && (!self.mask.is_present() || masks_whole_groups(self.mask, self.weights, self.pattern))
            && is(self.master, &[F32], kept)
            && is(self.momentum, &[Bf16], kept)
            && absent_or(self.variance, &[Bf16], kept)
    }

    unsafe fn reference(self) {
        let (m, [beta1, beta2]) = (u64::from(self.pattern.m), self.betas);
        let is_kept = |col: u64| !self.mask.is_present() || self.mask.word(0, col / m) >> (col % m) & 1 == 1;
        for (slot, col) in (0..).zip((0..self.weights.cols).filter(|&col| is_kept(col))) {
            let old = |state: Matrix| if self.is_first { 0.0 } else { state.value(0, slot) };
            let most = if self.variance.is_present() { self.clip * old(self.variance).sqrt() } else { 0.0 };
            let g = self.gradient.value(0, col);
            let g = if most > 0.0 { g.clamp(-most, most) } else { g };
            let mut direction = beta1.mul_add(old(self.momentum), (1.0 - beta1) * g);
            self.momentum.put(0, slot, direction);
            if self.variance.is_present() {
                let variance = beta2.mul_add(old(self.variance), ((1.0 - beta2) * g) * g);
                self.variance.put(0, slot, variance);
                direction /= variance.sqrt() + OptimizerStep::EPSILON;
            }
            let weight = if self.is_first { self.weights.value(0, col) } else { self.master.value(0, slot) };
            self.master.put(0, slot, (-self.learning_rate).mul_add(direction, weight));
            self.weights.put(0, col, self.master.value(0, slot));
        }
        (0..self.weights.cols).filter(|&col| !is_kept(col)).for_each(|col| self.weights.put(0, col, 0.0));
    }
}

impl Operation for MaskStep {
    fn is_valid(&self) -> bool {
        is(self.weights, FLOAT, (1, self.weights.cols))
            && masks_whole_groups(self.mask, self.weights, self.pattern)
            && all(&[self.gradient, self.master], &[F32], shape(self.weights))
            && all(&[self.momentum, self.variance], &[Bf16], shape(self.weights))
    }

    unsafe fn reference(self) {
        let Self { gradient, mask, weights, master, momentum, variance, pattern, learning_rate, betas, .. } = self;
        let unmasked = OptimizerStep {
            gradient,
            mask: Matrix::ABSENT,
            weights,
            master,
            momentum,
            variance,
            pattern,
            learning_rate,
            betas,
            clip: self.clip,
            is_first: self.is_first,
        };
        // SAFETY: these are this operation's own matrices, and their shapes are those of a step without a mask.
        unsafe { unmasked.reference() };
        let m = u64::from(pattern.m);
        let is_kept = |col: u64| mask.word(0, col / m) >> (col % m) & 1 == 1;
        master.put_all(|_, col| if is_kept(col) { master.value(0, col) } else { master.value(0, col) * self.fade });
        for group in 0..mask.cols {
            let saliency = |member: u64| {
                let col = group * m + member;
                (master.value(0, col) * master.value(0, col)) * variance.value(0, col)
            };
            mask.put_word(0, group, highest(pattern, |a, b| by_score(saliency(a), saliency(b))));
        }
        weights.put_all(|_, col| if is_kept(col) { master.value(0, col) } else { 0.0 });
    }
}
