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

pub fn open(choice: DeviceChoice, observer: &dyn Observer) -> Result<Engine> {
    match choice {
        DeviceChoice::Cpu => Ok(cpu(Tier::best())),
        DeviceChoice::Cuda(ordinal) => gpu(ordinal).map_err(|why| Error::Device(format!("{why}; try --device cpu"))),
        DeviceChoice::Auto => Ok(gpu(0).unwrap_or_else(|why| {
            // Someone who has a driver expects to get the GPU.
            observer.say(if driver().is_some() { Level::Warn } else { Level::Debug }, format!("using the CPU: {why}"));
            cpu(Tier::best())
        })),
    }
}

pub fn cpu(tier: Tier) -> Engine {
    Engine::new(Host::new(Cpu::new(tier)))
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
