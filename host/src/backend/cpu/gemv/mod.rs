//! Linear layers on a few tokens, as in decoding: GEMVs that share one pass over the weights, whose bytes bound them.
//!
//! A token's sums are the same whichever tokens it comes with, and on every tier.

mod floats;
mod format;
mod integers;
mod register;
mod scales;
mod task;

use rayon::prelude::*;
use tb_kernels::Levels;
use tb_kernels::ops::{Linear, QuantizedLinear};

use self::floats::{Dense, Fp8, Sparse};
use self::format::{Format, STEP_BYTES};
use self::integers::{Bytes, Nibbles};
use self::scales::Scales;
use self::task::{MAX_ROWS, Task};
use super::pack_bf16::Line;
use super::tier::Tier;
use crate::device::rows::row;
use crate::types::{CpuTier, Matrix};

/// The bytes of weights in a task. A task starts its streams of rows cold, so it should be long; the upper bound lets
/// cores of unequal speed finish together, and keeps the weights in L2 for a second tile of tokens.
const TASK_BYTES: [u64; 2] = [32 << 10, 256 << 10];

/// The most tokens for which [`linear`] is faster than the GEMM or the SpMM of the same weights.
pub fn max_tokens(tier: Tier, op: &Linear) -> u64 {
    match tier.name() {
        _ if op.indices.is_present() && task::has_32_registers(tier) => 48,
        _ if op.indices.is_present() => 20,
        // These two GEMMs multiply bf16 as it is, so they overtake sooner.
        CpuTier::Amx => 8,
        CpuTier::Avx512Bf16 => 64,
        _ => 128,
    }
}

/// Computes a linear layer with dense or packed 2:4 weights.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn linear(tier: Tier, op: &Linear, scratch: &mut Vec<Line>) {
    // SAFETY: the caller guarantees the contract, by which the weights have this format.
    unsafe {
        match op.indices.is_present() {
            true => run(tier, Sparse { values: op.weights, indices: op.indices }, op, scratch),
            false => run(tier, Dense(op.weights), op, scratch),
        }
    }
}

/// Computes a linear layer with quantized weights.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
pub unsafe fn quantized_linear(tier: Tier, op: &QuantizedLinear, scratch: &mut Vec<Line>) {
    let (codes, scales, layer) = (op.codes, Scales::of(op), &op.expanded(Matrix::ABSENT));
    // SAFETY: the caller guarantees the contract, by which the weights have this format.
    unsafe {
        match op.levels {
            Levels::Int3 | Levels::Int4 => run(tier, Nibbles::<false> { codes, scales }, layer, scratch),
            Levels::Iq4 => run(tier, Nibbles::<true> { codes, scales }, layer, scratch),
            Levels::Int8 => run(tier, Bytes { codes, scales }, layer, scratch),
            Levels::Fp8 => run(tier, Fp8 { codes, scales }, layer, scratch),
        }
    }
}

/// Arranges the inputs, and multiplies on all threads. The weights are those of `format`, and not those of `layer`.
///
/// # Safety
///
/// The matrices are allocated in host memory with the shapes of one layer, and the output overlaps no other.
unsafe fn run<F: Format>(tier: Tier, format: F, layer: &Linear, scratch: &mut Vec<Line>) {
    const { assert!(Linear::STEP.is_multiple_of(F::STEP as u64), "a row must be whole steps") };
    let (tokens, steps) = (layer.input.rows as usize, layer.input.cols as usize / F::STEP);
    if tokens == 0 {
        return;
    }
    // Tiles of nearly equal size, since a small one would expand the weights for little.
    let tile = tokens.div_ceil(tokens.div_ceil(task::max_tokens::<F>(tier)));
    let bytes = tokens * steps * size_of::<F::Inputs>();
    scratch.resize(scratch.len().max(bytes.div_ceil(size_of::<Line>())), bytemuck::Zeroable::zeroed());
    let inputs: &mut [F::Inputs] = bytemuck::cast_slice_mut(&mut bytemuck::cast_slice_mut::<_, u8>(scratch)[..bytes]);
    inputs.par_chunks_mut(tile * steps).enumerate().for_each(|(index, inputs)| {
        let count = inputs.len() / steps;
        tier.run(
            #[inline(always)]
            || {
                for token in 0..count {
                    // SAFETY: the caller guarantees a bf16 input, and it has this row.
                    let values = unsafe { row::<u16>(&layer.input, (index * tile + token) as u64) };
                    for (step, values) in values.chunks_exact(F::STEP).enumerate() {
                        inputs[step * count + token] = F::arrange(values);
                    }
                }
            },
        );
    });
    let (weight_bytes, threads) = (layer.out.cols * steps as u64 * STEP_BYTES, rayon::current_num_threads() as u64);
    let tasks = weight_bytes.div_ceil(TASK_BYTES[1]).next_multiple_of(threads).min(weight_bytes / TASK_BYTES[0]).max(1);
    let features = layer.out.cols.div_ceil(tasks).next_multiple_of(MAX_ROWS);
    tier.for_each(tasks, u64::MAX, |index| {
        let [start, end] = [index, index + 1].map(|index| layer.out.cols.min(index * features));
        for (first_token, inputs) in (0..).step_by(tile).zip(inputs.chunks(tile * steps)) {
            // SAFETY: the caller guarantees the matrices, and tasks have different features.
            unsafe { Task { format, layer: *layer, features: start..end, first_token, inputs }.run(tier) };
        }
    });
}
