//! The tiles of a linear layer in any format: who computes which, and how its sums are stored.

use core::ops::Range;

use crate::intrinsics::*;
use crate::matrix::DType;
use crate::ops::AnyLinear;
use crate::scheduler::GemmTile;
use crate::workspace::Workspace;

/// The warps of a block that have sums. Each has 16 features of all the tile's tokens.
pub const WARPS: u32 = Workspace::WARPS;
/// The features of a block.
pub const FEATURES: u32 = 16 * WARPS;
/// The most tokens in a tile.
pub const MAX_TOKENS: u32 = 128;
const _: () = assert!(4 * FEATURES * MAX_TOKENS <= Workspace::BLOCK_BYTES, "a block can hand all its sums on");
/// A lane's sums. Each four are two tokens of an eight, for the warp's feature `lane / 4` and for the one eight on.
pub type Sums = [[f32; 4]; MAX_TOKENS as usize / 8];

/// The schedule of a grid whose workers are clusters of blocks, side by side along the features.
pub trait Schedule: Copy {
    /// What it needs beside the layer.
    type Input;
    /// Whether it reads what an earlier kernel has written.
    const WAITS: bool;

    /// Plans for tiles of so many tokens, which advance by `depth` along K.
    fn new(op: &AnyLinear, tokens_depth_and_cluster: [u32; 3], multiprocessors: u32, input: Self::Input) -> Self;

    /// Blocks in the grid.
    fn blocks(&self) -> u64;

    /// Visits the parts that a block computes, none of which is empty.
    ///
    /// # Safety
    ///
    /// The input is live. If `IS_WARP`, the whole warp calls it.
    unsafe fn for_parts_of<const IS_WARP: bool>(&self, block: u32, visit: impl FnMut(Part));

    /// Ends a part, given a warp's sums of it.
    ///
    /// # Safety
    ///
    /// The whole warp calls it with its number, once for each of its block's parts and in their order. The output is
    /// live, and any workspace is this grid's alone.
    unsafe fn finish<const TOKENS: u32>(&self, op: &AnyLinear, part: &Part, warp: u32, sums: &mut Sums);
}

/// Some steps of one tile.
pub struct Part {
    /// Its column counts the features of one block.
    pub tile: GemmTile,
    pub steps: Range<u32>,
    /// How many workers before this one have the tile's earlier steps.
    pub helpers: u32,
    /// In a grouped GEMM, the run within which the tile counts.
    pub run: Option<Run>,
}

/// The tokens of one expert.
#[derive(Clone, Copy)]
pub struct Run {
    pub start: u32,
    pub end: u32,
    /// The expert's first row among the stacked weights.
    pub weights: u32,
}

impl Part {
    #[inline(always)]
    pub fn first_token<const TOKENS: u32>(&self) -> u32 {
        self.tile.row * TOKENS + self.run.map_or(0, |run| run.start)
    }

    /// The token after the last that it may store.
    #[inline(always)]
    pub fn end(&self, op: &AnyLinear) -> u32 {
        self.run.map_or(op.linear.out.rows as u32, |run| run.end)
    }

    /// Its first row of the weights.
    #[inline(always)]
    pub fn first_weights(&self) -> u32 {
        self.tile.col * FEATURES + self.run.map_or(0, |run| run.weights)
    }

    /// Stores a warp's results.
    ///
    /// # Safety
    ///
    /// The whole warp calls it with its number, and the output is live.
    #[inline(always)]
    pub unsafe fn store<const TOKENS: u32>(&self, op: &AnyLinear, warp: u32, sums: &Sums) {
        let (token, feature, mut own) = (self.first_token::<TOKENS>(), self.tile.col * FEATURES + 16 * warp, *op);
        if let Some(run) = self.run {
            (own.linear.out.rows, own.linear.out.dtype) = (run.end.into(), DType::Bf16);
        }
        let op = &own;
        match (op.linear.out.dtype, op.linear.accumulate) {
            (DType::Bf16, _) if op.linear.out.has_aligned_rows() && op.linear.out.cols.is_multiple_of(8) => {
                store_by_eights::<TOKENS>(op, [token, feature], sums)
            }
            (DType::Bf16, _) => {
                store::<TOKENS>(op, DType::Bf16, [token, feature], sums, |at, sum| store_16(at, pack_bf16(sum, 0.0)))
            }
            (_, false) => {
                store::<TOKENS>(op, DType::F32, [token, feature], sums, |at, sum| store_32(at, sum.to_bits()))
            }
            (_, true) => store::<TOKENS>(op, DType::F32, [token, feature], sums, |at, sum| add_to_global(at, sum)),
        }
    }
}

/// Stores a warp's outputs from its first token and feature on, where they are bf16 and each eight start on 16 bytes.
///
/// # Safety
///
/// The whole warp calls it, and the output is live.
#[inline(always)]
unsafe fn store_by_eights<const TOKENS: u32>(op: &AnyLinear, corner: [u32; 2], sums: &Sums) {
    let (out, factor) = (op.linear.out.known(DType::Bf16), op.factor());
    let (token, feature) = (corner[0] + lane() % 4 / 2 * 8 + lane() / 4, corner[1] + lane() % 2 * 8);
    let tokens = if feature < out.cols as u32 { out.rows as i32 - token as i32 } else { 0 };
    for sixteen in 0..TOKENS as usize / 16 {
        let square = |index: usize| {
            let (own, half) = (sums[2 * sixteen + index / 2], 2 * (index % 2));
            movmatrix(pack_bf16(own[half] * factor, own[half + 1] * factor))
        };
        let words = transpose_quad([square(0), square(1), square(2), square(3)]);
        if (16 * sixteen as i32) < tokens {
            store_128(out.at(token.into(), feature.into()) + 32 * sixteen as u64 * out.stride, words);
        }
    }
}

/// Gives `put` the address and the value of each of a lane's outputs, from a warp's first token and feature on.
#[inline(always)]
fn store<const TOKENS: u32>(op: &AnyLinear, dtype: DType, corner: [u32; 2], sums: &Sums, put: impl Fn(u64, f32)) {
    let (out, factor) = (op.linear.out.known(dtype), op.factor());
    let (token, feature) = (corner[0] + lane() % 4 * 2, corner[1] + lane() / 4);
    let (mut row, pitch) = (out.at(token.into(), feature.into()), out.stride * dtype.bytes());
    let tokens = [0, 8].map(|below| if feature + below < out.cols as u32 { out.rows as i32 - token as i32 } else { 0 });
    for (eight, odd) in (0..TOKENS as usize / 4).map(|index| (index / 2, index % 2)) {
        for half in 0..2 {
            if ((8 * eight + odd) as i32) < tokens[half] {
                put(row + 8 * half as u64 * dtype.bytes(), sums[eight][2 * half + odd] * factor);
            }
        }
        row += pitch * if odd == 0 { 1 } else { 7 };
    }
}
