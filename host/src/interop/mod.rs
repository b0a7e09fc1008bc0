//! Kernels and solvers on matrices that another library owns, such as PyTorch.

mod borrowed;
mod kernels;
mod quantized;
mod solvers;

pub use borrowed::{BorrowedCall, Interop};
pub use quantized::quantized_layer;
