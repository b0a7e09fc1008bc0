//! Attention's two GEMMs, `Q Kᵀ` and `P V`, by `mma.sync` or by Hopper's `wgmma`.
//!
//! Both instructions hold a [`Tile`] in the same registers, so a kernel is written once for the two.

use core::array::from_fn;
use core::ops::Range;

use crate::flash::Tile;
use crate::intrinsics::*;
use crate::panel::Panel;

/// All four quarters of a tile, which are 16 columns each.
pub const WHOLE: Range<usize> = 0..4;

/// The fastest instructions of this build, for a block of whole warpgroups.
#[cfg(not(target_feature = "sm_90a"))]
pub type TensorCores = MmaSync;
#[cfg(target_feature = "sm_90a")]
pub type TensorCores = Wgmma;

/// GEMMs on buffers of 64 rows in shared memory, of which each of four neighbouring warps owns 16. A GEMM may still be
/// in flight when its function returns.
pub trait TileGemm {
    /// Whether GEMMs run beside the warps' own instructions. Such GEMMs always compute whole tiles.
    const IS_ASYNC: bool;

    /// `Q Kᵀ`: the dot gemms of this warp's rows of `STRIPS` buffers with some quarters of the rows of another.
    ///
    /// # Safety
    ///
    /// The whole warpgroup (for `mma.sync`, the whole warp) calls it, on filled buffers. They stay as they are, and the
    /// result is not used, until [`Self::wait`].
    unsafe fn qk<const PANELS: usize, const STRIPS: usize>(
        own: Panel,
        other: Panel,
        quarters: Range<usize>,
    ) -> [Tile; STRIPS];

    /// `O += P V`: adds some quarters of the rows of a buffer, weighted.
    ///
    /// # Safety
    ///
    /// The whole warpgroup (for `mma.sync`, the whole warp) calls it, on a filled buffer. That stays as it is, and
    /// `sums` is not used, until [`Self::wait`].
    unsafe fn add_pv<const PANELS: usize, const STRIPS: usize>(
        sums: &mut [[Tile; PANELS]; STRIPS],
        weights: &[Tile; STRIPS],
        values: Panel,
        quarters: Range<usize>,
    );

    /// Starts GEMMs and copies, in the order that hides the most.
    #[inline(always)]
    fn overlap<T>(gemms: impl FnOnce() -> T, copies: impl FnOnce()) -> T {
        if Self::IS_ASYNC {
            let tiles = gemms();
            copies();
            tiles
        } else {
            copies();
            gemms()
        }
    }

    /// Waits for all but the newest `PENDING` GEMMs, after which `tiles` may be used.
    ///
    /// # Safety
    ///
    /// All threads that started those GEMMs call it.
    #[inline(always)]
    unsafe fn wait<const PENDING: u32>(_tiles: &mut [Tile]) {}

    /// Waits until all the block's copies have landed, and GEMMs can see them.
    ///
    /// # Safety
    ///
    /// The whole block calls it.
    #[inline(always)]
    unsafe fn wait_for_loads() {
        cp_async_wait::<0>();
        sync_block();
    }
}

/// Rounds 16 columns of the result of one GEMM to bf16, which makes them the A fragment of the next.
#[inline(always)]
pub fn as_a_fragment(tile: &Tile, quarter: usize) -> [u32; 4] {
    let ([a, b, c, d], [e, f, g, h]) = (tile[2 * quarter], tile[2 * quarter + 1]);
    [pack_bf16(a, b), pack_bf16(c, d), pack_bf16(e, f), pack_bf16(g, h)]
}

/// Each warp multiplies on its own, by `mma.sync`.
pub struct MmaSync;

impl MmaSync {
    /// [`TileGemm::qk`], added to what the tiles hold.
    ///
    /// # Safety
    ///
    /// The whole warp calls it, on filled buffers.
    #[inline(always)]
    pub unsafe fn add_qk<const PANELS: usize, const STRIPS: usize>(
        scores: &mut [Tile; STRIPS],
        own: Panel,
        other: Panel,
        quarters: Range<usize>,
    ) {
        for (panel, k) in (0..4 * PANELS as u32).map(|slice| (slice / 4, slice % 4 * 16)) {
            let a: [_; STRIPS] =
                from_fn(|strip| own.skip((strip * PANELS) as u32 + panel).a_fragment::<false>(warp() % 4 * 16, k));
            for j in quarters.clone() {
                let b = other.skip(panel).b_fragments::<false>(16 * j as u32, k);
                for strip in 0..STRIPS {
                    mma(&mut scores[strip][2 * j], a[strip], b[0]);
                    mma(&mut scores[strip][2 * j + 1], a[strip], b[1]);
                }
            }
        }
    }
}

impl TileGemm for MmaSync {
    const IS_ASYNC: bool = false;

    #[inline(always)]
    unsafe fn qk<const PANELS: usize, const STRIPS: usize>(
        own: Panel,
        other: Panel,
        quarters: Range<usize>,
    ) -> [Tile; STRIPS] {
        let mut scores = [[[0.0; 4]; 8]; STRIPS];
        Self::add_qk::<PANELS, STRIPS>(&mut scores, own, other, quarters);
        scores
    }

    #[inline(always)]
    unsafe fn add_pv<const PANELS: usize, const STRIPS: usize>(
        sums: &mut [[Tile; PANELS]; STRIPS],
        weights: &[Tile; STRIPS],
        values: Panel,
        quarters: Range<usize>,
    ) {
        for quarter in quarters {
            let a: [_; STRIPS] = from_fn(|strip| as_a_fragment(&weights[strip], quarter));
            for j in 0..4 * PANELS {
                let b = values.skip(j as u32 / 4).b_fragments::<true>(j as u32 % 4 * 16, 16 * quarter as u32);
                for strip in 0..STRIPS {
                    mma(&mut sums[strip][j / 4][j % 4 * 2], a[strip], b[0]);
                    mma(&mut sums[strip][j / 4][j % 4 * 2 + 1], a[strip], b[1]);
                }
            }
        }
    }
}

/// Each warpgroup multiplies together, by `wgmma`.
#[cfg(target_feature = "sm_90a")]
pub struct Wgmma;

#[cfg(target_feature = "sm_90a")]
impl TileGemm for Wgmma {
    const IS_ASYNC: bool = true;

    #[inline(always)]
    unsafe fn qk<const PANELS: usize, const STRIPS: usize>(
        own: Panel,
        other: Panel,
        _: Range<usize>,
    ) -> [Tile; STRIPS] {
        let mut scores = const { [[[0.0; 4]; 8]; STRIPS] };
        hopper::wgmma_fence();
        for strip in 0..STRIPS {
            for (panel, k16) in (0..4 * PANELS as u32).map(|slice| (slice / 4, slice % 4)) {
                let a = own.skip((strip * PANELS) as u32 + panel).descriptor::<false>(k16);
                hopper::wgmma_64x64(&mut scores[strip], a, other.skip(panel).descriptor::<false>(k16), panel + k16 > 0);
            }
        }
        hopper::wgmma_commit();
        scores
    }

    #[inline(always)]
    unsafe fn add_pv<const PANELS: usize, const STRIPS: usize>(
        sums: &mut [[Tile; PANELS]; STRIPS],
        weights: &[Tile; STRIPS],
        values: Panel,
        _: Range<usize>,
    ) {
        // Whatever `wgmma` reads must be in its register before the fence.
        let mut a: [[_; 4]; STRIPS] = from_fn(|strip| from_fn(|quarter| as_a_fragment(&weights[strip], quarter)));
        for strip in 0..STRIPS {
            a[strip].iter_mut().for_each(hopper::pin_words);
            sums[strip].iter_mut().for_each(hopper::pin_tile);
        }
        hopper::wgmma_fence();
        for quarter in WHOLE {
            for (strip, panel) in (0..STRIPS * PANELS).map(|index| (index / PANELS, index % PANELS)) {
                let b = values.skip(panel as u32).descriptor::<true>(quarter as u32);
                hopper::wgmma_64x64_from_registers(&mut sums[strip][panel], a[strip][quarter], b);
            }
        }
        hopper::wgmma_commit();
    }

    #[inline(always)]
    unsafe fn wait<const PENDING: u32>(tiles: &mut [Tile]) {
        hopper::wgmma_wait::<PENDING>();
        tiles.iter_mut().for_each(hopper::pin_tile);
    }

    #[inline(always)]
    unsafe fn wait_for_loads() {
        cp_async_wait::<0>();
        hopper::fence_proxy_async();
        sync_block();
    }
}
