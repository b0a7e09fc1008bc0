use core::array::from_fn;

use crate::Kernel;
use crate::intrinsics::*;
use crate::matrix::{DType, Matrix};
use crate::reduce::{ROWS_IN_BLOCK, own_row};
use crate::select::{Nm, score_key};

/// Optimal Brain Surgeon on blocks of neighbouring weights, with the Hessian `diag(d) + U Uᵀ`.
///
/// The inverse is never formed. By Woodbury's identity it is `I - Z C Zᵀ` for the weights `x = w r`, where
/// `r = sqrt(d)`, `Z = U / r` and the core `C` is [`Self::RANK`] square; and removing a weight changes only `C`. So a
/// pick costs a block's length, not its square. With every dot product an `fma` chain from +0:
///
/// 1. `d = F + damping`, or 1 if that is not positive. `z[k] = (snapshot[k] * scales[k]) / r`, and 0 past the last.
/// 2. From `C = I`, for each weight in turn: `t = C z`, `C[k][l] = fma(t[k] / -(1 + z·t), t[l], C[k][l])`.
/// 3. `a = 1 - z·(C z)` for each weight. Wherever it is used, it is at least [`Self::FLOOR`].
/// 4. Pick the weight `p` with the least `(x * x) / a`, the first of equals, among those that may still go. With
///    `t = C z[p]` and `e = z·t`, all others get `x = fma(x[p] / a[p], e, x)` and `a = fma(-(e / a[p]), e, a)`; and
///    `C[k][l] = fma(t[k] / a[p], t[l], C[k][l])`. Repeat.
/// 5. `w = x / r`, and 0 for the picked.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BlockObs {
    /// Optional: `F`, 1 x n, f32.
    pub fisher: Matrix,
    /// `Uᵀ` before scaling: at most [`Self::RANK`] rows of n, any float.
    pub snapshots: Matrix,
    /// Optional: one u32 for each block, the weights to pick in it. Without it, picks go on until the block is N:M,
    /// and M divides both n and the block's length.
    pub quotas: Matrix,
    /// Updated: 1 x n, f32.
    pub weights: Matrix,
    /// N and M.
    pub pattern: Nm,
    /// The length of a block, from 1 to [`Self::MAX_LENGTH`]. The last may be shorter.
    pub length: u32,
    /// Added to `F`.
    pub damping: f32,
    /// A factor for each snapshot.
    pub scales: [f32; RANK],
}

const RANK: usize = 4;
/// Weights of a block that each lane holds.
const OWN: usize = 4;
const _: () = assert!(RANK == 4, "a candidate is broadcast with four values of `z`");
type Vector = [f32; RANK];

impl BlockObs {
    /// The most snapshots.
    pub const RANK: usize = RANK;
    /// The longest block.
    pub const MAX_LENGTH: u32 = OWN as u32 * WARP;
    /// Rounding could otherwise leave a weight with a curvature of the wrong sign.
    pub const FLOOR: f32 = 1e-6;

    /// Blocks of weights.
    #[inline(always)]
    pub fn count(&self) -> u64 {
        self.weights.cols.div_ceil(u64::from(self.length).max(1))
    }
}

entry!(block_obs: BlockObs, threads = ROWS_IN_BLOCK * WARP, resident = 4, shared = 0,
    blocks = |this| this.count().div_ceil(ROWS_IN_BLOCK.into()));

#[inline(always)]
fn dot(a: Vector, b: Vector) -> f32 {
    (0..RANK).fold(0.0, |sum, k| fma(a[k], b[k], sum))
}

#[inline(always)]
fn add_outer(core: &mut [Vector; RANK], t: Vector, divisor: f32) {
    *core = from_fn(|k| from_fn(|l| fma(t[k] / divisor, t[l], core[k][l])));
}

/// # Safety
///
/// The whole warp calls it.
#[inline(always)]
unsafe fn broadcast<const N: usize>(values: [f32; N], source: u32) -> [f32; N] {
    values.map(|value| f32::from_bits(shuffle(value.to_bits(), source)))
}

impl Kernel for BlockObs {
    /// A warp holds a block in registers: lane `l` has the weights `l`, `l + 32` and so on, and its own copy of `C`.
    #[inline(always)]
    unsafe fn run(&self) {
        let (block, weights) = (own_row(), self.weights.known(DType::F32));
        if block >= self.count() {
            return;
        }
        let first = block * u64::from(self.length);
        let length = (weights.cols - first).min(self.length.into()) as u32;
        let places: [u32; OWN] = from_fn(|own| own as u32 * WARP + lane());
        let (mut x, mut roots, mut z) = ([0.0; OWN], [1.0; OWN], [[0.0; RANK]; OWN]);
        for own in 0..OWN {
            if places[own] >= length {
                continue;
            }
            let col = first + u64::from(places[own]);
            let d =
                if self.fisher.is_present() { self.fisher.known(DType::F32).get(0, col) } else { 0.0 } + self.damping;
            roots[own] = if d > 0.0 { sqrt(d) } else { 1.0 };
            x[own] = weights.get(0, col) * roots[own];
            for k in 0..RANK {
                if (k as u64) < self.snapshots.rows {
                    z[own][k] = self.snapshots.get(k as u64, col) * self.scales[k] / roots[own];
                }
            }
        }

        let mut core: [Vector; RANK] = from_fn(|k| from_fn(|l| f32::from(k == l)));
        for own in 0..OWN {
            let mut source = 0;
            while source < WARP && own as u32 * WARP + source < length {
                let z = broadcast(z[own], source);
                let t = core.map(|row| dot(row, z));
                add_outer(&mut core, t, -(1.0 + dot(z, t)));
                source += 1;
            }
        }
        let mut a = z.map(|z| 1.0 - dot(z, core.map(|row| dot(row, z))));

        // How many more of a weight's group may go. A picked weight, and one past the end, has none.
        let (group, spare, picks) = if self.quotas.is_present() {
            (1, 1, self.quotas.known(DType::U32).bits(0, block).min(length))
        } else {
            let (m, spare) = (self.pattern.m.max(1), self.pattern.m - self.pattern.n);
            (m, spare, length / m * spare)
        };
        let (groups, mut room) =
            (places.map(|place| place / group), places.map(|place| if place < length { spare } else { 0 }));
        let mut picked = [false; OWN];
        for _ in 0..picks {
            let (mut best, mut candidate) = (u64::MAX, [0.0; RANK + 2]);
            for own in 0..OWN {
                let curvature = a[own].max(Self::FLOOR);
                let rank = u64::from(score_key(x[own] * x[own] / curvature)) << 32 | u64::from(places[own]);
                if room[own] > 0 && rank < best {
                    (best, candidate) = (rank, [z[own][0], z[own][1], z[own][2], z[own][3], x[own], curvature]);
                }
            }
            for distance in [16, 8, 4, 2, 1] {
                let [high, low] =
                    [(best >> 32) as u32, best as u32].map(|word| u64::from(shuffle(word, lane() ^ distance)));
                best = best.min(high << 32 | low);
            }
            let place = best as u32;
            let [z0, z1, z2, z3, value, curvature] = broadcast(candidate, place % WARP);
            let t = core.map(|row| dot(row, [z0, z1, z2, z3]));
            for own in 0..OWN {
                let e = dot(z[own], t);
                (x[own], a[own]) = (fma(value / curvature, e, x[own]), fma(-(e / curvature), e, a[own]));
                picked[own] |= places[own] == place;
                room[own] =
                    if picked[own] { 0 } else { room[own].saturating_sub(u32::from(groups[own] == place / group)) };
            }
            add_outer(&mut core, t, curvature);
        }
        for own in 0..OWN {
            if places[own] >= length {
                continue;
            }
            weights.set(0, first + u64::from(places[own]), if picked[own] { 0.0 } else { x[own] / roots[own] });
        }
    }
}
