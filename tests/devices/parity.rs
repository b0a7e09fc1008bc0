//! The parity contract, on seeded random cases that shrink when they fail.

use std::sync::atomic::{AtomicBool, Ordering};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tb_prune_host::internals::{Draw, Engine, Op, check};

use crate::suite::{Suite, Target};

/// Sizes that are empty, tiny, ragged, and on either side of the tiles' edges.
fn size() -> impl Strategy<Value = u64> {
    prop_oneof![1 => 0..3u64, 4 => 0..330u64, 2 => (1..5u64, 0..3u64).prop_map(|(tiles, over)| 64 * tiles + over - 1)]
}

/// Checks seeded cases of one operation. `TB_PARITY_CASES` overrides their number.
pub fn holds(engine: &mut Engine, name: &str, cases: u32) -> Result<(), String> {
    let cases = std::env::var("TB_PARITY_CASES").map_or(cases, |count| count.parse().expect("a number of cases"));
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(2024),
        failure_persistence: None,
        max_shrink_iters: 40,
        ..Config::default()
    };
    let engine = std::cell::RefCell::new(engine);
    let verdict = TestRunner::new(config).run(&(any::<u64>(), [size(), size(), size()]), |(seed, sizes)| {
        check(&mut engine.borrow_mut(), name, Draw { seed, sizes }).map_err(TestCaseError::fail)
    });
    verdict.map_err(|error| error.to_string())
}

pub fn add_to(suite: &mut Suite) {
    let is_emulated = matches!(suite.target, Target::Emulated(_));
    for &name in Op::NAMES.iter().filter(|&&name| !is_emulated || name == "Gemm") {
        let is_heavy = name == "Gemm" || name.ends_with("Linear") || name.starts_with("Attention");
        let cases = match suite.target {
            Target::Simulated if is_heavy => 24,
            Target::Cuda(_) => 256,
            _ => 64,
        };
        suite.add(&format!("parity::{name}"), move |engine| {
            holds(engine, name, cases).unwrap_or_else(|fault| panic!("{fault}"))
        });
    }
    if suite.target == Target::Cpu(tb_prune_host::CpuTier::Amx) {
        suite.add("parity::Gemm_under_load", |engine| under_load(|| holds(engine, "Gemm", 256)).unwrap());
    }
    if suite.target == Target::Simulated {
        // Several blocks share such a context, where a case has a single query.
        suite.add("large::AttentionDecode_1200", |engine| {
            (0..48).try_for_each(|seed| check(engine, "AttentionDecode", Draw { seed, sizes: [1200, 7, 1] })).unwrap();
        });
    }
    if suite.target.is_gpu() {
        // These have more tiles than the card has SMs, and wrap around each TMA pipeline many times.
        for (name, sizes, seeds) in [
            ("Gemm", [2500, 2400, 330], 12),
            ("Gemm", [1700, 1500, 30], 12),
            // These take tiles of 192 and of 128 columns, several for each cluster.
            ("Gemm", [12_000, 570, 130], 12),
            ("Gemm", [20_000, 120, 200], 12),
            // This has so few tiles that it takes the split-K path.
            ("Gemm", [300, 270, 2500], 48),
            // The first fills its waves, so it takes the GEMMs, and the next takes stream-K.
            ("Linear", [2000, 3900, 70], 12),
            ("Linear", [2300, 2200, 70], 6),
            ("Linear", [300, 500, 1400], 16),
            ("QuantizedLinear", [17, 300, 3000], 32),
            ("QuantizedLinear", [139, 9000, 20], 12),
            ("GroupedLinear", [1500, 1100, 40], 12),
            ("GroupedLinear", [139, 3000, 200], 12),
            ("SortSlots", [9000, 40, 7], 6),
            ("Fp8Linear", [2300, 2200, 20], 6),
            ("Fp8Linear", [300, 500, 400], 8),
            // Several blocks share such a context.
            ("AttentionDecode", [3500, 7, 1], 24),
            ("Attention", [1100, 7, 1], 16),
            ("AttentionBackward", [700, 7, 1], 10),
            // So many windows give each block several tasks.
            ("Attention", [130, 7, 70_000], 12),
            ("AttentionBackward", [60, 7, 140_000], 16),
        ] {
            suite.add(&format!("large::{name}_{}", sizes[0]), move |engine| {
                (0..seeds)
                    .try_for_each(|seed| check(engine, name, Draw { seed, sizes }))
                    .unwrap_or_else(|fault| panic!("{fault}"));
            });
        }
    }
}

/// Runs `work` beside more busy threads than cores, so that context switches hit AMX's tiles in the middle of a GEMM.
fn under_load<T>(work: impl FnOnce() -> T) -> T {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for _ in 0..2 * rayon::current_num_threads() {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        let result = work();
        is_done.store(true, Ordering::Relaxed);
        result
    })
}
