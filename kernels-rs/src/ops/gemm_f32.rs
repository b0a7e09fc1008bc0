use super::Gemm;
use crate::Kernel;
use crate::intrinsics::{SharedFloats, block_index, fma, shared_base, sync_block, thread_index};
use crate::matrix::{DType, Matrix};
use crate::scheduler::TileOrder;

/// An f32 [`Gemm`] at full precision, for factorizations: from the old output or +0, `sum = fma(±a, b, sum)` over
/// rising K.
///
/// A block of 16 x 16 threads computes `64 QUADS` outputs a side, each thread `QUADS` x `QUADS` squares of 4 x 4. The
/// next slice of K waits in registers while this one is multiplied from shared memory.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct GemmF32<const QUADS: usize>(pub Gemm);

const THREADS: u32 = 256;
/// Steps of K in shared memory at once.
const SLICE: u32 = 16;
const _: () = assert!(THREADS == 16 * SLICE, "the threads fetch 16 of MN by a slice of K at a time");
const _: () = assert!(THREADS == 16 * 16, "the threads' 4 x 4 squares cover 64 x 64 outputs");

/// Four words of padding keep 16-byte alignment and spread a column over the banks.
const fn pitch(quads: usize) -> u32 {
    64 * quads as u32 + 4
}
const _: () = assert!(pitch(1).is_multiple_of(4) && pitch(2).is_multiple_of(4), "rows are read 16 bytes at a time");

entry!(gemm_f32_small: GemmF32<1>, threads = THREADS, resident = 2, shared = 2 * SLICE * pitch(1) * 4,
    blocks = |this| this.0.tiles::<64>().count().into());
entry!(gemm_f32_large: GemmF32<2>, threads = THREADS, resident = 1, shared = 2 * SLICE * pitch(2) * 4,
    blocks = |this| this.0.tiles::<128>().count().into());

impl<const QUADS: usize> Kernel for GemmF32<QUADS>
where
    Self: crate::Entry,
{
    #[inline(always)]
    unsafe fn run(&self) {
        let (gemm, out) = (&self.0, self.0.out.known(DType::F32));
        let tiles = if QUADS == 1 { gemm.tiles::<64>() } else { gemm.tiles::<128>() };
        let tile = tiles.tile(block_index());
        let [top, left] = [tile.row, tile.col].map(|index| u64::from(index) * 64 * QUADS as u64);
        let (own_row, own_col) = (thread_index() / 16 * 4, thread_index() % 16 * 4);
        let place = |quad_row: usize, quad_col: usize, i: usize, j: usize| {
            let row = top + u64::from(own_row) + (64 * quad_row + i) as u64;
            let col = left + u64::from(own_col) + (64 * quad_col + j) as u64;
            (row, col, row < out.rows && col < out.cols)
        };

        let mut sums = [[[[0.0; 4]; 4]; QUADS]; QUADS];
        if gemm.epilogue.accumulates() {
            for_each_output::<QUADS>(|p, q, i, j| {
                if let (row, col, true) = place(p, q, i, j) {
                    sums[p][q][i][j] = out.get(row, col);
                }
            });
        }

        // Past the end, a is -0 and b is +0: their product changes no sum, not even -0.
        let sign = if gemm.epilogue.negates() { 1 << 31 } else { 0 };
        let a = Operand::<QUADS>::new(&gemm.a, gemm.a_mn_major, top, SharedFloats(shared_base()));
        let b = Operand::<QUADS>::new(&gemm.b, gemm.b_mn_major, left, a.slice.skip(SLICE * pitch(QUADS)));
        let (mut next_a, mut next_b) = (a.fetch(0, sign ^ 1 << 31), b.fetch(0, 0));
        let mut first_k = 0;
        while first_k < gemm.depth() {
            a.stage(next_a, sign);
            b.stage(next_b, 0);
            sync_block();
            first_k += u64::from(SLICE);
            (next_a, next_b) = (a.fetch(first_k, sign ^ 1 << 31), b.fetch(first_k, 0));
            for k in 0..SLICE {
                let (a_values, b_values) = (a.quads(k, own_row), b.quads(k, own_col));
                for_each_output::<QUADS>(|p, q, i, j| {
                    sums[p][q][i][j] = fma(a_values[p][i], b_values[q][j], sums[p][q][i][j])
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

/// One thread's part in moving an operand's slices of K into shared memory, where they lie MN-major.
struct Operand<const QUADS: usize> {
    matrix: Matrix,
    mn_major: bool,
    first_mn: u64,
    slice: SharedFloats,
}

impl<const QUADS: usize> Operand<QUADS> {
    #[inline(always)]
    fn new(matrix: &Matrix, mn_major: bool, first_mn: u64, slice: SharedFloats) -> Self {
        Self { matrix: matrix.known(DType::F32), mn_major, first_mn, slice }
    }

    /// The MN index and the K index of this thread's `step`-th element; neighbouring threads read neighbouring words.
    #[inline(always)]
    fn place(&self, step: usize) -> (u32, u32) {
        let (fast, slow) = (thread_index() % 16, thread_index() / 16);
        let (mn, k) = if self.mn_major { (fast, slow) } else { (slow, fast) };
        (mn + 16 * step as u32, k)
    }

    /// # Safety
    ///
    /// The operand's matrix is live.
    #[inline(always)]
    unsafe fn fetch(&self, first_k: u64, padding: u32) -> [[u32; 4]; QUADS] {
        let mut words = [[padding; 4]; QUADS];
        for step in 0..4 * QUADS {
            let (mn, k) = self.place(step);
            let (mn, k) = (self.first_mn + u64::from(mn), first_k + u64::from(k));
            let (row, col) = if self.mn_major { (k, mn) } else { (mn, k) };
            if row < self.matrix.rows && col < self.matrix.cols {
                words[step / 4][step % 4] = self.matrix.bits(row, col);
            }
        }
        words
    }

    /// # Safety
    ///
    /// The slice lies in shared memory, and no thread reads it until the next barrier.
    #[inline(always)]
    unsafe fn stage(&self, words: [[u32; 4]; QUADS], sign: u32) {
        for step in 0..4 * QUADS {
            let (mn, k) = self.place(step);
            self.slice.set(k * pitch(QUADS) + mn, f32::from_bits(words[step / 4][step % 4] ^ sign));
        }
    }

    /// # Safety
    ///
    /// The slice was staged before the last barrier, `k` is below [`SLICE`], and `mn` is a multiple of 4 below 64.
    #[inline(always)]
    unsafe fn quads(&self, k: u32, mn: u32) -> [[f32; 4]; QUADS] {
        let mut quads = [[0.0; 4]; QUADS];
        for quad in 0..QUADS {
            quads[quad] = self.slice.get4(k * pitch(QUADS) + mn + 64 * quad as u32);
        }
        quads
    }
}
