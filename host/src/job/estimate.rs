//! The time and the disk that a job will take, for `--dry-run`.
//!
//! Time is counted in forward passes over the text, at the GEMM rate that the device shows now.

use std::time::Instant;

use tb_kernels::ops::Epilogue;

use super::recipe::Recipe;
use crate::device::{Arena, Engine, View, gemm};
use crate::formats::Tensor;
use crate::formats::packed::Packing;
use crate::stages::TextNeed;
use crate::types::{DType, Effort, Estimate, Format, Plan, Result};

/// What a layer solver and an epoch of tuning cost, in forward passes over the calibration text.
const SOLVER_PASSES: f64 = 5.0;
const EPOCH_PASSES: f64 = 5.0;
/// What a token costs to write, to learn by distillation, and to score with both models.
const SAMPLING_PASSES: f64 = 5.0;
const DISTILLATION_PASSES: f64 = 10.0;
const SCORING_PASSES: f64 = 3.0;
/// The bytes a second at which a draft is written and read back.
const DISK_RATE: f64 = 1e9;

pub fn estimate(recipe: &Recipe, plan: &Plan, engine: &mut Engine) -> Result<Estimate> {
    let (selection, dtype) = (&recipe.selection, recipe.job.storage.dtype);
    let bytes = |of: &dyn Fn(&Tensor) -> u64| recipe.inputs.checkpoint.tensors().iter().map(of).sum::<u64>();
    let stored = |tensor: &Tensor, precision, pattern| {
        Packing::smallest_on(selection.grid(&tensor.name), tensor, precision, pattern).bytes()
    };
    let floats = |precision| bytes(&|tensor| Packing { tensor, precision, pattern: None, grid: None }.bytes());
    let (plain, quantized) = (floats(None), bytes(&|own| stored(own, None, None)));
    let drafts =
        Vec::from_iter(recipe.stages.iter().map(|own| if own.info().is_quantized { quantized } else { plain }));
    let exported = match plan.format {
        Format::Hf if dtype.is_none() && plan.quantization.is_none() => 0,
        Format::Hf if dtype.is_some() => floats(dtype),
        // Each tensor is f32, in a file of its own and in the bundle.
        Format::Tb => 4 * plan.parameters * (2 - u64::from(recipe.job.storage.tbm_only)),
        Format::Packed => bytes(&|own| stored(own, dtype, selection.pattern_of(&own.name))),
        _ => quantized,
    };
    // A snapshot has some 10 bytes for each weight, and the next is written beside it.
    let snapshots = if plan.effort == Effort::Max { 20 * plan.parameters_to_prune } else { 0 };
    // Each draft, and at last the result, is written beside the one before it.
    let written = [&drafts[..], &[exported]].concat();
    let disk_bytes = written.windows(2).map(|pair| pair[0] + pair[1]).fold(0, u64::max) + snapshots;

    let (tuning, [calibration, held_out]) =
        (plan.tuning.unwrap_or_default(), [plan.calibration_tokens, plan.held_out_tokens].map(|tokens| tokens as f64));
    let mut tokens = if plan.own_text { SAMPLING_PASSES * (calibration + held_out) } else { 0.0 };
    let mut seconds = written.iter().sum::<u64>() as f64 / DISK_RATE;
    for stage in recipe.stages.iter().map(|stage| stage.info()) {
        let passes = match stage.effort {
            Effort::Fast => SOLVER_PASSES * f64::from(stage.rounds) * f64::from(stage.text > TextNeed::None),
            Effort::Balanced => EPOCH_PASSES * f64::from(tuning.epochs.unwrap_or(0)),
            Effort::Max => 0.0,
        };
        tokens += passes * calibration / f64::from(plan.ranks) + SCORING_PASSES * held_out;
    }
    match tuning.distill_tokens {
        _ if plan.effort < Effort::Max => {}
        Some(count) => tokens += DISTILLATION_PASSES * count as f64 / f64::from(plan.ranks),
        None => seconds += 60.0 * tuning.minutes,
    }
    if tokens > 0.0 {
        seconds += 2.0 * plan.parameters as f64 * tokens / gemm_rate(engine)?;
    }
    Ok(Estimate { seconds, disk_bytes })
}

/// The FLOP a second of the fastest of a few GEMMs.
fn gemm_rate(engine: &mut Engine) -> Result<f64> {
    let (side, mut arena, mut fastest) = (if engine.info().is_gpu { 2048 } else { 512 }, Arena::default(), f64::MAX);
    let ([a, b], out) = ([(); 2].map(|()| arena.matrix(DType::Bf16, side, side)), arena.matrix(DType::F32, side, side));
    engine.reserve(&arena)?;
    [a, b].into_iter().try_for_each(|own| engine.upload(own, &vec![0x3c00_u16; (side * side) as usize]))?;
    for _ in 0..4 {
        let start = Instant::now();
        (0..4).try_for_each(|_| engine.run(gemm(out, Epilogue::Assign, a, b.transposed())))?;
        engine.synchronize()?;
        fastest = fastest.min(start.elapsed().as_secs_f64() / 4.0);
    }
    Ok(2.0 * side.pow(3) as f64 / fastest)
}
