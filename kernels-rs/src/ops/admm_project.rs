use crate::PerItem;
use crate::intrinsics::select;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};
use crate::select::{Nm, highest_two, score_key};

/// All of an ADMM round but its GEMM: choose the mask, project, update the dual, and lay out the GEMM's input.
///
/// A weight's score is `|v|`, times `eagerness` if the old mask drops it. The new mask keeps the N highest of each group,
/// with ties to the lower index. Then
///
/// - where kept: `step = penalty * (v - w)`, `v = w`;
/// - where dropped: `step = penalty * (-v - w)`, `v = w + v`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AdmmProject {
    /// `w`, the dense weights: f32, with a width that M divides.
    pub dense: Matrix,
    /// Updated: `v`, the estimate plus the dual. The same shape, f32.
    pub state: Matrix,
    /// Output: the same shape, bf16.
    pub step: Matrix,
    /// Updated: rows x width/M, of the pattern's mask type.
    pub mask: Matrix,
    /// N and M.
    pub pattern: Nm,
    /// ADMM's ρ.
    pub penalty: f32,
    /// With 1 the old mask does not count, and with 0 no dropped weight comes back.
    pub eagerness: f32,
}

per_item_entry!(admm_project: AdmmProject);

impl PerItem for AdmmProject {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        if self.goes_by_chunks() { self.state.chunks() } else { (self.mask.rows, self.mask.cols) }
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        if self.goes_by_chunks() { self.two_of_four(row, index) } else { self.any_group(row, index) }
    }
}

impl AdmmProject {
    #[inline(always)]
    fn goes_by_chunks(&self) -> bool {
        self.pattern == Nm::TWO_OF_FOUR && self.mask.cols.is_multiple_of(2)
    }

    /// The lowest bit of `old` says whether the weight was kept.
    #[inline(always)]
    fn key(&self, v: f32, old: u32) -> u32 {
        score_key(v.abs() * select(old & 1 == 1, 1.0, self.eagerness))
    }

    /// The step and the new state. The lowest bit of `new` says whether the weight is kept.
    #[inline(always)]
    fn project(&self, v: f32, w: f32, new: u32) -> (f32, f32) {
        (self.penalty * (select(new & 1 == 1, v, -v) - w), select(new & 1 == 1, w, w + v))
    }

    /// Updates two 2:4 groups, which are one chunk.
    ///
    /// # Safety
    ///
    /// The contract of [`PerItem::item`] holds, for an operation that goes by chunks.
    #[inline(always)]
    unsafe fn two_of_four(&self, row: u64, index: u64) {
        let (state, mask, col) = (self.state.known(DType::F32), self.mask.known(DType::U8), index * CHUNK as u64);
        let (v, w) = (state.load(row, col), self.dense.known(DType::F32).load(row, col));
        let old = mask.bits(row, 2 * index) & 15 | mask.bits(row, 2 * index + 1) << 4;
        let key = |i: usize| self.key(v[i], old >> i);
        let new = highest_two([key(0), key(1), key(2), key(3)]) | highest_two([key(4), key(5), key(6), key(7)]) << 4;
        mask.set_bits(row, 2 * index, new & 15);
        mask.set_bits(row, 2 * index + 1, new >> 4);
        self.step.known(DType::Bf16).store(row, col, chunk_of(|i| self.project(v[i], w[i], new >> i).0));
        state.store(row, col, chunk_of(|i| self.project(v[i], w[i], new >> i).1));
    }

    /// # Safety
    ///
    /// The contract of [`PerItem::item`] holds, for an operation that goes by groups.
    #[inline(always)]
    unsafe fn any_group(&self, row: u64, group: u64) {
        let (state, old) = (self.state.known(DType::F32), self.mask.bits(row, group));
        let col = |member: u32| group * u64::from(self.pattern.m) + u64::from(member);
        let new = self.pattern.highest(|member| self.key(state.get(row, col(member)), old >> member));
        self.mask.set_bits(row, group, new);
        for member in 0..self.pattern.m {
            let w = self.dense.known(DType::F32).get(row, col(member));
            let (step, v) = self.project(state.get(row, col(member)), w, new >> member);
            self.step.known(DType::Bf16).set(row, col(member), step);
            state.set(row, col(member), v);
        }
    }
}
