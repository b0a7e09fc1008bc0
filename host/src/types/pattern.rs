use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tb_kernels::{MAX_GROUP, Nm};

use super::{Error, Result};

/// Keep N of every M neighbouring weights of a row.
///
/// ```
/// let pattern: tb_prune_host::Pattern = "4:8".parse()?;
/// assert_eq!((pattern.kept(), pattern.group()), (4, 8));
/// # Ok::<(), tb_prune_host::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Pattern(Nm);

impl Pattern {
    /// The pattern of sparse tensor cores.
    pub const TWO_OF_FOUR: Self = Self(Nm::TWO_OF_FOUR);

    /// Needs 0 < `kept` < `group` ≤ 32.
    pub fn new(kept: u32, group: u32) -> Result<Self> {
        if 0 < kept && kept < group && group <= MAX_GROUP {
            return Ok(Self(Nm { n: kept, m: group }));
        }
        Err(Error::Usage(format!("{kept}:{group} is no pattern: N:M keeps N of every M, with 0 < N < M ≤ {MAX_GROUP}")))
    }

    /// N.
    pub fn kept(self) -> u32 {
        self.0.n
    }

    /// M.
    pub fn group(self) -> u32 {
        self.0.m
    }

    pub(crate) fn nm(self) -> Nm {
        self.0
    }

    /// Whether a row of this width is made of whole groups.
    /// How many of a row's weights are kept.
    pub(crate) fn kept_of(self, width: u64) -> u64 {
        width / u64::from(self.group()) * u64::from(self.kept())
    }

    pub(crate) fn divides(self, width: u64) -> bool {
        width.is_multiple_of(self.group().into())
    }
}

impl Default for Pattern {
    fn default() -> Self {
        Self::TWO_OF_FOUR
    }
}

impl FromStr for Pattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers = text.split_once(':').and_then(|(kept, group)| Some((kept.parse().ok()?, group.parse().ok()?)));
        let (kept, group) =
            numbers.ok_or_else(|| Error::Usage(format!("{text:?} is no pattern: write N:M, as in 2:4")))?;
        Self::new(kept, group)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.kept(), self.group())
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.to_string()
    }
}

impl TryFrom<String> for Pattern {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::Pattern;

    #[test]
    fn only_whole_valid_patterns_parse() {
        for text in ["2:4", "1:2", "31:32"] {
            assert_eq!(text.parse::<Pattern>().unwrap().to_string(), text);
        }
        for text in ["", "2", "2:4x", "4:4", "5:4", "0:4", "-1:4", "2:33", "2:4:8", "2.0:4"] {
            assert!(text.parse::<Pattern>().is_err(), "{text}");
        }
    }
}
