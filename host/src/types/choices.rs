//! Settings that are chosen by name, in any letter case.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Error, Result};

macro_rules! choice {
    ($(#[$doc:meta])* $type:ident, $noun:literal { $($(#[$variant_doc:meta])* $variant:ident = $name:literal $(| $alias:literal)*,)* }) => {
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
                $(if [$name $(, $alias)*].iter().any(|name| same_name(text, name)) {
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
        /// Keeps the weights that the loss is most curved in, by the squares of its real gradients.
        Ehap = "ehap",
        /// Keeps the largest weights. Needs no text.
        Magnitude = "magnitude",
        /// Quantizes a column at a time, pushing each one's error onto the later ones (Frantar et al. 2023).
        Gptq = "gptq",
        /// Quantizes each weight to its nearest level. Needs no text.
        Rtn = "rtn",
        /// Prunes and rounds nothing. A model that is pruned or quantized already goes on learning from its teacher.
        Recover = "recover",
    }
}

choice! {
    /// The type of quantized weights.
    WeightType, "type of weights" {
        /// The integers from -8 to 7.
        Int4 = "int4",
        /// The 16 uneven levels of GGUF's IQ4_NL. They lose less than `Int4`, but have no zero.
        Iq4 = "iq4" | "iq4-nl",
        /// The integers from -4 to 3.
        Int3 = "int3",
        /// The integers from -128 to 127.
        Int8 = "int8",
        /// The floats of e4m3, with one scale for each row.
        Fp8 = "fp8",
    }
}

choice! {
    /// What quantization does with the token table and the LM head.
    Embeddings, "choice for the embeddings" {
        /// They become int8, in groups of 32.
        Int8 = "int8",
        /// They stay as they are.
        Keep = "keep",
    }
}

choice! {
    /// How much work goes into repairing the pruned model.
    #[derive(PartialOrd, Ord)]
    Effort, "effort" {
        /// The layer solver alone.
        Fast = "fast",
        /// Then each block is tuned to give what the dense block gives.
        Balanced = "balanced",
        /// Then the whole model is distilled from the dense one.
        Max = "max",
    }
}

choice! {
    /// What tuning and distillation take their steps with.
    Optimizer, "optimizer" {
        /// Adam.
        Adam = "adam",
        /// SGD with momentum, which holds under half the state, moves no mask and repairs less.
        Sgd = "sgd",
    }
}

choice! {
    /// How a model is stored.
    Format, "format" {
        /// A Hugging Face folder, which for a quantized model is in the format of compressed-tensors.
        Hf = "hf",
        /// The same without the zeros and in any type of weights, for this program to run.
        Packed = "packed",
        /// tensorbit's folder: a `.tb` file for each tensor, and all of them in `model.tbm`.
        Tb = "tb" | "tbm",
        /// One GGUF file, for llama.cpp and Ollama.
        Gguf = "gguf",
    }
}

choice! {
    /// The type of stored weights.
    Precision, "precision" {
        /// IEEE binary32.
        F32 = "f32" | "fp32",
        /// IEEE binary16.
        F16 = "f16" | "fp16",
        /// bfloat16.
        Bf16 = "bf16",
        /// IEEE binary64.
        F64 = "f64" | "fp64",
    }
}

choice! {
    /// What EHAP takes a weight `w` to be worth, given its damped Fisher value `d`.
    Score, "score" {
        /// `w² d`: Optimal Brain Damage.
        Obd = "obd",
        /// `w² d / 2`: Optimal Brain Surgeon with a diagonal Hessian, which ranks as `Obd` does.
        Obs = "obs",
        /// `w² d / (1 + w²)`.
        Normalized = "normalized",
    }
}

choice! {
    /// How EHAP reaches its sparsity.
    Strategy, "strategy" {
        /// At once.
        OneShot = "one-shot",
        /// In rounds on a cubic schedule, with fresh gradients where there is a model to give them.
        Iterative = "iterative",
        /// A weight at a time within blocks, adjusting the others by a low-rank Hessian.
        BlockObs = "block-obs",
    }
}

choice! {
    /// Where EHAP puts the signed sum of the weights that it drops.
    Compensation, "compensation" {
        /// Nowhere.
        None = "none",
        /// On the last weight that the tensor keeps.
        Bias = "bias",
        /// On the kept weights of each run of eight, in proportion to their scores.
        Redistribute = "redist" | "redistribute",
    }
}

choice! {
    /// How CORING chooses N of M. Scores add, so the three differ only where a Hessian prices them.
    MaskSearch, "selection" {
        /// The N largest scores.
        TopN = "top-n",
        /// The best of all choices in each group, for M up to 16.
        Optimal = "optimal",
        /// The N largest, then swaps while they help.
        SwapRefine = "swap-refine" | "iterative",
    }
}

choice! {
    /// How CORING grows a group's kept weights by the magnitude of its dropped ones.
    Redistribution, "redistribution" {
        /// Not at all.
        None = "none",
        /// In equal parts.
        Uniform = "uniform",
        /// In proportion to their scores.
        Proportional = "proportional",
    }
}

choice! {
    /// How much a message matters.
    #[derive(PartialOrd, Ord)]
    Level, "log level" {
        /// Each step.
        Trace = "trace",
        /// A figure for each layer or block.
        Debug = "debug",
        /// What a user would like to know.
        Info = "info",
        /// The job goes on, but not as asked.
        Warn = "warn" | "warning",
        /// The job goes on, but its result is probably useless.
        Error = "error",
        /// The job ends.
        Fatal = "fatal",
    }
}

choice! {
    /// The instructions of the CPU's products, from the fastest down.
    CpuTier, "CPU tier" {
        /// Intel's tiles. They are used only if named, because some virtual machines corrupt their state.
        Amx = "amx",
        /// AVX-512's dot products of bf16 pairs.
        Avx512Bf16 = "avx512-bf16",
        /// AVX-512's f32 arithmetic.
        Avx512 = "avx512",
        /// AVX2 with FMA.
        Avx2 = "avx2",
        /// Arm's vectors.
        Neon = "neon",
        /// Plain code, for any CPU.
        Scalar = "scalar",
    }
}

/// Where the arithmetic runs: `auto`, `cpu`, `cpu:TIER`, `cuda` or `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first GPU if it is usable, else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The CPU, with these instructions.
    CpuWith(CpuTier),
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
            other if other.starts_with("cpu:") => Some(Self::CpuWith(other["cpu:".len()..].parse()?)),
            other => other.strip_prefix("cuda:").and_then(|number| number.parse().ok()).map(Self::Cuda),
        }
        .ok_or_else(|| Error::Usage(format!("{text:?} is no device: choose from auto, cpu, cpu:TIER, cuda, cuda:N")))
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
