//! One entry point for each subcommand. This is the only place that picks a back end.

mod devices;
mod pool;

mod examiner;
mod loading;

mod bench;
mod compare;
mod convert;
mod doctor;
mod evaluate;
mod examine;
mod generate;
mod prune;
#[cfg(feature = "serve")]
mod serve;

pub use bench::{BatchSpeed, BenchJob, Benchmark, DecodingSpeed, FormatSpeed, Rates, bench};
pub use compare::{CompareJob, compare};
pub use convert::{Conversion, ConvertJob, convert};
pub use devices::open as open_device;
pub use doctor::{DeviceCheck, Diagnosis, diagnose};
pub use evaluate::{EvalJob, evaluate};
pub use examine::{inspect, verify};
pub use generate::{GenerateJob, Generation, chat, generate};
pub use prune::{plan, prune, quantize, recover};
#[cfg(feature = "serve")]
pub use serve::{ServeJob, serve};
