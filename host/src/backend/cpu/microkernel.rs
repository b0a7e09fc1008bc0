//! The f32 GEMM micro-kernel, which keeps an `MR` x `NR` block of C in registers while it runs along K.

use super::simd::{Vector, prefetch};
use super::tier::{Instructions, Tier};
use super::tile::{MR, PANEL, Panels, SIDE};

/// A tile from some row on.
type Rows = [[f32; SIDE]];

/// The M, N and K of a product of tiles.
#[derive(Clone, Copy)]
pub struct Extent {
    pub rows: usize,
    pub cols: usize,
    pub depth: usize,
    /// Whether the sums continue from what the tile of C holds. Otherwise they start at +0.
    pub accumulate: bool,
}

/// NR, the number of columns of C that the micro-kernel computes at once.
#[inline(always)]
pub fn nr(tier: Tier) -> usize {
    match tier.instructions() {
        #[cfg(target_arch = "x86_64")]
        Instructions::Avx512 => 4 * PANEL,
        _ => PANEL,
    }
}

/// Computes `c = fma(a, b, c)` over rising depth. What lies outside `extent` is unspecified afterwards.
#[inline(always)]
pub fn multiply(tier: Tier, c: &mut Rows, a: &Rows, b: &Panels, extent: Extent) {
    for col in (0..extent.cols).step_by(nr(tier)) {
        multiply_columns(tier, c, col, a, &b[col / PANEL..], extent);
    }
}

/// Computes the [`nr`] columns of `c` from `col` on. Their panels are the first of `b`.
#[inline(always)]
pub fn multiply_columns(tier: Tier, c: &mut Rows, col: usize, a: &Rows, b: &[[[f32; PANEL]; SIDE]], extent: Extent) {
    // SAFETY: a `Tier` exists only if the CPU has its instructions.
    unsafe {
        match tier.instructions() {
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx512 => microkernel::<std::arch::x86_64::__m512, 4>(c, col, a, b, extent),
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 => microkernel::<std::arch::x86_64::__m256, 2>(c, col, a, b, extent),
            #[cfg(target_arch = "aarch64")]
            Instructions::Neon => microkernel::<std::arch::aarch64::float32x4_t, 4>(c, col, a, b, extent),
            Instructions::Scalar => microkernel::<f32, 16>(c, col, a, b, extent),
        }
    }
}

/// Computes `VECTORS` vectors of columns from `col` on, a strip of [`MR`] rows at a time.
///
/// # Safety
///
/// The CPU has the instructions of `V`.
#[inline(always)]
unsafe fn microkernel<V: Vector, const VECTORS: usize>(
    c: &mut Rows,
    col: usize,
    a: &Rows,
    b: &[[[f32; PANEL]; SIDE]],
    extent: Extent,
) {
    const { assert!((VECTORS * V::LANES).is_multiple_of(PANEL), "NR must be whole panels") };
    let width = VECTORS * V::LANES;
    let (b, places) = (&b[..width / PANEL], || (0..MR * VECTORS).map(|index| (index / VECTORS, index % VECTORS)));
    let strips = c.as_chunks_mut::<MR>().0.iter_mut().zip(a.as_chunks::<MR>().0);
    for (c, a) in strips.take(extent.rows.div_ceil(MR)) {
        c.iter().for_each(|row| prefetch(row[col..].as_ptr().addr() + size_of_val(c)));
        // SAFETY: the caller guarantees the instructions of `V`.
        unsafe {
            let mut accumulators = [[V::splat(0.0); VECTORS]; MR];
            if extent.accumulate {
                for (i, j) in places() {
                    accumulators[i][j] = V::load(&c[i][col..][..width], j);
                }
            }
            // The next strip of A is in L2, and too short for the hardware prefetcher. Three cache lines for every
            // eight depths cover it.
            const _: () = assert!(3 * 64 == 8 * MR * size_of::<f32>());
            let (next, length) = (a.as_ptr().addr() + size_of_val(a), extent.depth.min(SIDE));
            for eight in 0..length / 8 {
                (0..3).for_each(|line| prefetch(next + (3 * eight + line) * 64));
                // This is unrolled by hand, because with SMT the front end has no slots to spare for counting.
                macro_rules! steps {
                    ($($step:literal)*) => { $(rank_one_update(&mut accumulators, a, b, 8 * eight + $step);)* };
                }
                steps!(0 1 2 3 4 5 6 7);
            }
            for depth in length / 8 * 8..length {
                rank_one_update(&mut accumulators, a, b, depth);
            }
            for (i, j) in places() {
                accumulators[i][j].store(&mut c[i][col..][..width], j);
            }
        }
    }
}

/// Adds the outer product of one column of `a` and one row of `b` to the accumulators.
///
/// # Safety
///
/// The CPU has the instructions of `V`.
#[inline(always)]
unsafe fn rank_one_update<V: Vector, const VECTORS: usize>(
    accumulators: &mut [[V; VECTORS]; MR],
    a: &[[f32; SIDE]; MR],
    b: &[[[f32; PANEL]; SIDE]],
    depth: usize,
) {
    let in_panel = PANEL / V::LANES;
    for (accumulators, row) in accumulators.iter_mut().zip(a) {
        for (j, accumulator) in accumulators.iter_mut().enumerate() {
            // SAFETY: the caller guarantees the instructions of `V`.
            *accumulator = unsafe {
                accumulator.add_product(V::splat(row[depth]), V::load(&b[j / in_panel][depth], j % in_panel))
            };
        }
    }
}
