//! Optimal Brain Surgeon on blocks of weights. The solvers also call [`obs_prune`], in f64 and at any length and rank.

use tb_kernels::Nm;
use tb_kernels::ops::*;

use super::checks::{FLOAT, absent_or, is};
use super::elements::Elements;
use super::operation::Operation;
use crate::types::DType::{F32, U32};
use crate::types::Real;

impl Operation for BlockObs {
    fn is_valid(&self) -> bool {
        let (count, m) = (self.weights.cols, self.pattern.m);
        let is_grouped =
            (1..m).contains(&self.pattern.n) && self.length.is_multiple_of(m) && count.is_multiple_of(m.into());
        (1..=BlockObs::MAX_LENGTH).contains(&self.length)
            && is(self.weights, &[F32], (1, count))
            && absent_or(self.fisher, &[F32], (1, count))
            && is(self.snapshots, FLOAT, (self.snapshots.rows.min(BlockObs::RANK as u64), count))
            && if self.quotas.is_present() { is(self.quotas, &[U32], (1, self.count())) } else { is_grouped }
    }

    unsafe fn reference(self) {
        // SAFETY: the caller guarantees the contract of `reference`, and one thread runs.
        (0..self.count()).for_each(|block| unsafe { prune_one_block(&self, block) });
    }
}

/// How many weights a block loses.
#[derive(Clone, Copy)]
pub enum Removals {
    /// Exactly this many.
    Count(usize),
    /// As many as make the block N:M.
    Until(Nm),
}

#[inline(always)]
fn dot<T: Real>(a: &[T], b: impl IntoIterator<Item = T>) -> T {
    a.iter().zip(b).fold(T::zero(), |sum, (a, b)| a.mul_add(b, sum))
}

/// Prunes a block whose Hessian is `diag(diagonal) + U Uᵀ`; `snapshots` are the columns of `U`, at least one.
#[inline(always)]
pub fn obs_prune<T: Real>(weights: &mut [T], diagonal: &[T], snapshots: &[Vec<T>], removals: Removals) {
    let (length, rank) = (weights.len(), snapshots.len());
    let roots: Vec<T> = diagonal.iter().map(|&d| if d > T::zero() { d.sqrt() } else { T::one() }).collect();
    let z: Vec<Vec<T>> =
        snapshots.iter().map(|snapshot| snapshot.iter().zip(&roots).map(|(&u, &root)| u / root).collect()).collect();
    let z_of = |i: usize| z.iter().map(move |column| column[i]);
    let mut core: Vec<T> = (0..rank * rank).map(|at| T::of(f64::from(at % (rank + 1) == 0))).collect();
    let mut t = vec![T::zero(); rank];
    let multiply = |t: &mut [T], core: &[T], i: usize| {
        t.iter_mut().zip(core.chunks(rank)).for_each(|(t, row)| *t = dot(row, z_of(i)))
    };
    let add_outer = |core: &mut [T], t: &[T], divisor: T| {
        for (row, &factor) in core.chunks_mut(rank).zip(t) {
            row.iter_mut().zip(t).for_each(|(element, &t)| *element = (factor / divisor).mul_add(t, *element));
        }
    };
    for i in 0..length {
        multiply(&mut t, &core, i);
        add_outer(&mut core, &t, -(T::one() + dot(&t, z_of(i))));
    }
    let mut curvatures = Vec::with_capacity(length);
    for i in 0..length {
        multiply(&mut t, &core, i);
        curvatures.push(T::one() - dot(&t, z_of(i)));
        weights[i] = weights[i] * roots[i];
    }

    let (group, spare, count) = match removals {
        Removals::Count(count) => (1, 1, count.min(length)),
        Removals::Until(Nm { n, m }) => (m as usize, (m - n) as usize, length / m as usize * (m - n) as usize),
    };
    let (mut picked, mut may_go, mut scratch) = (vec![false; length], vec![true; length], vec![T::zero(); length]);
    let floor = T::of(BlockObs::FLOOR.into());
    for _ in 0..count {
        for ((cost, &x), &a) in scratch.iter_mut().zip(&*weights).zip(&curvatures) {
            *cost = x * x / a.max(floor);
        }
        let is_cheaper = |a: T, b: T| a < b || (b.is_nan() && !a.is_nan());
        let candidates =
            scratch.iter().copied().enumerate().zip(&may_go).filter_map(|(cost, &may)| may.then_some(cost));
        let Some((p, _)) = candidates.reduce(|best, next| if is_cheaper(next.1, best.1) { next } else { best }) else {
            break;
        };
        let (x, a) = (weights[p], curvatures[p].max(floor));
        multiply(&mut t, &core, p);
        scratch.fill(T::zero());
        for (column, &t) in z.iter().zip(&t) {
            scratch.iter_mut().zip(column).for_each(|(e, z)| *e = z.mul_add(t, *e));
        }
        for ((weight, curvature), &e) in weights.iter_mut().zip(&mut curvatures).zip(&scratch) {
            (*weight, *curvature) = ((x / a).mul_add(e, *weight), (-(e / a)).mul_add(e, *curvature));
        }
        add_outer(&mut core, &t, a);
        (picked[p], may_go[p]) = (true, false);
        let members = p / group * group..(p / group + 1) * group;
        if picked[members.clone()].iter().filter(|&&picked| picked).count() == spare {
            may_go[members].fill(false);
        }
    }
    for i in 0..length {
        weights[i] = if picked[i] { T::zero() } else { weights[i] / roots[i] };
    }
}

/// Prunes block number `block` of an operation.
///
/// # Safety
///
/// The operation is valid, its matrices are allocated in host memory, `block` is below `op.count()`, and no other
/// thread uses this block's weights during the call.
#[inline(always)]
pub unsafe fn prune_one_block(op: &BlockObs, block: u64) {
    let first = block * u64::from(op.length);
    let own = op.weights.window(0, first, 1, (op.weights.cols - first).min(op.length.into()));
    let collect = |value: &dyn Fn(u64) -> f32| (first..first + own.cols).map(value).collect::<Vec<_>>();
    let mut weights = collect(&|col| own.value(0, col - first));
    let diagonal = collect(&|col| if op.fisher.is_present() { op.fisher.value(0, col) } else { 0.0 } + op.damping);
    let snapshot = |k: u64| {
        collect(&|col| if k < op.snapshots.rows { op.snapshots.value(k, col) * op.scales[k as usize] } else { 0.0 })
    };
    let removals = if op.quotas.is_present() {
        Removals::Count(op.quotas.word(0, block) as usize)
    } else {
        Removals::Until(op.pattern)
    };
    obs_prune(&mut weights, &diagonal, &[0, 1, 2, 3].map(snapshot), removals);
    own.put_all(|_, col| weights[col as usize]);
}
