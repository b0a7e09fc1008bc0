//! Times every kernel beside its baseline: `cargo bench -p tb-prune --bench kernels [-- NAME...]`. A name is
//! that of an operation, or on a GPU `layers`.
//!
//! It uses the first GPU, on LLaMA-2-7B's shapes, or else the CPU on smaller ones. Each kernel is checked first. Inputs
//! are random and larger than the caches, and a kernel and its baseline take turns, so both meet the same clocks.

mod baselines;
mod cases;
mod cpu_baselines;
mod experts;
mod layers;
mod mixers;

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use baselines::Baselines;
use cases::Work;
use tb_kernels::ops::Gemm;
use tb_prune_host::Result;
use tb_prune_host::internals::cpu::{Cpu, Tier};
use tb_prune_host::internals::{Arena, DType, Draw, Engine, Host, Matrix, Op, View, check};

/// A name, and a call that does the same work.
type Baseline = (&'static str, Box<dyn Fn()>);

const ROUNDS: usize = 7;
const ROUND_SECONDS: f64 = 0.015;

/// `TB_KERNELS` names a build for the GPU, or a tier of the CPU.
fn open() -> Engine {
    let named = std::env::var("TB_KERNELS").unwrap_or_default();
    if let Ok(tier) = named.parse() {
        return Engine::new(Host::new(Cpu::new(Tier::find(tier).expect("this CPU has the tier"))));
    }
    #[cfg(feature = "cuda")]
    {
        use tb_prune_host::internals::cuda::{Build, Cuda};
        if let Ok(gpu) = Cuda::open(0, Build::ALL.into_iter().find(|build| build.to_string() == named)) {
            return Engine::new(gpu);
        }
    }
    Engine::new(Host::new(Cpu::new(Tier::best())))
}

fn main() -> Result<()> {
    let wanted: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    rayon::scope(|_| {
        let mut engine = open();
        let baselines = engine.info().is_gpu.then(Baselines::load);
        let cases = cases::all(engine.info().is_gpu);
        assert!(Op::NAMES.iter().all(|name| cases.iter().any(|case| case.op.name() == *name)), "a kernel lacks a line");
        println!("{}\n{:18} {:48} {:>10} {:>14}  baseline", engine.info().name, "kernel", "case", "median µs", "rate");
        for case in cases.iter().filter(|case| wanted.is_empty() || wanted.iter().any(|name| name == case.op.name())) {
            for seed in 0..4 {
                check(&mut engine, case.op.name(), Draw { seed, sizes: [136, 264, 72] })
                    .unwrap_or_else(|fault| panic!("{fault}"));
            }
            measure(&mut engine, case, baselines.as_ref())?;
        }
        let is_wanted = wanted.is_empty() || wanted.iter().any(|name| name == "layers");
        baselines.filter(|_| is_wanted).map_or(Ok(()), |gpu| layers::measure(&mut engine, &gpu))
    })
}

fn measure(engine: &mut Engine, case: &cases::Case, baselines: Option<&Baselines>) -> Result<()> {
    let mut arena: Arena = case.arena.clone();
    let copied = if let Work::Bytes(bytes) = case.work { bytes / 2 } else { 0 };
    let [from, to] = [(); 2].map(|()| arena.matrix(DType::U8, 1, copied));
    let dense = if let Op::Linear(op) = case.op {
        Some(Gemm { b: arena.matrix(DType::Bf16, op.out.cols, op.input.cols), ..op.as_gemm() })
    } else {
        None
    };
    engine.reserve(&arena)?;
    dense.iter().for_each(|gemm| randomize(engine, gemm.b));
    { case.op }.for_each_matrix(|_, matrix, _| randomize(engine, *matrix));
    match case.op {
        Op::AttentionDecode(op) => deal_pages(engine, op)?,
        Op::GroupedLinear(op) => experts::deal_runs(engine, op)?,
        Op::SortSlots(op) => experts::deal_choices(engine, op)?,
        _ => {}
    }
    let engine = &*engine;
    let ours = || engine.run(case.op).expect("the kernel runs");
    let rivals: Vec<Baseline> = match (baselines, case.op, case.work) {
        (Some(gpu), Op::Gemm(gemm), _) => gpu.gemm(engine, gemm).map(|run| ("cuBLAS", run)).into_iter().collect(),
        (Some(gpu), Op::Linear(_), Work::Flops(_)) => {
            dense.and_then(|dense| gpu.gemm(engine, dense)).map(|run| ("dense cuBLAS", run)).into_iter().collect()
        }
        (None, Op::Linear(op), Work::Flops(_)) => cpu_baselines::gemms(op.as_gemm()),
        (Some(gpu), _, Work::Bytes(_)) => vec![("copy", gpu.copy(engine, from, to))],
        (None, Op::Gemm(gemm), _) => cpu_baselines::gemms(gemm),
        _ => Vec::new(),
    };
    let wait = || baselines.map_or((), Baselines::synchronize);
    let time = |action: &dyn Fn(), repeats: u32| {
        wait();
        // A library's idle threads spin for a while, on the cores that the next one needs.
        std::thread::sleep(Duration::from_millis(if baselines.is_none() && !rivals.is_empty() { 150 } else { 0 }));
        let start = Instant::now();
        (0..repeats).for_each(|_| action());
        wait();
        start.elapsed().as_secs_f64() / f64::from(repeats)
    };
    let runners: Vec<&dyn Fn()> =
        [&ours as &dyn Fn()].into_iter().chain(rivals.iter().map(|(_, run)| &**run)).collect();
    let warm: Vec<f64> = runners.iter().map(|run| time(run, 2)).collect();
    let repeats = (ROUND_SECONDS / warm[0]).ceil() as u32;
    let rounds = [(); ROUNDS].map(|()| runners.iter().map(|run| time(run, repeats)).collect::<Vec<_>>());
    let median = |runner: usize| {
        let mut seconds = rounds.each_ref().map(|round| round[runner]);
        seconds.sort_by(f64::total_cmp);
        seconds[ROUNDS / 2]
    };
    let (ours, fastest) = (median(0), (1..runners.len()).map(median).zip(&rivals).min_by(|a, b| a.0.total_cmp(&b.0)));
    let rate = |seconds: f64| match case.work {
        Work::Bytes(bytes) => format!("{:.0} GB/s", bytes as f64 / seconds / 1e9),
        Work::Flops(flops) => format!("{:.2} TFLOP/s", flops as f64 / seconds / 1e12),
    };
    let beside = fastest.map_or(String::new(), |(theirs, (name, _))| {
        format!("{:3.0}% of {name} ({})", 100.0 * theirs / ours, rate(theirs))
    });
    println!("{:18} {:48} {:10.1} {:>14}  {beside}", case.op.name(), case.label, ours * 1e6, rate(ours));
    Ok(())
}

/// Makes each sequence full, with pages of its own from all over the cache.
fn deal_pages(engine: &Engine, op: tb_kernels::ops::AttentionDecode) -> Result<()> {
    let (sequences, mut pages) = (op.positions.rows as usize, Vec::from_iter(0..op.page_table.rows as u32));
    engine.upload(op.first_pages, &Vec::from_iter(pages.iter().copied().step_by(pages.len() / sequences)))?;
    fastrand::Rng::with_seed(0).shuffle(&mut pages);
    engine.upload(op.page_table, &pages)?;
    engine.upload(op.positions, &vec![op.capacity - 1; sequences])
}

/// Fills all that a matrix spans. Zeros would flatter a kernel, because they draw less power.
fn randomize(engine: &Engine, matrix: Matrix) {
    let count = (matrix.rows - 1) * matrix.stride + matrix.cols;
    let span = Matrix { rows: 1, cols: count, stride: count, ..matrix };
    // Each matrix is another stretch of one pool, which is far quicker than fresh numbers.
    static POOLS: [OnceLock<Vec<u8>>; 7] = [const { OnceLock::new() }; 7];
    let are_codes = matrix.dtype == DType::U32 && matrix.rows > 1 && matrix.cols > 1;
    let pool = POOLS[if are_codes { 6 } else { matrix.dtype as usize }].get_or_init(|| pool(matrix.dtype, are_codes));
    let bytes = &pool[fastrand::Rng::with_seed(matrix.address).usize(..1 << 16) * matrix.dtype.bytes() as usize..];
    for first in (0..count).step_by(1 << 20) {
        let piece = span.cols_in(first..count.min(first + (1 << 20)));
        engine
            .upload(piece, &bytes[..(piece.cols * matrix.dtype.bytes()) as usize])
            .expect("the matrix is in the arena");
    }
}

/// Random values that are valid for any matrix of a type. Those of u32 are token ids, unless they `are_codes`.
fn pool(dtype: DType, are_codes: bool) -> Vec<u8> {
    let (mut rng, mut bytes) = (fastrand::Rng::with_seed(0), Vec::new());
    for _ in 0..17 << 16 {
        let value = 2.0 * (rng.f32() + rng.f32() + rng.f32() - 1.5);
        let word = match dtype {
            DType::F32 => value.to_bits(),
            DType::F16 => half::f16::from_f32(value).to_bits().into(),
            DType::Bf16 => half::bf16::from_f32(value).to_bits().into(),
            // Valid indices of packed weights.
            DType::U16 => (0..4).fold(0, |word, _| word << 4 | [4, 8, 9, 12, 13, 14][rng.usize(..6)]),
            // None is the NaN of fp8.
            _ if are_codes => rng.u32(..) & 0xbfbf_bfbf,
            _ => rng.u32(..cases::VOCABULARY as u32),
        };
        bytes.extend(&word.to_le_bytes()[..dtype.bytes() as usize]);
    }
    bytes
}
