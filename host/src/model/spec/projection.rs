//! A projection: the linear layers that share one input, stacked into one matrix so that they take one GEMM.

use std::ops::Range;

/// What a projection does in its block. A block has at most one of each kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProjectionKind {
    /// Attention's queries, keys and values, or their latents.
    Qkv,
    /// Latent attention's queries, from their latent.
    QueryUp,
    /// Its keys and values, from theirs.
    KvUp,
    /// The queries, keys, values and output gate of a gated DeltaNet.
    DeltaIn,
    /// A mixer's output.
    AttentionOut,
    /// An MLP's gate and up projections, or its up projection alone.
    GateUp,
    /// An MLP's down projection.
    Down,
    /// The gate and up projections of a mixture's shared expert, or of an MLP beside it.
    SharedGateUp,
    /// The down projection of that expert.
    SharedDown,
}

/// The shape of a projection, and the tensors that hold its rows.
#[derive(Clone, Debug)]
pub struct ProjectionSpec {
    /// What it does in its block.
    pub kind: ProjectionKind,
    /// The experts whose rows follow one another, each with inputs of its own. A dense projection has one.
    pub experts: u64,
    /// The output features of one expert.
    pub outputs: u64,
    /// The input features.
    pub inputs: u64,
    pub(in crate::model) has_bias: bool,
    pub(in crate::model) names: LayerNames,
}

/// How a checkpoint splits a projection's rows into tensors.
#[derive(Clone, Debug)]
pub enum LayerNames {
    /// These tensors, each with so many rows.
    Listed(Vec<(String, u64)>),
    /// `{module}.{expert}.{layer}.weight` for each expert and each of some layers of equal size.
    PerExpert {
        /// The name that all experts share.
        module: String,
        /// The layers of one expert.
        layers: &'static [&'static str],
    },
}

/// One tensor of a projection.
#[derive(Clone, Debug)]
pub struct Layer {
    /// Its name in the checkpoint.
    pub name: String,
    /// Its place among the projection's stacked rows.
    pub rows: Range<u64>,
}

/// The name of the bias that goes with a weight or a norm's gain.
pub fn bias_name(weight: &str) -> String {
    format!("{}bias", weight.trim_end_matches("weight"))
}

impl ProjectionSpec {
    /// The rows of the stacked matrix.
    pub fn rows(&self) -> u64 {
        self.experts * self.outputs
    }

    /// Whether a grouped GEMM takes it, which needs rows that start on 16 bytes.
    pub fn is_grouped(&self) -> bool {
        self.inputs.is_multiple_of(8)
    }

    /// One expert's place among the stacked rows.
    pub fn expert_rows(&self, expert: u64) -> Range<u64> {
        expert * self.outputs..(expert + 1) * self.outputs
    }

    /// Its weight tensors, from the top of the stack.
    pub fn layers(&self) -> Vec<Layer> {
        let mut top = 0;
        let stack = |(name, rows): (String, u64)| {
            top += rows;
            Layer { name, rows: top - rows..top }
        };
        match &self.names {
            LayerNames::Listed(layers) => layers.iter().cloned().map(stack).collect(),
            LayerNames::PerExpert { module, layers } => (0..self.experts)
                .flat_map(|expert| layers.iter().map(move |layer| format!("{module}.{expert}.{layer}.weight")))
                .map(|name| (name, self.outputs / layers.len() as u64))
                .map(stack)
                .collect(),
        }
    }

    /// Its bias tensors, if it has any.
    pub fn bias_layers(&self) -> Vec<Layer> {
        let layers = if self.has_bias { self.layers() } else { Vec::new() };
        layers.into_iter().map(|layer| Layer { name: bias_name(&layer.name), ..layer }).collect()
    }
}
