//! What the devices that compute in the host's own memory share.

use std::ptr::{copy_nonoverlapping, with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::Arc;

use memmap2::MmapMut;

use super::host_memory::free_host_bytes;
use crate::device::{Device, DeviceInfo, Op};
use crate::types::{Error, Result, human_bytes};

/// The arithmetic of all processors that compute in f32.
pub(super) const F32_FMA: &str = "f32 fma";

/// Code that computes operations on host memory.
pub trait Processor {
    /// The name that reports show.
    fn name(&self) -> String;

    /// The value of [`DeviceInfo::arithmetic`].
    fn arithmetic(&self) -> &str {
        F32_FMA
    }

    /// The value of [`Device::uses_int16`].
    fn uses_int16(&self, _op: &Op) -> bool {
        false
    }

    /// Computes an operation.
    ///
    /// # Safety
    ///
    /// The operation meets its contract, its matrices are allocated in host memory, none that it writes overlaps
    /// another, and no other thread uses them during the call.
    unsafe fn execute(&self, op: &Op) -> Result<()>;

    /// Computes a list of operations.
    ///
    /// # Safety
    ///
    /// Each meets the contract of [`Self::execute`].
    unsafe fn execute_all(&self, ops: &[Op]) -> Result<()> {
        // SAFETY: the caller guarantees that contract.
        ops.iter().try_for_each(|op| unsafe { self.execute(op) })
    }
}

/// A [`Processor`] with an arena.
pub struct Host<P> {
    processor: P,
    info: DeviceInfo,
    arena: Option<MmapMut>,
}

impl<P: Processor> Host<P> {
    /// A device that has no memory yet.
    pub fn new(processor: P) -> Self {
        let info = DeviceInfo {
            id: "cpu".into(),
            name: processor.name(),
            arithmetic: processor.arithmetic().into(),
            is_gpu: false,
            // The tiers with bf16 instructions are faster on dense weights.
            packs_from: if processor.arithmetic() == F32_FMA { 0 } else { u64::MAX },
            // A CPU multiplies most types in integers, which keeps up with its GEMM.
            expands_above: u64::MAX,
            has_fp8: false,
            free_bytes: free_host_bytes(),
            has_own_memory: false,
        };
        Self { processor, info, arena: None }
    }
}

impl<P: Processor> Device for Host<P> {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn uses_int16(&self, op: &Op) -> bool {
        self.processor.uses_int16(op)
    }

    fn reserve(&mut self, bytes: u64) -> Result<u64> {
        self.arena = None;
        let arena = MmapMut::map_anon(bytes as usize).map_err(|error| {
            Error::Device(format!("cannot allocate {}: {error}; lower --samples or --seq-len", human_bytes(bytes)))
        })?;
        // Huge pages spare strided accesses many TLB misses. They are only a hint, so a refusal is ignored.
        #[cfg(target_os = "linux")]
        arena.advise(memmap2::Advice::HugePage).ok();
        Ok(self.arena.insert(arena).as_mut_ptr().expose_provenance() as u64)
    }

    unsafe fn execute(&self, op: &Op) -> Result<()> {
        // SAFETY: the caller guarantees a valid operation in the arena, which is host memory.
        unsafe { self.processor.execute(op) }
    }

    unsafe fn repeat(&self, ops: &Arc<[Op]>) -> Result<()> {
        // SAFETY: the caller guarantees valid operations in the arena, which is host memory.
        unsafe { self.processor.execute_all(ops) }
    }

    unsafe fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the destination lies in the arena, which no reference points into.
        unsafe { copy_nonoverlapping(bytes.as_ptr(), with_exposed_provenance_mut(address as usize), bytes.len()) };
        Ok(())
    }

    unsafe fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the source lies in the arena, which no reference points into.
        unsafe { copy_nonoverlapping(with_exposed_provenance(address as usize), bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }
}
