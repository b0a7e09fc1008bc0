//! `serve`, over HTTP.

mod answers;
mod client;
mod guards;
#[cfg(target_os = "linux")]
mod load;
