//! Picking a back end.

use crate::backend::cpu::{Cpu, Tier};
#[cfg(feature = "cuda")]
use crate::backend::cuda::{Build, Cuda, driver_version};
use crate::backend::{Host, free_host_bytes};
use crate::device::Engine;
use crate::job::{Job, Machine};
use crate::tensors::Accelerator;
use crate::types::{CpuTier, DeviceChoice, Error, Level, Observer, Result, Silent};

impl Accelerator {
    /// Opens a device for tensors.
    pub fn open(choice: DeviceChoice) -> Result<Self> {
        open(choice, &Silent).map(Self::new)
    }
}

/// The engine of a device.
pub fn open(choice: DeviceChoice, observer: &dyn Observer) -> Result<Engine> {
    open_with_tier(choice, observer).map(|(engine, _)| engine)
}

/// The engine of a job's device, with its memory limited as the job asks.
pub fn open_for_job(job: &Job, observer: &dyn Observer) -> Result<(Engine, Machine)> {
    let (mut engine, tier) = open_with_tier(job.device, observer)?;
    engine.limit(job.max_memory.unwrap_or(u64::MAX));
    let host_room = engine.info().has_own_memory.then(|| free_host_bytes().unwrap_or(u64::MAX));
    let machine = Machine { device: engine.info().clone(), tier, room: engine.room(), host_room };
    Ok((engine, machine))
}

fn open_with_tier(choice: DeviceChoice, observer: &dyn Observer) -> Result<(Engine, Option<CpuTier>)> {
    let no_tier = |engine| (engine, None);
    match choice {
        DeviceChoice::Cpu => best_cpu(observer),
        DeviceChoice::CpuWith(name) => cpu(Tier::find(name)
            .ok_or_else(|| Error::Device(format!("this CPU or system does not offer {name}; try --device cpu")))?),
        DeviceChoice::Cuda(ordinal) => {
            gpu(ordinal).map(no_tier).map_err(|why| Error::Device(format!("{why}; try --device cpu")))
        }
        DeviceChoice::Auto => gpu(0).map(no_tier).or_else(|why| {
            // Someone who has a driver expects to get the GPU.
            observer.say(if driver().is_some() { Level::Warn } else { Level::Debug }, format!("using the CPU: {why}"));
            best_cpu(observer)
        }),
    }
}

fn cpu(tier: Tier) -> Result<(Engine, Option<CpuTier>)> {
    Ok((Engine::new(Host::new(Cpu::checked(tier)?)), Some(tier.name())))
}

/// The fastest tier that passes its check.
fn best_cpu(observer: &dyn Observer) -> Result<(Engine, Option<CpuTier>)> {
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
