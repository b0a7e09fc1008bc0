use super::optimizer_step::AdamState;
use crate::PerItem;
use crate::intrinsics::{fma, select};
use crate::levels::Levels;
use crate::matrix::{CHUNK, DType, Matrix};

/// One step of Adam on the scales of quantized weights, with their codes held.
///
/// A scale's gradient is the sum of `g * level` over its group: column `c` is added to sum `c % 8` by an `fma`, and the
/// eight sums are added in order. It is negated for a negative scale. The scale is then multiplied by what the step of
/// [`OptimizerStep`](super::OptimizerStep) makes of a weight of 1.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ScaleStep {
    /// `g`, the gradient of the weights, f32. Each row is cut into as many equal groups as `scales` has columns.
    pub gradient: Matrix,
    /// The same shape, f32. Each is made [whole](Levels::whole_code).
    pub codes: Matrix,
    /// Optional: rows x super-blocks, f32. The unit of each run of equally many groups.
    pub units: Matrix,
    /// Updated: the scales before they are rounded, rows x groups, f32.
    pub master: Matrix,
    /// Updated: `m`, the same shape, bf16.
    pub momentum: Matrix,
    /// Updated: `v`, the same shape, bf16.
    pub variance: Matrix,
    /// Output: the same shape, f32. The new scales, made [storable](Levels::storable) or else the
    /// [nearest multiples](Levels::nearest_multiple) of their units.
    pub scales: Matrix,
    /// The levels that the codes name.
    pub levels: Levels,
    /// The learning rate of this step, as a share of each scale.
    pub learning_rate: f32,
    /// β₁ and β₂.
    pub betas: [f32; 2],
}

per_item_entry!(scale_step: ScaleStep, resident = 2);

impl PerItem for ScaleStep {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.scales.rows, self.scales.cols)
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, group: u64) {
        let size = self.codes.cols / self.scales.cols.max(1);
        let [gradient, codes] =
            [self.gradient, self.codes].map(|all| all.known(DType::F32).window(row, group * size, 1, size));
        let mut sums = [0.0; CHUNK];
        self.levels.specialized(
            #[inline(always)]
            |levels| {
                for index in 0..codes.chunks().1 {
                    let (g, c) = (gradient.load(0, index * CHUNK as u64), codes.load(0, index * CHUNK as u64));
                    for i in 0..CHUNK {
                        sums[i] = fma(g[i], levels.level(levels.whole_code(c[i])), sums[i]);
                    }
                }
            },
        );
        let [momentum, variance] = [self.momentum, self.variance].map(|matrix| matrix.known(DType::Bf16));
        let (master, g) = (self.master.known(DType::F32), sums.into_iter().fold(0.0, |total, sum| total + sum));
        let (scale, old) =
            (master.get(row, group), AdamState { w: 1.0, m: momentum.get(row, group), v: variance.get(row, group) });
        let AdamState { w: factor, m, v } = old.step(select(scale < 0.0, -g, g), self.betas, self.learning_rate, true);
        master.set(row, group, scale * factor);
        momentum.set(row, group, m);
        variance.set(row, group, v);
        let rounded = if self.units.is_present() {
            let super_block = group * self.units.cols / self.scales.cols.max(1);
            Levels::nearest_multiple(scale * factor, self.units.known(DType::F32).get(row, super_block))
        } else {
            Levels::storable(scale * factor)
        };
        self.scales.known(DType::F32).set(row, group, rounded);
    }
}
