//! From a request to its result. This is the only place that picks a back end.

mod bench;
mod convert;
mod devices;
mod doctor;
mod drafts;
mod examine;
mod generate;
mod job;
mod mock;
mod output;
mod prune;
mod recipe;
mod stages;
mod text;

pub use bench::{BenchJob, Benchmark, bench};
pub use convert::{Conversion, convert};
pub use devices::open as open_device;
pub use doctor::{DeviceCheck, Diagnosis, diagnose};
pub use examine::{evaluate, inspect, verify};
pub use generate::{GenerateJob, Generation, generate};
pub use job::{ConvertJob, EvalJob, Job};
pub use prune::{plan, prune};

/// Runs a whole job on a thread of the pool, where handing work to the others needs no allocation and no wake-up.
fn in_pool<T: Send>(job: impl FnOnce() -> T + Send) -> T {
    rayon::scope(|_| job())
}
