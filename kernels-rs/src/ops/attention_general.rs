//! Attention with a sliding window, a soft cap or wide heads, forward and backward, by `mma.sync`.
//!
//! A head of any width passes through shared memory 128 channels at a time, and a block sums only 128 channels of one
//! result. So registers and shared memory do not grow with the width; the scores are computed again instead.

use core::f32::consts::LOG2_E;

use super::attention_backward::statistic;
use super::{Attention, AttentionBackward};
use crate::flash::*;
use crate::intrinsics::*;
use crate::matrix::Matrix;
use crate::panel::{self, SIDE};
use crate::tile_gemm::{MmaSync, TileGemm, WHOLE};
use crate::{Entry, Kernel};

const THREADS: u32 = 4 * WARP;
/// Channels in shared memory at once.
const SLICE: u32 = 2 * SIDE;
const _: () = assert!(THREADS / WARP * 16 == SIDE, "the warps' strips cover a tile");

/// Any [`Attention`].
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct GeneralAttention(pub Attention);

/// One gradient of any [`AttentionBackward`]: 0 is that of the queries, with the deltas, and must come first; 1 is
/// that of the keys, and 2 that of the values.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct GeneralBackward<const GRADIENT: usize>(pub AttentionBackward);

entry!(attention_general: GeneralAttention, threads = THREADS, resident = 2, shared = 4 * panel::BYTES,
    blocks = |this| this.0.heads_in_all_windows() * u64::from(blocks_in_head(&this.0)));

macro_rules! entries {
    ($($name:ident: $gradient:literal;)*) => {$(
        entry!($name: GeneralBackward<$gradient>, threads = THREADS, resident = 2, shared = 4 * panel::BYTES,
            blocks = |this| this.0.forward().heads_in_all_windows() / u64::from(this.members())
                * u64::from(blocks_in_head(&this.0.forward())));
    )*};
}

entries! {
    attention_general_queries: 0;
    attention_general_keys: 1;
    attention_general_values: 2;
}

#[inline(always)]
fn blocks_in_head(op: &Attention) -> u32 {
    op.window.div_ceil(SIDE) * op.head_dim.div_ceil(SLICE)
}

/// This block's head, the first of its 64 tokens, and the first of its channels.
#[inline(always)]
fn own_part(op: &Attention) -> (u32, u32, u32) {
    let (blocks, slices) = (blocks_in_head(op).max(1), op.head_dim.div_ceil(SLICE).max(1));
    let index = fresh_block_index();
    (index / blocks, index % blocks / slices * SIDE, index % slices * SLICE)
}

#[inline(always)]
fn from_channel(head: &Matrix, channel: u32) -> Matrix {
    head.window(0, channel.into(), head.rows, head.cols - u64::from(channel))
}

/// The dot products of 64 rows of one head with 64 of another.
///
/// # Safety
///
/// The whole block calls it, with live bf16 matrices of one width, and has two buffers of shared memory.
#[inline(always)]
unsafe fn qk(own: &Matrix, own_first: u32, other: &Matrix, other_first: u32) -> Tile {
    let (mut tile, mut channel) = ([[0.0; 4]; 8], 0);
    while u64::from(channel) < own.cols {
        sync_block();
        fill_buffer::<2>(THREADS, 0, &from_channel(own, channel), own_first);
        fill_buffer::<2>(THREADS, 1, &from_channel(other, channel), other_first);
        cp_async_commit();
        MmaSync::wait_for_loads();
        MmaSync::add_qk::<2, 1>(core::array::from_mut(&mut tile), buffer::<2>(0), buffer::<2>(1), WHOLE);
        channel += SLICE;
    }
    tile
}

/// `O += P V`, for the 64 rows of a head from `first` on.
///
/// # Safety
///
/// The whole block calls it, with a live bf16 matrix, and has a buffer of shared memory.
#[inline(always)]
unsafe fn add_pv(sums: &mut [[Tile; 2]; 1], weights: Tile, rows: &Matrix, first: u32) {
    sync_block();
    fill_buffer::<2>(THREADS, 0, rows, first);
    cp_async_commit();
    MmaSync::wait_for_loads();
    MmaSync::add_pv(sums, &[weights], buffer::<2>(0), WHOLE);
}

#[inline(always)]
fn apply_cap(op: &Attention, scores: &mut Tile) {
    if op.cap != 0.0 {
        cap_scores(scores, op.cap / op.scale);
    }
}

impl Kernel for GeneralAttention {
    #[inline(always)]
    unsafe fn run(&self) {
        let (op, (head, first, channel)) = (&self.0, own_part(&self.0));
        let [queries, keys, values, out] = op.head(head.into());
        let (mut softmax, mut sums) = (OnlineSoftmax::new(op.scale), [[[[0.0; 4]; 8]; 2]]);
        let (own, diagonal) = (first + warp() * 16, op.past + first);
        for step in 0..(diagonal - op.earliest_key(diagonal)).div_ceil(SIDE) + 1 {
            let other = diagonal - step * SIDE;
            let mut scores = qk(&queries, first, &keys, other);
            apply_cap(op, &mut scores);
            mask_scores(&mut scores, |ahead| !op.sees((op.past + own - other) as i32 - ahead));
            softmax.update(&mut scores, &mut sums[0]);
            add_pv(&mut sums, scores, &from_channel(&values, channel), other);
        }
        let (factors, lse) = softmax.finish();
        store_strip(&from_channel(&out, channel), own, &sums[0], factors);
        if channel == 0 {
            store_by_row(&op.lse, head, own, lse);
        }
    }
}

impl<const GRADIENT: usize> Kernel for GeneralBackward<GRADIENT>
where
    Self: Entry,
{
    #[inline(always)]
    unsafe fn run(&self) {
        let (op, mut sums) = (&self.0.forward(), [[[[0.0; 4]; 8]; 2]]);
        let (owner, first, channel) = own_part(op);
        let deltas = if GRADIENT == 0 { self.deltas(owner, first + warp() * 16, channel == 0) } else { [0.0; 2] };
        let others = match GRADIENT {
            0 => op.earliest_key(first) / SIDE * SIDE..first + 1,
            _ => first..op.window.min((first + SIDE - 1).saturating_add(op.sliding_window)),
        };
        for head in owner * self.members()..(owner + 1) * self.members() {
            let mut other = others.start;
            while other < others.end {
                let weights = self.weights(head, first, other, deltas);
                let ([queries, keys, ..], [.., d_out]) = (op.head(head.into()), self.0.gradients_of_head(head.into()));
                add_pv(&mut sums, weights, &from_channel(&[keys, queries, d_out][GRADIENT], channel), other);
                other += SIDE;
            }
        }
        let (owner, first, channel) = own_part(op);
        let out = from_channel(&self.0.gradients_of_head((owner * self.members()).into())[GRADIENT], channel);
        store_strip(&out, first + warp() * 16, &sums[0], [if GRADIENT == 2 { 1.0 } else { op.scale }; 2]);
    }
}

impl<const GRADIENT: usize> GeneralBackward<GRADIENT> {
    /// Query heads that add to one head of this gradient.
    #[inline(always)]
    fn members(&self) -> u32 {
        if GRADIENT == 0 { 1 } else { self.0.gqa_ratio() }
    }

    /// `p` for the values' gradient, and else `ds` but for its factor `scale`, with a row for each own token.
    ///
    /// # Safety
    ///
    /// The whole block calls it, under the contract of [`Kernel::run`], for a head of the operation.
    #[inline(always)]
    unsafe fn weights(&self, head: u32, first: u32, other: u32, own_deltas: [f32; 2]) -> Tile {
        let (op, own) = (&self.0.forward(), first + warp() * 16);
        let ([queries, keys, values, _], [.., d_out]) = (op.head(head.into()), self.0.gradients_of_head(head.into()));
        let between = |of_queries: &Matrix, of_keys: &Matrix| match GRADIENT {
            0 => qk(of_queries, first, of_keys, other),
            _ => qk(of_keys, first, of_queries, other),
        };
        let query = |j: usize, i: usize| match GRADIENT {
            0 => own + lane() / 4 + (i / 2 * 8) as u32,
            _ => other + fresh_thread_index() % 4 * 2 + (8 * j + i % 2) as u32,
        };
        let mut tile = between(&queries, &keys);
        apply_cap(op, &mut tile);
        let (apart, sign) = (own.wrapping_sub(other) as i32, if GRADIENT == 0 { 1 } else { -1 });
        mask_scores(&mut tile, |ahead| !op.sees(sign * (apart - ahead)));
        for_elements(|j, i| {
            let slope = if op.cap != 0.0 && GRADIENT != 2 { op.cap_slope(tile[j][i]) } else { 1.0 };
            let lse = statistic(&op.lse, head, query(j, i));
            tile[j][i] = fast_exp2(fma(tile[j][i], op.scale * LOG2_E, -lse)) * slope;
        });
        if GRADIENT != 2 {
            let d_weights = between(&d_out, &values);
            for_elements(|j, i| {
                let delta =
                    if GRADIENT == 0 { own_deltas[i / 2] } else { statistic(&self.0.deltas, head, query(j, i)) };
                tile[j][i] *= d_weights[j][i] - delta;
            });
        }
        tile
    }

    /// `d_out · out` for the lane's two rows of the strip from `own` on.
    ///
    /// # Safety
    ///
    /// The whole warp calls it, under the contract of [`Kernel::run`], for a head of the operation. Only one block
    /// `stores` for each strip.
    #[inline(always)]
    unsafe fn deltas(&self, head: u32, own: u32, stores: bool) -> [f32; 2] {
        let ([.., out], [.., d_out]) = (self.0.forward().head(head.into()), self.0.gradients_of_head(head.into()));
        let deltas = [0, 8].map(|below| {
            let (row, mut col, mut sum) = (u64::from(own + lane() / 4 + below), u64::from(lane() % 4 * 8), 0.0);
            while row < out.rows && col < out.cols {
                let (a, b) = (out.load(row, col), d_out.load(row, col));
                (sum, col) = ((0..8).fold(sum, |sum, i| fma(a[i], b[i], sum)), col + 32);
            }
            reduce_quad(sum, |a, b| a + b)
        });
        if stores {
            store_by_row(&self.0.deltas, head, own, deltas);
        }
        deltas
    }
}
