//! ADMM (Boža 2024): a least-squares fit and a projection in turn, while the mask tightens to N:M.
//!
//! The published round is `w' = (w H + z - u) (H + I)⁻¹`. Here it is `w' = w + (z - u - w) (H + I)⁻¹`, which is the
//! same but multiplies only the change. So bf16 tensor cores round the change, not the weights.

use tb_kernels::ops::{AdmmProject, Convert, Correlation, Epilogue, Gemm};

use super::layer::{LayerSolver, Retry};
use crate::device::{Engine, View, gemm};
use crate::types::{Matrix, Result};

const ROUNDS: u32 = 40;
/// Rounds over which the mask tightens.
const RAMP: u32 = 25;

pub fn solve(solver: &LayerSolver, engine: &Engine, gram: Matrix, damping: f32) -> Result<Option<Retry>> {
    let LayerSolver { norms, quick_cholesky: cholesky, state, spare: dense, step, .. } = *solver;
    norms.measure(engine, gram, 0.0)?;
    let retry = LayerSolver::factor(engine, &cholesky, damping, |damping| {
        engine.run(Correlation { lower: gram, scales: norms.backward, out: cholesky.matrix, diagonal: 2.0 + damping })
    })?;
    cholesky.invert(engine)?;
    let inverse = solver.right_operand();
    engine.run(Correlation { lower: cholesky.matrix, scales: Matrix::ABSENT, out: inverse, diagonal: 0.0 })?;

    solver.enter_coordinates(engine, Matrix::ABSENT, dense)?;
    engine.run(Convert { source: dense, out: state, reverse: false })?;
    let (mask, pattern) = (solver.selector.mask_of(state), solver.pattern.nm());
    let candidates = mask.cols as u32 * (pattern.m - pattern.n);
    for round in 1..=ROUNDS {
        let share = (f64::from(round) / f64::from(RAMP)).powi(3);
        let drop = if round <= RAMP { 1 + (f64::from(candidates - 1) * share) as u32 } else { AdmmProject::KEEP_MASK };
        engine.run(AdmmProject { dense, state, step, mask, pattern, drop })?;
        engine.run(Gemm { allow_int16: true, ..gemm(state, Epilogue::Add, step, inverse.transposed()) })?;
    }
    solver.selector.apply(engine, state)?;
    solver.leave_coordinates(engine)?;
    Ok(retry)
}
