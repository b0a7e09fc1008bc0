//! The trait that a back end implements.

use std::sync::Arc;

use super::ops::Op;
use crate::types::Result;

/// The properties of a device that planning and reports need.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// Its name as `--device` spells it.
    pub id: String,
    /// The hardware, and the code that runs on it.
    pub name: String,
    /// Names its arithmetic: two devices that have the same name here compute the same bits.
    pub arithmetic: String,
    /// Whether it is fast enough for the larger defaults.
    pub is_gpu: bool,
    /// The smallest hidden size from which GEMMs of many tokens are faster with packed 2:4 weights than dense.
    pub packs_from: u64,
    /// The most tokens for which expanding quantized weights in registers is faster than expanding them once for a GEMM.
    pub expands_above: u64,
    /// Whether its kernels multiply fp8 by fp8 on tensor cores.
    pub has_fp8: bool,
    /// Memory that an arena could take, where that is known.
    pub free_bytes: Option<u64>,
    /// Whether that memory is apart from the host's.
    pub has_own_memory: bool,
}

/// A back end. Its calls take effect in order, but may return before they have.
pub trait Device {
    /// The device's properties.
    fn info(&self) -> &DeviceInfo;

    /// Whether it rounds an operation's operands to int16, which that operation's contract must permit. Only such a
    /// device gets the error bound for that in parity checks.
    fn uses_int16(&self, _op: &Op) -> bool {
        false
    }

    /// Replaces the arena, and returns the new one's address, a multiple of `Arena::ALIGNMENT`.
    fn reserve(&mut self, bytes: u64) -> Result<u64>;

    /// Computes an operation.
    ///
    /// # Safety
    ///
    /// The operation meets its contract, its matrices lie in the arena, and none that it writes overlaps another.
    unsafe fn execute(&self, op: &Op) -> Result<()>;

    /// Computes a list of operations, perhaps with fewer kernels.
    ///
    /// # Safety
    ///
    /// Each meets the contract of [`Self::execute`].
    unsafe fn execute_all(&self, ops: &[Op]) -> Result<()> {
        // SAFETY: the caller guarantees that contract.
        ops.iter().try_for_each(|op| unsafe { self.execute(op) })
    }

    /// The same for a list that will come again. A GPU keeps it as a CUDA graph for as long as the list lives.
    ///
    /// # Safety
    ///
    /// Each operation meets its contract, its matrices lie in the arena, and none that it writes overlaps another.
    unsafe fn repeat(&self, ops: &Arc<[Op]>) -> Result<()>;

    /// Copies from the host.
    ///
    /// # Safety
    ///
    /// The bytes from `address` on lie in the arena.
    unsafe fn upload(&self, address: u64, bytes: &[u8]) -> Result<()>;

    /// Copies from the host on a second stream, which may overtake the calls since the last [`Self::synchronize`].
    ///
    /// # Safety
    ///
    /// The bytes from `address` on lie in the arena.
    unsafe fn upload_early(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller guarantees that the destination lies in the arena.
        unsafe { self.upload(address, bytes) }
    }

    /// Copies to the host, once all earlier calls have taken effect.
    ///
    /// # Safety
    ///
    /// The bytes from `address` on lie in the arena.
    unsafe fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()>;

    /// Copies to the host on a second stream, which may overtake the calls since the last [`Self::synchronize`].
    ///
    /// # Safety
    ///
    /// The bytes from `address` on lie in the arena.
    unsafe fn download_early(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller guarantees that the source lies in the arena.
        unsafe { self.download(address, bytes) }
    }

    /// Makes a foreign CUDA stream wait for the calls so far if this device `comes_first`, or else the other way round.
    ///
    /// # Safety
    ///
    /// The stream is a live CUDA stream of this device, or 0 for the default stream.
    unsafe fn order_with(&self, _stream: u64, _comes_first: bool) -> Result<()> {
        Ok(())
    }

    /// Waits until all earlier calls have taken effect.
    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}
