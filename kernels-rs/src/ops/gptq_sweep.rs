use crate::Kernel;
use crate::intrinsics::*;
use crate::levels::Levels;
use crate::matrix::{DType, Matrix};
use crate::reduce::{ROWS_IN_BLOCK, own_row};

/// GPTQ's sweep over one panel of columns, for all rows at once.
///
/// For each column `j`, rising, with the scale `s` of its group: its code is the nearest to `w[j] * (1 / s)`,
/// `e = fma(-level, s, w[j]) * (1 / U[j][j])`, and `w[k] = fma(-e, U[j][k], w[k])` for all `k > j`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct GptqSweep {
    /// Updated from weights to their codes: rows x width, f32. The width is at most [`Self::MAX_WIDTH`].
    pub weights: Matrix,
    /// width x width, f32: the panel's part of `U`, the upper Cholesky factor of the inverse Hessian.
    pub factor: Matrix,
    /// 1 x width, u32: each column's place in the whole layer. A place past the layer's end counts as the last.
    pub order: Matrix,
    /// rows x groups, f32: the scales of the whole layer.
    pub scales: Matrix,
    /// The whole layer before the sweep, f32, of at least one column. Where it has a 0, the code is 0, so that a pruned
    /// weight stays pruned.
    pub layer: Matrix,
    /// Output: rows x width, f32. `e`.
    pub errors: Matrix,
    /// The levels that weights are rounded to.
    pub levels: Levels,
}

impl GptqSweep {
    /// The widest panel.
    pub const MAX_WIDTH: u32 = 128;

    /// The scale of one of the panel's weights, and the factor from that weight to units of it, which is 0 if pruned.
    ///
    /// # Safety
    ///
    /// The arguments are live and meet their contract, and the panel has that weight.
    #[inline(always)]
    pub unsafe fn scale_of(&self, row: u64, col: u64) -> [f32; 2] {
        let place = self.order.known(DType::U32).bits(0, col).min(self.layer.cols as u32 - 1);
        let group = place / (self.layer.cols as u32 / (self.scales.cols as u32).max(1)).max(1);
        let scale = self.scales.known(DType::F32).get(row, group.into());
        [scale, select(self.layer.known(DType::F32).get(row, place.into()) == 0.0, 0.0, 1.0 / scale)]
    }
}

const _: () = assert!(GptqSweep::MAX_WIDTH == 4 * WARP, "each lane holds four columns");

entry!(gptq_sweep: GptqSweep, threads = ROWS_IN_BLOCK * WARP, resident = 6, shared = 0,
    blocks = |this| this.weights.rows.div_ceil(ROWS_IN_BLOCK.into()));

impl Kernel for GptqSweep {
    /// A warp keeps its row in registers; lane `l` holds the columns `l`, `l + 32` and so on.
    #[inline(always)]
    unsafe fn run(&self) {
        let [weights, factor, errors] = [self.weights, self.factor, self.errors].map(|matrix| matrix.known(DType::F32));
        let (row, width, levels) = (own_row(), weights.cols as u32, self.levels);
        if row >= weights.rows {
            return;
        }
        let own = |quarter: usize| lane() + quarter as u32 * WARP;
        let mut values = [0, 1, 2, 3].map(|at| if own(at) < width { weights.get(row, own(at).into()) } else { 0.0 });
        for quarter in 0..4 {
            let (first, col) = (quarter as u32 * WARP, u64::from(own(quarter)));
            let is_inside = own(quarter) < width;
            let [scale, inverse] = if is_inside { self.scale_of(row, col) } else { [0.0; 2] };
            let inverse_pivot = if is_inside { 1.0 / factor.get(col, col) } else { 0.0 };
            let round = |value: f32| {
                let code = levels.nearest(value * inverse);
                (code, fma(-levels.level(code), scale, value) * inverse_pivot)
            };
            for done in first..width.min(first + WARP) {
                // Every lane rounds its own column, and only the one whose turn it is counts.
                let error = f32::from_bits(shuffle(round(values[0]).1.to_bits(), done - first));
                for ahead in 0..4 {
                    let later = own(quarter + ahead);
                    if later > done && later < width {
                        values[ahead] = fma(-error, factor.get(done.into(), later.into()), values[ahead]);
                    }
                }
            }
            if is_inside {
                let (code, error) = round(values[0]);
                weights.set(row, col, code);
                errors.set(row, col, error);
            }
            // Rotating keeps every index constant, so that the values stay in registers.
            values = [values[1], values[2], values[3], 0.0];
        }
    }
}
