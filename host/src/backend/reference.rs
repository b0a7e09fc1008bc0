//! The back end that runs each operation's scalar reference from `device::ops`.

use super::host::Processor;
use crate::device::Op;
use crate::types::Result;

/// The device that every other is compared with.
pub struct Reference;

impl Processor for Reference {
    fn name(&self) -> String {
        "reference".into()
    }

    unsafe fn execute(&self, op: &Op) -> Result<()> {
        // SAFETY: the caller guarantees a valid operation on host memory, and this thread alone computes it.
        unsafe { op.run_reference() };
        Ok(())
    }
}
