use crate::PerItem;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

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

/// The taps whose loads a thread has in flight.
pub(super) const IN_FLIGHT: usize = 3;

impl PerItem for Im2col {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.geometry.extent(self.images.rows, self.geometry.axes.map(|axis| axis.places()))
    }

    #[inline(always)]
    unsafe fn item(&self, image: u64, index: u64) {
        let Geometry { channels, axes: [down, across] } = self.geometry;
        let (places, area) = ([down.places(), across.places()], down.pixels * across.pixels);
        let Some((place, [y, x], channel)) = self.geometry.locate(index, places) else { return };
        let row = image * u64::from(places[0] * places[1]) + u64::from(place);
        let count = (channels - channel).min(CHUNK as u32);
        // Past the last channel, that one is read again and not stored.
        let planes: [u32; CHUNK] = core::array::from_fn(|i| (channel + (i as u32).min(count - 1)) * area);
        let mut out = self.patches.window(row, channel.into(), 1, count.into());
        for tap_y in 0..down.taps {
            let y = down.pixel(y, tap_y);
            for first in (0..across.taps).step_by(IN_FLIGHT) {
                let mut values = [[0.0; CHUNK]; IN_FLIGHT];
                let mut load = |dtype| {
                    for turn in 0..IN_FLIGHT {
                        let x = across.pixel(x, first + turn as u32);
                        if y < down.pixels && x < across.pixels {
                            let pixel = y * across.pixels + x;
                            values[turn] = chunk_of(|i| self.images.known(dtype).get(image, (planes[i] + pixel).into()));
                        }
                    }
                };
                match self.images.dtype {
                    DType::F16 => load(DType::F16),
                    DType::Bf16 => load(DType::Bf16),
                    _ => load(DType::F32),
                }
                for turn in 0..IN_FLIGHT {
                    if first + (turn as u32) < across.taps {
                        out.store(0, 0, values[turn]);
                        out.address = out.at(0, channels.into());
                    }
                }
            }
        }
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

/// Images run along their pixels and patches along their channels. So a warp takes this many neighbouring positions of
/// four chunks of channels, and uses whole sectors of both.
const NEIGHBOURS: u32 = 8;

impl Geometry {
    /// The extent of a kernel that has an item for each chunk of channels at each position of a grid.
    #[inline(always)]
    pub(super) fn extent(&self, images: u64, [lines, length]: [u32; 2]) -> (u64, u64) {
        (
            images,
            u64::from((lines * length).next_multiple_of(NEIGHBOURS)) * u64::from(self.channels.div_ceil(CHUNK as u32)),
        )
    }

    /// Such an item's position, as a number and along both axes, and its first channel.
    #[inline(always)]
    pub(super) fn locate(&self, index: u64, [lines, length]: [u32; 2]) -> Option<(u32, [u32; 2], u32)> {
        let (chunks, run) = (self.channels.div_ceil(CHUNK as u32).max(1), (index / u64::from(NEIGHBOURS)) as u32);
        let (position, channel) = (run / chunks * NEIGHBOURS + index as u32 % NEIGHBOURS, run % chunks * CHUNK as u32);
        (position < lines * length).then_some((position, [position / length.max(1), position % length.max(1)], channel))
    }
}
