//! A recording, in which a GPU fuses small operations into their neighbours, gives the bits of the same operations one by one.

use fastrand::Rng;
use tb_kernels::ops::*;
use tb_kernels::{Activation, Levels};
use tb_prune_host::internals::DType::{Bf16, F32, U8, U16, U32};
use tb_prune_host::internals::{Arena, Engine, Matrix, Op, View, gemm};

use crate::suite::{Suite, Target};
use crate::support::{put, random};

const CAPACITY: u64 = 5;

pub fn add_to(suite: &mut Suite) {
    let cases = if suite.target == Target::Simulated { 24 } else { 64 };
    suite.add("fusion::a_recording_has_the_bits_of_its_operations", move |engine| {
        (0..cases).for_each(|seed| check(engine, seed, Plan::step));
    });
    suite.add("fusion::one_tokens_routing_has_the_bits_of_its_operations", move |engine| {
        (0..cases).for_each(|seed| check(engine, seed, Plan::routing));
    });
    if suite.target.is_gpu() {
        suite.add("fusion::a_gemm_with_an_activation_has_the_bits_of_both", |engine| {
            (0..16).for_each(|seed| check(engine, seed, Plan::gated_gemm));
        });
    }
}

/// Plans matrices, and remembers them so that they can be filled.
struct Plan {
    rng: Rng,
    arena: Arena,
    matrices: Vec<Matrix>,
}

impl Plan {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn matrix(&mut self, dtype: tb_kernels::DType, rows: u64, cols: u64) -> Matrix {
        self.matrices.push(self.arena.matrix(dtype, rows, cols.next_multiple_of(8)));
        self.matrices[self.matrices.len() - 1].cols_in(0..cols)
    }

    /// A layer in any format, after a norm of the residual stream.
    fn layer(&mut self, residual: Matrix, out: Matrix) -> [Op; 2] {
        let (k, is_sparse, centers) = (residual.cols, self.rng.bool(), self.rng.bool());
        let (input, gain, bias) = (self.matrix(Bf16, out.rows, k), self.matrix(F32, 1, k), self.matrix(F32, 1, k));
        let ([normalized, scales], bias) = ([Matrix::ABSENT; 2], if centers { bias } else { Matrix::ABSENT });
        let norm =
            Norm { input: residual, gain, bias, out: input, normalized, scales, epsilon: 1e-5, offset: 1.0, centers };
        let (indices, fields) =
            if is_sparse { (self.matrix(U16, out.cols, k / 16), k / 2) } else { (Matrix::ABSENT, k) };
        let (levels, accumulate) = (self.pick(&Levels::ALL), out.dtype == F32);
        if self.rng.u32(..3) == 0 {
            return [
                norm.into(),
                Linear { input, weights: self.matrix(Bf16, out.cols, fields), indices, out, accumulate }.into(),
            ];
        }
        let codes = self.matrix(U32, out.cols, fields * u64::from(levels.field_bits()) / 32);
        let scales = self.matrix(Bf16, out.cols, k / 64);
        [norm.into(), QuantizedLinear { input, codes, indices, scales, out, levels, accumulate }.into()]
    }

    /// The products of a decode step with all that may fuse into them, and with near misses that must not.
    fn step(&mut self) -> Vec<Op> {
        let (tokens, k, head) = (self.pick(&[1, 1, 2, 3, 9]), self.pick(&[64, 320, 2304]), self.pick(&[16, 64, 24]));
        let (residual, slots, positions) =
            (self.matrix(F32, tokens, k), self.matrix(U32, tokens, 1), self.matrix(U32, tokens, 1));
        let (qkv, gate_up) = (self.matrix(Bf16, tokens, 4 * head), self.matrix(Bf16, tokens, 6 * head));
        let mut ops = Vec::from(self.layer(residual, qkv));
        if self.rng.bool() {
            ops.push(AddBias { bias: self.matrix(F32, 1, qkv.cols), out: qkv }.into());
        }
        if self.rng.u32(..3) == 0 {
            for heads in [0..2 * head, 2 * head..3 * head] {
                let ([input, bias, normalized, scales], out) = ([Matrix::ABSENT; 4], qkv.cols_in(heads));
                let gain = self.matrix(F32, 1, head);
                ops.push(
                    Norm { input, gain, bias, out, normalized, scales, epsilon: 1e-5, offset: 1.0, centers: false }
                        .into(),
                );
            }
        }
        let turned = self.pick(&[head, head, head / 2]);
        let (angles, cache) = (self.matrix(F32, CAPACITY, turned), self.matrix(Bf16, tokens * CAPACITY, 2 * head));
        ops.push(
            Rope { heads: qkv.cols_in(0..3 * head), angles, positions, head_dim: head as u32, inverse: false }.into(),
        );
        ops.push(KvCacheStore { source: qkv.cols_in(2 * head..4 * head), slots, cache }.into());
        ops.extend(self.layer(residual, gate_up));
        let ([gate, up], function) =
            ([0, 3].map(|at| gate_up.cols_in(at * head..(at + 3) * head)), self.pick(&Activation::ALL));
        ops.push(
            Activate { gate, up, out: self.matrix(Bf16, tokens, 3 * head), function, is_last_reader: false }.into(),
        );
        // This layer writes what its own norm reads.
        if k < 1000 {
            ops.extend(self.layer(residual, residual));
        }
        ops
    }

    /// The way of a token to its experts. Two tokens, or as many choices as experts, are near misses.
    fn routing(&mut self) -> Vec<Op> {
        let (tokens, experts, width) = (self.pick(&[1, 1, 1, 2]), self.pick(&[4, 9, 128, 512]), self.pick(&[20, 4000]));
        let (top_k, shared, is_sigmoid) = (self.pick(&[1, 4, 10]).min(experts), self.rng.u64(..2), self.rng.bool());
        let (normalizes, slots, gates) = (self.rng.bool(), tokens * (top_k + shared), shared * self.rng.u64(..2));
        let router = Router { experts: experts as u32, top_k: top_k as u32, is_sigmoid, normalizes, scale: 2.5 };
        let (logits, groups) = (self.matrix(F32, tokens, experts + gates), Matrix::ABSENT);
        let bias = if is_sigmoid { self.matrix(F32, 1, experts) } else { Matrix::ABSENT };
        let mut gapless = |dtype, rows, cols| self.matrix(dtype, 1, rows * cols).reused(dtype, rows, cols);
        let [choices, weights, places] = [U32, F32, U32].map(|dtype| gapless(dtype, tokens, top_k + shared));
        let sort = SortSlots {
            choices,
            weights,
            slots: places,
            tokens: gapless(U32, slots, 1),
            sorted_weights: gapless(F32, slots, 1),
            runs: gapless(U32, slots.min(experts + shared), 2),
            experts: (experts + shared) as u32,
        };
        let (table, out) = (self.matrix(Bf16, tokens, width), self.matrix(Bf16, tokens * top_k, width));
        // Ties, and keys that no expert may be chosen by.
        let odd = Fill { out: logits.cols_in(1..experts / 2 + 1), value: self.pick(&[9.0, -9.0, f32::INFINITY]) };
        let picks = sort.tokens.top(out.rows);
        vec![
            odd.into(),
            Route { logits, bias, groups, choices, weights, router, top_groups: 1 }.into(),
            sort.into(),
            GatherRows { table, picks, weights: Matrix::ABSENT, out, scale: 1.0, accumulate: false }.into(),
        ]
    }

    /// An MLP's first GEMM, with so many tiles that each cluster takes several. The last width is a near miss.
    fn gated_gemm(&mut self) -> Vec<Op> {
        let (tokens, k, width) = (self.pick(&[4000, 8192]), self.pick(&[72, 320]), self.pick(&[1024, 1536, 1000]));
        let (input, weights) = (self.matrix(Bf16, tokens, k), self.matrix(Bf16, 2 * width, k));
        let (both, out) = (self.matrix(Bf16, tokens, 2 * width), self.matrix(Bf16, tokens, width));
        let ([gate, up], function) = ([0, width].map(|at| both.cols_in(at..at + width)), self.pick(&Activation::ALL));
        let is_last_reader = self.rng.bool();
        let mut ops = vec![
            gemm(both, Epilogue::Assign, input, weights.transposed()).into(),
            Activate { gate, up, out, function, is_last_reader }.into(),
        ];
        // Factors that need not have been stored are not compared.
        ops.extend(is_last_reader.then(|| Op::from(Fill { out: both, value: 0.0 })));
        ops
    }

    fn fill(&self, engine: &Engine) {
        for (seed, &matrix) in (0..).zip(&self.matrices) {
            let (count, mut rng) = (matrix.rows * matrix.cols, Rng::with_seed(seed));
            let indices = |_| (0..4).fold(0u16, |word, _| word << 4 | [4, 8, 9, 12, 13, 14][rng.usize(..6)]);
            match matrix.dtype {
                U16 => engine.upload(matrix, &Vec::from_iter((0..count).map(indices))).unwrap(),
                // The slots come second. They differ, and the last token's may lie beyond the KV cache.
                U32 if seed == 1 => {
                    let slot = |index| (index / matrix.cols * CAPACITY + 1 + rng.u64(..CAPACITY)) as u32;
                    engine.upload(matrix, &Vec::from_iter((0..count).map(slot))).unwrap()
                }
                U32 => engine.upload(matrix, &Vec::from_iter((0..count).map(|_| rng.u32(..)))).unwrap(),
                _ => put(engine, matrix, &random(seed, count)),
            }
        }
    }
}

fn check(engine: &mut Engine, seed: u64, list: fn(&mut Plan) -> Vec<Op>) {
    let mut plan = Plan { rng: Rng::with_seed(seed), arena: Arena::default(), matrices: Vec::new() };
    let ops = list(&mut plan);
    engine.reserve(&plan.arena).unwrap();
    let outcome = |run: &dyn Fn() -> tb_prune_host::Result<()>| -> Vec<Vec<u8>> {
        plan.fill(engine);
        run().unwrap();
        plan.matrices.iter().map(|own| engine.fetch(own.reused(U8, 1, own.bytes() as u64)).unwrap()).collect()
    };
    let run_each = || ops.iter().try_for_each(|&op| engine.run(op));
    let (wanted, recording) = (outcome(&run_each), engine.record(run_each).unwrap());
    // On a GPU the second replay is the graph, whose kernels overlap.
    for replay in 0..if engine.info().is_gpu { 2 } else { 1 } {
        let differing =
            outcome(&|| engine.replay(&recording)).iter().zip(&wanted).position(|(found, wanted)| found != wanted);
        assert_eq!(differing, None, "seed {seed}, replay {replay}: {ops:?}");
    }
}
