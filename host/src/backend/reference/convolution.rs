//! Between images and the patches that a convolution reads.

use tb_kernels::ops::*;

use super::elements::Elements;

/// The image and the column there that an element of the patches is a copy of.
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

pub fn im2col(Im2col { images, patches, geometry }: Im2col) {
    patches.put_all(|row, col| source(geometry, row, col).map_or(0.0, |(image, pixel)| images.value(image, pixel)));
}

pub fn col2im(Col2im { patches, images, geometry }: Col2im) {
    let mut sums = vec![0.0; (images.rows * images.cols) as usize];
    for (row, col) in (0..patches.cols).flat_map(|col| (0..patches.rows).map(move |row| (row, col))) {
        if let Some((image, pixel)) = source(geometry, row, col) {
            sums[(image * images.cols + pixel) as usize] += patches.value(row, col);
        }
    }
    images.put_all(|image, pixel| sums[(image * images.cols + pixel) as usize]);
}
