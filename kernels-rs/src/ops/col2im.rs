use super::im2col::Geometry;
use crate::PerItem;
use crate::matrix::{CHUNK, Matrix, chunk_of};

/// The adjoint of [`Im2col`](super::Im2col): from +0, each pixel adds its copies in the order of their taps.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Col2im {
    /// Any float.
    pub patches: Matrix,
    /// Output: any float.
    pub images: Matrix,
    /// The shape of the convolution.
    pub geometry: Geometry,
}

per_item_entry!(col2im: Col2im);

/// The taps whose loads a thread has in flight.
const IN_FLIGHT: usize = 3;

impl PerItem for Col2im {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.geometry.extent(self.images.rows, self.geometry.axes.map(|axis| axis.pixels))
    }

    #[inline(always)]
    unsafe fn item(&self, image: u64, index: u64) {
        let Geometry { channels, axes: [down, across] } = self.geometry;
        let Some((pixel, [y, x], channel)) = self.geometry.locate(index, [down.pixels, across.pixels]) else { return };
        let (places, mut sums) = ([down.places(), across.places()], [0.0; CHUNK]);
        for tap_y in 0..down.taps {
            let Some(y) = down.place_of(y + down.padding[0], tap_y).filter(|&y| y < places[0]) else { continue };
            let line = (image * u64::from(places[0]) + u64::from(y)) * u64::from(places[1]);
            for first in (0..across.taps).step_by(IN_FLIGHT) {
                // A sum that starts from +0 is never -0, so adding +0 for a tap that is not there changes nothing.
                let mut copies = [[0; CHUNK]; IN_FLIGHT];
                for turn in 0..IN_FLIGHT {
                    let tap_x = first + turn as u32;
                    if let Some(x) =
                        across.place_of(x + across.padding[0], tap_x).filter(|&x| x < places[1] && tap_x < across.taps)
                    {
                        let col = (tap_y * across.taps + tap_x) * channels;
                        copies[turn] = self
                            .patches
                            .window(line + u64::from(x), col.into(), 1, channels.into())
                            .load_words(0, channel.into());
                    }
                }
                for turn in 0..IN_FLIGHT {
                    let copy = self.patches.widen(copies[turn]);
                    sums = chunk_of(|i| sums[i] + copy[i]);
                }
            }
        }
        for i in 0..CHUNK {
            let (channel, sum) = (channel + i as u32, sums[i]);
            if channel < channels {
                self.images.set(image, (channel * down.pixels * across.pixels + pixel).into(), sum);
            }
        }
    }
}
