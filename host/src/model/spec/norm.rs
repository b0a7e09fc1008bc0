//! The spec of a norm.

/// A norm over runs of `size` channels.
#[derive(Clone, Debug)]
pub struct NormSpec {
    /// The name of its gain.
    pub name: String,
    pub(in crate::model) kind: NormKind,
    pub(in crate::model) size: u64,
    pub(in crate::model) epsilon: f32,
    /// Multiplies the output of an RMSNorm.
    pub(in crate::model) factor: f32,
}

/// The arithmetic of a norm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// RMSNorm.
    Rms,
    /// RMSNorm whose gain is stored less 1, as in Gemma.
    RmsZeroCentered,
    /// RMSNorm that has no gain.
    RmsWithoutGain,
    /// LayerNorm, which subtracts the mean and has a bias.
    Layer,
}
