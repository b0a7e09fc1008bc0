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

impl PerItem for Im2col {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.geometry.extent(self.images.rows, self.geometry.axes.map(|axis| axis.padded_pixels()))
    }

    /// Reads a pixel of the padded image once, and copies it to each tap that lies on it.
    #[inline(always)]
    unsafe fn item(&self, image: u64, index: u64) {
        let Geometry { channels, axes: [down, across] } = self.geometry;
        let padded = [down.padded_pixels(), across.padded_pixels()];
        let Some((_, [y, x], channel)) = self.geometry.locate(index, padded) else { return };
        let (count, mut values) = ((channels - channel).min(CHUNK as u32), [0.0; CHUNK]);
        let [line, pixel] = [y.wrapping_sub(down.padding[0]), x.wrapping_sub(across.padding[0])];
        if line < down.pixels && pixel < across.pixels {
            // Past the last channel, that one is read again and not stored.
            let col = |i: usize| ((channel + (i as u32).min(count - 1)) * down.pixels + line) * across.pixels + pixel;
            let load = |dtype| chunk_of(|i| self.images.known(dtype).get(image, col(i).into()));
            values = match self.images.dtype {
                DType::F16 => load(DType::F16),
                DType::Bf16 => load(DType::Bf16),
                _ => load(DType::F32),
            };
        }
        let (places, words) = ([down.places(), across.places()], self.patches.narrow(values));
        for tap_y in 0..down.taps {
            let Some(y) = down.place_of(y, tap_y).filter(|&y| y < places[0]) else { continue };
            let line = (image * u64::from(places[0]) + u64::from(y)) * u64::from(places[1]);
            for tap_x in 0..across.taps {
                if let Some(x) = across.place_of(x, tap_x).filter(|&x| x < places[1]) {
                    let col = (tap_y * across.taps + tap_x) * channels + channel;
                    self.patches.window(line + u64::from(x), col.into(), 1, count.into()).store_words(0, 0, words);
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
        let (padded, span) = (self.padded_pixels(), (self.taps - 1) * self.dilation + 1);
        if padded < span { 0 } else { (padded - span) / self.stride.max(1) + 1 }
    }

    #[inline(always)]
    fn padded_pixels(&self) -> u32 {
        self.pixels + self.padding[0] + self.padding[1]
    }

    /// Where the filter is when this tap lies on this pixel of the padded image. That may be beyond the last place.
    #[inline(always)]
    pub(super) fn place_of(&self, pixel: u32, tap: u32) -> Option<u32> {
        let (start, stride) = (pixel.checked_sub(tap * self.dilation)?, self.stride.max(1));
        if stride == 1 { Some(start) } else { start.is_multiple_of(stride).then_some(start / stride) }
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
