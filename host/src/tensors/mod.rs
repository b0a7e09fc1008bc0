//! The library for callers who bring their own tensors: typed tensors, EHAP and CORING.

mod accelerator;
mod checks;
mod coring;
mod ehap;
mod mask;
mod tensor;

pub use accelerator::Accelerator;
pub use coring::Coring;
pub use ehap::Ehap;
pub use mask::Mask;
pub use tensor::Tensor;
