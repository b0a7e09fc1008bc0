use super::Gemm;
use crate::Kernel;
use crate::intrinsics::*;
use crate::matrix::Matrix;
use crate::panel::{self, Panel, store_pair};
use crate::scheduler::TileOrder;

/// A bf16 [`Gemm`] by `mma.sync`, for any card from sm_80 up and any alignment.
///
/// A block computes 128 x 128 outputs and each of its four warps 64 x 64, from a pipeline of three stages that
/// `cp.async` fills. A stage has `STAGE_K` of K, first of `a` and then of `b`. With 64, each operand has two
/// panels. With 32 it has one [folded](Panel::fill_folded) panel. The sums have the same order either way.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct GemmMma<const A_MN_MAJOR: bool, const B_MN_MAJOR: bool, const STAGE_K: u32>(pub Gemm);

const THREADS: u32 = 4 * WARP;
const TILE: u64 = 2 * panel::SIDE as u64;
const STAGES: u32 = 3;
/// One block's four warps cannot hide the latency of its barriers, so an SM should run two.
const RESIDENT_BLOCKS: u32 = 2;
/// What the driver takes of an SM's shared memory for each block.
const RESERVED_BYTES: u32 = 1024;
const _: () = assert!(TILE * TILE == (THREADS / WARP * panel::SIDE * panel::SIDE) as u64, "a warp computes 64 x 64");
const _: () = assert!(stage_panels(64) == 4 && stage_panels(32) == 2, "each operand has whole panels of a stage");
const _: () = assert!(STAGES >= 2, "one stage loads while another is multiplied");

const fn stage_panels(stage_k: u32) -> u32 {
    2 * TILE as u32 * stage_k / (panel::SIDE * panel::SIDE)
}

const fn shared_bytes(stage_k: u32) -> u32 {
    STAGES * stage_panels(stage_k) * panel::BYTES
}

/// The `STAGE_K` of [`GemmMma`] for a card whose SMs have so much shared memory: the deeper one, if two blocks of it fit.
pub const fn gemm_mma_stage_k(shared_bytes_of_sm: u32) -> u32 {
    if RESIDENT_BLOCKS * (shared_bytes(64) + RESERVED_BYTES) <= shared_bytes_of_sm { 64 } else { 32 }
}

macro_rules! entries {
    ($($name:ident: $a:literal, $b:literal, $k:literal;)*) => {$(
        entry!($name: GemmMma<$a, $b, $k>, threads = THREADS, resident = 2, shared = shared_bytes($k),
            blocks = |this| this.0.tiles::<TILE>().count().into());
    )*};
}

entries! {
    gemm_mma_nt: false, false, 64;
    gemm_mma_nn: false, true, 64;
    gemm_mma_tt: true, false, 64;
    gemm_mma_tn: true, true, 64;
    gemm_mma_nt_k32: false, false, 32;
    gemm_mma_nn_k32: false, true, 32;
    gemm_mma_tt_k32: true, false, 32;
    gemm_mma_tn_k32: true, true, 32;
}

impl<const A_MN_MAJOR: bool, const B_MN_MAJOR: bool, const STAGE_K: u32> Kernel
    for GemmMma<A_MN_MAJOR, B_MN_MAJOR, STAGE_K>
where
    Self: crate::Entry,
{
    #[inline(always)]
    unsafe fn run(&self) {
        let gemm = &self.0;
        let tile = gemm.tiles::<TILE>().tile(block_index());
        let (top, left) = (u64::from(tile.row) * TILE, u64::from(tile.col) * TILE);
        let steps = gemm.depth().div_ceil(STAGE_K.into()) as u32;
        let stage_of = |step: u32| Panel(shared_base()).skip(step % STAGES * stage_panels(STAGE_K));

        let mut sums = [[[0.0; 4]; 8]; 4];
        // The loads run two steps ahead of the `mma`s.
        for ahead in 0..steps + STAGES - 1 {
            cp_async_wait::<{ STAGES as usize - 2 }>();
            sync_block();
            if ahead < steps {
                let k = u64::from(ahead) * u64::from(STAGE_K);
                fill_operand::<A_MN_MAJOR, STAGE_K>(stage_of(ahead), &gemm.a, top, k);
                fill_operand::<B_MN_MAJOR, STAGE_K>(stage_of(ahead).skip(stage_panels(STAGE_K) / 2), &gemm.b, left, k);
            }
            cp_async_commit();
            if ahead >= STAGES - 1 {
                let stage = stage_of(ahead - (STAGES - 1));
                let (a, b) = match STAGE_K {
                    64 => {
                        (Part { panel: stage.skip(warp() / 2), k: 0 }, Part { panel: stage.skip(2 + warp() % 2), k: 0 })
                    }
                    _ => (Part { panel: stage, k: warp() / 2 * 32 }, Part { panel: stage.skip(1), k: warp() % 2 * 32 }),
                };
                multiply::<A_MN_MAJOR, B_MN_MAJOR, STAGE_K>(&mut sums, a, b);
            }
        }

        let top = top + u64::from(warp() / 2 * panel::SIDE + lane() / 4);
        let left = left + u64::from(warp() % 2 * panel::SIDE + lane() % 4 * 2);
        for i in 0..4 {
            for j in 0..8 {
                let ([a, b, c, d], row, col) = (sums[i][j], top + 16 * i as u64, left + 8 * j as u64);
                store_pair(&gemm.out, row, col, [a, b], gemm.epilogue.accumulates());
                store_pair(&gemm.out, row + 8, col, [c, d], gemm.epilogue.accumulates());
            }
        }
    }
}

/// Where a warp's 64 rows of an operand lie in a stage.
#[derive(Clone, Copy)]
struct Part {
    panel: Panel,
    /// Their first place along the panel's K.
    k: u32,
}

/// # Safety
///
/// The contract of [`Panel::fill`] holds for the operand's panels, from `first` on.
#[inline(always)]
unsafe fn fill_operand<const MN_MAJOR: bool, const STAGE_K: u32>(first: Panel, operand: &Matrix, mn: u64, k: u64) {
    if STAGE_K == 32 {
        return first.fill_folded::<MN_MAJOR>(THREADS, operand, mn, k);
    }
    for half in 0..2 {
        let mn = mn + u64::from(half * panel::SIDE);
        let (row, col) = if MN_MAJOR { (k, mn) } else { (mn, k) };
        first.skip(half).fill(THREADS, operand, row, col);
    }
}

/// # Safety
///
/// The whole warp calls it, on filled panels.
#[inline(always)]
unsafe fn multiply<const A_MN_MAJOR: bool, const B_MN_MAJOR: bool, const STAGE_K: u32>(
    sums: &mut [[[f32; 4]; 8]; 4],
    a: Part,
    b: Part,
) {
    for k in (0..STAGE_K / 16).map(|step| 16 * step) {
        let mut a_fragments = [[0; 4]; 4];
        for i in 0..4 {
            a_fragments[i] = a.panel.a_fragment::<A_MN_MAJOR>(16 * i as u32, a.k + k);
        }
        for j in 0..4 {
            let b_fragments = b.panel.b_fragments::<B_MN_MAJOR>(16 * j as u32, b.k + k);
            for i in 0..4 {
                mma(&mut sums[i][2 * j], a_fragments[i], b_fragments[0]);
                mma(&mut sums[i][2 * j + 1], a_fragments[i], b_fragments[1]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_blocks_fit_an_sm_of_every_card() {
        for (card, kib, stage_k) in [(80, 164, 32), (86, 100, 32), (89, 100, 32), (90, 228, 64), (120, 100, 32)] {
            assert_eq!(gemm_mma_stage_k(kib << 10), stage_k, "sm_{card}");
            assert!(2 * (shared_bytes(stage_k) + RESERVED_BYTES) <= kib << 10, "sm_{card}");
        }
    }
}
