//! Lending another library's matrices to an engine for one call.

use crate::device::{Arena, Engine, Op};
use crate::types::{Error, Matrix, Result};

/// An engine that computes on another library's matrices. Its own arena is only scratch memory.
pub struct Interop(Engine);

/// An engine with `N` borrowed matrices. Each method uses them for one call, and documents their order.
pub struct BorrowedCall<'a, const N: usize> {
    engine: &'a mut Engine,
    matrices: [Matrix; N],
    stream: u64,
}

impl Interop {
    /// Wraps an engine.
    pub fn new(engine: Engine) -> Self {
        Self(engine)
    }

    /// Borrows matrices, given by the device's own addresses, for a call that is ordered on the CUDA `stream`.
    ///
    /// # Safety
    ///
    /// The matrices stay allocated on this device until the stream has passed the call, and nothing else uses them
    /// meanwhile. The stream is alive, or 0.
    pub unsafe fn borrow<const N: usize>(&mut self, matrices: [Matrix; N], stream: u64) -> BorrowedCall<'_, N> {
        BorrowedCall { engine: &mut self.0, matrices, stream }
    }
}

impl<const N: usize> BorrowedCall<'_, N> {
    /// The borrowed matrices, for their shapes and types.
    pub(super) fn matrices(&self) -> [Matrix; N] {
        self.matrices
    }

    /// Reserves the scratch memory that `lay_out` plans, and runs `work` on it and on the borrowed matrices.
    pub(super) fn with_scratch<S, T>(
        self,
        lay_out: impl FnOnce(&mut Arena, &Engine) -> S,
        work: impl FnOnce(&Engine, [Matrix; N], S) -> Result<T>,
    ) -> Result<T> {
        let mut arena = Arena::default();
        let scratch = lay_out(&mut arena, self.engine);
        self.engine.reserve(&arena)?;
        // SAFETY: only `Interop::borrow` makes a `BorrowedCall`, and its caller guarantees the matrices and the stream.
        let outcome = unsafe {
            self.engine.with_borrowed(self.matrices, self.stream, |engine, matrices| work(engine, matrices, scratch))
        };
        outcome.map_err(|error| match error {
            Error::Internal(why) => {
                Error::Usage(format!("these arrays do not suit the kernel; check their shapes and types ({why})"))
            }
            other => other,
        })
    }

    /// Runs one operation that needs no scratch memory.
    pub(super) fn run<O: Into<Op>>(self, op: impl FnOnce([Matrix; N]) -> O) -> Result<()> {
        self.with_scratch(|_, _| (), |engine, matrices, ()| engine.run(op(matrices)))
    }
}
