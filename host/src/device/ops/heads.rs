//! Copies and products of one part of each head.

use tb_kernels::ops::*;

use super::checks::{FLOAT, is};
use super::elements::Elements;
use super::operation::Operation;
use crate::types::DType::Bf16;

/// From the start of the first head's part to the end of the last one's.
fn span(heads: u32, pitch: u32, width: u32) -> u64 {
    u64::from(heads.saturating_sub(1)) * u64::from(pitch) + u64::from(width)
}

impl Operation for CopyHeads {
    fn is_valid(&self) -> bool {
        let Self { source, out, heads, width, pitches } = *self;
        let fits =
            |(own, pitch)| is(own, FLOAT, (out.rows, span(heads, pitch, width))) && (pitch == 0 || pitch >= width);
        heads > 0 && [source, out].into_iter().zip(pitches).all(fits)
    }

    unsafe fn reference(self) {
        let (Self { source, out, .. }, [from, to], heads) = (self, self.pitches.map(u64::from), u64::from(self.heads));
        for (row, col) in (0..out.rows).flat_map(|row| (0..self.width.into()).map(move |col| (row, col))) {
            let value = |head: u64| source.value(row, head * from + col);
            match to {
                0 => out.put(row, col, (1..heads).fold(value(0), |sum, head| sum + value(head))),
                _ => (0..heads).for_each(|head| out.put(row, head * to + col, value(head))),
            }
        }
    }
}

impl Operation for HeadProduct {
    fn is_valid(&self) -> bool {
        let Self { input, weights, out, heads, widths: [inputs, outputs], pitches, is_k_major } = *self;
        let [rows, cols] = if is_k_major { [outputs, inputs] } else { [inputs, outputs] };
        heads > 0
            && self.widths.iter().all(|width| width.is_multiple_of(8))
            && pitches[2] >= outputs
            && is(input, &[Bf16], (out.rows, span(heads, pitches[0], inputs)))
            && is(weights, &[Bf16], (span(heads, pitches[1], rows), cols.into()))
            && is(out, &[Bf16], (out.rows, span(heads, pitches[2], outputs)))
    }

    unsafe fn reference(self) {
        let (Self { input, weights, out, is_k_major, .. }, [inputs, outputs]) = (self, self.widths.map(u64::from));
        for (row, head) in (0..out.rows).flat_map(|row| (0..self.heads.into()).map(move |head: u64| (row, head))) {
            let [first, top, left] = self.pitches.map(|pitch| head * u64::from(pitch));
            let weight = |k, n| if is_k_major { weights.value(top + n, k) } else { weights.value(top + k, n) };
            for n in 0..outputs {
                out.put(
                    row,
                    left + n,
                    (0..inputs).fold(0.0, |sum, k| input.value(row, first + k).mul_add(weight(k, n), sum)),
                );
            }
        }
    }
}
