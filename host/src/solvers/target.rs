//! What one round of pruning aims for.

use crate::types::{CoringSettings, EhapSettings, Sparsity};

/// One round of pruning.
#[derive(Clone, Copy)]
pub struct PruneTarget {
    /// The sparsity after the last round.
    pub sparsity: Sparsity,
    /// The number of this round, from 1.
    pub round: u32,
    /// How to score and prune.
    pub ehap: EhapSettings,
    /// How to make N:M masks.
    pub coring: CoringSettings,
}

impl PruneTarget {
    /// How many of `count` weights this round keeps.
    pub fn kept(&self, count: u64) -> u64 {
        self.sparsity.kept_after(count, self.round, self.ehap.round_count())
    }

    /// The number of weights in a block of BlockOBS, which is whole groups.
    pub fn block_length(&self) -> u32 {
        let group = self.sparsity.pattern().map_or(1, |pattern| pattern.group());
        (self.ehap.block_size / group).max(1) * group
    }
}
