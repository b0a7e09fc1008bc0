//! The safe interface to a device: every call is checked here, once, for all back ends.

mod ranks;

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::Pod;

use super::arena::Arena;
use super::collective::Communicator;
use super::interface::{Device, DeviceInfo};
use super::ops::{Access, Op};
use super::view::{View, is_contiguous};
use crate::types::{Error, Matrix, Rank, Result, human_bytes};

/// A device with its arena.
pub struct Engine {
    /// Dropped before the device, because its collectives use the arena.
    connection: Option<(Rank, Box<dyn Communicator>)>,
    device: Box<dyn Device>,
    base: u64,
    capacity: u64,
    room: u64,
    /// Whether `--max-memory` sets the room, and not what the device has free.
    is_limited: bool,
    /// The address ranges of another library's matrices, during [`Self::with_borrowed`].
    borrowed: Vec<Range<u64>>,
    /// Identifies the present allocation, so that a recording made for another one is refused.
    arena_number: u64,
    /// The operations so far, during [`Self::record`].
    recorded: RefCell<Option<Vec<Op>>>,
    /// The list of [`Self::fuse`], which is kept so that a step allocates nothing.
    fused: RefCell<Vec<Op>>,
}

/// Operations that were checked once, and can be started together any number of times.
pub struct Recording {
    arena_number: u64,
    ops: Arc<[Op]>,
}

fn new_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Engine {
    /// An engine that has no memory yet.
    pub fn new(device: impl Device + 'static) -> Self {
        Self {
            room: device.info().free_bytes.unwrap_or(u64::MAX),
            is_limited: false,
            device: Box::new(device),
            connection: None,
            base: 0,
            capacity: 0,
            borrowed: Vec::new(),
            arena_number: new_number(),
            recorded: RefCell::default(),
            fused: RefCell::default(),
        }
    }

    /// The device's properties.
    pub fn info(&self) -> &DeviceInfo {
        self.device.info()
    }

    /// Whether the device rounds an operation's operands to int16.
    pub fn uses_int16(&self, op: &Op) -> bool {
        self.device.uses_int16(op)
    }

    /// The most bytes that an arena may take.
    pub fn room(&self) -> u64 {
        self.room
    }

    /// Lowers [`Self::room`] to the user's limit.
    pub fn limit(&mut self, bytes: u64) {
        self.is_limited |= bytes < self.room;
        self.room = self.room.min(bytes);
    }

    /// Takes from [`Self::room`] what another library will allocate on the device.
    #[cfg(feature = "cuda")]
    pub(crate) fn set_aside(&mut self, bytes: u64) {
        self.room = self.room.saturating_sub(bytes);
    }

    /// What the user can do for more room.
    pub(crate) fn remedy_for_room(&self) -> &'static str {
        if self.is_limited { "raise --max-memory" } else { "free some of the device's memory, or try another --device" }
    }

    /// Fails if there is too little room for a layout.
    pub fn check_fits(&self, arena: &Arena) -> Result<()> {
        if arena.peak() <= self.room {
            return Ok(());
        }
        let [needed, room] = [arena.peak(), self.room].map(human_bytes);
        let remedy = format!("lower --samples, --seq-len or --effort, or {}", self.remedy_for_room());
        Err(Error::Device(format!("the job needs {needed} on {}, but may take only {room}; {remedy}", self.info().id)))
    }

    /// Makes room for a layout. What the arena held before is unspecified afterwards.
    pub fn reserve(&mut self, arena: &Arena) -> Result<()> {
        if arena.peak() > self.capacity {
            self.check_fits(arena)?;
            self.finish_exchange()?;
            (self.capacity, self.arena_number) = (0, new_number());
            self.base = self.device.reserve(arena.peak())?;
            self.capacity = arena.peak();
        }
        Ok(())
    }

    /// The device's own address for a matrix, for baselines that share its memory.
    pub fn address_of(&self, matrix: Matrix) -> u64 {
        self.base + matrix.address
    }

    /// Lets `work` use matrices at the device's own addresses. It runs after everything already queued on the CUDA
    /// `stream`, and before everything queued there later.
    ///
    /// # Safety
    ///
    /// The matrices are allocated on this device until the stream has passed this work, and nothing else uses them
    /// meanwhile. The stream is alive, or 0.
    pub unsafe fn with_borrowed<const N: usize, T>(
        &mut self,
        matrices: [Matrix; N],
        stream: u64,
        work: impl FnOnce(&Self, [Matrix; N]) -> Result<T>,
    ) -> Result<T> {
        self.borrowed
            .extend(matrices.iter().map(|own| own.address..own.address.saturating_add(span(own).unwrap_or(0))));
        let offsets = matrices.map(|own| Matrix { address: own.address.wrapping_sub(self.base), ..own });
        // SAFETY: the caller guarantees that the stream is alive.
        let order = |comes_first| unsafe { self.device.order_with(stream, comes_first) };
        let (outcome, handed_back) = (order(false).and_then(|()| work(self, offsets)), order(true));
        self.borrowed.clear();
        handed_back.and(outcome)
    }

    /// Checks an operation and starts it.
    pub fn run(&self, op: impl Into<Op>) -> Result<()> {
        let planned = op.into();
        let mut placed = planned;
        let mut fault = (!planned.is_valid()).then_some("its shapes or types do not fit");
        placed.for_each_matrix(|name, matrix, access| {
            if !self.contains(matrix) {
                fault = Some("a matrix lies outside the arena");
            } else if access == Access::Write {
                { planned }.for_each_matrix(|other_name, other, _| {
                    if other_name != name && self.contains(other) && overlap(matrix, other) {
                        fault = Some("an output overlaps another argument");
                    }
                });
            }
            matrix.address = matrix.address.wrapping_add(self.base);
        });
        match (fault, &mut *self.recorded.borrow_mut()) {
            (Some(fault), _) => return Err(Error::Internal(format!("{fault}: {planned:?}"))),
            (None, Some(ops)) => ops.push(placed),
            // SAFETY: the contract, the bounds and the overlaps were checked just above.
            (None, None) => unsafe { self.device.execute(&placed) }?,
        }
        Ok(())
    }

    /// Keeps the operations that `work` runs, instead of starting them. It must copy nothing.
    pub fn record(&self, work: impl FnOnce() -> Result<()>) -> Result<Recording> {
        self.recorded.replace(Some(Vec::new()));
        let (outcome, ops) = (work(), self.recorded.take().unwrap_or_default());
        outcome.map(|()| Recording { arena_number: self.arena_number, ops: ops.into() })
    }

    /// Starts the operations that `work` runs together, so that a GPU may fuse their kernels. It must copy nothing.
    pub fn fuse(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.recorded.borrow().is_some() {
            return work();
        }
        self.recorded.replace(Some(self.fused.take()));
        let (outcome, mut ops) = (work(), self.recorded.take().unwrap_or_default());
        // SAFETY: each operation was checked against this arena.
        outcome.and_then(|()| unsafe { self.device.execute_all(&ops) })?;
        ops.clear();
        self.fused.replace(ops);
        Ok(())
    }

    /// Starts a recording's operations, on a GPU as one graph.
    pub fn replay(&self, recording: &Recording) -> Result<()> {
        if recording.arena_number != self.arena_number || self.recorded.borrow().is_some() {
            return Err(Error::Internal("a recording is out of place".into()));
        }
        // SAFETY: each operation was checked against this arena.
        unsafe { self.device.repeat(&recording.ops) }
    }

    /// Fills a contiguous matrix with the bytes of `values`.
    pub fn upload<T: Pod>(&self, matrix: Matrix, values: &[T]) -> Result<()> {
        let address = self.locate_copy(&matrix, size_of_val(values))?;
        // SAFETY: `locate_copy` checked that this many bytes lie in the arena.
        unsafe { self.device.upload(address, bytemuck::cast_slice(values)) }
    }

    /// Fills a contiguous matrix while the work since the last [`Self::synchronize`] runs. That work must not use it.
    pub fn upload_early(&self, matrix: Matrix, bytes: &[u8]) -> Result<()> {
        let address = self.locate_copy(&matrix, bytes.len())?;
        // SAFETY: `locate_copy` checked that this many bytes lie in the arena.
        unsafe { self.device.upload_early(address, bytes) }
    }

    /// Fills `values` with the bytes of a contiguous matrix.
    pub fn download<T: Pod>(&self, matrix: Matrix, values: &mut [T]) -> Result<()> {
        let address = self.locate_copy(&matrix, size_of_val(values))?;
        // SAFETY: `locate_copy` checked that this many bytes lie in the arena.
        unsafe { self.device.download(address, bytemuck::cast_slice_mut(values)) }?;
        self.check_connection()
    }

    /// Downloads a matrix while the work since the last [`Self::synchronize`] runs. That work must not change it.
    pub fn download_early(&self, matrix: Matrix, bytes: &mut [u8]) -> Result<()> {
        let address = self.locate_copy(&matrix, bytes.len())?;
        // SAFETY: `locate_copy` checked that this many bytes lie in the arena.
        unsafe { self.device.download_early(address, bytes) }?;
        self.check_connection()
    }

    /// The bytes of a contiguous matrix, as a new vector.
    pub fn fetch<T: Pod>(&self, matrix: Matrix) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); matrix.bytes() / size_of::<T>()];
        self.download(matrix, &mut values)?;
        Ok(values)
    }

    /// Waits until everything started has finished.
    pub fn synchronize(&self) -> Result<()> {
        self.device.synchronize()
    }

    fn locate_copy(&self, matrix: &Matrix, bytes: usize) -> Result<u64> {
        if self.recorded.borrow().is_none()
            && self.contains(matrix)
            && is_contiguous(matrix)
            && span(matrix) == Some(bytes as u64)
        {
            return Ok(matrix.address.wrapping_add(self.base));
        }
        Err(Error::Internal(format!("a copy of {bytes} bytes does not fit {matrix:?}")))
    }

    fn contains(&self, matrix: &Matrix) -> bool {
        let end = span(matrix).and_then(|span| span.checked_add(matrix.address));
        let is_borrowed = |end: u64| {
            let (start, end) = (matrix.address.wrapping_add(self.base), end.wrapping_add(self.base));
            self.borrowed.iter().any(|own| own.start <= start && start <= end && end <= own.end)
        };
        end.is_some_and(|end| end <= self.capacity || is_borrowed(end))
            && matrix.address.is_multiple_of(matrix.dtype.bytes())
            && matrix.stride >= matrix.cols
    }
}

/// Bytes from a matrix's first element to the end of its last.
fn span(matrix: &Matrix) -> Option<u64> {
    if matrix.rows == 0 || matrix.cols == 0 {
        return Some(0);
    }
    (matrix.rows - 1).checked_mul(matrix.stride)?.checked_add(matrix.cols)?.checked_mul(matrix.dtype.bytes())
}

/// Whether two matrices share memory. The answer is exact for equal row strides, and conservative otherwise.
pub fn overlap(a: &Matrix, b: &Matrix) -> bool {
    let (first, second) = if a.address <= b.address { (a, b) } else { (b, a) };
    let gap = second.address - first.address;
    if span(second) == Some(0) || span(first) <= Some(gap) {
        return false;
    }
    let bytes = |matrix: &Matrix| [matrix.cols, matrix.stride].map(|count| count.saturating_mul(matrix.dtype.bytes()));
    let ([first_width, pitch], [second_width, second_pitch]) = (bytes(first), bytes(second));
    pitch != second_pitch || gap % pitch < first_width || gap % pitch + second_width > pitch
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::DType;

    #[test]
    fn windows_of_one_matrix_overlap_exactly_when_they_share_an_element() {
        let whole = Arena::default().matrix(DType::F32, 4, 4);
        let ranges = || (0..4u64).flat_map(|start| (start..=4).map(move |end| (start, end)));
        let windows = || ranges().flat_map(|rows| ranges().map(move |cols| (rows, cols)));
        let view =
            |(rows, cols): ((u64, u64), (u64, u64))| whole.window(rows.0, cols.0, rows.1 - rows.0, cols.1 - cols.0);
        let meet = |a: (u64, u64), b: (u64, u64)| a.0.max(b.0) < a.1.min(b.1);
        for (a, b) in windows().flat_map(|a| windows().map(move |b| (a, b))) {
            assert_eq!(overlap(&view(a), &view(b)), meet(a.0, b.0) && meet(a.1, b.1), "{a:?} {b:?}");
        }
    }
}
