//! A linear layer of tens of tokens in any format, by `mma.sync`, for any card from sm_80 up.
//!
//! The weights are the A operand, since only that can be sparse, so a block computes the transpose of its tile.

use super::AnyLinear;
use crate::intrinsics::*;
use crate::launch::PORTABLE_SHARED_BYTES;
use crate::layer_tiles::{self, FEATURES, Part, Schedule, Sums};
use crate::panel::{self, Panel, swizzle};
use crate::stream_k::StreamK;
use crate::weight_tile::{Tiling, WeightTile};
use crate::{DType, Entry, Kernel};

/// The kernel for fields of `BITS`, and tiles of `TOKENS`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct StreamMma<const BITS: u32, const IS_SPARSE: bool, const TOKENS: u32, S = StreamK> {
    op: AnyLinear,
    pub(super) schedule: S,
}

const THREADS: u32 = layer_tiles::WARPS * WARP;

impl<const BITS: u32, const IS_SPARSE: bool, const TOKENS: u32, S: Schedule> Tiling
    for StreamMma<BITS, IS_SPARSE, TOKENS, S>
{
    const BITS: u32 = BITS;
    const IS_SPARSE: bool = IS_SPARSE;
    const ROWS: u32 = FEATURES;
    const MAX_DEPTH: u32 = 128;
}

macro_rules! entries {
    ($($name:ident: $bits:literal, $is_sparse:literal, $tokens:literal;)*) => {$(
        entry!($name: StreamMma<$bits, $is_sparse, $tokens>, threads = THREADS, resident = 1,
            shared = Self::RING_BYTES, blocks = |this| this.schedule.blocks());
    )*};
}

entries! {
    stream_mma_4_16: 4, false, 16;
    stream_mma_4_64: 4, false, 64;
    stream_mma_8_16: 8, false, 16;
    stream_mma_8_64: 8, false, 64;
    stream_mma_16_16: 16, false, 16;
    stream_mma_16_64: 16, false, 64;
    stream_mma_sparse_4_16: 4, true, 16;
    stream_mma_sparse_4_64: 4, true, 64;
    stream_mma_sparse_8_16: 8, true, 16;
    stream_mma_sparse_8_64: 8, true, 64;
    stream_mma_sparse_16_16: 16, true, 16;
    stream_mma_sparse_16_64: 16, true, 64;
}

impl<const BITS: u32, const IS_SPARSE: bool, const TOKENS: u32, S: Schedule> StreamMma<BITS, IS_SPARSE, TOKENS, S> {
    /// A stage has the tokens, in swizzled rows of 64 steps of K, and then the weights.
    const INPUT_BYTES: u32 = 2 * TOKENS * Self::DEPTH;
    const STAGE_BYTES: u32 = Self::INPUT_BYTES + Self::BYTES;
    const STAGES: u32 = PORTABLE_SHARED_BYTES / Self::STAGE_BYTES;
    pub(super) const RING_BYTES: u32 = Self::STAGES * Self::STAGE_BYTES;

    /// Plans for a layer in the kernel's format.
    pub fn new(op: &AnyLinear, multiprocessors: u32, input: S::Input) -> Self {
        Self { op: *op, schedule: S::new(op, [TOKENS, Self::DEPTH, 1], multiprocessors, input) }
    }

    /// The tokens and the weights of a step.
    #[inline(always)]
    fn stage(&self, step: u32) -> (u32, WeightTile<Self>) {
        let address = shared_base() + step % Self::STAGES * Self::STAGE_BYTES;
        (address, WeightTile::new(&self.op, address + Self::INPUT_BYTES, step))
    }

    /// # Safety
    ///
    /// The whole block calls it, under the contract of [`Kernel::run`], and nothing uses the step's stage.
    #[inline(always)]
    unsafe fn fill(&self, part: &Part, step: u32) {
        let ((tokens, weights), input) = (self.stage(step), self.op.linear.input.known(DType::Bf16));
        weights.fill::<THREADS>(&self.op, |row| part.first_weights() + row);
        let pieces = Self::DEPTH / 8;
        for turn in 0..(TOKENS * pieces).div_ceil(THREADS) {
            let (row, piece) = (thread_index() / pieces + turn * (THREADS / pieces), thread_index() % pieces);
            let (token, col) =
                (u64::from(part.first_token::<TOKENS>() + row), u64::from(step * Self::DEPTH + 8 * piece));
            if row < TOKENS {
                let bytes = if token < input.rows && col < input.cols { 16 } else { 0 };
                cp_async(tokens + swizzle(piece / 8 * TOKENS + row, piece % 8), input.at(token, col), bytes);
            }
        }
    }

    /// Multiplies the first `sixteens` of a filled stage's tokens.
    ///
    /// # Safety
    ///
    /// The whole warp calls it, under the contract of [`Kernel::run`].
    #[inline(always)]
    unsafe fn multiply(&self, sums: &mut Sums, step: u32, sixteens: u32) {
        let ((tokens, weights), top) = (self.stage(step), 16 * warp());
        let (mut a, mut indices) = ([[[0; 4]; 4]; 2], [0; 2]);
        WeightTile::<Self>::specialized(
            &self.op,
            #[inline(always)]
            |variant| {
                (0..Self::FIELDS / 64).for_each(|pair| a[pair as usize] = weights.fragments(variant, top, 2 * pair, 2));
                indices = [0, 1].map(|run| if IS_SPARSE { weights.indices(variant, top, run) } else { 0 });
            },
        );
        for n in 0..TOKENS as usize / 16 {
            if n as u32 >= sixteens {
                continue;
            }
            let b = |k16: usize| {
                let rows = Panel(tokens + k16 as u32 / 4 * TOKENS * panel::ROW_BYTES);
                rows.b_fragments::<false>(16 * n as u32, k16 as u32 % 4 * 16)
            };
            for index in 0..Self::FIELDS as usize / 16 {
                let near = b(index << IS_SPARSE as u32);
                let far = if IS_SPARSE { b(2 * index + 1) } else { near };
                for (half, sums) in sums[2 * n..][..2].iter_mut().enumerate() {
                    let b = [near[half][0], near[half][1], far[half][0], far[half][1]];
                    match (IS_SPARSE, index % 2) {
                        (false, _) => mma(sums, a[index / 4][index % 4], near[half]),
                        (true, 0) => mma_sparse::<0>(sums, a[index / 4][index % 4], b, indices[index / 2 % 2]),
                        (true, _) => mma_sparse::<1>(sums, a[index / 4][index % 4], b, indices[index / 2 % 2]),
                    }
                }
            }
        }
    }
}

impl<const BITS: u32, const IS_SPARSE: bool, const TOKENS: u32, S: Schedule> Kernel
    for StreamMma<BITS, IS_SPARSE, TOKENS, S>
where
    Self: Entry,
{
    #[inline(always)]
    unsafe fn run(&self) {
        self.schedule.for_parts_of::<true>(
            block_index(),
            #[inline(always)]
            |part| {
                let sixteens = (part.end(&self.op) - part.first_token::<TOKENS>()).div_ceil(16);
                let (mut sums, lead) = (Sums::default(), Self::STAGES - 1);
                for ahead in part.steps.start..part.steps.end + lead {
                    cp_async_wait_for(lead - 1);
                    sync_block();
                    if ahead < part.steps.end {
                        self.fill(&part, ahead);
                    }
                    cp_async_commit();
                    if ahead >= part.steps.start + lead {
                        self.multiply(&mut sums, ahead - lead, sixteens);
                    }
                }
                self.schedule.finish::<TOKENS>(&self.op, &part, warp(), &mut sums);
            },
        );
    }
}
