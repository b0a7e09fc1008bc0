//! What the devices that compute in the host's own memory share.

use std::ptr::{copy_nonoverlapping, with_exposed_provenance, with_exposed_provenance_mut};

use memmap2::MmapMut;

use crate::device::{Device, DeviceInfo, Op};
use crate::types::{Error, Result, human_bytes};

/// The arithmetic of all processors that compute in f32.
pub(super) const PLAIN: &str = "f32 fma";

/// Code that computes operations on host memory.
pub trait Processor {
    /// What it is, for people.
    fn name(&self) -> String;

    /// See [`DeviceInfo::arithmetic`].
    fn arithmetic(&self) -> &str {
        PLAIN
    }

    /// Computes an operation.
    ///
    /// # Safety
    ///
    /// That of [`Device::execute`].
    unsafe fn execute(&self, op: &Op) -> Result<()>;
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
            // The tiers that multiply in bf16 are faster dense.
            packs_from: if processor.arithmetic() == PLAIN { 0 } else { u64::MAX },
            free_bytes: available_bytes(),
        };
        Self { processor, info, arena: None }
    }
}

/// Known on Linux, which would grant more and then kill the process.
fn available_bytes() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let field = |name| text.split_once(name)?.1.split_whitespace().next()?.parse::<u64>().ok();
    Some(1024 * (field("MemAvailable:")? + field("SwapFree:")?))
}

impl<P: Processor> Device for Host<P> {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn reserve(&mut self, bytes: u64) -> Result<u64> {
        self.arena = None;
        let arena = MmapMut::map_anon(bytes as usize).map_err(|error| {
            Error::Device(format!("cannot allocate {}: {error}; lower --samples or --seq-len", human_bytes(bytes)))
        })?;
        // Only a hint: strided walks then miss the TLB less.
        #[cfg(target_os = "linux")]
        arena.advise(memmap2::Advice::HugePage).ok();
        Ok(self.arena.insert(arena).as_mut_ptr().expose_provenance() as u64)
    }

    unsafe fn execute(&self, op: &Op) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { self.processor.execute(op) }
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

/// The elements of one row of a matrix in host memory.
///
/// # Safety
///
/// The matrix is an argument of the operation being executed, `T` has the size of its elements, the row exists, and
/// nothing writes to the row while the slice lives.
#[inline(always)]
pub(super) unsafe fn row<'a, T>(matrix: &crate::types::Matrix, row: u64) -> &'a [T] {
    // SAFETY: as the caller promises.
    unsafe { std::slice::from_raw_parts(with_exposed_provenance(matrix.at(row, 0) as usize), matrix.cols as usize) }
}

/// Like [`row`], for an output.
///
/// # Safety
///
/// As for [`row`], and nothing else reads the row either.
#[inline(always)]
pub(super) unsafe fn row_mut<'a, T>(matrix: &crate::types::Matrix, row: u64) -> &'a mut [T] {
    let start = with_exposed_provenance_mut(matrix.at(row, 0) as usize);
    // SAFETY: as the caller promises.
    unsafe { std::slice::from_raw_parts_mut(start, matrix.cols as usize) }
}
