use crate::PerItem;
use crate::intrinsics::{fma, select};
use crate::levels::Levels;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};

/// Chooses the scale of each group of weights, by trying some and keeping the first with the least rounding error.
///
/// With `p` the largest of a group's weights and 0, `n` the smallest, and `lo` and `hi` the levels at the ends, the
/// scales that just cover it are `max(p / hi, n / lo)` and, if scales are signed, `min(p / lo, n / hi)`. Each in turn is
/// multiplied by `fma(t, ratios[1], ratios[0])` for every `t` below `tries`, and made [storable](Levels::storable).
///
/// In a super-block it is made the [nearest multiple](Levels::nearest_multiple) of a [unit](Levels::unit_from) instead.
/// That comes from `a / (end * 31)`, where `a` is the largest magnitude of the super-block's weights, and `end` is `-lo`
/// if scales are signed and `hi` if not.
///
/// A weight's code is the nearest to `w * (1 / s)`, and its error is `e = fma(-level, s, w) * importance`. Column `c` of
/// the group adds `e²` to sum `c % 8` by an `fma`, and the eight sums are added in order. If no error is finite, the
/// scale is the smallest.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ScaleSearch {
    /// f32. Each row is cut into as many equal groups as `scales` has columns.
    pub weights: Matrix,
    /// One row of f32: how much an error in each column counts.
    pub importance: Matrix,
    /// Output: rows x groups, f32.
    pub scales: Matrix,
    /// Optional output: the shape of `weights`, f32. Each weight's code under the chosen scale.
    pub codes: Matrix,
    /// The levels that weights are rounded to.
    pub levels: Levels,
    /// The first ratio to a covering scale, and the step to each next one.
    pub ratios: [f32; 2],
    /// The number of ratios.
    pub tries: u32,
    /// The groups of a super-block, or 0 if there are no super-blocks. It divides the groups of a row.
    pub super_block: u32,
    /// Whether a scale may be negative.
    pub is_signed: bool,
}

per_item_entry!(scale_search: ScaleSearch, resident = 2);

impl PerItem for ScaleSearch {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.scales.rows, self.scales.cols)
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, group: u64) {
        let size = self.weights.cols / self.scales.cols.max(1);
        let own = |all: Matrix, row| all.known(DType::F32).window(row, group * size, 1, size);
        let (weights, importance) = (own(self.weights, row), own(self.importance, 0));
        let unit = self.unit(row, group, size);
        self.levels.specialized(
            #[inline(always)]
            |levels| {
                let scale = self.best_scale(levels, weights, importance, unit);
                self.scales.known(DType::F32).set(row, group, scale);
                if self.codes.is_present() {
                    for index in 0..weights.chunks().1 {
                        let (col, inverse) = (index * CHUNK as u64, 1.0 / scale);
                        let values = weights.load(0, col);
                        own(self.codes, row).store(0, col, chunk_of(|i| levels.nearest(values[i] * inverse)));
                    }
                }
            },
        );
    }
}

impl ScaleSearch {
    /// The unit of a group's super-block, or 0. Every group finds it anew, which costs little beside its tries.
    ///
    /// # Safety
    ///
    /// `row` and `group` are an item of a valid operation, whose groups have `size` weights.
    #[inline(always)]
    unsafe fn unit(&self, row: u64, group: u64, size: u64) -> f32 {
        let groups = u64::from(self.super_block);
        if groups == 0 {
            return 0.0;
        }
        let weights = self.weights.known(DType::F32).window(row, (group - group % groups) * size, 1, groups * size);
        let ([least, most], [lowest, highest]) = (extremes(weights), self.levels.codes());
        let end = self.levels.level(select(self.is_signed, lowest, highest)).abs();
        Levels::unit_from(most.max(-least) / (end * Levels::MAX_MULTIPLE))
    }

    /// # Safety
    ///
    /// `weights` and `importance` are live rows of f32, of one length.
    #[inline(always)]
    unsafe fn best_scale(&self, levels: Levels, weights: Matrix, importance: Matrix, unit: f32) -> f32 {
        let [least, most] = extremes(weights);
        let [lowest, highest] = levels.codes().map(|code| levels.level(code));
        let (mut best, mut least_error) = (Levels::SCALES[0], f32::INFINITY);
        for side in 0..1 + u32::from(self.is_signed) {
            let cover = match side {
                0 => (most / highest).max(least / lowest),
                _ => (most / lowest).min(least / highest),
            };
            for attempt in 0..self.tries {
                let free = cover * fma(attempt as f32, self.ratios[1], self.ratios[0]);
                let scale = if unit == 0.0 { Levels::storable(free) } else { Levels::nearest_multiple(free, unit) };
                let error = squared_error(levels, weights, importance, scale);
                if error < least_error {
                    (best, least_error) = (scale, error);
                }
            }
        }
        best
    }
}

/// The smallest and the largest of some weights and 0.
///
/// # Safety
///
/// `weights` is a live row of f32.
#[inline(always)]
unsafe fn extremes(weights: Matrix) -> [f32; 2] {
    let (mut least, mut most) = (0.0, 0.0);
    for index in 0..weights.chunks().1 {
        for value in weights.load(0, index * CHUNK as u64) {
            (least, most) = (select(value < least, value, least), select(value > most, value, most));
        }
    }
    [least, most]
}

/// # Safety
///
/// `weights` and `importance` are live rows of f32, of one length.
#[inline(always)]
unsafe fn squared_error(levels: Levels, weights: Matrix, importance: Matrix, scale: f32) -> f32 {
    let (inverse, mut sums) = (1.0 / scale, [0.0; CHUNK]);
    for index in 0..weights.chunks().1 {
        // Past the group's end the importance reads as 0, so nothing is added there.
        let (values, importance) = (weights.load(0, index * CHUNK as u64), importance.load(0, index * CHUNK as u64));
        for i in 0..CHUNK {
            let error = fma(-levels.level(levels.nearest(values[i] * inverse)), scale, values[i]) * importance[i];
            sums[i] = fma(error, error, sums[i]);
        }
    }
    sums.into_iter().fold(0.0, |total, sum| total + sum)
}
