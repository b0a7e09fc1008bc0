//! Factorizations and layer solvers, against plain f64 arithmetic.

use tb_kernels::ops::Fill;
use tb_prune_host::internals::{
    Arena, Cholesky, DType, Engine, GptqSolver, Grid, LayerSolver, Matrix, ScaleRule, Solution, View, add_to_gram,
};
use tb_prune_host::{Method, Pattern, WeightType};

use crate::suite::{Suite, Target};
use crate::support::{get, put, random};

const METHODS: [Method; 3] = [Method::Admm, Method::SparseGpt, Method::Wanda];

pub fn add_to(suite: &mut Suite) {
    suite.add("cholesky::inverts_and_names_a_bad_column", |engine| {
        cholesky_inverts_and_names_a_bad_column::<300>(engine, 1e-5)
    });
    suite.add("engine::refuses_bad_arguments", engine_refuses_bad_arguments);
    suite.add("engine::copies_of_any_length_arrive_whole", copies_of_any_length_arrive_whole);
    if !matches!(suite.target, Target::Simulated | Target::Cpu(tb_prune_host::CpuTier::Scalar)) {
        suite.add("cholesky::inverts_with_bf16x3_gemms", |engine| {
            cholesky_inverts_and_names_a_bad_column::<2100>(engine, 1e-4)
        });
    }
    if suite.target != Target::Simulated {
        suite.add("solvers::rank_as_published_at_any_pattern", rank_as_published_at_any_pattern);
        suite.add(
            "solvers::gptq_beats_rounding_to_nearest_and_keeps_zeros",
            gptq_beats_rounding_to_nearest_and_keeps_zeros,
        );
        suite.add("solvers::survive_degenerate_inputs", survive_degenerate_inputs);
        suite.add("solvers::retry_with_more_damping", retry_with_more_damping);
    }
}

fn engine_refuses_bad_arguments(engine: &mut Engine) {
    let mut arena = Arena::default();
    let (square, inputs) = (arena.matrix(DType::F32, 8, 8), arena.matrix(DType::Bf16, 8, 4));
    engine.reserve(&arena).unwrap();
    let complaint = |result: tb_prune_host::Result<()>| result.unwrap_err().to_string();
    assert!(complaint(add_to_gram(engine, square, inputs, true)).contains("shapes or types"));
    assert!(complaint(add_to_gram(engine, square, square, true)).contains("overlaps"));
    assert!(
        complaint(engine.run(Fill { out: arena.like(square, DType::F32), value: 0.0 })).contains("outside the arena")
    );
    assert!(complaint(engine.upload(square.cols_in(0..4), &[0f32; 32])).contains("does not fit"));
}

fn cholesky_inverts_and_names_a_bad_column<const SIDE: usize>(engine: &mut Engine, tolerance: f64) {
    let mut arena = Arena::default();
    let cholesky = Cholesky::new(&mut arena, SIDE as u64).on_tensor_cores(&mut arena);
    engine.reserve(&arena).unwrap();
    let noise = random(1, (SIDE * SIDE) as u64);
    let lower = |values: &[f32], i: usize, j: usize| values[i.max(j) * SIDE + i.min(j)];
    let mut matrix: Vec<f32> =
        (0..SIDE * SIDE).map(|at| if at % (SIDE + 1) == 0 { 2.0 * (SIDE as f32).sqrt() } else { noise[at] }).collect();
    put(engine, cholesky.matrix, &matrix);
    assert_eq!(cholesky.factor(engine).unwrap(), None);
    cholesky.invert(engine).unwrap();
    let inverse = get(engine, cholesky.matrix);
    for (i, j) in (0..SIDE * SIDE).step_by(SIDE / 301 * 50 + 1).map(|at| (at / SIDE, at % SIDE)) {
        let product: f64 = (0..SIDE).map(|k| f64::from(lower(&matrix, i, k)) * f64::from(lower(&inverse, k, j))).sum();
        assert!((product - f64::from(i == j)).abs() < tolerance, "({i}, {j}): {product}");
    }
    matrix[201 * (SIDE + 1)] = -1.0;
    put(engine, cholesky.matrix, &matrix);
    assert_eq!(cholesky.factor(engine).unwrap(), Some(201));
}

const ROWS: usize = 24;
const WIDTH: usize = 288;

/// Solves a random layer, and returns the weights before and after. `gram` replaces the inputs' own Gram matrix.
fn solve(
    engine: &mut Engine,
    method: Method,
    pattern: Pattern,
    inputs: &[f32],
    gram: Option<&[f32]>,
) -> ([Vec<f32>; 2], Solution) {
    let mut arena = Arena::default();
    let batch = arena.matrix(DType::Bf16, (inputs.len() / WIDTH) as u64, WIDTH as u64);
    let sums = arena.matrix(DType::F32, WIDTH as u64, WIDTH as u64);
    let solver = LayerSolver::new(&mut arena, engine.info(), pattern, ROWS as u64, WIDTH as u64);
    engine.reserve(&arena).unwrap();
    put(engine, batch, inputs);
    add_to_gram(engine, sums, batch.top(1), true).unwrap();
    add_to_gram(engine, sums, batch.rows_in(1..batch.rows), false).unwrap();
    gram.inspect(|gram| put(engine, sums, gram));
    let dense = random(2, (ROWS * WIDTH) as u64);
    put(engine, solver.dense, &dense);
    let solution = solver.solve(engine, method, &Default::default(), sums, u64::MAX).unwrap();
    let sparse = get(engine, solution.weights);
    let fits = |group: &[f32]| group.iter().filter(|&&weight| weight != 0.0).count() <= pattern.kept() as usize;
    assert!(
        sparse.iter().all(|weight| weight.is_finite()) && sparse.chunks(pattern.group() as usize).all(fits),
        "{method} {pattern}"
    );
    ([dense, sparse], solution)
}

/// Neighbouring channels are correlated, and a few are huge.
fn correlated_inputs() -> Vec<f32> {
    let noise = random(3, 700 * WIDTH as u64 + 5);
    let channel = |at: usize| noise[at..at + 5].iter().sum::<f32>() * if at % WIDTH % 50 == 7 { 64.0 } else { 1.0 };
    (0..700 * WIDTH).map(|at| half::bf16::from_f32(channel(at)).to_f32()).collect()
}

/// The squared change of a layer's output.
fn output_error(dense: &[f32], solved: &[f32], inputs: &[f32]) -> f64 {
    let change: Vec<f64> = dense.iter().zip(solved).map(|(before, after)| f64::from(before - after)).collect();
    let square =
        |row: &[f64], token: &[f32]| row.iter().zip(token).map(|(w, &x)| w * f64::from(x)).sum::<f64>().powi(2);
    change.chunks(WIDTH).flat_map(|row| inputs.chunks(WIDTH).map(move |token| square(row, token))).sum()
}

fn gptq_beats_rounding_to_nearest_and_keeps_zeros(engine: &mut Engine) {
    let (inputs, rule) = (correlated_inputs(), ScaleRule { searches: true, is_signed: true });
    for (weights, group_size) in
        [(WeightType::Int3, 32), (WeightType::Int4, 96), (WeightType::Iq4, 32), (WeightType::Fp8, 288)]
    {
        let (mut arena, [rows, width]) = (Arena::default(), [ROWS as u64, WIDTH as u64]);
        let (batch, sums) = (arena.matrix(DType::Bf16, 700, width), arena.matrix(DType::F32, width, width));
        let solver = GptqSolver::new(&mut arena, Grid::new(weights, group_size), rows, width);
        // Forward passes multiply by bf16 weights, so the solver reports their error.
        let expanded = arena.matrix(DType::Bf16, rows, width);
        engine.reserve(&arena).unwrap();
        let mut dense = random(2, rows * width);
        dense.iter_mut().step_by(9).filter(|_| weights != WeightType::Iq4).for_each(|weight| *weight = 0.0);
        put(engine, solver.dense, &dense);
        put(engine, batch, &inputs);
        add_to_gram(engine, sums, batch, true).unwrap();
        let [(fallback, nearest), (solution, gptq)] = [0, 700].map(|tokens| {
            let solution = solver.solve(engine, rule, sums, tokens).unwrap();
            solver.solution.expand(engine, expanded, Matrix::ABSENT).unwrap();
            let found = get(engine, expanded);
            assert!(dense.iter().zip(&found).all(|(&before, &after)| before != 0.0 || after == 0.0), "{weights}");
            (solution, output_error(&dense, &found, &inputs))
        });
        assert_eq!([fallback.method, solution.method], [Method::Rtn, Method::Gptq]);
        let reported = f64::from(solution.errors.iter().sum::<f32>());
        assert!(gptq < 0.5 * nearest && (reported / gptq - 1.0).abs() < 0.05, "{weights}: {gptq} {nearest} {reported}");
    }
}

fn rank_as_published_at_any_pattern(engine: &mut Engine) {
    let inputs = correlated_inputs();
    for pattern in ["2:4", "1:3", "4:8", "9:32"].map(|text| text.parse().unwrap()) {
        let errors = METHODS.map(|method| {
            let ([dense, sparse], solution) = solve(engine, method, pattern, &inputs, None);
            let error = output_error(&dense, &sparse, &inputs);
            let reported = f64::from(solution.errors.iter().sum::<f32>());
            assert!(
                (reported / error - 1.0).abs() < 0.02
                    && solution.remarks.iter().all(|remark| !remark.contains("damping")),
                "{method} {pattern}: {reported}, not {error}"
            );
            error
        });
        assert!(errors[0] < errors[1] && errors[1] < errors[2], "{pattern}: {errors:?}");
    }
}

fn survive_degenerate_inputs(engine: &mut Engine) {
    let few = random(4, 3 * WIDTH as u64);
    let dead_and_twins: Vec<f32> = (0..few.len()).map(|at| if at % 4 == 1 { 0.0 } else { few[at & !3] }).collect();
    for method in METHODS {
        solve(engine, method, Pattern::TWO_OF_FOUR, &few, None);
        let ([_, sparse], _) = solve(engine, method, Pattern::TWO_OF_FOUR, &dead_and_twins, None);
        let dead_kept = sparse.iter().skip(1).step_by(4).filter(|&&weight| weight != 0.0).count();
        assert!(dead_kept < sparse.len() / 40, "{method} kept {dead_kept} weights of dead channels");
        solve(engine, method, Pattern::TWO_OF_FOUR, &[0.0; 2 * WIDTH], None);
    }
}

fn retry_with_more_damping(engine: &mut Engine) {
    // An eigenvalue of -4, which no inputs have: only a damping of 10 covers it.
    let mut gram: Vec<f32> = (0..WIDTH * WIDTH).map(|at| f32::from(at % (WIDTH + 1) == 0)).collect();
    gram[101 * WIDTH + 100] = 5.0;
    for (method, column) in [(Method::Admm, 101), (Method::SparseGpt, 100)] {
        let remarks = solve(engine, method, Pattern::TWO_OF_FOUR, &[0.0; 2 * WIDTH], Some(&gram)).1.remarks;
        assert!(remarks[0].ends_with(&format!("at column {column}; damping was raised to 10")), "{remarks:?}");
    }
}

fn copies_of_any_length_arrive_whole(engine: &mut Engine) {
    let mut arena = Arena::default();
    let rows = [9, 1 << 20, 4 << 20, (9 << 20) + 3].map(|count| arena.matrix(DType::U32, 1, count));
    engine.reserve(&arena).unwrap();
    let words = |row: tb_kernels::Matrix| (row.address as u32..).take(row.cols as usize);
    rows.iter().for_each(|&row| engine.upload(row, &words(row).collect::<Vec<_>>()).unwrap());
    assert!(rows.iter().all(|&row| engine.fetch::<u32>(row).unwrap().into_iter().eq(words(row))));
}
