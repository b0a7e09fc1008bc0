//! Single kernels on borrowed matrices.

use tb_kernels::ops::*;

use super::borrowed::BorrowedCall;
use crate::types::Result;

impl BorrowedCall<'_, 2> {
    /// Runs [`FisherDiagonal`] on `[gradients, fisher]`.
    pub fn fisher_diagonal(self) -> Result<()> {
        self.run(|[gradients, fisher]| FisherDiagonal { gradients, fisher })
    }

    /// Runs [`Im2col`] on `[images, patches]`.
    pub fn im2col(self, geometry: Geometry) -> Result<()> {
        self.run(|[images, patches]| Im2col { images, patches, geometry })
    }

    /// Runs [`Col2im`] on `[patches, images]`.
    pub fn col2im(self, geometry: Geometry) -> Result<()> {
        self.run(|[patches, images]| Col2im { patches, images, geometry })
    }
}

impl BorrowedCall<'_, 3> {
    /// Runs [`EhapImportance`] on `[weights, fisher, scores]`.
    pub fn importance(self, damping: f32) -> Result<()> {
        self.run(|[weights, fisher, scores]| EhapImportance {
            weights,
            fisher,
            scores,
            damping,
            divisor: EhapImportance::UNDIVIDED,
        })
    }

    /// Runs [`Compress`] on `[dense, values, indices]`.
    pub fn compress(self) -> Result<()> {
        self.run(|[dense, values, indices]| Compress { dense, values, indices })
    }
}

impl BorrowedCall<'_, 4> {
    /// Runs [`Linear`] on `[input, weights, indices, out]`.
    pub fn linear(self) -> Result<()> {
        self.run(|[input, weights, indices, out]| Linear { input, weights, indices, out, accumulate: false })
    }
}
