//! What the host must know of an operation, whichever device runs it.

/// An operation's contract and its scalar reference. It is implemented on the kernel's own argument struct.
#[diagnostic::on_unimplemented(note = "give the operation its contract and its reference in host/src/device/ops")]
pub trait Operation {
    /// Whether the arguments have the shapes and types that the kernel documents. Kernels rely on this for memory
    /// safety, so the engine asks before every call.
    fn is_valid(&self) -> bool;

    /// Computes the operation in plain scalar code, which defines its arithmetic for every device.
    ///
    /// # Safety
    ///
    /// [`Self::is_valid`] holds, every matrix is allocated in host memory, no output overlaps another argument, and
    /// no other thread uses the matrices during the call.
    unsafe fn reference(self);
}
