use crate::PerItem;
use crate::intrinsics::{fma, select, sqrt};
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};
use crate::select::Nm;

/// One step of Adam or of SGD with momentum, which updates, masks and rounds in one pass and holds state only for the
/// weights that the mask keeps.
///
/// For each of those, in order: `m = fma(β₁, m, (1 - β₁) g)`, `v = fma(β₂, v, ((1 - β₂) g) g)` and
/// `w = fma(-learning_rate, m / (sqrt(v) + EPSILON), w)`. Without `v`, `w = fma(-learning_rate, m, w)`.
/// Before that, `g` is clipped to ± `clip * sqrt(v)` if that is above 0.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct OptimizerStep {
    /// `g`: 1 x n, f32. With a mask, M divides n.
    pub gradient: Matrix,
    /// Optional: 1 x n/M, of the pattern's mask type, with N bits in each group. Without it, all weights are kept.
    pub mask: Matrix,
    /// Output: 1 x n, any float. `w` where it is kept, else 0.
    pub weights: Matrix,
    /// Updated: `w`, one row of f32.
    pub master: Matrix,
    /// Updated: `m`, the same shape, bf16.
    pub momentum: Matrix,
    /// Optional, updated: `v`, the same shape, bf16.
    pub variance: Matrix,
    /// N and M.
    pub pattern: Nm,
    /// The learning rate of this step.
    pub learning_rate: f32,
    /// β₁ and β₂.
    pub betas: [f32; 2],
    /// The largest gradient, as a multiple of the root of the old `v`. With 0, none is clipped.
    pub clip: f32,
    /// Whether the state starts here: `w` is read from `weights`, and `m` and `v` are 0.
    pub is_first: bool,
}

per_item_entry!(optimizer_step: OptimizerStep, resident = 2);

impl PerItem for OptimizerStep {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        if self.goes_by_chunks() { self.master.chunks() } else { (1, self.mask.cols) }
    }

    #[inline(always)]
    unsafe fn item(&self, _: u64, index: u64) {
        let col = index * CHUNK as u64;
        if !self.mask.is_present() {
            let gradient = self.gradient.known(DType::F32).load(0, col);
            self.weights.store(0, col, self.update_chunk(col, gradient, || self.weights.load(0, col)));
        } else if self.goes_by_chunks() {
            self.two_of_four(col);
        } else {
            self.any_group(index);
        }
    }
}

/// One weight with its optimizer state.
#[derive(Clone, Copy)]
pub(super) struct AdamState {
    pub w: f32,
    pub m: f32,
    pub v: f32,
}

impl AdamState {
    /// The gradient within ± `clip * sqrt(v)`, or as it is if that is not above 0.
    #[inline(always)]
    pub fn clipped(self, g: f32, clip: f32) -> f32 {
        let most = clip * sqrt(self.v);
        select((most > 0.0) & (g.abs() > most), most.copysign(g), g)
    }

    /// The state after one step with the gradient `g`.
    #[inline(always)]
    pub fn step(self, g: f32, betas: [f32; 2], learning_rate: f32, has_variance: bool) -> Self {
        let (m, v) = (fma(betas[0], self.m, (1.0 - betas[0]) * g), fma(betas[1], self.v, (1.0 - betas[1]) * g * g));
        let direction = if has_variance { m / (sqrt(v) + OptimizerStep::EPSILON) } else { m };
        Self { w: fma(-learning_rate, direction, self.w), m, v }
    }
}

impl OptimizerStep {
    /// Keeps a weight that has no gradient where it is.
    pub const EPSILON: f32 = 1e-15;

    #[inline(always)]
    fn goes_by_chunks(&self) -> bool {
        !self.mask.is_present() || (self.pattern == Nm::TWO_OF_FOUR && self.mask.cols.is_multiple_of(4))
    }

    #[inline(always)]
    fn update(&self, g: f32, state: AdamState) -> AdamState {
        state.step(state.clipped(g, self.clip), self.betas, self.learning_rate, self.variance.is_present())
    }

    #[inline(always)]
    fn state(&self) -> [Matrix; 3] {
        [self.master.known(DType::F32), self.momentum.known(DType::Bf16), self.variance.known(DType::Bf16)]
    }

    /// Updates a chunk of the state, and gives its weights.
    ///
    /// # Safety
    ///
    /// The state is live, and has the column `col`.
    #[inline(always)]
    unsafe fn update_chunk(&self, col: u64, gradient: [f32; CHUNK], start: impl Fn() -> [f32; CHUNK]) -> [f32; CHUNK] {
        let [master, momentum, variance] = self.state();
        let (mut w, mut m, mut v);
        if self.is_first {
            (w, m, v) = (start(), [0.0; CHUNK], [0.0; CHUNK]);
        } else {
            (w, m) = (master.load(0, col), momentum.load(0, col));
            v = if variance.is_present() { variance.load(0, col) } else { [0.0; CHUNK] };
        }
        for i in 0..CHUNK {
            AdamState { w: w[i], m: m[i], v: v[i] } = self.update(gradient[i], AdamState { w: w[i], m: m[i], v: v[i] });
        }
        master.store(0, col, w);
        momentum.store(0, col, m);
        if variance.is_present() {
            variance.store(0, col, v);
        }
        w
    }

    /// Updates four 2:4 groups: two chunks of weights, and one of state.
    ///
    /// # Safety
    ///
    /// The contract of [`PerItem::item`] holds for the chunk of state at `col`, in a masked operation that goes by
    /// chunks.
    #[inline(always)]
    unsafe fn two_of_four(&self, col: u64) {
        let masks = [0, 1, 2, 3].map(|group| self.mask.known(DType::U8).bits(0, col / 2 + group));
        let keeps = |group: usize, member: usize| masks[group] >> member & 1 == 1;
        let gather = |dense: Matrix| {
            let chunks = dense.load_two(0, 2 * col);
            chunk_of(|i| {
                // The first kept member is found from the left, and the second from the right.
                let (group, [a, b, c]) = (i / 2, if i % 2 == 0 { [0, 1, 2] } else { [3, 2, 1] });
                let value = |member: usize| chunks[group / 2][group % 2 * 4 + member];
                select(keeps(group, a), value(a), select(keeps(group, b), value(b), value(c)))
            })
        };
        let kept = self.update_chunk(col, gather(self.gradient.known(DType::F32)), || gather(self.weights));
        for half in 0..2 {
            let spread = chunk_of(|i| {
                let (group, member) = (2 * half + i / 4, i % 4);
                let is_second = masks[group] & ((1 << member) - 1) != 0;
                select(keeps(group, member), select(is_second, kept[2 * group + 1], kept[2 * group]), 0.0)
            });
            self.weights.store(0, 2 * col + (half * CHUNK) as u64, spread);
        }
    }

    /// # Safety
    ///
    /// The contract of [`PerItem::item`] holds, for an operation that goes by groups.
    #[inline(always)]
    unsafe fn any_group(&self, group: u64) {
        let ([master, momentum, variance], mask) = (self.state(), self.mask.bits(0, group));
        let (mut slot, end) = (group * u64::from(self.pattern.n), (group + 1) * u64::from(self.pattern.n));
        for member in 0..self.pattern.m {
            let col = group * u64::from(self.pattern.m) + u64::from(member);
            if mask >> member & 1 == 0 || slot == end {
                self.weights.set(0, col, 0.0);
                continue;
            }
            let old = match self.is_first {
                true => AdamState { w: self.weights.get(0, col), m: 0.0, v: 0.0 },
                false => AdamState {
                    w: master.get(0, slot),
                    m: momentum.get(0, slot),
                    v: if variance.is_present() { variance.get(0, slot) } else { 0.0 },
                },
            };
            let AdamState { w, m, v } = self.update(self.gradient.known(DType::F32).get(0, col), old);
            self.weights.set(0, col, w);
            master.set(0, slot, w);
            momentum.set(0, slot, m);
            if variance.is_present() {
                variance.set(0, slot, v);
            }
            slot += 1;
        }
    }
}
