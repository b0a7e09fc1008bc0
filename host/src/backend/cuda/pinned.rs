//! Large copies, through two pinned staging buffers in turn: all cores fill or empty one while the card copies the
//! other.
//!
//! The driver does the same for pageable memory, but with one core, which also takes every page fault of a mapped file.

use cust::error::CudaResult;
use cust::event::{Event, EventFlags};
use cust::memory::LockedBuffer;
use cust::stream::Stream;
use cust::sys;
use rayon::prelude::*;

use super::driver::check;

/// The size of each buffer.
const BUFFER_BYTES: usize = 16 << 20;
/// What one core copies at a time.
const TASK_BYTES: usize = 512 << 10;

/// The two buffers, each with the event that follows the card's last use of it.
pub struct PinnedStaging([(LockedBuffer<u8>, Event); 2]);

fn copy(from: &[u8], to: &mut [u8]) {
    from.par_chunks(TASK_BYTES)
        .zip(to[..from.len()].par_chunks_mut(TASK_BYTES))
        .for_each(|(from, to)| to.copy_from_slice(from));
}

impl PinnedStaging {
    /// Smaller copies are left to the driver.
    pub const MIN_BYTES: usize = 4 << 20;

    pub fn new() -> CudaResult<Self> {
        let slot = || Ok((LockedBuffer::new(&0, BUFFER_BYTES)?, Event::new(EventFlags::DISABLE_TIMING)?));
        Ok(Self([slot()?, slot()?]))
    }

    /// Starts copying to the card. `bytes` have been read when it returns.
    ///
    /// # Safety
    ///
    /// The bytes from `address` on are the caller's to write, and the stream is synchronized before `self` is dropped.
    pub unsafe fn upload(&mut self, stream: &Stream, address: u64, bytes: &[u8]) -> CudaResult<()> {
        for (piece, address) in bytes.chunks(BUFFER_BYTES).zip((address..).step_by(BUFFER_BYTES)) {
            self.0.swap(0, 1);
            let (buffer, used) = &mut self.0[0];
            used.synchronize()?;
            copy(piece, buffer);
            // SAFETY: the caller's contract, and the event keeps the host from the buffer until it has been read.
            check(unsafe {
                sys::cuMemcpyHtoDAsync_v2(address, buffer.as_ptr().cast(), piece.len(), stream.as_inner())
            })?;
            used.record(stream)?;
        }
        Ok(())
    }

    /// Copies from the card, and waits for the copy.
    ///
    /// # Safety
    ///
    /// The bytes from `address` on are the caller's to read, and the stream is synchronized before `self` is dropped.
    pub unsafe fn download(&mut self, stream: &Stream, address: u64, bytes: &mut [u8]) -> CudaResult<()> {
        let mut arriving: Option<&mut [u8]> = None;
        // A last turn empties the last buffer.
        for (piece, address) in
            bytes.chunks_mut(BUFFER_BYTES).map(Some).chain([None]).zip((address..).step_by(BUFFER_BYTES))
        {
            self.0.swap(0, 1);
            let [(next, requested), (last, arrived)] = &mut self.0;
            if let Some(piece) = &piece {
                // SAFETY: the caller's contract, and the event keeps the host from the buffer until it is written.
                check(unsafe {
                    sys::cuMemcpyDtoHAsync_v2(next.as_mut_ptr().cast(), address, piece.len(), stream.as_inner())
                })?;
                requested.record(stream)?;
            }
            if let Some(piece) = std::mem::replace(&mut arriving, piece) {
                arrived.synchronize()?;
                copy(&last[..piece.len()], piece);
            }
        }
        Ok(())
    }
}
