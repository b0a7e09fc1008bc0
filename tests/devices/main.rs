//! One test body on every back end. A test whose hardware is missing shows as ignored; with `TB_REQUIRE_GPU=1`, a
//! missing GPU fails it instead.

mod families;
mod gradients;
mod huge;
mod parity;
mod rig;
mod sabotage;
mod solvers;
mod support;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use tb_prune_host::CpuTier;
use tb_prune_host::internals::cpu::{Cpu, Tier};
use tb_prune_host::internals::{Engine, Host, SimulatedGpu};

/// A back end that tests may run on.
#[derive(Clone, Copy, PartialEq)]
enum Target {
    Cpu(CpuTier),
    /// With its bf16 instructions in software.
    Model(CpuTier),
    Simulated,
    Cuda(&'static str),
}

impl Target {
    fn open(self) -> Result<Engine, String> {
        match self {
            Self::Cpu(name) => Ok(Engine::new(Host::new(Cpu::new(Tier::find(name).ok_or("this CPU lacks the tier")?)))),
            Self::Model(name) => Ok(Engine::new(Host::new(Cpu::new(Tier::emulated(name))))),
            Self::Simulated => Ok(Engine::new(Host::new(SimulatedGpu))),
            #[cfg(feature = "cuda")]
            Self::Cuda(name) => {
                use tb_prune_host::internals::cuda::{Build, Cuda};
                let build = Build::ALL.into_iter().find(|build| build.to_string() == name);
                Cuda::open(0, build).map(Engine::new).map_err(|error| error.to_string())
            }
            #[cfg(not(feature = "cuda"))]
            Self::Cuda(_) => Err("this build lacks the cuda feature".into()),
        }
    }

    fn is_gpu(self) -> bool {
        matches!(self, Self::Cuda(_))
    }
}

/// The trials of one target.
struct Suite {
    target: Target,
    is_ignored: bool,
    trials: Vec<Trial>,
}

impl Suite {
    fn add_ignored(&mut self, name: &str) {
        let was_ignored = std::mem::replace(&mut self.is_ignored, true);
        self.add(name, |_| panic!("this test lacks its data"));
        self.is_ignored = was_ignored;
    }

    fn add(&mut self, name: &str, body: impl FnOnce(&mut Engine) + Send + 'static) {
        let (target, suffix) = match self.target {
            Target::Cpu(tier) => (self.target, format!("cpu_{tier}")),
            Target::Model(tier) => (self.target, format!("model_of_{tier}")),
            Target::Simulated => (self.target, "simulated".into()),
            Target::Cuda(build) => (self.target, format!("cuda_{build}")),
        };
        let trial = Trial::test(format!("{name}::{suffix}"), move || {
            body(&mut target.open()?);
            Ok(())
        });
        self.trials.push(trial.with_ignored_flag(self.is_ignored));
    }
}

fn main() -> ExitCode {
    // Every card runs this build. Held open, it also saves each test from making a new context.
    let any_gpu = Target::Cuda("sm_80").open();
    let lacks_required_gpu = any_gpu.is_err() && std::env::var("TB_REQUIRE_GPU").is_ok_and(|value| value == "1");
    let cpus = Tier::LADDER.map(Target::Cpu).into_iter().chain([CpuTier::Amx, CpuTier::Avx512Bf16].map(Target::Model));
    let mut trials = sabotage::trials();
    for target in cpus.chain([Target::Simulated, Target::Cuda("sm_90a"), Target::Cuda("sm_80")]) {
        let is_ignored = target.open().is_err() && !(target.is_gpu() && lacks_required_gpu);
        let mut suite = Suite { target, is_ignored, trials: Vec::new() };
        parity::add_to(&mut suite);
        if !matches!(target, Target::Model(_)) {
            families::add_to(&mut suite);
            gradients::add_to(&mut suite);
            solvers::add_to(&mut suite);
        }
        if target.is_gpu() {
            suite.add("more_than_2_to_the_32_elements", huge::six_kernels_index_in_64_bits);
        }
        trials.append(&mut suite.trials);
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
