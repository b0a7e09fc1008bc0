//! The program as users run it, on the built-in model's files.

mod bad_input;
#[cfg(all(target_os = "linux", feature = "cuda"))]
mod driver;
mod efforts;
mod ehap;
mod examine;
mod generate;
mod golden;
mod hub;
mod judging;
mod limits;
mod models;
mod numbers;
mod output;
mod packed;
mod prune;
mod quantize;
mod quantized_files;
mod recover;
mod report;
#[cfg(unix)]
mod resume;
#[cfg(all(unix, feature = "serve"))]
mod serve;
mod size;
mod support;
mod tensorbit;
mod text;
