//! The words that every layer shares.

mod choices;
mod error;
mod observer;
mod pattern;
mod plan;
mod quantization;
mod rank;
mod real;
mod settings;
mod shell;
mod sparsity;

pub use choices::*;
pub use error::{Error, Result};
pub use observer::{Event, Observer, Progress, Silent};
pub use pattern::Pattern;
pub use plan::{Estimate, Plan};
pub use quantization::{Grid, Quantization};
pub use rank::Rank;
pub use real::Real;
pub(crate) use settings::require;
pub use settings::{CoringSettings, EhapSettings, IndexOverrides, TuningSettings};
pub(crate) use shell::quoted;
pub use sparsity::Sparsity;
pub use tb_kernels::{DType, Matrix};

/// A size for people to read, such as `1.5 GiB`.
pub fn human_bytes(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    match ["B", "KiB", "MiB", "GiB", "TiB"][power as usize] {
        "B" => format!("{bytes} B"),
        unit => format!("{:.1} {unit}", bytes as f64 / (1u64 << (10 * power)) as f64),
    }
}
