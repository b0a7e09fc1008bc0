//! im2col and col2im, which turn a convolution into a GEMM.

use tb_kernels::ops::*;

use super::checks::{FLOAT, is};
use super::elements::Elements;
use super::operation::Operation;
use crate::types::Matrix;

impl Operation for Im2col {
    fn is_valid(&self) -> bool {
        fits_geometry(self.images, self.patches, self.geometry)
    }

    unsafe fn reference(self) {
        let Self { images, patches, geometry } = self;
        patches.put_all(|row, col| source(geometry, row, col).map_or(0.0, |(image, pixel)| images.value(image, pixel)));
    }
}

impl Operation for Col2im {
    fn is_valid(&self) -> bool {
        fits_geometry(self.images, self.patches, self.geometry)
    }

    unsafe fn reference(self) {
        let Self { patches, images, geometry } = self;
        let mut sums = vec![0.0; (images.rows * images.cols) as usize];
        for (row, col) in (0..patches.cols).flat_map(|col| (0..patches.rows).map(move |row| (row, col))) {
            if let Some((image, pixel)) = source(geometry, row, col) {
                sums[(image * images.cols + pixel) as usize] += patches.value(row, col);
            }
        }
        images.put_all(|image, pixel| sums[(image * images.cols + pixel) as usize]);
    }
}

fn fits_geometry(images: Matrix, patches: Matrix, Geometry { channels, axes }: Geometry) -> bool {
    let is_sane = |axis: &Axis| {
        [axis.pixels, axis.taps, axis.stride, axis.dilation].iter().all(|size| (1..1 << 15).contains(size))
            && axis.padding.iter().all(|&zeros| zeros < 1 << 15)
    };
    let area = |side: fn(&Axis) -> u32| u64::from(side(&axes[0])) * u64::from(side(&axes[1]));
    axes.iter().all(is_sane)
        && is(images, FLOAT, (images.rows, u64::from(channels) * area(|axis| axis.pixels)))
        && is(
            patches,
            FLOAT,
            (images.rows.saturating_mul(area(Axis::places)), u64::from(channels) * area(|axis| axis.taps)),
        )
        && images.cols.max(patches.cols) < 1 << 32
}

/// The image, and the column within it, that an element of the patches copies. Padding has none.
fn source(Geometry { channels, axes: [down, across] }: Geometry, row: u64, col: u64) -> Option<(u64, u64)> {
    let along = |axis: Axis, place: u64, tap: u64| {
        let padded = place % u64::from(axis.places()) * u64::from(axis.stride)
            + tap % u64::from(axis.taps) * u64::from(axis.dilation);
        padded.checked_sub(axis.padding[0].into()).filter(|&pixel| pixel < axis.pixels.into())
    };
    let (line, tap, channel) = (row / u64::from(across.places()), col / u64::from(channels), col % u64::from(channels));
    let (y, x) = (along(down, line, tap / u64::from(across.taps))?, along(across, row, tap)?);
    Some((line / u64::from(down.places()), (channel * u64::from(down.pixels) + y) * u64::from(across.pixels) + x))
}
