//! Collectives through NCCL, which is found at run time.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use cust::event::{Event, EventFlags};
use cust::memory::DeviceBuffer;
use cust::stream::{Stream, StreamFlags};
use cust::sys;
use libloading::Library;

use super::driver;
use super::errors::Explain;
use crate::device::{Collective, Communicator, Control, Transport, View};
use crate::types::{Error, Rank, Result};

/// `ncclComm_t`, and `ncclUniqueId`.
type Handle = usize;
#[repr(C)]
struct Id([u8; 128]);

const SUM: c_int = 0;
const UINT8: c_int = 1;
const FLOAT32: c_int = 7;
/// What each rank gives to one round of a gather.
const GATHER_BYTES: usize = 256 << 10;
/// The most calls that the host runs ahead of the card.
const MOST_PENDING: usize = 8;

macro_rules! functions {
    ($($field:ident = $name:literal($($type:ty),*) -> $output:ty;)*) => {
        /// The functions of the library, with the signatures of nccl.h.
        #[derive(Clone, Copy)]
        pub struct Nccl {
            $($field: unsafe extern "C" fn($($type),*) -> $output,)*
        }

        impl Nccl {
            fn find() -> Result<Self, libloading::Error> {
                // SAFETY: loading runs only NCCL's own initializers, and it is never unloaded.
                unsafe {
                    let library = std::mem::ManuallyDrop::new(Library::new("libnccl.so.2")?);
                    Ok(Self { $($field: *library.get($name)?,)* })
                }
            }
        }
    };
}

functions! {
    new_id = "ncclGetUniqueId"(*mut Id) -> c_int;
    connect = "ncclCommInitRank"(*mut Handle, c_int, Id, c_int) -> c_int;
    destroy = "ncclCommDestroy"(Handle) -> c_int;
    abort = "ncclCommAbort"(Handle) -> c_int;
    async_error = "ncclCommGetAsyncError"(Handle, *mut c_int) -> c_int;
    error_name = "ncclGetErrorString"(c_int) -> *const c_char;
    last_error = "ncclGetLastError"(Handle) -> *const c_char;
    start_group = "ncclGroupStart"() -> c_int;
    end_group = "ncclGroupEnd"() -> c_int;
    all_reduce = "ncclAllReduce"(u64, u64, usize, c_int, c_int, Handle, *mut c_void) -> c_int;
    reduce = "ncclReduce"(u64, u64, usize, c_int, c_int, c_int, Handle, *mut c_void) -> c_int;
    broadcast = "ncclBroadcast"(u64, u64, usize, c_int, c_int, Handle, *mut c_void) -> c_int;
    all_gather = "ncclAllGather"(u64, u64, usize, c_int, Handle, *mut c_void) -> c_int;
}

impl Nccl {
    /// What NCCL takes of a card for its kernels and its buffers.
    pub const DEVICE_BYTES: u64 = 2 << 30;

    /// Loads the library. It then connects the card that this thread has opened.
    pub fn load() -> Result<Self> {
        Self::find().map_err(|error| {
            let why = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            Error::Device(format!(
                "several GPUs need NCCL 2.13 or later ({why}); install it, or put the folder of libnccl.so.2 in \
                 LD_LIBRARY_PATH, which with PyTorch is site-packages/nvidia/nccl/lib"
            ))
        })
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both give a string that the library owns, and the second ignores its argument.
        let [name, detail] =
            unsafe { [(self.error_name)(status), (self.last_error)(0)].map(|text| CStr::from_ptr(text)) };
        let [name, detail] = [name, detail].map(CStr::to_string_lossy);
        Err(Error::Device(format!("NCCL failed: {name}: {}", detail.trim())))
    }
}

impl Transport for Nccl {
    fn new_id(&self) -> Result<Vec<u8>> {
        let mut id = Id([0; 128]);
        // SAFETY: the pointer is to a live id.
        self.check(unsafe { (self.new_id)(&mut id) }).map(|()| id.0.into())
    }

    fn connect(&self, id: &[u8], rank: Rank) -> Result<Box<dyn Communicator>> {
        const DOING: &str = "joining the other GPUs";
        let id = Id(id.try_into().map_err(|_| Error::Internal("rank 0 gave no id of NCCL's".into()))?);
        // The highest priority lets a collective start between two of the kernels that fill the card.
        let stream = Stream::new(StreamFlags::NON_BLOCKING, Some(i32::MIN)).doing(DOING)?;
        let (gathered, mut handle) = (DeviceBuffer::zeroed(rank.count as usize * GATHER_BYTES).doing(DOING)?, 0);
        // SAFETY: the pointer is to a live handle.
        self.check(unsafe { (self.connect)(&mut handle, rank.count as c_int, id, rank.index as c_int) })?;
        let shared = Arc::new(Shared { nccl: *self, handle: Mutex::new(handle), has_ended: AtomicBool::new(false) });
        Ok(Box::new(Connection { shared, rank, stream, gathered, pending: RefCell::default() }))
    }
}

/// NCCL's communicator. Only one thread at a time may use it.
struct Shared {
    nccl: Nccl,
    handle: Mutex<Handle>,
    /// It is set only with the handle locked.
    has_ended: AtomicBool,
}

impl Shared {
    fn check_alive(&self) -> Result<()> {
        match self.has_ended.load(Ordering::SeqCst) {
            true => Err(Error::Device("the connection to the other GPUs was ended".into())),
            false => Ok(()),
        }
    }

    fn with<T>(&self, call: impl FnOnce(&Nccl, Handle) -> Result<T>) -> Result<T> {
        let handle = self.handle.lock().unwrap_or_else(PoisonError::into_inner);
        self.check_alive().and_then(|()| call(&self.nccl, *handle))
    }

    fn end(&self, how: unsafe extern "C" fn(Handle) -> c_int) {
        let handle = self.handle.lock().unwrap_or_else(PoisonError::into_inner);
        if !self.has_ended.swap(true, Ordering::SeqCst) {
            // SAFETY: the handle is live, and is never used again. Nothing can be done about a failure.
            unsafe { how(*handle) };
        }
    }
}

impl Control for Shared {
    fn check(&self) -> Result<()> {
        // The first collective of a kind waits for the other ranks with the handle, and a watchdog must not wait for that.
        let (handle, mut status) = (self.handle.try_lock(), 0);
        self.check_alive()?;
        // SAFETY: the handle is live and locked, and the pointer is to a live integer.
        let asked = handle.map_or(0, |handle| unsafe { (self.nccl.async_error)(*handle, &mut status) });
        self.nccl.check(asked).and_then(|()| self.nccl.check(status))
    }

    fn abort(&self) {
        self.end(self.nccl.abort);
    }
}

struct Connection {
    shared: Arc<Shared>,
    rank: Rank,
    stream: Stream,
    /// Room for one round of a gather.
    gathered: DeviceBuffer<u8>,
    /// The ends of the last calls.
    pending: RefCell<VecDeque<Event>>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.shared.end(self.shared.nccl.destroy);
        self.stream.synchronize().ok();
    }
}

const DOING: &str = "exchanging data";

impl Communicator for Connection {
    fn stream(&self) -> u64 {
        self.stream.as_inner().addr() as u64
    }

    unsafe fn start(&self, collectives: &[Collective]) -> Result<()> {
        // If a rank has died, the host must wait here. In a full queue it would wait with the handle, and bar the abort.
        let (mut pending, stream) = (self.pending.borrow_mut(), self.stream.as_inner().cast());
        if pending.len() == MOST_PENDING {
            pending.pop_front().map_or(Ok(()), |oldest| oldest.synchronize()).doing(DOING)?;
        }
        // SAFETY: the handle and the stream are live, and the matrices are the caller's contract.
        self.shared.with(|nccl, handle| unsafe {
            nccl.check((nccl.start_group)())?;
            let started = collectives.iter().try_for_each(|&collective| {
                let matrix = *{ collective }.matrix();
                let (at, bytes) = (matrix.address, matrix.bytes());
                nccl.check(match collective {
                    Collective::AllReduce(_) => (nccl.all_reduce)(at, at, bytes / 4, FLOAT32, SUM, handle, stream),
                    Collective::Reduce(_, root) => {
                        (nccl.reduce)(at, at, bytes / 4, FLOAT32, SUM, root as c_int, handle, stream)
                    }
                    Collective::Broadcast(_, root) => {
                        (nccl.broadcast)(at, at, bytes, UINT8, root as c_int, handle, stream)
                    }
                })
            });
            started.and(nccl.check((nccl.end_group)()))
        })?;
        let end = Event::new(EventFlags::DISABLE_TIMING).doing(DOING)?;
        end.record(&self.stream).doing(DOING).map(|()| pending.push_back(end))
    }

    fn gather(&self, own: &[u8]) -> Result<Vec<u8>> {
        let (count, stream, all_at) =
            (self.rank.count as usize, self.stream.as_inner(), self.gathered.as_device_ptr().as_raw());
        let mut by_rank = vec![Vec::new(); count];
        for piece in own.chunks(GATHER_BYTES) {
            let (mut all, own_at) =
                (vec![0u8; count * piece.len()], all_at + self.rank.index as u64 * piece.len() as u64);
            // SAFETY: the buffer has room for a piece of each rank, and `all` stays borrowed until the copy has finished.
            unsafe {
                driver::check(sys::cuMemcpyHtoDAsync_v2(own_at, piece.as_ptr().cast(), piece.len(), stream))
                    .doing(DOING)?;
                self.stream.synchronize().doing(DOING)?;
                self.shared.with(|nccl, handle| {
                    nccl.check((nccl.all_gather)(own_at, all_at, piece.len(), UINT8, handle, stream.cast()))
                })?;
                // A copy to pageable memory would wait too, but inside the driver, whose locks the abort needs.
                self.stream.synchronize().doing(DOING)?;
                driver::check(sys::cuMemcpyDtoHAsync_v2(all.as_mut_ptr().cast(), all_at, all.len(), stream))
                    .doing(DOING)?;
                self.stream.synchronize().doing(DOING)?;
            }
            self.shared.check()?;
            by_rank.iter_mut().zip(all.chunks(piece.len())).for_each(|(bytes, piece)| bytes.extend(piece));
        }
        Ok(by_rank.concat())
    }

    fn control(&self) -> Arc<dyn Control> {
        self.shared.clone()
    }
}
