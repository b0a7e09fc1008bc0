//! A GPU simulated on the host.

use std::sync::atomic::{AtomicBool, Ordering};

use tb_kernels::{Kernel, simulator};

use super::gpu::{self, Launcher};
use super::host::Processor;
use crate::device::Op;
use crate::types::Result;

/// Runs the kernels of the sm_80 build thread by thread on the host, to test them without a GPU.
pub struct SimulatedGpu;

impl Launcher for SimulatedGpu {
    fn multiprocessors(&self) -> u32 {
        // The count is this low so that small tests reach the kernels meant for large problems.
        2
    }

    fn shared_bytes(&self) -> u32 {
        // It answers as a small and as a large card in turn, so that the tests reach the kernels of both.
        static IS_LARGE: AtomicBool = AtomicBool::new(false);
        if IS_LARGE.fetch_not(Ordering::Relaxed) { 228 << 10 } else { 100 << 10 }
    }

    unsafe fn launch<K: Kernel + 'static>(&self, kernel: &K) -> Result<()> {
        // SAFETY: the caller guarantees the kernel's contract, and the arena is host memory.
        unsafe { simulator::launch(kernel) };
        Ok(())
    }
}

impl Processor for SimulatedGpu {
    fn name(&self) -> String {
        "simulated GPU".into()
    }

    unsafe fn execute(&self, op: &Op) -> Result<()> {
        // SAFETY: the caller guarantees a valid operation whose matrices lie in the arena.
        unsafe { gpu::execute(self, op) }
    }
}
