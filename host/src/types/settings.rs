//! Groups of settings. Start from the default of each, and set fields.

use serde::{Deserialize, Serialize};

use super::{Compensation, Error, MaskSearch, Optimizer, Redistribution, Result, Score, Strategy};

/// How EHAP scores and prunes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct EhapSettings {
    /// Added to each Fisher value, as a share of the tensor's mean.
    pub damping: f64,
    /// Takes `damping` as it stands instead, as tensorbit-core did.
    pub absolute_damping: bool,
    /// The weight of the Fisher average so far against each new gradient. With 1, all gradients count alike.
    pub ema_decay: f64,
    /// Scales the Fisher values to a norm of 1 before each scoring.
    pub normalize_fisher: bool,
    /// What a weight is worth.
    pub score: Score,
    /// How the sparsity is reached.
    pub strategy: Strategy,
    /// Rounds of [`Strategy::Iterative`].
    pub rounds: u32,
    /// Where dropped weights go. [`Strategy::BlockObs`] has its own way.
    pub compensation: Compensation,
    /// Weights in a block of [`Strategy::BlockObs`], rounded down to whole groups.
    pub block_size: u32,
    /// Gradients that it keeps for its Hessian.
    pub history: u32,
    /// Without any, its Hessian gets this times `w wᵀ`.
    pub off_diagonal: f64,
}

impl Default for EhapSettings {
    fn default() -> Self {
        Self {
            damping: 0.01,
            absolute_damping: false,
            ema_decay: 1.0,
            normalize_fisher: false,
            score: Score::Normalized,
            strategy: Strategy::OneShot,
            rounds: 5,
            compensation: Compensation::None,
            block_size: 128,
            history: 4,
            off_diagonal: 0.01,
        }
    }
}

impl EhapSettings {
    pub(crate) fn check(&self) -> Result<()> {
        require(&[
            ((0.0..1e30).contains(&self.damping), "--damping must be a number from 0 up"),
            ((0.0..1e30).contains(&self.off_diagonal), "--obs-off-diagonal must be a number from 0 up"),
            ((0.0..=1.0).contains(&self.ema_decay), "--ema-decay must be from 0 to 1"),
            ((1..=100).contains(&self.rounds), "--rounds must be from 1 to 100"),
            ((2..=1 << 16).contains(&self.block_size), "--obs-block-size must be from 2 to 65536"),
            (self.history <= 64, "--gradient-history must be at most 64"),
        ])
    }

    /// The rounds that its strategy takes.
    pub(crate) fn round_count(&self) -> u32 {
        if self.strategy == Strategy::Iterative { self.rounds } else { 1 }
    }

    /// The weights of the new square and of the old average, when `earlier` gradients are in it.
    pub(crate) fn average_weights(&self, earlier: u64) -> [f64; 2] {
        let decay =
            if earlier == 0 || self.ema_decay == 1.0 { earlier as f64 / (earlier + 1) as f64 } else { self.ema_decay };
        [1.0 - decay, decay]
    }
}

/// How CORING makes N:M masks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct CoringSettings {
    /// How N of M are chosen.
    pub selection: MaskSearch,
    /// The most sweeps of [`MaskSearch::SwapRefine`].
    pub rounds: u32,
    /// Where dropped weights go.
    pub redistribution: Redistribution,
}

impl Default for CoringSettings {
    fn default() -> Self {
        Self { selection: MaskSearch::TopN, rounds: 3, redistribution: Redistribution::None }
    }
}

/// How block tuning and distillation go.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TuningSettings {
    /// What takes the steps.
    pub optimizer: Optimizer,
    /// Passes over the calibration text for each block; by default 4, or 6 for a model that is narrower than 2048.
    pub epochs: Option<u32>,
    /// How long distillation goes on, the writing of its text included.
    pub minutes: f64,
    /// Tokens to distil on instead, which gives the same bytes each time.
    pub distill_tokens: Option<u64>,
}

impl Default for TuningSettings {
    fn default() -> Self {
        Self { optimizer: Optimizer::Adam, epochs: None, minutes: 5.0, distill_tokens: None }
    }
}

impl TuningSettings {
    pub(crate) fn check(&self) -> Result<()> {
        require(&[
            (self.epochs.is_none_or(|epochs| (1..=1000).contains(&epochs)), "--epochs must be from 1 to 1000"),
            (self.minutes > 0.0 && self.minutes < 1e6, "--minutes must be a positive number"),
            (self.distill_tokens != Some(0), "--distill-tokens must be at least 1"),
        ])
    }
}

/// Fails with the first rule that does not hold.
pub(crate) fn require(rules: &[(bool, &str)]) -> Result<()> {
    rules.iter().find(|(holds, _)| !holds).map_or(Ok(()), |&(_, rule)| Err(Error::Usage(rule.into())))
}

/// Values for the index of a `.tbm`, in place of those from config.json and the tensors' shapes.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each is the index's key of that name")]
pub struct IndexOverrides {
    pub architecture: Option<String>,
    pub num_layers: Option<u64>,
    pub hidden_size: Option<u64>,
    pub num_heads: Option<u64>,
    pub num_kv_heads: Option<u64>,
    pub intermediate_size: Option<u64>,
    pub vocab_size: Option<u64>,
    pub max_seq_len: Option<u64>,
    pub norm_eps: Option<f64>,
    pub rope_theta: Option<f64>,
}
