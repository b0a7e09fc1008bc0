use super::Gemm;
use crate::Kernel;
use crate::intrinsics::*;
use crate::matrix::Matrix;
use crate::panel::{self, Panel, store_pair};
use crate::scheduler::TileOrder;

/// A bf16 [`Gemm`] by `mma.sync`, for any card from sm_80 up and any alignment.
///
/// A block computes 128 x 128 outputs and each of its four warps 64 x 64, from a pipeline of three stages that
/// `cp.async` fills. A stage is 64 of K: two panels of `a`, then two of `b`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct GemmMma<const A_MN_MAJOR: bool, const B_MN_MAJOR: bool>(pub Gemm);

const THREADS: u32 = 4 * WARP;
const TILE: u64 = 2 * panel::SIDE as u64;
// 96 KiB, which is all that the consumer cards give a block.
const STAGES: u32 = 3;
const STAGE_PANELS: u32 = 4;
const _: () = assert!(TILE * TILE == (THREADS / WARP * panel::SIDE * panel::SIDE) as u64, "a warp computes 64 x 64");
const _: () = assert!((STAGE_PANELS * panel::SIDE) as u64 == 2 * TILE, "a stage holds a tile's rows of both operands");
const _: () = assert!(STAGES >= 2, "one stage loads while another is multiplied");

macro_rules! entries {
    ($($name:ident: $a:literal, $b:literal;)*) => {$(
        entry!($name: GemmMma<$a, $b>, threads = THREADS, resident = 2, shared = STAGES * STAGE_PANELS * panel::BYTES,
            blocks = |this| this.0.tiles::<TILE>().count().into());
    )*};
}

entries! {
    gemm_mma_nt: false, false;
    gemm_mma_nn: false, true;
    gemm_mma_tt: true, false;
    gemm_mma_tn: true, true;
}

impl<const A_MN_MAJOR: bool, const B_MN_MAJOR: bool> Kernel for GemmMma<A_MN_MAJOR, B_MN_MAJOR>
where
    Self: crate::Entry,
{
    #[inline(always)]
    unsafe fn run(&self) {
        let gemm = &self.0;
        let tile = gemm.tiles::<TILE>().tile(block_index());
        let (top, left) = (u64::from(tile.row) * TILE, u64::from(tile.col) * TILE);
        let steps = gemm.depth().div_ceil(panel::SIDE.into()) as u32;
        let stage_of = |step: u32| Panel(shared_base()).skip(step % STAGES * STAGE_PANELS);

        let mut sums = [[[0.0; 4]; 8]; 4];
        // The loads run two steps ahead of the `mma`s.
        for ahead in 0..steps + STAGES - 1 {
            cp_async_wait::<{ STAGES as usize - 2 }>();
            sync_block();
            if ahead < steps {
                let k = u64::from(ahead) * u64::from(panel::SIDE);
                fill_two::<A_MN_MAJOR>(stage_of(ahead), &gemm.a, top, k);
                fill_two::<B_MN_MAJOR>(stage_of(ahead).skip(2), &gemm.b, left, k);
            }
            cp_async_commit();
            if ahead >= STAGES - 1 {
                let stage = stage_of(ahead - (STAGES - 1));
                multiply::<A_MN_MAJOR, B_MN_MAJOR>(&mut sums, stage.skip(warp() / 2), stage.skip(2 + warp() % 2));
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

/// # Safety
///
/// The contract of [`Panel::fill`] holds for `first` and for the panel after it.
#[inline(always)]
unsafe fn fill_two<const MN_MAJOR: bool>(first: Panel, operand: &Matrix, mn: u64, k: u64) {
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
unsafe fn multiply<const A_MN_MAJOR: bool, const B_MN_MAJOR: bool>(sums: &mut [[[f32; 4]; 8]; 4], a: Panel, b: Panel) {
    for k in [0, 16, 32, 48] {
        let mut a_fragments = [[0; 4]; 4];
        for i in 0..4 {
            a_fragments[i] = a.a_fragment::<A_MN_MAJOR>(16 * i as u32, k);
        }
        for j in 0..4 {
            let b_fragments = b.b_fragments::<B_MN_MAJOR>(16 * j as u32, k);
            for i in 0..4 {
                mma(&mut sums[i][2 * j], a_fragments[i], b_fragments[0]);
                mma(&mut sums[i][2 * j + 1], a_fragments[i], b_fragments[1]);
            }
        }
    }
}
