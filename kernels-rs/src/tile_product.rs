//! Attention's two products, by `mma.sync` or by Hopper's `wgmma`. Both hold a [`Tile`] alike, so a kernel is written once.

use core::array::from_fn;
use core::ops::Range;

use crate::flash::Tile;
use crate::intrinsics::*;
use crate::panel::Panel;

/// All four quarters of a tile, which are 16 columns each.
pub const WHOLE: Range<usize> = 0..4;

/// The best way for a block of whole warpgroups.
#[cfg(not(target_feature = "sm_90a"))]
pub type Best = ByWarp;
#[cfg(target_feature = "sm_90a")]
pub type Best = ByWarpgroup;

/// A run of panels has 64 rows, of which each of four neighbouring warps owns 16. A product may still be under way when
/// its function returns.
pub trait TileProduct {
    /// Whether products run beside the warps' own instructions. Those are of whole tiles only.
    const IS_ASYNC: bool;

    /// The products of the own rows of `STRIPS` runs with some quarters of the rows of another.
    unsafe fn scores<const PANELS: usize, const STRIPS: usize>(
        own: Panel,
        other: Panel,
        quarters: Range<usize>,
    ) -> [Tile; STRIPS];

    /// Adds some quarters of the rows of a run, weighted.
    unsafe fn add_values<const PANELS: usize, const STRIPS: usize>(
        sums: &mut [[Tile; PANELS]; STRIPS],
        weights: &[Tile; STRIPS],
        values: Panel,
        quarters: Range<usize>,
    );

    /// Starts products and copies, in the order that hides the most.
    #[inline(always)]
    unsafe fn overlap<T>(products: impl FnOnce() -> T, copies: impl FnOnce()) -> T {
        if Self::IS_ASYNC {
            let tiles = products();
            copies();
            tiles
        } else {
            copies();
            products()
        }
    }

    /// Waits for all but the newest `PENDING` products, after which `tiles` may be used.
    #[inline(always)]
    unsafe fn settle<const PENDING: u32>(_tiles: &mut [Tile]) {}

    /// Waits until all the block's copies have landed, and products can see them.
    #[inline(always)]
    unsafe fn receive() {
        wait_copies::<0>();
        sync_block();
    }
}

/// Two neighbouring results of one product are, once packed, the left operand of the next.
#[inline(always)]
pub fn packed(tile: &Tile, quarter: usize) -> [u32; 4] {
    let ([a, b, c, d], [e, f, g, h]) = (tile[2 * quarter], tile[2 * quarter + 1]);
    [pack_bf16(a, b), pack_bf16(c, d), pack_bf16(e, f), pack_bf16(g, h)]
}

pub struct ByWarp;

impl ByWarp {
    /// [`TileProduct::scores`], added to what the tiles hold.
    #[inline(always)]
    pub unsafe fn add_scores<const PANELS: usize, const STRIPS: usize>(
        scores: &mut [Tile; STRIPS],
        own: Panel,
        other: Panel,
        quarters: Range<usize>,
    ) {
        for (panel, depth) in (0..4 * PANELS as u32).map(|slice| (slice / 4, slice % 4 * 16)) {
            let left: [_; STRIPS] =
                from_fn(|strip| own.skip((strip * PANELS) as u32 + panel).left::<false>(warp() % 4 * 16, depth));
            for j in quarters.clone() {
                let right = other.skip(panel).right::<false>(16 * j as u32, depth);
                for strip in 0..STRIPS {
                    mma(&mut scores[strip][2 * j], left[strip], right[0]);
                    mma(&mut scores[strip][2 * j + 1], left[strip], right[1]);
                }
            }
        }
    }
}

impl TileProduct for ByWarp {
    const IS_ASYNC: bool = false;

    #[inline(always)]
    unsafe fn scores<const PANELS: usize, const STRIPS: usize>(
        own: Panel,
        other: Panel,
        quarters: Range<usize>,
    ) -> [Tile; STRIPS] {
        let mut scores = [[[0.0; 4]; 8]; STRIPS];
        Self::add_scores::<PANELS, STRIPS>(&mut scores, own, other, quarters);
        scores
    }

    #[inline(always)]
    unsafe fn add_values<const PANELS: usize, const STRIPS: usize>(
        sums: &mut [[Tile; PANELS]; STRIPS],
        weights: &[Tile; STRIPS],
        values: Panel,
        quarters: Range<usize>,
    ) {
        for quarter in quarters {
            let left: [_; STRIPS] = from_fn(|strip| packed(&weights[strip], quarter));
            for j in 0..4 * PANELS {
                let right = values.skip(j as u32 / 4).right::<true>(j as u32 % 4 * 16, 16 * quarter as u32);
                for strip in 0..STRIPS {
                    mma(&mut sums[strip][j / 4][j % 4 * 2], left[strip], right[0]);
                    mma(&mut sums[strip][j / 4][j % 4 * 2 + 1], left[strip], right[1]);
                }
            }
        }
    }
}

#[cfg(target_feature = "sm_90a")]
pub struct ByWarpgroup;

#[cfg(target_feature = "sm_90a")]
impl TileProduct for ByWarpgroup {
    const IS_ASYNC: bool = true;

    #[inline(always)]
    unsafe fn scores<const PANELS: usize, const STRIPS: usize>(
        own: Panel,
        other: Panel,
        _: Range<usize>,
    ) -> [Tile; STRIPS] {
        let mut scores = const { [[[0.0; 4]; 8]; STRIPS] };
        hopper::wgmma_fence();
        for strip in 0..STRIPS {
            for (panel, part) in (0..4 * PANELS as u32).map(|slice| (slice / 4, slice % 4)) {
                let a = own.skip((strip * PANELS) as u32 + panel).descriptor::<false>(part);
                hopper::wgmma_64x64(
                    &mut scores[strip],
                    a,
                    other.skip(panel).descriptor::<false>(part),
                    panel + part > 0,
                );
            }
        }
        hopper::wgmma_commit();
        scores
    }

    #[inline(always)]
    unsafe fn add_values<const PANELS: usize, const STRIPS: usize>(
        sums: &mut [[Tile; PANELS]; STRIPS],
        weights: &[Tile; STRIPS],
        values: Panel,
        _: Range<usize>,
    ) {
        // Whatever the products read must be in its register before the fence.
        let mut left: [[_; 4]; STRIPS] = from_fn(|strip| from_fn(|quarter| packed(&weights[strip], quarter)));
        for strip in 0..STRIPS {
            left[strip].iter_mut().for_each(|words| hopper::pin_words(words));
            sums[strip].iter_mut().for_each(|tile| hopper::pin_tile(tile));
        }
        hopper::wgmma_fence();
        for quarter in WHOLE {
            for (strip, panel) in (0..STRIPS * PANELS).map(|index| (index / PANELS, index % PANELS)) {
                let b = values.skip(panel as u32).descriptor::<true>(quarter as u32);
                hopper::wgmma_64x64_from_registers(&mut sums[strip][panel], left[strip][quarter], b);
            }
        }
        hopper::wgmma_commit();
    }

    #[inline(always)]
    unsafe fn settle<const PENDING: u32>(tiles: &mut [Tile]) {
        hopper::wgmma_wait::<PENDING>();
        tiles.iter_mut().for_each(|tile| hopper::pin_tile(tile));
    }

    #[inline(always)]
    unsafe fn receive() {
        wait_copies::<0>();
        hopper::fence_async();
        sync_block();
    }
}
