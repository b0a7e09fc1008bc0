//! What this machine offers, and whether it computes correctly.

use serde::Serialize;

use super::devices;
use super::pool::in_pool;
use crate::backend::Host;
use crate::backend::cpu::{Cpu, Tier};
use crate::device::Engine;
use crate::parity::quick_check;
use crate::types::CpuTier;

/// A short parity test of one device.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DeviceCheck {
    /// `cpu` or `cuda:N`.
    pub device: String,
    /// The card and its kernels, or the CPU's instruction set and threads.
    pub name: String,
    /// Memory that a job could take.
    pub free_bytes: Option<u64>,
    /// Cases that matched the reference, if all did.
    pub cases_passed: Option<u64>,
    /// The first that did not.
    pub failure: Option<String>,
}

/// The state of a machine.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// Whether every device that was found passed.
    pub ok: bool,
    /// The newest CUDA version that the NVIDIA driver knows.
    pub driver: Option<String>,
    /// Why no GPU can be used.
    pub no_gpu: Option<String>,
    /// The tiers that the CPU offers.
    pub cpu_tiers: Vec<CpuTier>,
    /// The CPU, then each GPU.
    pub devices: Vec<DeviceCheck>,
}

/// Finds the devices, and checks every kernel on each against the reference.
pub fn diagnose() -> Diagnosis {
    in_pool(|| {
        let mut checks = vec![check(Engine::new(Host::new(Cpu::new(Tier::best()))))];
        let end = loop {
            match devices::gpu(checks.len() as u32 - 1) {
                Ok(engine) => checks.push(check(engine)),
                Err(why) => break why,
            }
        };
        Diagnosis {
            ok: checks.iter().all(|check| check.failure.is_none()),
            driver: devices::driver(),
            no_gpu: (checks.len() == 1).then(|| end.to_string()),
            cpu_tiers: Tier::LADDER.into_iter().filter(|&name| Tier::find(name).is_some()).collect(),
            devices: checks,
        }
    })
}

fn check(mut engine: Engine) -> DeviceCheck {
    let (verdict, info) = (quick_check(&mut engine), engine.info().clone());
    let cases_passed = verdict.as_ref().ok().map(|&count| count as u64);
    DeviceCheck { device: info.id, name: info.name, free_bytes: info.free_bytes, cases_passed, failure: verdict.err() }
}
