//! A [`GroupedLinear`](super::GroupedLinear) for Hopper: the kernel of a single layer, on the schedule of a grouped GEMM.
//!
//! Tokens are the N of its `wgmma`s, so a run wastes at most one narrow tile.

use super::StreamWgmma;
use crate::grouped_tiles::GroupedTiles;
use crate::layer_tiles::Schedule;
use crate::pipeline::{self, Pipeline};

/// The kernel for fields of `BITS`, and tiles of `TOKENS`.
pub type GroupedWgmma<const BITS: u32, const IS_SPARSE: bool, const TOKENS: u32> =
    StreamWgmma<BITS, IS_SPARSE, TOKENS, GroupedTiles>;

macro_rules! entries {
    ($($bits:literal, $is_sparse:literal: $($name:ident $tokens:literal),*;)*) => {$($(
        tma_entry!($name: GroupedWgmma<$bits, $is_sparse, $tokens>,
            threads = <GroupedWgmma<$bits, $is_sparse, $tokens> as Pipeline>::THREADS,
            resident = <GroupedWgmma<$bits, $is_sparse, $tokens>>::RESIDENT,
            cluster = <GroupedWgmma<$bits, $is_sparse, $tokens>>::CLUSTER, shared = pipeline::shared_bytes::<Self>(),
            blocks = |this| this.schedule.blocks(), run = StreamWgmma::run);
    )*)*};
}

entries! {
    4, false: grouped_4_16 16, grouped_4_128 128;
    8, false: grouped_8_16 16, grouped_8_128 128;
    16, false: grouped_16_16 16, grouped_16_128 128;
    4, true: grouped_sparse_4_16 16, grouped_sparse_4_128 128;
    8, true: grouped_sparse_8_16 16, grouped_sparse_8_128 128;
    16, true: grouped_sparse_16_16 16, grouped_sparse_16_128 128;
}
