//! Picking a back end.

use crate::backend::cpu::{Cpu, Tier};
#[cfg(feature = "cuda")]
use crate::backend::cuda::{Build, Cuda, Nccl, card_count, driver_version};
use crate::backend::{Host, free_host_bytes};
use crate::device::{Engine, Transport};
use crate::job::{Job, Machine};
use crate::tensors::Accelerator;
use crate::types::{CpuTier, DeviceChoice, Error, Level, Observer, Rank, Result, Silent};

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
    let (mut engine, tier, transport) = match job.rank.is_alone() {
        true => open_with_tier(job.device, observer).map(|(engine, tier)| (engine, tier, None))?,
        false => gpu_of_rank(job.rank).map(|(engine, transport)| (engine, None, Some(transport)))?,
    };
    engine.limit(job.max_memory.unwrap_or(u64::MAX));
    // The ranks of one machine share its memory.
    let host_room =
        free_host_bytes().map_or(u64::MAX, |free| free / u64::from(job.rank.local_count.unwrap_or(1).max(1)));
    let (device, room) = (engine.info().clone(), engine.room());
    let host_room = device.has_own_memory.then_some(host_room);
    Ok((engine, Machine { device, tier, room, host_room, rank: job.rank, transport }))
}

#[cfg(not(feature = "cuda"))]
fn gpu_of_rank(_: Rank) -> Result<(Engine, Box<dyn Transport>)> {
    Err(Error::Device("several ranks need the `cuda` feature, which this build lacks".into()))
}

#[cfg(feature = "cuda")]
fn gpu_of_rank(rank: Rank) -> Result<(Engine, Box<dyn Transport>)> {
    let cards = card_count().map_err(|why| Error::Device(format!("each rank needs a GPU, but {why}")))?;
    let may_share = ["NCCL_HOSTID", "NCCL_MULTI_RANK_GPU_ENABLE"].iter().any(|name| std::env::var_os(name).is_some());
    if let Some(wanted) = rank.local_count.filter(|&wanted| wanted > cards && !may_share) {
        return Err(Error::Device(format!(
            "{wanted} ranks need a GPU each, but this machine has {cards}; start fewer"
        )));
    }
    // Slurm may show each task only its own card.
    let (nccl, mut engine) = (Nccl::load()?, gpu(rank.local_index % cards.max(1))?);
    engine.set_aside(Nccl::DEVICE_BYTES);
    Ok((engine, Box::new(nccl)))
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
