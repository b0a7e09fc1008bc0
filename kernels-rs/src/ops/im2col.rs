use crate::PerItem;
use crate::matrix::{CHUNK, Matrix, chunk_of};

/// Lays out the inputs of a convolution as the rows of a GEMM. What lies in the padding is 0.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Im2col {
    /// A row for each image, channel by channel and then line by line; any float.
    pub images: Matrix,
    /// Output: a row for each place in each image. Its columns go tap by tap, and within a tap channel by channel, so
    /// that groups of N:M run along the channels. Any float.
    pub patches: Matrix,
    /// The shape of the convolution.
    pub geometry: Geometry,
}

per_item_entry!(im2col: Im2col);

impl PerItem for Im2col {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.patches.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let (Geometry { channels, axes: [down, across] }, col) = (self.geometry, index * CHUNK as u64);
        let (image, [y, x]) = split(row, down.places(), across.places());
        let (mut tap_y, [mut tap_x, mut channel]) = split(col, across.taps, channels);
        let value = |_| {
            let (y, x) = (down.pixel(y, tap_y as u32), across.pixel(x, tap_x));
            let is_inside = tap_y < down.taps.into() && y < down.pixels && x < across.pixels;
            let value = if is_inside {
                self.images.get(image, ((channel * down.pixels + y) * across.pixels + x).into())
            } else {
                0.0
            };
            channel += 1;
            if channel == channels {
                (channel, tap_x) = (0, tap_x + 1);
            }
            if tap_x == across.taps {
                (tap_x, tap_y) = (0, tap_y + 1);
            }
            value
        };
        self.patches.store(row, col, chunk_of(value));
    }
}

/// A convolution along one axis.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    /// The image's length.
    pub pixels: u32,
    /// The filter's length.
    pub taps: u32,
    /// Pixels from one place of the filter to the next.
    pub stride: u32,
    /// Pixels from one tap to the next.
    pub dilation: u32,
    /// Zeros before the image, and after it.
    pub padding: [u32; 2],
}

/// The shape of a convolution's input. With several groups, it is that of one.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// Input channels.
    pub channels: u32,
    /// Down, then across.
    pub axes: [Axis; 2],
}

impl Axis {
    /// The output's length.
    #[inline(always)]
    pub fn places(&self) -> u32 {
        let (padded, span) = (self.pixels + self.padding[0] + self.padding[1], (self.taps - 1) * self.dilation + 1);
        if padded < span { 0 } else { (padded - span) / self.stride.max(1) + 1 }
    }

    /// The pixel under a tap when the filter is at a place. In the padding, it is beyond the last pixel.
    #[inline(always)]
    fn pixel(&self, place: u32, tap: u32) -> u32 {
        (place * self.stride + tap * self.dilation).wrapping_sub(self.padding[0])
    }
}

/// Splits a flat index into three, of which the two inner ones have these lengths.
#[inline(always)]
pub(super) fn split(index: u64, middle: u32, inner: u32) -> (u64, [u32; 2]) {
    let area = (u64::from(middle) * u64::from(inner)).max(1);
    let rest = (index % area) as u32;
    (index / area, [rest / inner.max(1), rest % inner.max(1)])
}
