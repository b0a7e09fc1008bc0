//! Stream-K, for a linear layer of too few tiles to fill the card in whole waves.
//!
//! Whole waves of tiles are dealt out as usual. The steps along K of all other tiles are laid end to end, and each
//! worker, which is a block or a cluster, gets an equal share of them:
//!
//! ```text
//!   tiles     |    0    |    1    |    2    |
//!   workers   |  0  |  1  |  2  |  3  |  4  |
//! ```
//!
//! If there are two workers or more for each such tile, each worker stays within one tile.
//!
//! The worker that has a tile's last step owns the tile. The others leave their sums in a workspace, and the owner adds
//! them in a fixed order, so no result depends on timing. A worker starts with the part that it hands on and ends with
//! the one that it owns. It thus waits only for earlier workers, and only for what they do first.

use crate::intrinsics::*;
use crate::layer_tiles::{FEATURES, MAX_TOKENS, Part, Schedule, Sums};
use crate::ops::AnyLinear;
use crate::scheduler::{GemmTile, GemmTiles, TileOrder};
use crate::workspace::Workspace;

/// The most shares that a tile is cut into, since its owner reads all their sums.
const MAX_SPLITS: u32 = 4;
/// The fewest steps of K in a share. Fewer take less time than handing the sums on.
const MIN_DEPTH: u32 = 512;

/// Its [`Schedule`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct StreamK {
    workspace: Workspace,
    tiles: GemmTiles,
    /// The steps of a tile.
    steps: u32,
    /// The first of them, which are shared out. The owner also takes the few that are left.
    shared_steps: u32,
    cluster: u32,
    workers: u32,
    waves: u32,
    /// The steps of a worker outside the waves. It is at most a tile's.
    share: u32,
}

impl Schedule for StreamK {
    type Input = Workspace;
    const WAITS: bool = false;

    fn new(op: &AnyLinear, [tokens, depth, cluster]: [u32; 3], multiprocessors: u32, workspace: Workspace) -> Self {
        let (out, steps) = (op.linear.out, (op.linear.input.cols as u32).div_ceil(depth));
        let (rows, cols) = ((out.rows as u32).div_ceil(tokens), (out.cols as u32).div_ceil(cluster * FEATURES));
        let (tiles, available) = (GemmTiles { rows, cols, lower_only: false }, (multiprocessors / cluster).max(1));
        let (waves, left) = (tiles.count() / available, tiles.count() % available);
        // Shares that straddle tiles would gain little here, and give some owners one more helper to wait for.
        let (share, shared_steps) = match (available / left.max(1)).min(MAX_SPLITS).min(steps * depth / MIN_DEPTH) {
            ..=1 => ((left * steps).div_ceil(available).max(MIN_DEPTH / depth).min(steps), steps),
            splits => (steps / splits, steps / splits * splits),
        };
        // Even idle blocks keep their places. Otherwise the next kernel would put two blocks on some multiprocessors.
        let workers = if tiles.count() > 0 { available } else { 0 };
        Self { workspace, tiles, steps, shared_steps, cluster, workers, waves, share }
    }

    #[inline]
    fn blocks(&self) -> u64 {
        (self.workers * self.cluster).into()
    }

    #[inline(always)]
    unsafe fn for_parts_of<const IS_WARP: bool>(&self, block: u32, mut visit: impl FnMut(Part)) {
        let (steps, share, cluster) = (self.shared_steps.max(1), self.share.max(1), self.cluster.max(1));
        let (worker, whole) = (block / cluster, self.waves * self.workers);
        let (start, end) = (worker * share, ((worker + 1) * share).min((self.tiles.count() - whole) * steps));
        // The last start of a tile in this share, or else the share's own.
        let cut = (end / steps * steps).max(start);
        for turn in 0..self.waves + 2 {
            let (first, last) = if turn == 0 { (cut, end) } else { (start, cut) };
            let (index, from, count) = match turn == 0 || turn > self.waves {
                true => (whole + first / steps, first % steps, last.saturating_sub(first)),
                false => ((turn - 1) * self.workers + worker, 0, steps),
            };
            if count > 0 {
                let GemmTile { row, col } = self.tiles.tile(index);
                let tile = GemmTile { row, col: col * cluster + block % cluster };
                let last = if from + count == steps { self.steps } else { from + count };
                visit(Part { tile, steps: from..last, helpers: from.div_ceil(share), run: None });
            }
        }
    }

    /// Hands a warp's sums of a part on. If it owns the tile, it adds those of the others, and stores the result.
    #[inline(always)]
    unsafe fn finish<const TOKENS: u32>(&self, op: &AnyLinear, part: &Part, warp: u32, sums: &mut Sums) {
        let eights = TOKENS as usize / 8;
        let first_slot = |back: u32| self.workspace.slot(block_index() - back * self.cluster, warp);
        if part.steps.end < self.steps {
            let own = first_slot(0);
            (0..eights)
                .for_each(|eight| store_128(own + Workspace::SLOT_BYTES * eight as u64, sums[eight].map(f32::to_bits)));
            return self.workspace.publish(warp);
        }
        self.workspace.collect(warp, part.helpers, self.cluster);
        // Narrow tiles have the registers to await several helpers' sums at once.
        let (at_once, mut added) = (
            match TOKENS {
                16 => MAX_SPLITS,
                32 | 64 => 2,
                _ => 1,
            },
            0,
        );
        while added < part.helpers {
            let mut others = [[[0; 4]; MAX_TOKENS as usize / 8]; MAX_SPLITS as usize];
            for helper in 0..at_once {
                if added + helper < part.helpers {
                    let first = first_slot(added + helper + 1);
                    for eight in 0..eights {
                        others[helper as usize][eight] = load_128_from_l2(first + Workspace::SLOT_BYTES * eight as u64);
                    }
                }
            }
            for (helper, index) in (0..at_once as usize * 4 * eights).map(|at| (at / (4 * eights), at % (4 * eights))) {
                sums[index / 4][index % 4] += f32::from_bits(others[helper][index / 4][index % 4]);
            }
            added += at_once;
        }
        part.store::<TOKENS>(op, warp, sums);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::vec::Vec;

    use super::*;
    use crate::Matrix;
    use crate::ops::Linear;

    #[test]
    fn each_step_is_taken_once_and_each_owner_knows_its_helpers() {
        let shapes = (1..60).flat_map(|tiles| [1, 3, 4, 9, 32, 43].map(|steps| (tiles, steps)));
        for ((tiles, steps), multiprocessors) in shapes.flat_map(|shape| [1, 7, 132].map(|count| (shape, count))) {
            let [input, out] = [256 * steps, 128 * tiles].map(|cols| Matrix { rows: 17, cols, ..Matrix::ABSENT });
            let linear = Linear { input, weights: Matrix::ABSENT, indices: Matrix::ABSENT, out, accumulate: false };
            let plan = StreamK::new(&linear.into(), [16, 256, 1], multiprocessors, Workspace::at(0, 0));
            let mut taken = BTreeMap::<_, Vec<_>>::new();
            for block in 0..plan.blocks() as u32 {
                let mut turn = 0;
                let visit = |part: Part| {
                    assert!(turn == 0 || part.steps.end == plan.steps, "only a first part is handed on");
                    let earlier = taken.entry(part.tile).or_default();
                    assert!(earlier.iter().map(|(block, _)| *block).eq(block - part.helpers..block), "{plan:?}");
                    assert_eq!(earlier.last().map_or(0, |(_, end)| *end), part.steps.start, "{plan:?}");
                    earlier.push((block, part.steps.end));
                    turn += 1;
                };
                // SAFETY: stream-K reads no memory.
                unsafe { plan.for_parts_of::<false>(block, visit) };
            }
            assert!(taken.values().all(|parts| parts.len() <= MAX_SPLITS as usize), "{plan:?}");
            assert!(plan.blocks() <= multiprocessors.into() && taken.len() as u64 == 2 * tiles, "{plan:?}");
            assert!(taken.values().all(|parts| parts.last().unwrap().1 == plan.steps), "{plan:?}");
        }
    }
}
