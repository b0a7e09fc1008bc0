//! Settings that are chosen by name, in any letter case.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Error, Result};

macro_rules! choice {
    ($(#[$doc:meta])* $type:ident, $noun:literal { $($(#[$variant_doc:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum $type {
            $($(#[$variant_doc])* #[serde(rename = $name)] $variant,)*
        }

        impl $type {
            /// The name of every choice.
            pub const NAMES: &[&str] = &[$($name),*];
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                $(if same_name(text, $name) {
                    return Ok(Self::$variant);
                })*
                Err(Error::Usage(format!("{text:?} is no {}: choose from {}", $noun, Self::NAMES.join(", "))))
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(match self {
                    $(Self::$variant => $name,)*
                })
            }
        }
    };
}

fn same_name(text: &str, name: &str) -> bool {
    let letters = |text: &str| text.replace(['-', '_'], "").to_ascii_lowercase();
    letters(text) == letters(name)
}

choice! {
    /// How a layer's weights are chosen and adjusted.
    Method, "method" {
        /// Alternates a least-squares fit with a tightening mask (Boža 2024).
        Admm = "admm",
        /// Sweeps the columns, pushing each one's error onto the later ones (Frantar and Alistarh 2023).
        SparseGpt = "sparsegpt",
        /// Keeps the largest products of weight and input norm (Sun et al. 2023).
        Wanda = "wanda",
        /// Keeps the largest weights. Needs no text.
        Magnitude = "magnitude",
    }
}

choice! {
    /// How much work goes into repairing the pruned model.
    Effort, "effort" {
        /// The layer solver alone.
        Fast = "fast",
    }
}

/// Where the arithmetic runs: `auto`, `cpu`, `cuda` or `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first GPU if it is usable, else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The GPU with this number.
    Cuda(u32),
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Some(Self::Auto),
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            other => other.strip_prefix("cuda:").and_then(|number| number.parse().ok()).map(Self::Cuda),
        }
        .ok_or_else(|| Error::Usage(format!("{text:?} is no device: choose from auto, cpu, cuda, cuda:N")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_match_in_any_case() {
        assert_eq!("SparseGPT".parse::<Method>().unwrap(), Method::SparseGpt);
        assert_eq!("CUDA:3".parse::<DeviceChoice>().unwrap(), DeviceChoice::Cuda(3));
        assert!("cuda:".parse::<DeviceChoice>().is_err());
        assert!("admn".parse::<Method>().unwrap_err().to_string().contains("admm, sparsegpt"));
    }
}
