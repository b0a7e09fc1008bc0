//! The bf16 GEMM micro-kernel for AMX. Of the eight tile registers, each 16 rows of 64 bytes, four hold C and two hold
//! each of A and B.
//!
//! An oversubscribed virtual machine can lose the tiles' contents silently. So nothing stays in them between
//! calls, and some sums of each call are computed again.

use super::bf16_dot::{Bf16Operands, flushing_fma};
use super::convert::widen;
use super::tile::{PANEL, ROWS, SIDE, Tile};

const _: () = assert!(ROWS.is_multiple_of(32) && SIDE.is_multiple_of(32), "AMX steps by 32 along M, N and K");

/// The AMX instructions, native or emulated.
pub trait Tiles {
    /// Loads a tile register, as `tileloadd` does.
    ///
    /// # Safety
    ///
    /// `TILE` is below 8, and 16 rows of 64 bytes, `stride` bytes apart, are readable from `place` on.
    unsafe fn load<const TILE: usize>(&mut self, place: *const u8, stride: usize);

    /// Stores a tile register, as `tilestored` does.
    ///
    /// # Safety
    ///
    /// `TILE` is below 8, and 16 rows of 64 bytes, `stride` bytes apart, are writable from `place` on.
    unsafe fn store<const TILE: usize>(&mut self, place: *mut u8, stride: usize);

    /// Adds the product of two tile registers to a third, as `tdpbf16ps` does.
    ///
    /// # Safety
    ///
    /// The three registers are different, and below 8.
    unsafe fn dot<const SUMS: usize, const A: usize, const B: usize>(&mut self);
}

/// Sums that are checked in each call.
const CHECKS: usize = 4;

/// Multiplies the operands into `sums`, and returns whether the checked sums are right. `seed` picks which are checked.
#[inline(always)]
pub fn multiply(tiles: &mut impl Tiles, sums: &mut Tile, operands: Bf16Operands, seed: u64) -> bool {
    let (extent, mut rng) = (operands.extent, fastrand::Rng::with_seed(seed));
    if !extent.accumulate {
        sums[..extent.rows].as_flattened_mut().fill(0.0);
    }
    let checks = [(); CHECKS]
        .map(|()| (rng.usize(..extent.rows), rng.usize(..extent.cols)))
        .map(|(row, col)| (row, col, sums[row][col]));
    let (sum_stride, left_stride) = (size_of_val(&sums[0]), size_of_val(&operands.a[0]));
    for col in (0..extent.cols).step_by(2 * PANEL) {
        let panels = [operands.panel(col), operands.panel(col + PANEL)];
        for row in (0..extent.rows).step_by(32) {
            let corner = sums[row..row + 32].as_flattened_mut()[col..].as_mut_ptr().cast::<u8>();
            // SAFETY: 32 divides the sides of both tiles, and a panel has 16 lines for every 32 of the depth.
            unsafe {
                let places = [0, 64, 16 * sum_stride, 16 * sum_stride + 64].map(|offset| corner.add(offset));
                tiles.load::<0>(places[0], sum_stride);
                tiles.load::<1>(places[1], sum_stride);
                tiles.load::<2>(places[2], sum_stride);
                tiles.load::<3>(places[3], sum_stride);
                for depth in (0..extent.depth).step_by(32) {
                    tiles.load::<4>(operands.a[row..].as_flattened()[depth..].as_ptr().cast(), left_stride);
                    tiles.load::<6>(panels[0][depth / 2..].as_ptr().cast(), 64);
                    tiles.dot::<0, 4, 6>();
                    tiles.load::<7>(panels[1][depth / 2..].as_ptr().cast(), 64);
                    tiles.dot::<1, 4, 7>();
                    tiles.load::<5>(operands.a[row + 16..].as_flattened()[depth..].as_ptr().cast(), left_stride);
                    tiles.dot::<2, 5, 6>();
                    tiles.dot::<3, 5, 7>();
                }
                tiles.store::<0>(places[0], sum_stride);
                tiles.store::<1>(places[1], sum_stride);
                tiles.store::<2>(places[2], sum_stride);
                tiles.store::<3>(places[3], sum_stride);
            }
        }
    }
    checks.into_iter().all(|(row, col, before)| {
        let wide = |bits: u16| f64::from(widen(bits));
        let right = operands.panel(col).iter().flat_map(|line| line.0[col % PANEL]);
        let terms = operands.a[row].iter().zip(right).map(|(&a, b)| wide(a) * wide(b)).chain([before.into()]);
        let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), term: f64| (sum + term, size + term.abs()));
        // Flushed subnormals and overflows are no fault of the tiles.
        let bound = (extent.depth + 2) as f64 * f64::from(f32::EPSILON) * size + 1e-20;
        size.is_nan() || size > f32::MAX.into() || (f64::from(sums[row][col]) - sum).abs() <= bound
    })
}

/// The instructions in software, as Intel's manual defines them.
#[derive(Default)]
pub struct Emulated([[[u32; 16]; 16]; 8]);

impl Tiles for Emulated {
    unsafe fn load<const TILE: usize>(&mut self, place: *const u8, stride: usize) {
        // SAFETY: the caller guarantees the 16 rows.
        self.0[TILE] =
            std::array::from_fn(|row| unsafe { place.add(row * stride).cast::<[u32; 16]>().read_unaligned() });
    }

    unsafe fn store<const TILE: usize>(&mut self, place: *mut u8, stride: usize) {
        // SAFETY: the caller guarantees the 16 rows.
        (0..16)
            .for_each(|row| unsafe { place.add(row * stride).cast::<[u32; 16]>().write_unaligned(self.0[TILE][row]) });
    }

    unsafe fn dot<const SUMS: usize, const A: usize, const B: usize>(&mut self) {
        for (row, col) in (0..256).map(|index| (index / 16, index % 16)) {
            let [even, odd] = [0, 16].map(|shift| {
                (0..16).fold(0.0, |sum, k| {
                    flushing_fma((self.0[A][row][k] >> shift) as u16, (self.0[B][k][col] >> shift) as u16, sum)
                })
            });
            self.0[SUMS][row][col] = (f32::from_bits(self.0[SUMS][row][col]) + (even + odd)).to_bits();
        }
    }
}

#[cfg(target_arch = "x86_64")]
pub use native::Native;

#[cfg(target_arch = "x86_64")]
mod native {
    use std::arch::asm;

    /// This thread's tiles, configured while it lives.
    pub struct Native(());

    impl Native {
        /// Configures the tile registers.
        ///
        /// # Safety
        ///
        /// The CPU has AMX, Linux has granted this process its use, and the thread has no other `Native`.
        pub unsafe fn new() -> Self {
            // The configuration holds palette 1, then each tile's bytes in a row, then each tile's number of rows.
            let config: [u8; 64] = std::array::from_fn(|at| match at {
                0 => 1,
                16..32 if at % 2 == 0 => 64,
                48..56 => 16,
                _ => 0,
            });
            // SAFETY: the caller guarantees AMX, and `config` is a valid 64-byte configuration.
            unsafe { asm!("ldtilecfg [{}]", in(reg) config.as_ptr(), options(readonly, nostack)) };
            Self(())
        }
    }

    impl Drop for Native {
        fn drop(&mut self) {
            // SAFETY: it exists only where the instruction does.
            unsafe { asm!("tilerelease", options(nomem, nostack)) };
        }
    }

    impl super::Tiles for Native {
        #[inline(always)]
        unsafe fn load<const TILE: usize>(&mut self, place: *const u8, stride: usize) {
            // SAFETY: the caller guarantees the 16 rows, and the compiler never uses the tiles.
            unsafe {
                asm!("tileloadd tmm{}, [{} + {}]", const TILE, in(reg) place, in(reg) stride, options(readonly, nostack))
            };
        }

        #[inline(always)]
        unsafe fn store<const TILE: usize>(&mut self, place: *mut u8, stride: usize) {
            // SAFETY: the caller guarantees the 16 rows, and the compiler never uses the tiles.
            unsafe { asm!("tilestored [{} + {}], tmm{}", in(reg) place, in(reg) stride, const TILE, options(nostack)) };
        }

        #[inline(always)]
        unsafe fn dot<const SUMS: usize, const A: usize, const B: usize>(&mut self) {
            // SAFETY: the tiles are configured.
            unsafe { asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const A, const B, options(nomem, nostack)) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::microkernel::Extent;
    use super::super::pack_bf16::PackedB;
    use super::super::tile::Scratch;
    use super::*;

    /// Loses one of its tiles of sums before each store.
    struct Lossy(Emulated);

    impl Tiles for Lossy {
        unsafe fn load<const TILE: usize>(&mut self, place: *const u8, stride: usize) {
            // SAFETY: the inner method has this one's contract.
            unsafe { self.0.load::<TILE>(place, stride) }
        }

        unsafe fn store<const TILE: usize>(&mut self, place: *mut u8, stride: usize) {
            self.0.0[2] = [[0; 16]; 16];
            // SAFETY: the inner method has this one's contract.
            unsafe { self.0.store::<TILE>(place, stride) }
        }

        unsafe fn dot<const SUMS: usize, const A: usize, const B: usize>(&mut self) {
            // SAFETY: the inner method has this one's contract.
            unsafe { self.0.dot::<SUMS, A, B>() }
        }
    }

    #[test]
    fn the_checks_pass_sound_tiles_and_catch_lossy_ones() {
        let (mut scratch, mut right) = (bytemuck::zeroed_box::<Scratch>(), PackedB::new(32, 32));
        let Scratch { tiles: [sums, ..], a_bf16, .. } = &mut *scratch;
        a_bf16.as_flattened_mut().fill(0x3f80);
        right.values_mut().fill(0x4000);
        let extent = Extent { rows: 32, cols: 32, depth: 32, accumulate: false };
        let operands = Bf16Operands { a: a_bf16, b: &right, first_depth: 0, first_col: 0, extent };
        assert!((0..20).all(|seed| multiply(&mut Emulated::default(), sums, operands, seed)) && sums[31][31] == 64.0);
        assert!((0..20).filter(|&seed| !multiply(&mut Lossy(Emulated::default()), sums, operands, seed)).count() > 8);
    }
}
