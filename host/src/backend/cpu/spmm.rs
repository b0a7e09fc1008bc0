//! Linear layers on many tokens with packed 2:4 weights: a sparse-dense product (SpMM) at half the FMAs of a GEMM.

use tb_kernels::ops::Linear;

use super::convert::{store_row, widen_pair};
use super::simd::{Vector, prefetch};
use super::tier::{Instructions, Tier};
use super::tile::{self, PREFETCH_ROWS, ROWS, SIDE, Scratch};
use crate::device::rows::row;
use crate::types::{DType, Matrix};

/// Inputs that are transposed into scratch memory at a time.
const STEP: usize = Linear::STEP as usize;
const _: () = assert!(STEP == 64, "a step's indices are read as one u64: 32 kept weights of two bits each");

/// Computes a linear layer with packed weights. Vectors run along the tokens, so that a kept weight multiplies just the
/// inputs that it needs. The sums are those of the dense product without its zeros.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
/// `op.indices` is present.
pub unsafe fn run(tier: Tier, op: &Linear) {
    // SAFETY: the caller guarantees the contract, and a `Tier` exists only if the CPU has its instructions.
    unsafe {
        match tier.instructions() {
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx512 => in_tasks::<std::arch::x86_64::__m512, 2, 4, 8>(tier, op),
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 => in_tasks::<std::arch::x86_64::__m256, 4, 6, 8>(tier, op),
            #[cfg(target_arch = "aarch64")]
            Instructions::Neon => in_tasks::<std::arch::aarch64::float32x4_t, 8, 12, 16>(tier, op),
            Instructions::Scalar => in_tasks::<f32, 8, 16, 16>(tier, op),
        }
    }
}

/// Cuts the output into tasks. Each takes the fewest vectors of tokens that hold its own, of the three numbers given.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
/// `op.indices` is present, and the CPU has the instructions of `V`.
unsafe fn in_tasks<V: Vector, const FEW: usize, const SOME: usize, const MOST: usize>(tier: Tier, op: &Linear) {
    let (tokens, threads) = ((MOST * V::LANES) as u64, rayon::current_num_threads() as u64);
    let batches = op.out.rows.div_ceil(tokens);
    let most_features = ((ROWS * SIDE) as u64 / tokens / 8 * 8).min(768);
    let parts = op.out.cols.div_ceil(most_features).max(threads.div_ceil(batches));
    let features = op.out.cols.div_ceil(parts);
    tier.for_each(
        batches * parts,
        u64::MAX,
        #[inline(always)]
        |task| {
            let (top, left) = (task / parts * tokens, (task % parts * features).min(op.out.cols));
            let (rows, cols) = ((op.out.rows - top).min(tokens), (op.out.cols - left).min(features));
            let own = Linear {
                input: op.input.window(top, 0, rows, op.input.cols),
                weights: op.weights.window(left, 0, cols, op.weights.cols),
                indices: op.indices.window(left, 0, cols, op.indices.cols),
                out: op.out.window(top, left, rows, cols),
                ..*op
            };
            tile::with_scratch(
                #[inline(always)]
                // SAFETY: the caller guarantees the contract, and tasks have different parts of the output.
                |scratch| unsafe {
                    match (rows as usize).div_ceil(V::LANES) {
                        // One feature's few sums would wait on the latency of their FMAs.
                        vectors if vectors <= FEW => one_task::<V, FEW, 2>(tier, &own, scratch),
                        vectors if vectors <= SOME => one_task::<V, SOME, 1>(tier, &own, scratch),
                        _ => one_task::<V, MOST, 1>(tier, &own, scratch),
                    }
                },
            );
        },
    );
}

/// Computes one task, which `op` describes whole.
///
/// # Safety
///
/// `op` meets its contract, its matrices are allocated in host memory, and no output overlaps another argument.
/// `op.indices` is present, and the CPU has the instructions of `V`. No other thread uses `op.out`.
#[inline(always)]
unsafe fn one_task<V: Vector, const VECTORS: usize, const FEATURES: usize>(
    tier: Tier,
    op: &Linear,
    scratch: &mut Scratch,
) {
    const { assert!(VECTORS * V::LANES <= SIDE, "a task's tokens must fit a tile") };
    const { assert!((VECTORS * V::LANES).is_multiple_of(8), "tokens are transposed eight at a time") };
    let (Scratch { tiles: [sums, inputs, lines, ..], .. }, tokens) = (scratch, VECTORS * V::LANES);
    let (sums, inputs) = (sums.as_flattened_mut(), &mut inputs.as_flattened_mut()[..STEP * tokens]);
    let out_tiles = || {
        (0..op.out.cols)
            .step_by(SIDE)
            .map(|left| (left as usize, op.out.window(0, left, op.out.rows, (op.out.cols - left).min(SIDE as u64))))
    };
    // SAFETY: the caller guarantees the contract, and every window lies inside its matrix.
    unsafe {
        sums[..(op.out.cols as usize).next_multiple_of(FEATURES) * tokens].fill(0.0);
        for (left, old) in out_tiles().filter(|_| op.accumulate) {
            tile::for_each_piece(
                tier,
                &old,
                true,
                #[inline(always)]
                |row, col, values| sums[(left + row) * tokens + col..][..8].copy_from_slice(values),
            );
        }
        for step in 0..op.input.cols as usize / STEP {
            let slice = op.input.window(0, (step * STEP) as u64, op.input.rows, STEP as u64);
            tile::for_each_piece(
                tier,
                &slice,
                true,
                #[inline(always)]
                |row, col, values| inputs[row * tokens + col..][..8].copy_from_slice(values),
            );
            for (top, sums) in (0..op.out.cols).step_by(FEATURES).zip(sums.chunks_exact_mut(FEATURES * tokens)) {
                add_products::<V, VECTORS, FEATURES>(op, top, step, inputs, sums);
            }
        }
        let address = sums.as_ptr().expose_provenance() as u64;
        let transposed_sums =
            Matrix { address, rows: op.out.cols, cols: op.out.rows, stride: tokens as u64, dtype: DType::F32 };
        for (left, out) in out_tiles() {
            tile::pack_a(tier, lines, &transposed_sums.window(left as u64, 0, out.cols, out.rows), true);
            for (token, line) in (0..out.rows).zip(&*lines) {
                store_row(&out, token, line);
            }
        }
    }
}

/// Adds one step's products to the sums of the features from `top` on. Inputs and sums run along the tokens.
///
/// # Safety
///
/// The weights and indices of `op` are in host memory and have this step, and the CPU has the instructions of `V`.
#[inline(always)]
unsafe fn add_products<V: Vector, const VECTORS: usize, const FEATURES: usize>(
    op: &Linear,
    top: u64,
    step: usize,
    inputs: &[f32],
    sums: &mut [f32],
) {
    let tokens = VECTORS * V::LANES;
    // SAFETY: the caller guarantees the instructions and the matrices, and only their own rows are read.
    unsafe {
        let (mut words, mut indices) = ([&[0; STEP / 4]; FEATURES], [0; FEATURES]);
        for (own, feature) in (0..FEATURES).zip(top..) {
            prefetch(op.weights.at(feature + PREFETCH_ROWS, (step * STEP / 2) as u64) as usize);
            prefetch(op.indices.at(feature + PREFETCH_ROWS, (step * STEP / 16) as u64) as usize);
            // The last row stands in for one past it, whose sums nothing reads.
            let feature = feature.min(op.out.cols - 1);
            words[own] = &bytemuck::cast_slice::<_, [u32; STEP / 4]>(row::<u16>(&op.weights, feature))[step];
            indices[own] = bytemuck::cast_slice::<_, u64>(row::<u16>(&op.indices, feature))[step];
        }
        let mut registers = [[V::splat(0.0); VECTORS]; FEATURES];
        for (index, register) in registers.as_flattened_mut().iter_mut().enumerate() {
            *register = V::load(sums, index);
        }
        for (word, group) in (0..STEP / 4).zip(inputs.chunks_exact(4 * tokens)) {
            for own in 0..FEATURES {
                for weight in widen_pair(words[own][word]) {
                    let (weight, input) = (V::splat(weight), &group[(indices[own] & 3) as usize * tokens..][..tokens]);
                    for (index, register) in registers[own].iter_mut().enumerate() {
                        *register = register.add_product(weight, V::load(input, index));
                    }
                    indices[own] >>= 2;
                }
            }
        }
        for (index, register) in registers.as_flattened().iter().enumerate() {
            register.store(sums, index);
        }
    }
}
