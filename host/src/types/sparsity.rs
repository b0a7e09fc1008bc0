use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Error, Pattern, Result};

/// What to remove: `2:4`, a share such as `0.5`, or `none`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
#[non_exhaustive]
pub enum Sparsity {
    /// All but N of every M.
    Structured(Pattern),
    /// This share of each tensor, wherever it is worth least; above 0 and below 1.
    Unstructured(f64),
    /// Nothing, in a job that only quantizes.
    Dense,
}

impl Sparsity {
    /// Its pattern, if it has one.
    pub fn pattern(self) -> Option<Pattern> {
        match self {
            Self::Structured(pattern) => Some(pattern),
            Self::Unstructured(_) | Self::Dense => None,
        }
    }

    /// Refuses one that cannot be pruned to.
    pub(crate) fn checked(self) -> Result<Self> {
        match self {
            Self::Unstructured(share) if !(share > 0.0 && share < 1.0) => {
                Err(Error::Usage(format!("{share} is no sparsity: write N:M, or the share to remove, between 0 and 1")))
            }
            Self::Dense => Err(Error::Usage("none is no sparsity to prune to: write N:M, or a share".into())),
            _ => Ok(self),
        }
    }

    pub(crate) fn fits(self, width: u64) -> bool {
        self.pattern().is_none_or(|pattern| pattern.divides(width))
    }

    /// How many of `count` weights stay in the end.
    pub(crate) fn kept(self, count: u64) -> u64 {
        match self {
            Self::Structured(pattern) => count / u64::from(pattern.group()) * u64::from(pattern.kept()),
            Self::Dense => count,
            // The margin keeps 0.3 of 10 at 3, which binary fractions would miss.
            Self::Unstructured(share) => {
                count - ((share * count as f64 - 1e-6).ceil() as u64).min(count.saturating_sub(1))
            }
        }
    }

    /// How many stay after one of `rounds` on the cubic schedule.
    pub(crate) fn kept_after(self, count: u64, round: u32, rounds: u32) -> u64 {
        let still_to_go = (1.0 - f64::from(round) / f64::from(rounds)).powi(3);
        self.kept(count) + ((count - self.kept(count)) as f64 * still_to_go).round() as u64
    }
}

impl Default for Sparsity {
    fn default() -> Self {
        Pattern::default().into()
    }
}

impl From<Pattern> for Sparsity {
    fn from(pattern: Pattern) -> Self {
        Self::Structured(pattern)
    }
}

impl FromStr for Sparsity {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.eq_ignore_ascii_case("none") {
            return Ok(Self::Dense);
        }
        text.parse().map_or_else(|_| text.parse().map(Self::Structured), |share| Self::Unstructured(share).checked())
    }
}

impl fmt::Display for Sparsity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Structured(pattern) => pattern.fmt(formatter),
            Self::Unstructured(share) => share.fmt(formatter),
            Self::Dense => "none".fmt(formatter),
        }
    }
}

impl From<Sparsity> for String {
    fn from(sparsity: Sparsity) -> Self {
        sparsity.to_string()
    }
}

impl TryFrom<String> for Sparsity {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::Sparsity;

    #[test]
    fn the_schedule_hits_its_targets() {
        for sparsity in ["0.5", "2:4"].map(|text| text.parse::<Sparsity>().unwrap()) {
            assert_eq!([1, 2, 3, 4, 5].map(|round| sparsity.kept_after(1000, round, 5)), [756, 608, 532, 504, 500]);
        }
        assert_eq!([0.3, 0.7, 0.99].map(|share| Sparsity::Unstructured(share).kept(10)), [7, 3, 1]);
        assert!(["0", "1", "50", "NaN", "-0.5"].iter().all(|text| text.parse::<Sparsity>().is_err()));
    }
}
