//! The tile scheduler: which block computes which tile of a result, and in what order.
//!
//! A [`TileOrder`] numbers the tiles so that those in flight together share their operands in L2. A kernel with a block
//! for each tile looks up its block's number there. A persistent kernel, which has a block for each multiprocessor,
//! lets a [`TileScheduler`] deal the numbers out to its clusters in waves:
//!
//! ```text
//!   cluster    0  1  2  3       0  1  2  3
//!   wave 0     0  1  2  3       0  1  2  3
//!   wave 1     4  5  6  7       7  6  5  4
//!   wave 2     8  9             8  9
//!              equal tiles      tiles that get cheaper
//! ```
//!
//! The schedule is static, so a kernel's producer and consumers each walk it alone, and no result depends on timing.

/// A numbering of a kernel's tiles.
pub trait TileOrder: Copy {
    /// What a kernel needs to know of one tile.
    type Tile;
    /// Whether later tiles are less work. Every other wave then runs backward, which evens out the clusters' shares.
    const GETS_CHEAPER: bool = false;

    /// The number of tiles.
    fn count(self) -> u32;

    /// The tile with a number below [`Self::count`].
    fn tile(self, index: u32) -> Self::Tile;
}

/// The schedule of a persistent grid in clusters of `CLUSTER` blocks, which work on each of their tiles together.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct TileScheduler<O, const CLUSTER: u32> {
    order: O,
    clusters: u32,
}

impl<O: TileOrder, const CLUSTER: u32> TileScheduler<O, CLUSTER> {
    /// As many clusters as the card runs at once, or as there are tiles.
    #[inline]
    pub fn new(order: O, multiprocessors: u32) -> Self {
        Self { order, clusters: (multiprocessors / CLUSTER).max(1).min(order.count()) }
    }

    /// Blocks in the grid.
    #[inline]
    pub fn blocks(&self) -> u64 {
        (self.clusters * CLUSTER).into()
    }

    /// Visits the tiles of the cluster that a block belongs to.
    #[cfg_attr(not(target_feature = "sm_90a"), allow(dead_code, reason = "only Hopper has persistent kernels"))]
    #[inline(always)]
    pub fn for_tiles_of(&self, block: u32, mut visit: impl FnMut(O::Tile)) {
        let (cluster, mut wave) = (block / CLUSTER, 0);
        loop {
            let is_backward = O::GETS_CHEAPER && wave % 2 == 1;
            let index = wave * self.clusters + if is_backward { self.clusters - 1 - cluster } else { cluster };
            if index >= self.order.count() {
                return;
            }
            visit(self.order.tile(index));
            wave += 1;
        }
    }
}

/// The output tiles of a GEMM, in bands of [`Self::BAND`] rows that are each walked column by column.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct GemmTiles {
    /// Rows of tiles.
    pub rows: u32,
    /// Columns of tiles.
    pub cols: u32,
    /// Whether the tiles above the diagonal are left out, which needs as many rows as columns.
    pub lower_only: bool,
}

/// A tile's place in the output, counted in tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GemmTile {
    /// Along M.
    pub row: u32,
    /// Along N.
    pub col: u32,
}

impl GemmTiles {
    const BAND: u32 = 8;
}

impl TileOrder for GemmTiles {
    type Tile = GemmTile;

    #[inline(always)]
    fn count(self) -> u32 {
        if self.lower_only { self.rows * (self.rows + 1) / 2 } else { self.rows * self.cols }
    }

    #[inline(always)]
    fn tile(self, mut index: u32) -> GemmTile {
        if !self.lower_only {
            let top = index / (Self::BAND * self.cols).max(1) * Self::BAND;
            let (height, index) = ((self.rows - top).clamp(1, Self::BAND), index - top * self.cols);
            return GemmTile { row: top + index % height, col: index / height };
        }
        let mut top = 0;
        while (top + Self::BAND) * (top + Self::BAND + 1) / 2 <= index {
            top += Self::BAND;
        }
        index -= top * (top + 1) / 2;
        let height = (self.rows - top).clamp(1, Self::BAND);
        if index < top * height {
            return GemmTile { row: top + index % height, col: index / height };
        }
        // The triangle at the band's end goes row by row.
        let (mut row, mut col) = (0, index - top * height);
        while col > row {
            row += 1;
            col -= row;
        }
        GemmTile { row: top + row, col: top + col }
    }
}

/// The tiles of a split-K GEMM: all output tiles for the first part of K, then all for the second, and so on.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SplitKTiles {
    /// The output tiles.
    pub tiles: GemmTiles,
    /// The parts that K is cut into.
    pub splits: u32,
}

/// An output tile, for one part of K.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SplitKTile {
    /// The part of K.
    pub split: u32,
    /// The output tile.
    pub tile: GemmTile,
}

impl TileOrder for SplitKTiles {
    type Tile = SplitKTile;

    #[inline(always)]
    fn count(self) -> u32 {
        self.tiles.count() * self.splits
    }

    #[inline(always)]
    fn tile(self, index: u32) -> SplitKTile {
        let tiles = self.tiles.count().max(1);
        SplitKTile { split: index / tiles, tile: self.tiles.tile(index % tiles) }
    }
}

/// The tiles of causal attention. Heads go in bands whose keys and values L2 holds, and each band goes rank by rank.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CausalTiles {
    /// Heads in all windows.
    pub heads: u32,
    /// Tiles of tokens in each head.
    pub tiles: u32,
}

/// A tile of one head's tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CausalTile {
    /// The head, among those of all windows.
    pub head: u32,
    /// A kernel gives rank 0 to the tile with the most work: the last queries, or the first keys.
    pub rank: u32,
}

impl CausalTiles {
    const BAND: u32 = 24;
}

impl TileOrder for CausalTiles {
    type Tile = CausalTile;
    const GETS_CHEAPER: bool = true;

    #[inline(always)]
    fn count(self) -> u32 {
        self.tiles * self.heads
    }

    #[inline(always)]
    fn tile(self, index: u32) -> CausalTile {
        let first = index / (Self::BAND * self.tiles).max(1) * Self::BAND;
        let (count, index) = ((self.heads - first).clamp(1, Self::BAND), index - first * self.tiles);
        CausalTile { head: first + index % count, rank: index / count }
    }
}

#[cfg(test)]
mod tests {
    use core::fmt::Debug;
    use std::vec::Vec;

    use super::*;

    fn tiles_of<O: TileOrder, const CLUSTER: u32>(scheduler: &TileScheduler<O, CLUSTER>, block: u32) -> Vec<O::Tile> {
        let mut tiles = Vec::new();
        scheduler.for_tiles_of(block, |tile| tiles.push(tile));
        tiles
    }

    /// On cards of several sizes, each wanted tile goes to one cluster, and both of its blocks agree on that.
    fn assert_covers<O: TileOrder<Tile: Ord + Debug> + Debug>(order: O, wanted: impl Iterator<Item = O::Tile>) {
        let wanted: Vec<_> = wanted.collect();
        for multiprocessors in [1, 7, 132] {
            let (scheduler, mut visited) = (TileScheduler::<O, 2>::new(order, multiprocessors), Vec::new());
            for block in (0..scheduler.blocks() as u32).step_by(2) {
                assert_eq!(tiles_of(&scheduler, block), tiles_of(&scheduler, block + 1));
                visited.extend(tiles_of(&scheduler, block));
            }
            visited.sort_unstable();
            assert_eq!(visited, wanted, "{scheduler:?}");
        }
    }

    #[test]
    fn every_gemm_tile_is_visited_once() {
        let rectangles = (0..20).flat_map(|rows| (0..20).map(move |cols| GemmTiles { rows, cols, lower_only: false }));
        for tiles in rectangles.chain((0..50).map(|rows| GemmTiles { rows, cols: rows, lower_only: true })) {
            let all = (0..tiles.rows).flat_map(|row| (0..tiles.cols).map(move |col| GemmTile { row, col }));
            let wanted = all.filter(|tile| !tiles.lower_only || tile.col <= tile.row);
            assert_covers(tiles, wanted.clone());
            let each_split = (0..3).flat_map(|split| wanted.clone().map(move |tile| SplitKTile { split, tile }));
            assert_covers(SplitKTiles { tiles, splits: 3 }, each_split);
        }
    }

    #[test]
    fn every_causal_tile_is_visited_once() {
        for (heads, tiles) in (0..60).flat_map(|heads| (0..6).map(move |tiles| (heads, tiles))) {
            let wanted = (0..heads).flat_map(|head| (0..tiles).map(move |rank| CausalTile { head, rank }));
            assert_covers(CausalTiles { heads, tiles }, wanted);
        }
    }

    #[test]
    fn tiles_that_get_cheaper_are_shared_evenly() {
        let scheduler = TileScheduler::<_, 1>::new(CausalTiles { heads: 1, tiles: 16 }, 4);
        let work = |block| tiles_of(&scheduler, block).iter().map(|tile| 16 - tile.rank).sum::<u32>();
        assert_eq!([0, 1, 2, 3].map(work), [34; 4]);
    }
}
