use super::im2col::{Axis, Geometry, split};
use crate::PerItem;
use crate::matrix::Matrix;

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

impl PerItem for Col2im {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.images.rows, self.images.cols)
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let Geometry { channels, axes: [down, across] } = self.geometry;
        let ((channel, [y, x]), mut sum) = (split(index, down.pixels, across.pixels), 0.0);
        let places = [down.places(), across.places()];
        for tap_y in 0..down.taps {
            let Some(y) = place_of(&down, y, tap_y).filter(|&y| y < places[0]) else { continue };
            for tap_x in 0..across.taps {
                if let Some(x) = place_of(&across, x, tap_x).filter(|&x| x < places[1]) {
                    let patch = (row * u64::from(places[0]) + u64::from(y)) * u64::from(places[1]) + u64::from(x);
                    sum += self.patches.get(patch, u64::from((tap_y * across.taps + tap_x) * channels) + channel);
                }
            }
        }
        self.images.set(row, index, sum);
    }
}

/// Where the filter is when this tap lies on this pixel.
#[inline(always)]
fn place_of(axis: &Axis, pixel: u32, tap: u32) -> Option<u32> {
    let (start, stride) = ((pixel + axis.padding[0]).checked_sub(tap * axis.dilation)?, axis.stride.max(1));
    if stride == 1 { Some(start) } else { start.is_multiple_of(stride).then_some(start / stride) }
}
