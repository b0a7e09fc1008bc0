//! What a job is told of the machine that it runs on.

use crate::device::{DeviceInfo, Transport};
use crate::types::{CpuTier, Rank};

pub struct Machine {
    pub device: DeviceInfo,
    /// The instructions that are used, if the device is the CPU.
    pub tier: Option<CpuTier>,
    /// The most bytes that the job may take on the device.
    pub room: u64,
    /// The free bytes of the host, if the device has memory of its own.
    pub host_room: Option<u64>,
    pub rank: Rank,
    /// What connects it to the other ranks, if there are any.
    pub transport: Option<Box<dyn Transport>>,
}
