//! What the CPU's products of few tokens promise beyond the parity contract.

use tb_kernels::Levels;
use tb_kernels::ops::{Linear, QuantizedLinear};
use tb_prune_host::CpuTier;
use tb_prune_host::internals::{Arena, DType, Engine, Matrix, View};

use crate::suite::{Suite, Target};
use crate::support::{get, put, random};

/// Enough rows for several tasks, and no whole number of tiles.
const OUTPUTS: u64 = 1101;
const INPUTS: u64 = 192;
/// Enough for several tiles of any format, and few enough that 2:4 weights still get the GEMV.
const TOKENS: u64 = 17;

#[derive(Clone, Copy, Debug)]
enum Weights {
    Dense,
    Sparse,
    Quantized(Levels),
}

const ALL: [Weights; 6] = {
    use {Levels::*, Weights::*};
    [Dense, Sparse, Quantized(Int4), Quantized(Iq4), Quantized(Int8), Quantized(Fp8)]
};

pub fn add_to(suite: &mut Suite) {
    let is_amx = suite.target == Target::Cpu(CpuTier::Amx);
    suite.add("gemv::a_token_has_the_same_bits_in_any_batch_and_on_any_tier", move |engine| {
        let (input, scalar) = (random(1, TOKENS * INPUTS), &mut Target::Cpu(CpuTier::Scalar).open().unwrap());
        for weights in ALL {
            let alone: Vec<_> = input.chunks(INPUTS as usize).flat_map(|row| multiply(scalar, weights, row)).collect();
            assert!(alone.iter().all(|sum| sum.is_normal()), "{weights:?}");
            // For more dense tokens AMX has its GEMM, which rounds in its own way.
            let most = if is_amx && matches!(weights, Weights::Dense) { 8 } else { TOKENS };
            for tokens in 1..=most {
                let together = multiply(engine, weights, &input[..(tokens * INPUTS) as usize]);
                assert!(together == alone[..together.len()], "{weights:?}, {tokens} tokens");
            }
        }
    });
    suite.add("gemv::the_spmm_gives_a_token_the_same_bits_in_a_task_of_any_width", |engine| {
        let input = random(1, 256 * INPUTS);
        let all = multiply(engine, Weights::Sparse, &input);
        // The first 128 tokens fill whole tasks, and keep the GEMV from being chosen.
        for tokens in [1, 32, 33, 48, 49, 64, 65, 97].map(|rest| 128 + rest) {
            let some = multiply(engine, Weights::Sparse, &input[..(tokens * INPUTS) as usize]);
            assert!(some == all[..some.len()], "{tokens} tokens");
        }
    });
    suite.add("gemv::an_input_that_is_not_finite_spoils_its_token_and_no_other", |engine| {
        for weights in ALL {
            let mut input = random(1, 3 * INPUTS);
            let clean = multiply(engine, weights, &input);
            for bad in [f32::NAN, f32::NEG_INFINITY] {
                // A whole group of four, so that 2:4 weights cannot skip it.
                input[INPUTS as usize + 68..][..4].fill(bad);
                let found = multiply(engine, weights, &input);
                for (index, (found, clean)) in (0..).zip(found.iter().zip(&clean)) {
                    assert!(if index / OUTPUTS == 1 { !found.is_finite() } else { found == clean }, "{weights:?}");
                }
            }
        }
    });
    suite.add("gemv::the_size_of_the_inputs_costs_no_precision", |engine| {
        for weights in ALL {
            let input = random(1, INPUTS);
            let usual = multiply(engine, weights, &input);
            for factor in [2f32.powi(-90), 2f32.powi(90)] {
                let scaled = |values: &[f32]| Vec::from_iter(values.iter().map(|value| value * factor));
                assert!(multiply(engine, weights, &scaled(&input)) == scaled(&usual), "{weights:?}, {factor}");
            }
        }
    });
}

/// The products of some tokens with seeded weights.
fn multiply(engine: &mut Engine, weights: Weights, values: &[f32]) -> Vec<f32> {
    let (arena, tokens, mut rng) = (&mut Arena::default(), values.len() as u64 / INPUTS, fastrand::Rng::with_seed(2));
    let (input, out) = (arena.matrix(DType::Bf16, tokens, INPUTS), arena.matrix(DType::F32, tokens, OUTPUTS));
    let (float_cols, word_cols) = match weights {
        Weights::Dense => (INPUTS, 0),
        // Rows of indices start on 16 bytes.
        Weights::Sparse => (INPUTS / 2, (INPUTS / 32).next_multiple_of(4)),
        Weights::Quantized(levels) => (INPUTS / 32, INPUTS * u64::from(levels.field_bits()) / 32),
    };
    let (padded, words) = (
        arena.matrix(DType::Bf16, OUTPUTS, float_cols.next_multiple_of(8)),
        arena.matrix(DType::U32, OUTPUTS, word_cols),
    );
    let floats = padded.cols_in(0..float_cols);
    engine.reserve(arena).unwrap();
    let mut word = || match weights {
        Weights::Sparse => (0..8).fold(0, |word, _| word << 4 | [0x4, 0x8, 0x9, 0xc, 0xd, 0xe][rng.usize(..6)]),
        // The codes of NaN have every bit of the mantissa set.
        Weights::Quantized(Levels::Fp8) => rng.u32(..) & 0xfefe_fefe,
        _ => rng.u32(..),
    };
    engine.upload(words, &Vec::from_iter((0..OUTPUTS * word_cols).map(|_| word()))).unwrap();
    put(engine, padded, &random(3, OUTPUTS * padded.cols));
    put(engine, input, values);
    let dense = Linear { input, weights: floats, indices: Matrix::ABSENT, out, accumulate: false };
    match weights {
        Weights::Dense => engine.run(dense),
        Weights::Sparse => {
            let indices = words.reused(DType::U16, OUTPUTS, 2 * word_cols).cols_in(0..INPUTS / 16);
            engine.run(Linear { indices, ..dense })
        }
        Weights::Quantized(levels) => engine.run(QuantizedLinear {
            input,
            codes: words,
            indices: Matrix::ABSENT,
            scales: floats,
            out,
            levels,
            accumulate: false,
        }),
    }
    .unwrap();
    get(engine, out)
}
