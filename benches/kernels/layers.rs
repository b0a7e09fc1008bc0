//! The four linear layers of a transformer block together, in every format and for any number of tokens.
//!
//! They are one recording, as in a decode step, of enough blocks that no weight is still in a cache.

use std::time::Instant;

use tb_kernels::Levels;
use tb_kernels::ops::{Linear, QuantizedLinear};
use tb_prune_host::Result;
use tb_prune_host::internals::DType::{Bf16, U16, U32};
use tb_prune_host::internals::{Arena, Engine, Matrix, Op, View};

use crate::baselines::Baselines;
use crate::{ROUNDS, randomize};

/// The outputs and inputs of LLaMA-2-7B's layers.
const SHAPES: [[u64; 2]; 4] = [[12_288, 4096], [4096, 4096], [22_016, 4096], [4096, 11_008]];
const BLOCKS: usize = 4;
/// On both sides of each width of a tile.
const TOKENS: [u64; 15] = [1, 2, 4, 16, 17, 32, 33, 64, 65, 96, 97, 128, 256, 512, 2048];
const GROUP: u64 = 64;
/// A name, the levels if the weights are quantized, and whether they are 2:4.
const FORMATS: [(&str, Option<Levels>, bool); 8] = [
    ("bf16", None, false),
    ("2:4", None, true),
    ("int8", Some(Levels::Int8), false),
    ("fp8", Some(Levels::Fp8), false),
    ("int4", Some(Levels::Int4), false),
    ("iq4", Some(Levels::Iq4), false),
    ("2:4 int8", Some(Levels::Int8), true),
    ("2:4 int4", Some(Levels::Int4), true),
];

/// Random bits for a layer in any format.
struct Layer {
    dense: Linear,
    indices: Matrix,
    scales: Matrix,
}

impl Layer {
    fn new(arena: &mut Arena, [input, out]: [Matrix; 2], [features, k]: [u64; 2]) -> Self {
        let [input, out] = [(input, k), (out, features)].map(|(all, cols)| all.reused(Bf16, all.rows, cols));
        let mut padded = |dtype, cols: u64| arena.matrix(dtype, features, cols.next_multiple_of(8)).cols_in(0..cols);
        let dense = Linear { input, weights: padded(Bf16, k), indices: Matrix::ABSENT, out, accumulate: false };
        Self { dense, indices: padded(U16, k / 16), scales: padded(Bf16, k / GROUP) }
    }

    fn dense(&self, tokens: u64) -> Linear {
        Linear { input: self.dense.input.top(tokens), out: self.dense.out.top(tokens), ..self.dense }
    }

    fn op(&self, tokens: u64, levels: Option<Levels>, is_sparse: bool) -> Op {
        let Linear { input, weights, out, accumulate, .. } = self.dense(tokens);
        let (indices, fields) = if is_sparse { (self.indices, input.cols / 2) } else { (Matrix::ABSENT, input.cols) };
        let Some(levels) = levels else {
            return Linear { input, weights: weights.reused(Bf16, out.cols, fields), indices, out, accumulate }.into();
        };
        let codes = weights.reused(U32, out.cols, fields * u64::from(levels.field_bits()) / 32);
        QuantizedLinear { input, codes, indices, scales: self.scales, out, levels, accumulate }.into()
    }
}

/// Prints a row for each number of tokens: the time of a block in dense cuBLAS, and each format's speed over that.
pub fn measure(engine: &mut Engine, gpu: &Baselines) -> Result<()> {
    let arena = &mut Arena::default();
    let activations = [11_008, 22_016].map(|cols| arena.matrix(Bf16, TOKENS[TOKENS.len() - 1], cols));
    let layers: Vec<_> = SHAPES.repeat(BLOCKS).into_iter().map(|own| Layer::new(arena, activations, own)).collect();
    engine.reserve(arena)?;
    randomize(engine, activations[0]);
    layers.iter().flat_map(|own| [own.dense.weights, own.indices, own.scales]).for_each(|own| randomize(engine, own));
    let seconds = |work: &dyn Fn()| {
        // The first call loads the kernels, and the second makes the graph.
        let mut rounds = [(); 2 + ROUNDS].map(|()| {
            let start = Instant::now();
            (0..4).for_each(|_| work());
            gpu.synchronize();
            start.elapsed().as_secs_f64() / (4 * BLOCKS) as f64
        });
        rounds[2..].sort_by(f64::total_cmp);
        rounds[2 + ROUNDS / 2]
    };
    println!("The layers of a block, in µs and over dense cuBLAS");
    println!("tokens  cuBLAS{}", FORMATS.map(|(name, ..)| format!("{name:>14}")).concat());
    for tokens in TOKENS {
        let calls: Option<Vec<_>> = layers.iter().map(|own| gpu.gemm(engine, own.dense(tokens).as_gemm())).collect();
        let theirs = calls.map_or(f64::NAN, |calls| seconds(&|| calls.iter().for_each(|call| call())));
        print!("{tokens:6} {:7.1}", 1e6 * theirs);
        for (_, levels, is_sparse) in FORMATS {
            let all =
                engine.record(|| layers.iter().try_for_each(|own| engine.run(own.op(tokens, levels, is_sparse))))?;
            let ours = seconds(&|| engine.replay(&all).expect("the kernels run"));
            print!(" {:7.1} {:4.2}x", 1e6 * ours, theirs / ours);
        }
        println!();
    }
    Ok(())
}
