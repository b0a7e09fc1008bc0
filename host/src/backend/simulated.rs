//! A GPU simulated on the host.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};

use tb_kernels::ops::AnyLinear;
use tb_kernels::{Fusion, Kernel, Workspace, simulator};

use super::gpu::{self, Launcher};
use super::host::Processor;
use crate::device::Op;
use crate::types::Result;

/// Runs the kernels of the sm_80 build thread by thread on the host, to test them without a GPU.
pub struct SimulatedGpu {
    /// Its pieces of 16 bytes, which kernels write through their addresses.
    workspace: Vec<Cell<u128>>,
}

/// The count is this low so that small tests reach the kernels meant for large problems.
const MULTIPROCESSORS: u32 = 3;

impl Default for SimulatedGpu {
    fn default() -> Self {
        Self { workspace: vec![Cell::new(0); Workspace::bytes(MULTIPROCESSORS) as usize / 16] }
    }
}

impl Launcher for SimulatedGpu {
    fn multiprocessors(&self) -> u32 {
        MULTIPROCESSORS
    }

    fn workspace(&self) -> Workspace {
        Workspace::at(self.workspace.as_ptr().expose_provenance() as u64, MULTIPROCESSORS)
    }

    fn shared_bytes(&self) -> u32 {
        // It answers as a small and as a large card in turn, so that the tests reach the kernels of both.
        static IS_LARGE: AtomicBool = AtomicBool::new(false);
        if IS_LARGE.fetch_not(Ordering::Relaxed) { 228 << 10 } else { 100 << 10 }
    }

    unsafe fn launch_gemv(&self, op: &AnyLinear, fusion: Fusion) -> Option<Result<()>> {
        // SAFETY: the caller meets the same contract.
        unsafe { gpu::portable_gemv(self, op, fusion) }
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

    unsafe fn execute_all(&self, ops: &[Op]) -> Result<()> {
        // SAFETY: the caller guarantees valid operations whose matrices lie in the arena.
        unsafe { gpu::execute_all(self, ops) }
    }
}
