//! Picking a back end.

use crate::backend::Host;
use crate::backend::cpu::{Cpu, Tier};
#[cfg(feature = "cuda")]
use crate::backend::cuda::{Build, Cuda, driver_version};
use crate::device::Engine;
use crate::tensors::Accelerator;
use crate::types::{DeviceChoice, Error, Level, Observer, Result, Silent};

impl Accelerator {
    /// Opens a device for tensors.
    pub fn open(choice: DeviceChoice) -> Result<Self> {
        open(choice, &Silent).map(Self::new)
    }
}

/// The engine of a device.
pub fn open(choice: DeviceChoice, observer: &dyn Observer) -> Result<Engine> {
    match choice {
        DeviceChoice::Cpu => best_cpu(observer),
        DeviceChoice::CpuWith(name) => cpu(Tier::find(name)
            .ok_or_else(|| Error::Device(format!("this CPU or system does not offer {name}; try --device cpu")))?),
        DeviceChoice::Cuda(ordinal) => gpu(ordinal).map_err(|why| Error::Device(format!("{why}; try --device cpu"))),
        DeviceChoice::Auto => gpu(0).or_else(|why| {
            // Someone who has a driver expects to get the GPU.
            observer.say(if driver().is_some() { Level::Warn } else { Level::Debug }, format!("using the CPU: {why}"));
            best_cpu(observer)
        }),
    }
}

pub fn cpu(tier: Tier) -> Result<Engine> {
    Ok(Engine::new(Host::new(Cpu::checked(tier)?)))
}

/// The fastest tier that passes its check.
fn best_cpu(observer: &dyn Observer) -> Result<Engine> {
    let mut engines = Tier::usual().map(|tier| cpu(tier).inspect_err(|why| observer.say(Level::Warn, why.to_string())));
    engines.find(Result::is_ok).unwrap_or_else(|| Err(Error::Device("no tier computes correctly on this CPU".into())))
}

/// The newest CUDA version that the driver knows.
pub fn driver() -> Option<String> {
    #[cfg(feature = "cuda")]
    if let Some(version) = driver_version() {
        return Some(format!("CUDA {}.{}", version / 1000, version % 1000 / 10));
    }
    None
}

#[cfg(not(feature = "cuda"))]
pub fn gpu(_: u32) -> Result<Engine> {
    Err(Error::Device("this build lacks the `cuda` feature".into()))
}

/// `TB_KERNELS=sm_80` makes a Hopper card run the build for all the others.
#[cfg(feature = "cuda")]
pub fn gpu(ordinal: u32) -> Result<Engine> {
    let named = |name: String| {
        let build = Build::ALL.into_iter().find(|build| build.to_string() == name);
        build.ok_or_else(|| Error::Device(format!("TB_KERNELS is {name:?}, but must be sm_80 or sm_90a")))
    };
    Ok(Engine::new(Cuda::open(ordinal, std::env::var("TB_KERNELS").ok().map(named).transpose()?)?))
}
