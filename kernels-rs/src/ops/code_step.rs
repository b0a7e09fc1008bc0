use super::dequantize::scale_at;
use super::optimizer_step::AdamState;
use crate::PerItem;
use crate::intrinsics::{fma, select};
use crate::levels::{Levels, clamp};
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// One step of Adam on the codes of quantized weights, with the gradient passed straight through the rounding.
///
/// A code `c` first moves towards its [whole](Levels::whole_code) one: `c = fma(pull, whole - c, c)`. It then takes the
/// step of [`OptimizerStep`](super::OptimizerStep), with `g` negated where the scale is negative, and is clamped to
/// half a code beyond the ends. A code that is NaN stays so and counts as 0, which keeps a pruned weight pruned.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CodeStep {
    /// The gradient of the weights, f32.
    pub gradient: Matrix,
    /// rows x groups, f32. A group is a whole row, or whole chunks of 8.
    pub scales: Matrix,
    /// Updated: the shape of `gradient`, f32.
    pub codes: Matrix,
    /// Updated: `m`, the same shape, bf16.
    pub momentum: Matrix,
    /// Updated: `v`, the same shape, bf16.
    pub variance: Matrix,
    /// Output: the same shape, any float, as [`Dequantize`](super::Dequantize) gives it for the new codes.
    pub weights: Matrix,
    /// The levels that the codes name.
    pub levels: Levels,
    /// The learning rate of this step, in codes.
    pub learning_rate: f32,
    /// β₁ and β₂.
    pub betas: [f32; 2],
    /// The share of its distance to the whole code that each code loses.
    pub pull: f32,
}

per_item_entry!(code_step: CodeStep, resident = 2);

impl PerItem for CodeStep {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.codes.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, index: u64) {
        let [gradient, codes] = [self.gradient, self.codes].map(|matrix| matrix.known(DType::F32));
        let [momentum, variance] = [self.momentum, self.variance].map(|matrix| matrix.known(DType::Bf16));
        let (col, levels, [lowest, highest]) = (index * CHUNK as u64, self.levels, self.levels.codes());
        let (scale, g) = (scale_at(self.scales, codes.cols, row, col), gradient.load(row, col));
        let (mut c, mut m, mut v) = (codes.load(row, col), momentum.load(row, col), variance.load(row, col));
        for i in 0..CHUNK {
            let old = AdamState { w: fma(self.pull, levels.whole_code(c[i]) - c[i], c[i]), m: m[i], v: v[i] };
            let new = old.step(select(scale < 0.0, -g[i], g[i]), self.betas, self.learning_rate, true);
            (c[i], m[i], v[i]) = (clamp(new.w, lowest - 0.5, highest + 0.5), new.m, new.v);
        }
        codes.store(row, col, c);
        momentum.store(row, col, m);
        variance.store(row, col, v);
        let weights = levels.specialized(|levels| chunk_of(|i| levels.level(levels.whole_code(c[i])) * scale));
        self.weights.store(row, col, weights);
    }
}
