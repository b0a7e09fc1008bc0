//! What blocks hand on beside the hidden state, as in Gemma 4.
//!
//! It lies in further columns of the residual stream. So whatever keeps, offloads or differentiates that stream a block at a
//! time does the same for these values, and need not know of them. Columns count from the first one after the hidden state.

use std::ops::Range;

use tb_kernels::Activation;

use super::norm::NormSpec;

/// Where attention gets its keys and values.
#[derive(Clone, Debug, PartialEq)]
pub enum KvSource {
    /// From layers of their own.
    Layers,
    /// From one layer, whose output is both until its norms.
    KeyLayer,
    /// From an earlier block, which has left them in these columns and in its KV cache.
    Block {
        /// That block's index.
        index: usize,
        /// The keys, and then the values.
        cols: Range<u64>,
    },
}

/// A second embedding of each token, with a part for each block. It fills the first columns.
#[derive(Clone, Debug)]
pub struct PerLayerEmbedding {
    /// The name of a table, and its rows.
    pub table: (String, u64),
    /// The name of a layer from the token's first embedding, whose normed output is added.
    pub projection: String,
    /// It is as wide as a block's part.
    pub norm: NormSpec,
}

/// How a block takes in its part of that: `hidden += norm(down(activation(gate(hidden)) * part))`.
#[derive(Clone, Debug)]
pub struct PerLayerInput {
    pub cols: Range<u64>,
    /// The names of both layers.
    pub gate: String,
    pub down: String,
    pub activation: Activation,
    pub norm: NormSpec,
}

/// What ends a block.
#[derive(Clone, Debug)]
pub struct TailSpec {
    pub input: Option<PerLayerInput>,
    /// The name of a number that then multiplies the hidden state.
    pub scalar: String,
}
