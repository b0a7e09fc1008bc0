//! The library for callers who bring their own tensors: typed tensors, EHAP and CORING.

mod accelerator;
mod coring;
mod ehap;
mod mask;
mod tensor;

pub use accelerator::Accelerator;
pub use coring::Coring;
pub use ehap::Ehap;
pub use mask::Mask;
pub use tensor::Tensor;

use crate::types::{Error, Result};

fn require_same_length(what: &str, found: usize, wanted: usize) -> Result<()> {
    match found == wanted {
        true => Ok(()),
        false => Err(Error::Usage(format!("{what} has {found} values, but {wanted} are needed"))),
    }
}
