use super::Gemm;
use crate::Kernel;
use crate::intrinsics::{SharedFloats, block_index, fma, shared_base, sync_block, thread_index};
use crate::matrix::{DType, Matrix};

/// An f32 [`Gemm`] at full precision, for factorizations: from the old output or +0, `sum = fma(±a, b, sum)` over
/// rising depth.
///
/// A block of 16 x 16 threads computes `64 QUADS` outputs a side, each thread `QUADS` x `QUADS` squares of 4 x 4. The
/// next slice waits in registers while this one is multiplied from shared memory.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct GemmF32<const QUADS: usize>(pub Gemm);

const THREADS: u32 = 256;
const SLICE: u32 = 16;

/// Four words of padding keep 16-byte alignment and spread a column over the banks.
const fn pitch(quads: usize) -> u32 {
    64 * quads as u32 + 4
}

entry!(gemm_f32_small: GemmF32<1>, threads = THREADS, resident = 2, shared = 2 * SLICE * pitch(1) * 4,
    blocks = |this| this.0.tiling::<64>().count().into());
entry!(gemm_f32_large: GemmF32<2>, threads = THREADS, resident = 1, shared = 2 * SLICE * pitch(2) * 4,
    blocks = |this| this.0.tiling::<128>().count().into());

impl<const QUADS: usize> Kernel for GemmF32<QUADS>
where
    Self: crate::Entry,
{
    #[inline(always)]
    unsafe fn run(&self) {
        let (product, out) = (&self.0, self.0.out.known(DType::F32));
        let tiling = if QUADS == 1 { product.tiling::<64>() } else { product.tiling::<128>() };
        let (tile_row, tile_col) = tiling.tile(block_index());
        let [top, left] = [tile_row, tile_col].map(|tile| u64::from(tile) * 64 * QUADS as u64);
        let (own_row, own_col) = (thread_index() / 16 * 4, thread_index() % 16 * 4);
        let place = |quad_row: usize, quad_col: usize, i: usize, j: usize| {
            let row = top + u64::from(own_row) + (64 * quad_row + i) as u64;
            let col = left + u64::from(own_col) + (64 * quad_col + j) as u64;
            (row, col, row < out.rows && col < out.cols)
        };

        let mut sums = [[[[0.0; 4]; 4]; QUADS]; QUADS];
        if product.epilogue.accumulates() {
            for_each_output::<QUADS>(|p, q, i, j| {
                if let (row, col, true) = place(p, q, i, j) {
                    sums[p][q][i][j] = out.get(row, col);
                }
            });
        }

        // Past the end, a is -0 and b is +0: their product changes no sum, not even -0.
        let sign = if product.epilogue.negates() { 1 << 31 } else { 0 };
        let a = Operand::<QUADS>::new(&product.a, product.a_mn_major, top, SharedFloats(shared_base()));
        let b = Operand::<QUADS>::new(&product.b, product.b_mn_major, left, a.slice.skip(SLICE * pitch(QUADS)));
        let (mut next_a, mut next_b) = (a.fetch(0, sign ^ 1 << 31), b.fetch(0, 0));
        let mut depth = 0;
        while depth < product.depth() {
            a.stage(next_a, sign);
            b.stage(next_b, 0);
            sync_block();
            depth += u64::from(SLICE);
            (next_a, next_b) = (a.fetch(depth, sign ^ 1 << 31), b.fetch(depth, 0));
            for k in 0..SLICE {
                let (left, right) = (a.quads(k, own_row), b.quads(k, own_col));
                for_each_output::<QUADS>(|p, q, i, j| {
                    sums[p][q][i][j] = fma(left[p][i], right[q][j], sums[p][q][i][j])
                });
            }
            sync_block();
        }

        for_each_output::<QUADS>(|p, q, i, j| {
            if let (row, col, true) = place(p, q, i, j) {
                out.set(row, col, sums[p][q][i][j]);
            }
        });
    }
}

#[inline(always)]
fn for_each_output<const QUADS: usize>(mut visit: impl FnMut(usize, usize, usize, usize)) {
    for index in 0..16 * QUADS * QUADS {
        visit(index / (16 * QUADS), index / 4 % QUADS, index / (4 * QUADS) % 4, index % 4);
    }
}

/// One thread's part in moving an operand's slices into shared memory, where they lie depth-major.
struct Operand<const QUADS: usize> {
    matrix: Matrix,
    depth_major: bool,
    first_outer: u64,
    slice: SharedFloats,
}

impl<const QUADS: usize> Operand<QUADS> {
    #[inline(always)]
    fn new(matrix: &Matrix, depth_major: bool, first_outer: u64, slice: SharedFloats) -> Self {
        Self { matrix: matrix.known(DType::F32), depth_major, first_outer, slice }
    }

    /// The outer index and depth of this thread's `step`-th element; neighbouring threads read neighbouring words.
    #[inline(always)]
    unsafe fn place(&self, step: usize) -> (u32, u32) {
        let (fast, slow) = (thread_index() % 16, thread_index() / 16);
        let (outer, depth) = if self.depth_major { (fast, slow) } else { (slow, fast) };
        (outer + 16 * step as u32, depth)
    }

    #[inline(always)]
    unsafe fn fetch(&self, first_depth: u64, padding: u32) -> [[u32; 4]; QUADS] {
        let mut words = [[padding; 4]; QUADS];
        for step in 0..4 * QUADS {
            let (outer, depth) = self.place(step);
            let (outer, depth) = (self.first_outer + u64::from(outer), first_depth + u64::from(depth));
            let (row, col) = if self.depth_major { (depth, outer) } else { (outer, depth) };
            if row < self.matrix.rows && col < self.matrix.cols {
                words[step / 4][step % 4] = self.matrix.bits(row, col);
            }
        }
        words
    }

    #[inline(always)]
    unsafe fn stage(&self, words: [[u32; 4]; QUADS], sign: u32) {
        for step in 0..4 * QUADS {
            let (outer, depth) = self.place(step);
            self.slice.set(depth * pitch(QUADS) + outer, f32::from_bits(words[step / 4][step % 4] ^ sign));
        }
    }

    #[inline(always)]
    unsafe fn quads(&self, depth: u32, outer: u32) -> [[f32; 4]; QUADS] {
        let mut quads = [[0.0; 4]; QUADS];
        for quad in 0..QUADS {
            quads[quad] = self.slice.get4(depth * pitch(QUADS) + outer + 64 * quad as u32);
        }
        quads
    }
}
