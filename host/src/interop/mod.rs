//! Kernels and solvers on matrices that another library owns, such as PyTorch.

mod borrowed;
mod kernels;
mod solvers;

pub use borrowed::{BorrowedCall, Interop};
