//! A linear layer of tens or hundreds of tokens in any format, by `wgmma`, for Hopper.
//!
//! The weights are the A operand, since only that can be sparse or come from registers, so a block computes the
//! transpose of its tile. Its two warpgroups fall into turns: one expands weights while the other's are multiplied.
//! The weights have a producer of their own, which starts while the kernel before this one still computes the tokens.

use super::AnyLinear;
use crate::launch::MAX_SHARED_BYTES;
use crate::matrix::Matrix;
use crate::panel;
use crate::pipeline::{self, Pipeline};
use crate::stream_k::{self, FEATURES, StreamK};
use crate::tma::{self, TensorMap};
use crate::weight_tile::{Tiling, WeightTile};
use crate::workspace::Workspace;

/// The kernel for fields of `BITS`, and tiles of `TOKENS`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct StreamWgmma<const BITS: u32, const IS_SPARSE: bool, const TOKENS: u32> {
    /// The three parts of the weights, and then the tokens.
    maps: [TensorMap; 4],
    op: AnyLinear,
    schedule: StreamK,
}

impl<const BITS: u32, const IS_SPARSE: bool, const TOKENS: u32> Tiling for StreamWgmma<BITS, IS_SPARSE, TOKENS> {
    const BITS: u32 = BITS;
    const IS_SPARSE: bool = IS_SPARSE;
    const ROWS: u32 = FEATURES;
    const MAX_DEPTH: u32 = if TOKENS <= 32 { 256 } else { 128 };
}

/// A stage has the tokens, in swizzled rows of 64 steps of K, and then the weights.
impl<const BITS: u32, const IS_SPARSE: bool, const TOKENS: u32> Pipeline for StreamWgmma<BITS, IS_SPARSE, TOKENS> {
    const STAGES: u32 = (MAX_SHARED_BYTES / Self::RESIDENT - 1024) / Self::STAGE_BYTES;
    const STAGE_BYTES: u32 = Self::INPUT_BYTES + Self::BYTES;
    const STAGES_AT: u32 = 0;
    const BARRIERS_AT: u32 = Self::STAGES_END;
    const CONSUMER_WARPS: u32 = stream_k::WARPS;
    const PRODUCER_WARPS: u32 = 2;
    // Wide tiles would be bound by reading their tokens from L2, so two blocks share them.
    const CLUSTER: u32 = if TOKENS <= 32 { 1 } else { 2 };
}

impl<const BITS: u32, const IS_SPARSE: bool, const TOKENS: u32> StreamWgmma<BITS, IS_SPARSE, TOKENS> {
    /// Narrow tiles leave half a multiprocessor to the next kernel, which can then load its weights meanwhile.
    const RESIDENT: u32 = if TOKENS <= 32 { 2 } else { 1 };
    const INPUT_BYTES: u32 = 2 * TOKENS * Self::DEPTH;

    /// Whether it takes a layer that is in its format.
    pub fn supports(op: &AnyLinear) -> bool {
        tma::can_load(&op.linear.input) && tma::can_load(&op.linear.weights) && WeightTile::<Self>::holds_scales(op)
    }

    /// Plans a supported layer. `encode` makes the [`TensorMap`] of a matrix, for boxes of so many rows and bytes.
    pub fn new<E>(
        op: &AnyLinear,
        multiprocessors: u32,
        workspace: Workspace,
        encode: impl Fn(&Matrix, u32, u32) -> Result<TensorMap, E>,
    ) -> Result<Self, E> {
        let mut maps = [encode(&op.linear.input, TOKENS / Self::CLUSTER, panel::ROW_BYTES)?; 4];
        for (part, matrix) in [op.linear.weights, op.linear.indices, op.scales].iter().enumerate() {
            if Self::WIDTHS[part] > 0 {
                maps[part] = encode(matrix, FEATURES, Self::WIDTHS[part])?;
            }
        }
        let schedule = StreamK::new(op, [TOKENS, Self::DEPTH, Self::CLUSTER], multiprocessors, workspace);
        Ok(Self { maps, op: *op, schedule })
    }
}

macro_rules! entries {
    ($($bits:literal, $is_sparse:literal: $($name:ident $tokens:literal),*;)*) => {$($(
        tma_entry!($name: StreamWgmma<$bits, $is_sparse, $tokens>,
            threads = <StreamWgmma<$bits, $is_sparse, $tokens> as Pipeline>::THREADS,
            resident = <StreamWgmma<$bits, $is_sparse, $tokens>>::RESIDENT,
            cluster = <StreamWgmma<$bits, $is_sparse, $tokens>>::CLUSTER, shared = pipeline::shared_bytes::<Self>(),
            blocks = |this| this.schedule.blocks(), run = StreamWgmma::run);
    )*)*};
}

entries! {
    4, false: stream_4_16 16, stream_4_32 32, stream_4_64 64, stream_4_128 128;
    8, false: stream_8_16 16, stream_8_32 32, stream_8_64 64, stream_8_128 128;
    16, false: stream_16_16 16, stream_16_32 32, stream_16_64 64, stream_16_128 128;
    4, true: stream_sparse_4_16 16, stream_sparse_4_32 32, stream_sparse_4_64 64, stream_sparse_4_128 128;
    8, true: stream_sparse_8_16 16, stream_sparse_8_32 32, stream_sparse_8_64 64, stream_sparse_8_128 128;
    16, true: stream_sparse_16_16 16, stream_sparse_16_32 32, stream_sparse_16_64 64, stream_sparse_16_128 128;
}

#[cfg(target_feature = "sm_90a")]
mod device {
    use super::*;
    use crate::expander::for_levels;
    use crate::intrinsics::hopper::*;
    use crate::intrinsics::*;
    use crate::panel::Panel;
    use crate::pipeline::{Consumer, Producer, Stage, warp_specialize};
    use crate::stream_k::Sums;

    const MAP_BYTES: usize = size_of::<TensorMap>();

    impl<const BITS: u32, const IS_SPARSE: bool, const TOKENS: u32> StreamWgmma<BITS, IS_SPARSE, TOKENS> {
        /// # Safety
        ///
        /// The launch has the shape of the kernel's `Entry`, and `params` is its argument, whose tensor maps describe
        /// live matrices. No kernel that it may overlap writes the weights.
        #[inline(always)]
        pub unsafe fn run(&self, params: Params) {
            launch_dependent_grids();
            warp_specialize(
                |producer, number| match number {
                    0 => self.load_weights(producer, params),
                    _ => self.load_tokens(producer, params.tensor_map::<{ 3 * MAP_BYTES }>()),
                },
                |consumer, warp| self.consume(consumer, warp),
            );
        }

        /// The `index`-th 64 steps of K of a stage's tokens.
        #[inline(always)]
        fn tokens(stage: Stage<Self>, index: u32) -> Panel {
            Panel(stage.panels().0 + index * TOKENS * panel::ROW_BYTES)
        }

        #[inline(always)]
        fn weights(&self, stage: Stage<Self>, step: u32) -> WeightTile<Self> {
            WeightTile::new(&self.op, stage.panels().0 + Self::INPUT_BYTES, step)
        }

        /// # Safety
        ///
        /// Only one producer thread calls it, within [`Self::run`], with that function's `params`.
        #[inline(always)]
        unsafe fn load_weights(&self, mut producer: Producer<Self>, params: Params) {
            let maps =
                [params.tensor_map::<0>(), params.tensor_map::<MAP_BYTES>(), params.tensor_map::<{ 2 * MAP_BYTES }>()];
            self.schedule.for_parts_of(block_index(), |part| {
                for step in part.steps {
                    let stage = producer.acquire(Self::BYTES);
                    let tile = self.weights(stage, step);
                    let ([fields, indices, scales], row) = (tile.first_bytes(), part.tile.col * FEATURES);
                    let col = fields / if BITS < 16 { 4 } else { 2 };
                    maps[0].load(tile.part(0), Corner { row, col }, stage.full());
                    if IS_SPARSE {
                        maps[1].load(tile.part(1), Corner { row, col: indices / 2 }, stage.full());
                    }
                    if BITS < 16 {
                        maps[2].load(tile.part(2), Corner { row, col: scales / 2 }, stage.full());
                    }
                }
            });
        }

        /// # Safety
        ///
        /// Only the other producer thread calls it, within [`Self::run`], with the input's tensor map.
        #[inline(always)]
        unsafe fn load_tokens(&self, mut producer: Producer<Self>, input: Tma) {
            let own = block_index() % Self::CLUSTER * (TOKENS / Self::CLUSTER);
            input.prefetch();
            wait_for_prior_grid();
            self.schedule.for_parts_of(block_index(), |part| {
                for step in part.steps {
                    let stage = producer.acquire(Self::INPUT_BYTES);
                    for index in 0..Self::DEPTH / panel::SIDE {
                        let col = step * Self::DEPTH + index * panel::SIDE;
                        let corner = Corner { row: part.tile.row * TOKENS + own, col };
                        let rows = Self::tokens(stage, index).0 + own * panel::ROW_BYTES;
                        match Self::CLUSTER {
                            1 => input.load(rows, corner, stage.full()),
                            _ => input.multicast::<2>(rows, corner, stage.full()),
                        }
                    }
                }
            });
        }

        /// # Safety
        ///
        /// Every consumer warp calls it, within [`Self::run`], with its own number.
        #[inline(always)]
        unsafe fn consume(&self, mut consumer: Consumer<Self>, warp: u32) {
            wait_for_prior_grid();
            self.schedule.for_parts_of(block_index(), |part| {
                let mut sums = Sums::default();
                for step in part.steps.clone() {
                    let stage = consumer.wait();
                    for first in (0..Self::FIELDS / 32).step_by(4) {
                        self.multiply(&mut sums, stage, self.weights(stage, step), 16 * warp, first);
                    }
                    consumer.release::<0>();
                }
                self.schedule.finish::<TOKENS>(&self.op, &part, warp, &mut sums);
            });
        }

        /// Multiplies up to four times 32 fields, from the `first` such run on.
        ///
        /// # Safety
        ///
        /// The whole warpgroup calls it on a full stage and its weights, each warp with its own first row.
        #[inline(always)]
        unsafe fn multiply(&self, sums: &mut Sums, stage: Stage<Self>, tile: WeightTile<Self>, top: u32, first: u32) {
            let runs = (Self::FIELDS as usize / 32).min(4);
            let mut a = for_levels::<BITS, _>(
                self.op.levels,
                #[inline(always)]
                |levels| tile.eight_fragments(levels, top, first),
            );
            let mut indices = [0; 4];
            for run in 0..if IS_SPARSE { runs } else { 0 } {
                indices[run] = tile.indices(top, first + run as u32);
                pin_word(&mut indices[run]);
            }
            a[..2 * runs].iter_mut().for_each(pin_words);
            sums[..TOKENS as usize / 8].iter_mut().for_each(pin);
            wgmma_fence();
            for index in 0..2 * runs {
                let k16 = (2 * first + index as u32) << IS_SPARSE as u32;
                let b = Self::tokens(stage, k16 / 4).descriptor::<false>(k16 % 4);
                match (IS_SPARSE, index % 2) {
                    (false, _) => wgmma_from_registers::<TOKENS>(sums, a[index], b),
                    (true, 0) => wgmma_sparse_from_registers::<TOKENS, 0>(sums, a[index], b, indices[index / 2]),
                    (true, _) => wgmma_sparse_from_registers::<TOKENS, 1>(sums, a[index], b, indices[index / 2]),
                }
            }
            wgmma_commit();
            wgmma_wait::<0>();
            sums[..TOKENS as usize / 8].iter_mut().for_each(pin);
        }
    }
}
