use tb_kernels::{Kernel, simulator};

use super::Processor;
use super::gpu::{self, Launcher};
use crate::device::Op;
use crate::types::Result;

/// Runs the kernels of the sm_80 build thread by thread on the host, to test them without a GPU.
pub struct SimulatedGpu;

impl Launcher for SimulatedGpu {
    fn multiprocessors(&self) -> u32 {
        // So few that small tests reach the kernels meant for large problems.
        2
    }

    unsafe fn launch<K: Kernel + 'static>(&self, kernel: &K) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { simulator::launch(kernel) };
        Ok(())
    }
}

impl Processor for SimulatedGpu {
    fn name(&self) -> String {
        "simulated GPU".into()
    }

    unsafe fn execute(&self, op: &Op) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { gpu::execute(self, op) }
    }
}
