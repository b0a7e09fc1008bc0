//! The device that models and solvers are written over.
//!
//! A [`Matrix`](crate::types::Matrix) from an [`Arena`] is an offset, so memory is planned before there is any. The
//! [`Engine`] checks each operation once and turns its offsets into addresses; a [`Device`] trusts what it is given.

mod arena;
mod contracts;
mod engine;
mod op;
mod view;

pub use arena::Arena;
pub use engine::{Engine, Recording};
pub use op::{Access, Op};
pub use view::{Operand, View, gemm};

use crate::types::Result;

/// What a device is.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// As `--device` spells it.
    pub id: String,
    /// The hardware, and the code that runs on it.
    pub name: String,
    /// Devices for which this is the same compute the same bits.
    pub arithmetic: String,
    /// Whether it is fast enough for the larger defaults.
    pub is_gpu: bool,
    /// The narrowest model whose products of many tokens are faster with packed weights.
    pub packs_from: u64,
    /// Memory that an arena could take, where that is known.
    pub free_bytes: Option<u64>,
}

/// A back end. Its calls take effect in order, but may return before they have.
pub trait Device {
    /// What it is.
    fn info(&self) -> &DeviceInfo;

    /// Replaces the arena, and gives the new one's address, a multiple of [`Arena::ALIGNMENT`].
    fn reserve(&mut self, bytes: u64) -> Result<u64>;

    /// Computes an operation.
    ///
    /// # Safety
    ///
    /// The operation meets its contract, its matrices lie in the arena, and none that it writes overlaps another.
    unsafe fn execute(&self, op: &Op) -> Result<()>;

    /// Computes operations that will come again under the same number, for as long as the arena lives.
    ///
    /// # Safety
    ///
    /// That of [`Self::execute`], for each.
    unsafe fn repeat(&self, _number: u64, ops: &[Op]) -> Result<()> {
        // SAFETY: the same contract.
        ops.iter().try_for_each(|op| unsafe { self.execute(op) })
    }

    /// Copies from the host.
    ///
    /// # Safety
    ///
    /// The bytes from `address` on lie in the arena.
    unsafe fn upload(&self, address: u64, bytes: &[u8]) -> Result<()>;

    /// Like [`Self::upload`], but it may overtake the calls since the last [`Self::synchronize`], and run beside them.
    ///
    /// # Safety
    ///
    /// The bytes from `address` on lie in the arena.
    unsafe fn upload_early(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { self.upload(address, bytes) }
    }

    /// Copies to the host, once all earlier calls have taken effect.
    ///
    /// # Safety
    ///
    /// The bytes from `address` on lie in the arena.
    unsafe fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()>;

    /// Makes a foreign CUDA stream wait for the calls so far if this device `comes_first`, or else the other way round.
    ///
    /// # Safety
    ///
    /// The stream is alive, or 0.
    unsafe fn order_with(&self, _stream: u64, _comes_first: bool) -> Result<()> {
        Ok(())
    }

    /// Waits until all earlier calls have taken effect.
    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}
