use core::f32::consts::LOG2_E;

use super::{Attention, AttentionDecode};
use crate::flash::soft_capped;
use crate::intrinsics::*;
use crate::matrix::{CHUNK, Matrix, chunk_of};
use crate::{Entry, Kernel};

/// Any [`AttentionDecode`] of heads up to `64 CHUNKS` wide, with a block for each query, so that a long KV cache is
/// fetched by many warps at once.
///
/// Eight lanes share a key, and keep an online softmax of their own. Their results are merged in a fixed order.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct DecodeByBlock<const CHUNKS: usize>(pub AttentionDecode);

const LANES_PER_KEY: u32 = 8;
/// For each warp in shared memory: its sums, its largest score and its total.
const PITCH: u32 = 256 + 2;
const _: () = assert!(LANES_PER_KEY == 8, "the shuffles are written out for this many lanes");
const _: () = assert!(PITCH - 2 >= Attention::MAX_HEAD_DIM, "a warp's sums have room for the widest head");

entry!(attention_decode_block_128: DecodeByBlock<2>, threads = 512, resident = 1, shared = 16 * PITCH * 4,
    blocks = |this| this.0.groups() * this.queries_in_group());
entry!(attention_decode_block_256: DecodeByBlock<4>, threads = 256, resident = 1, shared = 8 * PITCH * 4,
    blocks = |this| this.0.groups() * this.queries_in_group());

impl<const CHUNKS: usize> DecodeByBlock<CHUNKS> {
    #[inline(always)]
    fn queries_in_group(&self) -> u64 {
        self.0.gqa_ratio().clamp(1, AttentionDecode::GROUP)
    }

    /// This lane's part of a row, or zeros if there is no such row. It stays bf16, because widening would wait for the
    /// load.
    ///
    /// # Safety
    ///
    /// `head` is a live matrix of bf16.
    #[inline(always)]
    unsafe fn part(head: &Matrix, row: u64) -> [[u32; CHUNK]; CHUNKS] {
        core::array::from_fn(|chunk| {
            let col = u64::from(Self::first_channel(chunk));
            if row < head.rows && col < head.cols { head.load_words(row, col) } else { [0; CHUNK] }
        })
    }

    #[inline(always)]
    fn first_channel(chunk: usize) -> u32 {
        (chunk as u32 * LANES_PER_KEY + lane() % LANES_PER_KEY) * CHUNK as u32
    }
}

impl<const CHUNKS: usize> Kernel for DecodeByBlock<CHUNKS>
where
    Self: Entry,
{
    #[inline(always)]
    unsafe fn run(&self) {
        const { assert!(64 * CHUNKS as u32 <= Self::THREADS, "the merge has a thread for each channel") };
        let (op, members) = (&self.0, self.queries_in_group() as u32);
        let ([queries, keys, values, out], row) =
            (op.group((block_index() / members).into()), u64::from(block_index() % members));
        if row >= queries.rows {
            return;
        }
        let (query, mut sums) = (Self::part(&queries, row), [[0.0; CHUNK]; CHUNKS]);
        let fetch =
            |first: u64| [&keys, &values].map(|head| Self::part(head, first + u64::from(lane() / LANES_PER_KEY)));
        // Finite, so that lanes that see no key have weights of 0 and not NaN.
        let (mut max, mut total, mut first) = (f32::MIN, 0.0, u64::from(warp() * (WARP / LANES_PER_KEY)));
        let mut next = fetch(first);
        while first < keys.rows {
            let own = first + u64::from(lane() / LANES_PER_KEY);
            first += u64::from(Self::THREADS / LANES_PER_KEY);
            let [key, value] = core::mem::replace(&mut next, fetch(first));
            let [query, key, value] = [query, key, value].map(|part| part.map(|words| keys.widen(words)));
            let dot = (0..CHUNKS * CHUNK)
                .fold(0.0, |sum, i| fma(query[i / CHUNK][i % CHUNK], key[i / CHUNK][i % CHUNK], sum));
            let dot = [1, 2, 4].into_iter().fold(dot, |sum, distance| sum + shuffle_xor(sum, distance));
            let score = if op.cap != 0.0 { soft_capped(dot, op.cap / op.scale) } else { dot } * (op.scale * LOG2_E);
            if own < keys.rows {
                let (factor, weight) = (fast_exp2(max - max.max(score)), fast_exp2(score - max.max(score)));
                (max, total) = (max.max(score), fma(total, factor, weight));
                for chunk in 0..CHUNKS {
                    sums[chunk] = chunk_of(|i| fma(weight, value[chunk][i], sums[chunk][i] * factor));
                }
            }
        }

        let warp_max = [8, 16].into_iter().fold(max, |max, distance| max.max(shuffle_xor(max, distance)));
        let factor = fast_exp2(max - warp_max);
        let joined =
            |value: f32| [8, 16].into_iter().fold(value * factor, |sum, distance| sum + shuffle_xor(sum, distance));
        let of_warp = |warp: u32| SharedFloats(shared_base()).skip(warp * PITCH);
        let (sums, total) = (sums.map(|chunk| chunk.map(joined)), joined(total));
        if lane() < LANES_PER_KEY {
            for i in 0..CHUNKS * CHUNK {
                of_warp(warp()).set(Self::first_channel(i / CHUNK) + (i % CHUNK) as u32, sums[i / CHUNK][i % CHUNK]);
            }
        }
        if lane() == 0 {
            of_warp(warp()).set(PITCH - 2, warp_max);
            of_warp(warp()).set(PITCH - 1, total);
        }
        sync_block();
        if u64::from(thread_index()) < out.cols {
            let warps = || (0..Self::THREADS / WARP).map(of_warp);
            let max = warps().fold(f32::MIN, |max, warp| max.max(warp.get(PITCH - 2)));
            let sum_of =
                |index| warps().fold(0.0, |sum, warp| fma(warp.get(index), fast_exp2(warp.get(PITCH - 2) - max), sum));
            out.set(row, thread_index().into(), sum_of(thread_index()) / sum_of(PITCH - 1));
        }
    }

    /// Prefetches the start of the KV cache, whose rows would otherwise each wait behind the next GEMM's weights.
    #[cfg(target_feature = "sm_90a")]
    #[inline(always)]
    unsafe fn prefetch(&self) {
        let [_, keys, values, _] = self.0.group(u64::from(fresh_block_index()) / self.queries_in_group());
        for col in [0, 64, 128, 192] {
            if u64::from(thread_index()) < keys.rows && col < keys.cols {
                [keys, values].iter().for_each(|head| prefetch_line(head.at(thread_index().into(), col)));
            }
        }
    }
}
