use super::AttentionDecode;
use crate::Kernel;
use crate::flash::{OnlineSoftmax, Tile, buffer, cap_scores, fill_buffer, mask_columns_from, store_strip};
use crate::intrinsics::*;
use crate::matrix::{CHUNK, Matrix};
use crate::panel::{self, swizzle};
use crate::tile_gemm::{MmaSync, TileGemm, WHOLE};

/// An [`AttentionDecode`] of the widest heads.
///
/// A block takes a group of queries, which are the rows of one strip. Every warp has all scores, and a third of the output's
/// columns. Keys that are also the values, as in the cache of latent attention, are read once for both GEMMs.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct WideDecode(pub AttentionDecode);

const PANELS: usize = (AttentionDecode::MAX_HEAD_DIM / panel::SIDE) as usize;
/// The panels of the output that a warp has. The last warp has none, and only loads.
const OWN_PANELS: usize = 3;
const THREADS: u32 = 4 * WARP;
/// The queries lie after the page, in 16 rows for each of its panels.
const QUERIES_AT: u32 = PANELS as u32 * panel::BYTES;
const STRIP_BYTES: u32 = 16 * panel::ROW_BYTES;
const _: () = assert!(PANELS == 3 * OWN_PANELS && THREADS == 16 * 8, "a thread has one chunk of each strip");

entry!(attention_decode_wide: WideDecode, threads = THREADS, resident = 2,
    shared = QUERIES_AT + PANELS as u32 * STRIP_BYTES, blocks = |this| this.0.groups());

impl Kernel for WideDecode {
    #[inline(always)]
    unsafe fn run(&self) {
        let (group, page) = (self.0.group(block_index().into()), buffer::<PANELS>(0));
        let strip = |index: u32| panel::Panel(shared_base() + QUERIES_AT + index * STRIP_BYTES);
        for index in 0..PANELS as u32 {
            let (row, chunk) = (thread_index() / 8, thread_index() % 8);
            let col = u64::from(index * panel::SIDE + chunk * CHUNK as u32);
            let is_inside = u64::from(row) < group.queries.rows && col < group.queries.cols;
            let [a, b, c, d, ..] = if is_inside { group.queries.load_words(row.into(), col) } else { [0; CHUNK] };
            store_shared_128(strip(index).0 + swizzle(row, chunk), [a, b, c, d]);
        }
        let (mut softmax, mut sums) = (OnlineSoftmax::new(self.0.scale), [[[[0.0; 4]; 8]; OWN_PANELS]]);
        let (first, mut position) = (uniform_warp() * OWN_PANELS as u32, group.start);
        while position < group.end {
            let [keys, values] = group.rest_of_page(position);
            position += keys.rows as u32;
            let load = |rows: &Matrix| {
                sync_block();
                fill_buffer::<PANELS>(THREADS, 0, rows, 0);
                cp_async_commit();
                MmaSync::wait_for_loads();
            };
            load(&keys);
            let mut scores: [Tile; 1] = [[[0.0; 4]; 8]];
            if first < PANELS as u32 {
                for (index, k) in (0..4 * PANELS as u32).map(|slice| (slice / 4, slice % 4 * 16)) {
                    let a = strip(index).a_fragment::<false>(0, k);
                    for quarter in WHOLE {
                        let b = page.skip(index).b_fragments::<false>(16 * quarter as u32, k);
                        (0..2).for_each(|half| mma(&mut scores[0][2 * quarter + half], a, b[half]));
                    }
                }
                if self.0.cap != 0.0 {
                    cap_scores(&mut scores[0], self.0.cap / self.0.scale);
                }
                mask_columns_from(&mut scores[0], keys.rows as u32);
                softmax.update(&mut scores[0], &mut sums[0]);
            }
            if (values.address, values.stride) != (keys.address, keys.stride) {
                load(&values);
            }
            if first < PANELS as u32 {
                MmaSync::add_pv(&mut sums, &scores, page.skip(first), WHOLE);
            }
        }
        let (factors, left) = (softmax.finish().0, u64::from(first * panel::SIDE));
        if left < group.out.cols {
            store_strip(&group.out.window(0, left, group.out.rows, group.out.cols - left), 0, &sums[0], factors);
        }
    }
}
