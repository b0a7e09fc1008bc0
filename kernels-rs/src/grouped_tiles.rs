//! The schedule of a grouped GEMM, whose shapes only the device knows.
//!
//! The tiles of all runs are laid end to end and dealt out in waves. Every role of every block walks the list of runs for
//! itself, so no tile depends on timing, and a token's sums have the same order in any batch.

use crate::intrinsics::shuffle;
use crate::layer_tiles::{FEATURES, Part, Run, Schedule, Sums};
use crate::matrix::{DType, Matrix};
use crate::ops::AnyLinear;
use crate::scheduler::{GemmTile, GemmTiles, TileOrder};

/// Its [`Schedule`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct GroupedTiles {
    runs: Matrix,
    /// The tokens of all runs together, at most.
    rows: u32,
    /// The features of one expert, and the columns of tiles that cover them.
    features: u32,
    cols: u32,
    last_expert: u32,
    tokens: u32,
    steps: u32,
    cluster: u32,
    workers: u32,
}

impl Schedule for GroupedTiles {
    /// The runs.
    type Input = Matrix;
    const WAITS: bool = true;

    fn new(op: &AnyLinear, [tokens, depth, cluster]: [u32; 3], multiprocessors: u32, runs: Matrix) -> Self {
        let (rows, features) = (op.linear.out.rows as u32, op.linear.out.cols as u32);
        Self {
            runs,
            rows,
            features,
            cols: features.div_ceil(cluster * FEATURES),
            last_expert: op.linear.weights.rows as u32 / features - 1,
            tokens,
            steps: (op.linear.input.cols as u32).div_ceil(depth),
            cluster,
            workers: if rows > 0 { (multiprocessors / cluster).max(1) } else { 0 },
        }
    }

    #[inline]
    fn blocks(&self) -> u64 {
        (self.workers * self.cluster).into()
    }

    #[inline(always)]
    unsafe fn for_parts_of<const IS_WARP: bool>(&self, block: u32, mut visit: impl FnMut(Part)) {
        let (cluster, runs) = (self.cluster.max(1), self.runs.known(DType::U32));
        // After a shuffle the assembler knows that the lanes agree, and keeps the main loop uniform.
        let word =
            |row: u32, col| if IS_WARP { shuffle(runs.bits(row.into(), col), 0) } else { runs.bits(row.into(), col) };
        let (mut index, mut start) = (block / cluster, 0);
        for row in 0..runs.rows as u32 {
            let count = word(row, 1).min(self.rows - start);
            let tiles = GemmTiles { rows: count.div_ceil(self.tokens.max(1)), cols: self.cols, lower_only: false };
            while index < tiles.count() {
                let run =
                    Run { start, end: start + count, weights: word(row, 0).min(self.last_expert) * self.features };
                let GemmTile { row, col } = tiles.tile(index);
                let tile = GemmTile { row, col: col * cluster + block % cluster };
                visit(Part { tile, steps: 0..self.steps, helpers: 0, run: Some(run) });
                index += self.workers;
            }
            (index, start) = (index - tiles.count(), start + count);
        }
    }

    #[inline(always)]
    unsafe fn finish<const TOKENS: u32>(&self, op: &AnyLinear, part: &Part, warp: u32, sums: &mut Sums) {
        part.store::<TOKENS>(op, warp, sums);
    }
}
