//! One test body on every back end. A test whose hardware is missing shows as ignored; with `TB_REQUIRE_GPU=1`, a
//! missing GPU fails it instead.

mod batching;
mod families;
mod fusion;
mod gemv;
mod gradients;
mod huge;
mod parity;
mod rig;
mod sabotage;
mod solvers;
mod suite;
mod support;
mod weights;

use std::process::ExitCode;

use libtest_mimic::Arguments;
use suite::{Suite, Target};
use tb_prune_host::CpuTier;
use tb_prune_host::internals::cpu::Tier;

fn main() -> ExitCode {
    // Every card runs this build. Held open, it also saves each test from making a new context.
    let any_gpu = Target::Cuda("sm_80").open();
    let lacks_required_gpu = any_gpu.is_err() && std::env::var("TB_REQUIRE_GPU").is_ok_and(|value| value == "1");
    let cpus =
        Tier::LADDER.map(Target::Cpu).into_iter().chain([CpuTier::Amx, CpuTier::Avx512Bf16].map(Target::Emulated));
    let mut trials = sabotage::trials();
    for target in cpus.chain([Target::Simulated, Target::Cuda("sm_90a"), Target::Cuda("sm_80")]) {
        let is_ignored = target.open().is_err() && !(target.is_gpu() && lacks_required_gpu);
        let mut suite = Suite { target, is_ignored, trials: Vec::new() };
        parity::add_to(&mut suite);
        if !matches!(target, Target::Emulated(_)) {
            batching::add_to(&mut suite);
            families::add_to(&mut suite);
            gradients::add_to(&mut suite);
            solvers::add_to(&mut suite);
            weights::add_to(&mut suite);
        }
        if matches!(target, Target::Cpu(_)) {
            gemv::add_to(&mut suite);
        }
        if target.is_gpu() || target == Target::Simulated {
            fusion::add_to(&mut suite);
        }
        if target.is_gpu() {
            suite.add("more_than_2_to_the_32_elements", huge::six_kernels_index_in_64_bits);
        }
        trials.append(&mut suite.trials);
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
