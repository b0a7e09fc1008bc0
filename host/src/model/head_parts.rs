//! Moves one part of each head between the layouts that layers write and kernels read.

use tb_kernels::ops::{Convert, CopyHeads};

use crate::device::{Engine, View};
use crate::types::{Matrix, Result};

/// Where each head has some part: in a matrix from a column on, and so many columns after the head before it. With a pitch
/// of 0 all heads share the part.
#[derive(Clone, Copy)]
pub(super) struct Parts {
    matrix: Matrix,
    first: u64,
    pub pitch: u64,
}

pub(super) fn parts(matrix: Matrix, first: u64, pitch: u64) -> Parts {
    Parts { matrix, first, pitch }
}

impl Parts {
    /// The columns from the first part to the end of the last.
    pub fn span(self, heads: u64, width: u64) -> Matrix {
        self.matrix.cols_in(self.first..self.first + (heads - 1) * self.pitch + width)
    }
}

/// Copies each head's part from the first layout to the second, or in a backward pass the other way. A shared part gets the sum.
pub(super) fn copy_parts(
    engine: &Engine,
    heads: u64,
    width: u64,
    mut layouts: [Parts; 2],
    backward: bool,
) -> Result<()> {
    if backward {
        layouts.reverse();
    }
    let ([source, out], pitches) = (layouts.map(|own| own.span(heads, width)), layouts.map(|own| own.pitch as u32));
    engine.run(CopyHeads { source, out, heads: heads as u32, width: width as u32, pitches })
}

pub(super) fn copy(engine: &Engine, source: Matrix, out: Matrix) -> Result<()> {
    engine.run(Convert { source, out, reverse: false })
}
