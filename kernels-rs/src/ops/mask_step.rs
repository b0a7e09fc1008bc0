use super::optimizer_step::AdamState;
use crate::PerItem;
use crate::intrinsics::{pack_bf16, select};
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};
use crate::select::{Nm, highest_two, score_key};

/// A step of Adam that also moves the mask. Dropped weights keep learning in the master copy, and return if they become
/// worth more than a kept one.
///
/// Every weight takes the step of [`OptimizerStep`](super::OptimizerStep), and each that the mask drops is then
/// multiplied by `fade`. The new mask keeps the N largest `(w * w) * v`, with `v` as it is stored. Ties keep the lower
/// index.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct MaskStep {
    /// `g`: 1 x n, f32, where M divides n.
    pub gradient: Matrix,
    /// Updated: 1 x n/M, of the pattern's mask type.
    pub mask: Matrix,
    /// Output: 1 x n, any float. `w` where the new mask keeps it, else 0.
    pub weights: Matrix,
    /// Updated: `w`, 1 x n, f32.
    pub master: Matrix,
    /// Updated: `m`, 1 x n, bf16.
    pub momentum: Matrix,
    /// Updated: `v`, 1 x n, bf16.
    pub variance: Matrix,
    /// N and M.
    pub pattern: Nm,
    /// The learning rate of this step.
    pub learning_rate: f32,
    /// β₁ and β₂.
    pub betas: [f32; 2],
    /// The largest gradient, as a multiple of the root of the old `v`. With 0, none is clipped.
    pub clip: f32,
    /// Below 1, so that only a steady gradient brings a weight back.
    pub fade: f32,
    /// Whether the state starts here: `w` is read from `weights`, and `m` and `v` are 0.
    pub is_first: bool,
}

per_item_entry!(mask_step: MaskStep, resident = 2);

impl PerItem for MaskStep {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        if self.goes_by_chunks() { self.master.chunks() } else { (1, self.mask.cols) }
    }

    #[inline(always)]
    unsafe fn item(&self, _: u64, index: u64) {
        if self.goes_by_chunks() { self.two_of_four(index) } else { self.any_group(index) }
    }
}

impl MaskStep {
    #[inline(always)]
    fn goes_by_chunks(&self) -> bool {
        self.pattern == Nm::TWO_OF_FOUR && self.mask.cols.is_multiple_of(2)
    }

    #[inline(always)]
    fn state(&self) -> [Matrix; 3] {
        [self.master.known(DType::F32), self.momentum.known(DType::Bf16), self.variance.known(DType::Bf16)]
    }

    #[inline(always)]
    fn update(&self, g: f32, state: AdamState, was_kept: bool) -> AdamState {
        let AdamState { w, m, v } = state.step(state.clipped(g, self.clip), self.betas, self.learning_rate, true);
        AdamState { w: select(was_kept, w, w * self.fade), m, v: f32::from_bits(pack_bf16(v, 0.0) << 16) }
    }

    /// Updates two 2:4 groups, which are one chunk.
    ///
    /// # Safety
    ///
    /// The contract of [`PerItem::item`] holds, for an operation that goes by chunks.
    #[inline(always)]
    unsafe fn two_of_four(&self, index: u64) {
        let ([master, momentum, variance], mask) = (self.state(), self.mask.known(DType::U8));
        let col = index * CHUNK as u64;
        let (gradient, old) = (self.gradient.known(DType::F32).load(0, col), Nm::TWO_OF_FOUR.kept_from(&mask, col));
        let (mut w, mut m, mut v) = match self.is_first {
            true => (self.weights.load(0, col), [0.0; CHUNK], [0.0; CHUNK]),
            false => (master.load(0, col), momentum.load(0, col), variance.load(0, col)),
        };
        let mut keys = [0; CHUNK];
        for i in 0..CHUNK {
            let state = AdamState { w: w[i], m: m[i], v: v[i] };
            AdamState { w: w[i], m: m[i], v: v[i] } = self.update(gradient[i], state, old >> i & 1 == 1);
            keys[i] = score_key(w[i] * w[i] * v[i]);
        }
        let new =
            [highest_two([keys[0], keys[1], keys[2], keys[3]]), highest_two([keys[4], keys[5], keys[6], keys[7]])];
        mask.set_bits(0, 2 * index, new[0]);
        mask.set_bits(0, 2 * index + 1, new[1]);
        master.store(0, col, w);
        momentum.store(0, col, m);
        variance.store(0, col, v);
        self.weights.store(0, col, chunk_of(|i| select(new[i / 4] >> (i % 4) & 1 == 1, w[i], 0.0)));
    }

    /// # Safety
    ///
    /// The contract of [`PerItem::item`] holds, for an operation that goes by groups.
    #[inline(always)]
    unsafe fn any_group(&self, group: u64) {
        let ([master, momentum, variance], old) = (self.state(), self.mask.bits(0, group));
        let col = |member: u32| group * u64::from(self.pattern.m) + u64::from(member);
        for member in 0..self.pattern.m {
            let col = col(member);
            let state = match self.is_first {
                true => AdamState { w: self.weights.get(0, col), m: 0.0, v: 0.0 },
                false => AdamState { w: master.get(0, col), m: momentum.get(0, col), v: variance.get(0, col) },
            };
            let AdamState { w, m, v } =
                self.update(self.gradient.known(DType::F32).get(0, col), state, old >> member & 1 == 1);
            master.set(0, col, w);
            momentum.set(0, col, m);
            variance.set(0, col, v);
        }
        let new = self.pattern.highest(|member| {
            let w = master.get(0, col(member));
            score_key(w * w * variance.get(0, col(member)))
        });
        self.mask.set_bits(0, group, new);
        for member in 0..self.pattern.m {
            self.weights.set(0, col(member), select(new >> member & 1 == 1, master.get(0, col(member)), 0.0));
        }
    }
}
