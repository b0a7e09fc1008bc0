//! A linear layer of tens or hundreds of tokens in any format, by `wgmma`, for Hopper.
//!
//! The weights are the A operand, since only that can be sparse or come from registers, so a block computes the
//! transpose of its tile. A warp expands one batch of weights while the tensor cores multiply the batch before it.
//! The weights have a producer of their own, which starts while the kernel before this one still computes the tokens.

use super::AnyLinear;
use crate::launch::MAX_SHARED_BYTES;
use crate::layer_tiles::{self, FEATURES, Schedule};
use crate::matrix::Matrix;
use crate::panel;
use crate::pipeline::{self, Pipeline};
use crate::stream_k::StreamK;
use crate::tma::{self, TensorMap};
use crate::weight_tile::{Tiling, WeightTile};

/// The kernel for fields of `BITS`, and tiles of `TOKENS`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct StreamWgmma<const BITS: u32, const IS_SPARSE: bool, const TOKENS: u32, S = StreamK> {
    /// The three parts of the weights.
    weights: [TensorMap; 3],
    input: TensorMap,
    op: AnyLinear,
    pub(super) schedule: S,
    /// The tokens that each block of a cluster loads. TMA is slow to fill rows past the last with zeros.
    loaded_rows: u32,
}

impl<const BITS: u32, const IS_SPARSE: bool, const TOKENS: u32, S: Schedule> Tiling
    for StreamWgmma<BITS, IS_SPARSE, TOKENS, S>
{
    const BITS: u32 = BITS;
    const IS_SPARSE: bool = IS_SPARSE;
    const ROWS: u32 = FEATURES;
    const MAX_DEPTH: u32 = if TOKENS <= 32 { 256 } else { 128 };
}

/// A stage has the tokens, in swizzled rows of 64 steps of K, and then the weights.
impl<const BITS: u32, const IS_SPARSE: bool, const TOKENS: u32, S: Schedule> Pipeline
    for StreamWgmma<BITS, IS_SPARSE, TOKENS, S>
{
    const STAGES: u32 = (MAX_SHARED_BYTES / Self::RESIDENT - 1024) / Self::STAGE_BYTES;
    const STAGE_BYTES: u32 = Self::INPUT_BYTES + Self::BYTES;
    const STAGES_AT: u32 = 0;
    const BARRIERS_AT: u32 = Self::STAGES_END;
    const CONSUMER_WARPS: u32 = layer_tiles::WARPS;
    const PRODUCER_WARPS: u32 = 2;
    // Wide tiles would be bound by reading their tokens from L2, so two blocks share them.
    const CLUSTER: u32 = if TOKENS <= 32 { 1 } else { 2 };
}

impl<const BITS: u32, const IS_SPARSE: bool, const TOKENS: u32, S: Schedule> StreamWgmma<BITS, IS_SPARSE, TOKENS, S> {
    /// Narrow tiles leave half a multiprocessor to the next kernel, which can then load its weights meanwhile.
    pub(super) const RESIDENT: u32 = if TOKENS <= 32 { 2 } else { 1 };
    const INPUT_BYTES: u32 = 2 * TOKENS * Self::DEPTH;

    /// Whether it takes a layer that is in its format.
    pub fn supports(op: &AnyLinear) -> bool {
        tma::can_load(&op.linear.input) && tma::can_load(&op.linear.weights) && WeightTile::<Self>::holds_scales(op)
    }

    /// Plans a supported layer. `encode` makes the [`TensorMap`] of a matrix, for boxes of so many rows and bytes.
    pub fn new<E>(
        op: &AnyLinear,
        multiprocessors: u32,
        for_schedule: S::Input,
        encode: impl Fn(&Matrix, u32, u32) -> Result<TensorMap, E>,
    ) -> Result<Self, E> {
        let loaded_rows = (op.linear.out.rows.min(TOKENS.into()) as u32).div_ceil(Self::CLUSTER).next_multiple_of(8);
        let input = encode(&op.linear.input, loaded_rows, panel::ROW_BYTES)?;
        let weights = WeightTile::<Self>::tensor_maps(op, FEATURES, encode)?;
        let schedule = S::new(op, [TOKENS, Self::DEPTH, Self::CLUSTER], multiprocessors, for_schedule);
        Ok(Self { weights, input, op: *op, schedule, loaded_rows })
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
    4, false: stream_4_16 16, stream_4_32 32, stream_4_64 64, stream_4_96 96, stream_4_128 128;
    8, false: stream_8_16 16, stream_8_32 32, stream_8_64 64, stream_8_96 96, stream_8_128 128;
    16, false: stream_16_16 16, stream_16_32 32, stream_16_64 64, stream_16_96 96, stream_16_128 128;
    4, true: stream_sparse_4_16 16, stream_sparse_4_32 32, stream_sparse_4_64 64, stream_sparse_4_96 96, stream_sparse_4_128 128;
    8, true: stream_sparse_8_16 16, stream_sparse_8_32 32, stream_sparse_8_64 64, stream_sparse_8_96 96, stream_sparse_8_128 128;
    16, true: stream_sparse_16_16 16, stream_sparse_16_32 32, stream_sparse_16_64 64, stream_sparse_16_96 96, stream_sparse_16_128 128;
}

#[cfg(target_feature = "sm_90a")]
mod device {
    use core::ops::Range;

    use super::*;
    use crate::intrinsics::hopper::*;
    use crate::intrinsics::*;
    use crate::layer_tiles::Sums;
    use crate::panel::Panel;
    use crate::pipeline::{Consumer, Producer, Stage, warp_specialize};
    use crate::weight_tile::Variant;

    impl<const BITS: u32, const IS_SPARSE: bool, const TOKENS: u32, S: Schedule> StreamWgmma<BITS, IS_SPARSE, TOKENS, S> {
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
                    _ => self.load_tokens(producer, params.nth_tensor_map(3)),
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
            if S::WAITS {
                wait_for_prior_grid();
            }
            self.schedule.for_parts_of::<false>(block_index(), |part| {
                for step in part.steps.clone() {
                    let (stage, row) = (producer.acquire(Self::BYTES), part.first_weights());
                    self.weights(stage, step).for_boxes(&self.op, 0, |part, address, col| {
                        params.nth_tensor_map(part).stream(address, Corner { row, col }, stage.full());
                    });
                }
            });
        }

        /// # Safety
        ///
        /// Only the other producer thread calls it, within [`Self::run`], with the input's tensor map.
        #[inline(always)]
        unsafe fn load_tokens(&self, mut producer: Producer<Self>, input: Tma) {
            let own = block_index() % Self::CLUSTER * self.loaded_rows;
            input.prefetch();
            wait_for_prior_grid();
            self.schedule.for_parts_of::<false>(block_index(), |part| {
                for step in part.steps.clone() {
                    let stage = producer.acquire(2 * Self::CLUSTER * self.loaded_rows * Self::DEPTH);
                    for index in 0..Self::DEPTH / panel::SIDE {
                        let col = step * Self::DEPTH + index * panel::SIDE;
                        let corner = Corner { row: part.first_token::<TOKENS>() + own, col };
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
            self.schedule.for_parts_of::<true>(
                block_index(),
                #[inline(always)]
                |part| {
                    let mut sums = Sums::default();
                    WeightTile::<Self>::specialized(
                        &self.op,
                        #[inline(always)]
                        |variant| {
                            self.multiply(&mut consumer, &mut sums, variant, part.steps.clone(), 16 * warp);
                        },
                    );
                    self.schedule.finish::<TOKENS>(&self.op, &part, warp, &mut sums);
                    // Unless the lanes meet here, the assembler takes the whole main loop for divergent.
                    sync_warp();
                },
            );
        }

        /// Whether a batch is expanded while the one before it is in flight. With 2:4 there are no registers for that.
        const OVERLAPS: bool = !IS_SPARSE || BITS == 16;
        /// The runs of fields in a batch. If batches overlap, a stage has at least two.
        const RUNS: u32 = if BITS == 16 || (BITS == 8 && !IS_SPARSE && TOKENS <= 32) { 1 } else { 2 };

        /// The main loop. No `wgmma` is in flight from one step to the next, because the assembler would keep that
        /// one's registers for the whole kernel.
        ///
        /// # Safety
        ///
        /// The whole warpgroup calls it with the layer's variant and the next steps, each warp with its own first row.
        #[inline(always)]
        unsafe fn multiply(
            &self,
            consumer: &mut Consumer<Self>,
            sums: &mut Sums,
            variant: Variant,
            steps: Range<u32>,
            top: u32,
        ) {
            if !Self::OVERLAPS {
                for step in steps {
                    let stage = consumer.wait();
                    for first in (0..Self::FIELDS / 32 / Self::RUNS).map(|index| index * Self::RUNS) {
                        let batch = self.expand(variant, stage, step, [top, first]);
                        sums[..TOKENS as usize / 8].iter_mut().for_each(pin);
                        Self::start(sums, batch, stage, first);
                        wgmma_wait::<0>();
                        sums[..TOKENS as usize / 8].iter_mut().for_each(pin);
                    }
                    consumer.release::<0>();
                }
                return;
            }
            let (mut step, mut stage) = (steps.start, consumer.wait());
            let mut batch = self.expand(variant, stage, step, [top, 0]);
            loop {
                sums[..TOKENS as usize / 8].iter_mut().for_each(pin);
                Self::start(sums, batch, stage, 0);
                for first in (1..Self::FIELDS / 32 / Self::RUNS).map(|index| index * Self::RUNS) {
                    Self::start(sums, self.expand(variant, stage, step, [top, first]), stage, first);
                    wgmma_wait::<1>();
                }
                step += 1;
                if step == steps.end {
                    break;
                }
                stage = consumer.wait();
                batch = self.expand(variant, stage, step, [top, 0]);
                wgmma_wait::<0>();
                consumer.release::<1>();
            }
            wgmma_wait::<0>();
            sums[..TOKENS as usize / 8].iter_mut().for_each(pin);
            consumer.release::<0>();
        }

        /// The operands of the batch from the `first` run on.
        ///
        /// # Safety
        ///
        /// The whole warp calls it on the full stage of this step, with the layer's variant and its own first row.
        #[inline(always)]
        unsafe fn expand(&self, variant: Variant, stage: Stage<Self>, step: u32, [top, first]: [u32; 2]) -> Batch {
            let (tile, runs) = (self.weights(stage, step), Self::RUNS as usize);
            let mut batch = Batch { a: tile.fragments(variant, top, first, runs), indices: [0; 2] };
            for run in 0..if IS_SPARSE { runs } else { 0 } {
                batch.indices[run] = tile.indices(variant, top, first + run as u32);
                pin_word(&mut batch.indices[run]);
            }
            batch.a[..2 * runs].iter_mut().for_each(pin_words);
            batch
        }

        /// # Safety
        ///
        /// The whole warpgroup calls it on the full stage that the batch comes from, and waits for the `wgmma`s.
        #[inline(always)]
        unsafe fn start(sums: &mut Sums, Batch { a, indices }: Batch, stage: Stage<Self>, first: u32) {
            wgmma_fence();
            for index in 0..2 * Self::RUNS as usize {
                let k16 = (2 * first + index as u32) << IS_SPARSE as u32;
                // All are offsets from the first descriptor, in its steps of 32 bytes.
                let b = stage.panels().descriptor::<false>(k16 % 4 + k16 / 4 * TOKENS * panel::ROW_BYTES / 32);
                match (IS_SPARSE, index % 2) {
                    (false, _) => wgmma_from_registers::<TOKENS>(sums, a[index], b),
                    (true, 0) => wgmma_sparse_from_registers::<TOKENS, 0>(sums, a[index], b, indices[index / 2]),
                    (true, _) => wgmma_sparse_from_registers::<TOKENS, 1>(sums, a[index], b, indices[index / 2]),
                }
            }
            wgmma_commit();
        }
    }

    /// The A operands of the `wgmma`s that are started together.
    #[derive(Clone, Copy)]
    struct Batch {
        a: [[u32; 4]; 4],
        indices: [u32; 2],
    }
}
