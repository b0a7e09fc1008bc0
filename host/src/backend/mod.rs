//! The devices: the reference that defines the arithmetic, the CPU, CUDA, and a simulated GPU for tests.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod gpu;
mod host;
mod host_memory;
pub mod reference;
mod simulated;

pub use host::{Host, Processor};
pub use host_memory::free_host_bytes;
pub use simulated::SimulatedGpu;
