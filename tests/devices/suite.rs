//! The back ends that tests run on, and the list of trials of each.

use libtest_mimic::Trial;
use tb_prune_host::CpuTier;
use tb_prune_host::internals::cpu::{Cpu, Tier};
use tb_prune_host::internals::{Engine, Host, SimulatedGpu};

/// A back end that tests may run on.
#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    Cpu(CpuTier),
    /// A CPU tier with its bf16 instructions in software.
    Emulated(CpuTier),
    Simulated,
    Cuda(&'static str),
}

impl Target {
    pub fn open(self) -> Result<Engine, String> {
        match self {
            Self::Cpu(name) => Ok(Engine::new(Host::new(Cpu::new(Tier::find(name).ok_or("this CPU lacks the tier")?)))),
            Self::Emulated(name) => Ok(Engine::new(Host::new(Cpu::new(Tier::emulated(name))))),
            Self::Simulated => Ok(Engine::new(Host::new(SimulatedGpu::default()))),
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

    pub fn is_gpu(self) -> bool {
        matches!(self, Self::Cuda(_))
    }
}

/// The trials of one target.
pub struct Suite {
    pub target: Target,
    pub is_ignored: bool,
    pub trials: Vec<Trial>,
}

impl Suite {
    pub fn add_ignored(&mut self, name: &str) {
        let was_ignored = std::mem::replace(&mut self.is_ignored, true);
        self.add(name, |_| panic!("this test lacks its data"));
        self.is_ignored = was_ignored;
    }

    pub fn add(&mut self, name: &str, body: impl FnOnce(&mut Engine) + Send + 'static) {
        let (target, suffix) = match self.target {
            Target::Cpu(tier) => (self.target, format!("cpu_{tier}")),
            Target::Emulated(tier) => (self.target, format!("emulated_{tier}")),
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
