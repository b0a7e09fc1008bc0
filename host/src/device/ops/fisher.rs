//! The Fisher diagonal, and EHAP's importance scores.

use tb_kernels::ops::*;

use super::checks::{FLOAT, absent_or, all, is, shape};
use super::elements::Elements;
use super::operation::Operation;

impl Operation for FisherDiagonal {
    fn is_valid(&self) -> bool {
        is(self.gradients, FLOAT, shape(self.gradients)) && is(self.fisher, FLOAT, (1, self.gradients.cols))
    }

    unsafe fn reference(self) {
        let Self { gradients, fisher } = self;
        if gradients.rows > 0 {
            let column = |col| (0..gradients.rows).map(move |row| gradients.value(row, col));
            fisher.put_all(|_, col| column(col).fold(0.0, |sum, g| g.mul_add(g, sum)));
        }
    }
}

impl Operation for FisherAccumulate {
    fn is_valid(&self) -> bool {
        all(&[self.gradients, self.fisher], FLOAT, (1, self.fisher.cols))
    }

    unsafe fn reference(self) {
        let Self { gradients, fisher, alpha, decay } = self;
        fisher.put_all(|_, col| {
            let g = gradients.value(0, col);
            (alpha * g).mul_add(g, fisher.value(0, col) * decay)
        });
    }
}

impl Operation for EhapImportance {
    fn is_valid(&self) -> bool {
        all(&[self.weights, self.scores], FLOAT, (1, self.scores.cols))
            && absent_or(self.fisher, FLOAT, shape(self.scores))
    }

    unsafe fn reference(self) {
        let Self { weights, fisher, scores, damping, divisor } = self;
        scores.put_all(|_, col| {
            let square = weights.value(0, col) * weights.value(0, col);
            match fisher.is_present() {
                false => square,
                true if divisor == EhapImportance::UNDIVIDED => square * (fisher.value(0, col) + damping),
                true => square * (fisher.value(0, col) + damping) / (divisor[0] + divisor[1] * square),
            }
        });
    }
}
