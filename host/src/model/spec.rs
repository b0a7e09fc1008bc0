//! An architecture, as data.

use std::ops::Range;

use tb_kernels::Activation;

use super::family::Family;
use super::rope::Rotary;

/// A place in a block where linear layers share one input. Their weights are stacked into one matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    /// Queries, keys and values.
    AttentionIn,
    /// The attention's output.
    AttentionOut,
    /// The gate and up projections, of one expert after another.
    MlpIn,
    /// The down projection.
    MlpOut,
}

impl Site {
    /// In the order that data reaches them.
    pub const ALL: [Self; 4] = [Self::AttentionIn, Self::AttentionOut, Self::MlpIn, Self::MlpOut];

    /// 0 for attention and 1 for the MLP: each half of a block is a norm, a site, a mixing step and another site.
    pub fn half(self) -> usize {
        self as usize / 2
    }

    /// Whether its output is added to the residual stream.
    pub fn closes_half(self) -> bool {
        self as usize % 2 == 1
    }
}

/// One linear layer of a site.
#[derive(Clone, Debug)]
pub struct Layer {
    /// The name of its weight.
    pub name: String,
    /// Its place among the site's stacked weights.
    pub rows: Range<u64>,
}

/// An MLP for each expert, of which a router chooses some for each token.
#[derive(Clone, Copy, Debug)]
pub(super) struct Experts {
    pub count: u64,
    pub chosen: u64,
    pub normalizes: bool,
    pub module: &'static str,
    /// Of one expert, unless each site's are stacked in one tensor.
    pub layers: Option<[&'static str; 3]>,
}

/// The sizes and choices that make a model.
#[derive(Clone, Debug)]
pub struct Spec {
    /// Blocks.
    pub blocks: u64,
    /// The width of the residual stream.
    pub width: u64,
    /// The inner width of an MLP.
    pub mlp_width: u64,
    /// Query heads.
    pub heads: u64,
    /// Key and value heads.
    pub key_heads: u64,
    /// The width of one head.
    pub head_dim: u64,
    /// Token ids.
    pub vocabulary: u64,
    /// The longest window that the model was made for.
    pub context: u64,
    /// The token that opens a document.
    pub start_token: Option<u32>,
    /// The token that ends a document.
    pub end_token: Option<u32>,
    /// All that end an answer.
    pub stop_tokens: Vec<u32>,
    /// The name of the embedding table.
    pub embedding: String,
    /// The name of the output matrix.
    pub head: String,
    /// Whether both halves of a block read the block's input.
    pub is_parallel: bool,
    pub(super) family: &'static Family,
    pub(super) prefix: &'static str,
    pub(super) norm_epsilon: f32,
    pub(super) activation: Activation,
    /// For each site.
    pub(super) biases: [bool; 4],
    pub(super) experts: Option<Experts>,
    pub(super) score_scale: f32,
    /// Whether that is divided by a block's number, from 1.
    pub(super) scales_by_depth: bool,
    /// These two are 0 for none.
    pub(super) score_cap: f32,
    pub(super) logit_cap: f32,
    /// The sliding window, and for each block whether it has it.
    pub(super) sliding_window: u32,
    pub(super) is_local: Vec<bool>,
    pub(super) rotaries: Vec<Rotary>,
}

impl Spec {
    /// Whether another model's tensors have the shapes of this one's, and its blocks the same parts.
    pub fn has_shape_of(&self, other: &Self) -> bool {
        let sizes = |spec: &Self| {
            let turning: Vec<_> = spec.rotaries.iter().map(Rotary::pairs).collect();
            let (routed, places) = (spec.slots(1), spec.places().map(|(_, rows)| rows));
            (
                spec.family.model_type,
                Site::ALL.map(|site| spec.shape(site)),
                [spec.blocks, spec.heads, spec.vocabulary, routed],
                spec.biases,
                places,
                turning,
            )
        };
        sizes(self) == sizes(other)
    }

    /// Whether the output matrix is the embedding table.
    pub fn is_tied(&self) -> bool {
        self.embedding == self.head
    }

    /// The widths of all queries, and of all keys.
    pub fn attention_widths(&self) -> (u64, u64) {
        (self.heads * self.head_dim, self.key_heads * self.head_dim)
    }

    /// The experts of a site, each of which has inputs of its own. Most sites are one.
    pub fn experts_in(&self, site: Site) -> u64 {
        self.experts.filter(|_| site.half() == 1).map_or(1, |experts| experts.count)
    }

    /// Whether a router shares out the tokens.
    pub fn is_mixture(&self) -> bool {
        self.experts.is_some()
    }

    /// The rows that so many tokens are in the MLP: one for each expert that each goes to.
    pub(super) fn slots(&self, tokens: u64) -> u64 {
        tokens * self.experts.map_or(1, |experts| experts.chosen)
    }

    /// The rows and columns of one expert of a site.
    pub fn expert_shape(&self, site: Site) -> (u64, u64) {
        let (queries, keys) = self.attention_widths();
        match site {
            Site::AttentionIn => (queries + 2 * keys, self.width),
            Site::AttentionOut => (self.width, queries),
            Site::MlpIn => ((1 + u64::from(self.family.is_gated)) * self.mlp_width, self.width),
            Site::MlpOut => (self.width, self.mlp_width),
        }
    }

    /// That expert's place among the site's stacked weights.
    pub fn expert_rows(&self, site: Site, expert: u64) -> Range<u64> {
        expert * self.expert_shape(site).0..(expert + 1) * self.expert_shape(site).0
    }

    /// The rows and columns of a site's stacked weights.
    pub fn shape(&self, site: Site) -> (u64, u64) {
        let (rows, cols) = self.expert_shape(site);
        (rows * self.experts_in(site), cols)
    }

    /// The layers of a site, from the top of its stack.
    pub fn layers(&self, block: u64, site: Site) -> Vec<Layer> {
        let ((queries, keys), rows) = (self.attention_widths(), self.shape(site).0);
        let names: Vec<String> = match self.experts.filter(|_| site.half() == 1) {
            None => self.family.sites[site as usize].iter().map(|part| format!("{part}.weight")).collect(),
            Some(Experts { module, layers: None, .. }) => {
                vec![format!("{module}.experts.{}", if site == Site::MlpIn { "gate_up_proj" } else { "down_proj" })]
            }
            Some(Experts { module, layers: Some(layers), count, .. }) => {
                let parts = if site == Site::MlpIn { &layers[..2] } else { &layers[2..] };
                (0..count)
                    .flat_map(|expert| parts.iter().map(move |part| format!("{module}.experts.{expert}.{part}.weight")))
                    .collect()
            }
        };
        let (count, mut top) = (names.len() as u64, 0);
        let layer = |(number, name): (usize, String)| {
            let own =
                if site == Site::AttentionIn && count == 3 { [queries, keys, keys][number] } else { rows / count };
            top += own;
            Layer { name: self.name_in(block, &name), rows: top - own..top }
        };
        names.into_iter().enumerate().map(layer).collect()
    }

    /// The biases of a site's layers, if they have any.
    pub fn bias_layers(&self, block: u64, site: Site) -> Vec<Layer> {
        let layers = if self.biases[site as usize] { self.layers(block, site) } else { Vec::new() };
        layers
            .into_iter()
            .map(|layer| Layer { name: format!("{}bias", layer.name.trim_end_matches("weight")), ..layer })
            .collect()
    }

    /// The names of all sites' layers.
    pub fn layer_names(&self) -> impl Iterator<Item = String> {
        (0..self.blocks)
            .flat_map(move |block| Site::ALL.into_iter().flat_map(move |site| self.layers(block, site)))
            .map(|layer| layer.name)
    }

    pub(super) fn name_in(&self, block: u64, part: &str) -> String {
        format!("{}{}.{block}.{part}", self.prefix, self.family.blocks)
    }

    /// The name of the last norm's gain.
    pub fn final_gain(&self) -> String {
        format!("{}{}.weight", self.prefix, self.family.final_norm)
    }

    /// The name and the rows of the table of learned positions.
    pub(super) fn places(&self) -> Option<(String, u64)> {
        self.family.places.map(|(name, skipped)| (format!("{}{name}.weight", self.prefix), skipped + self.context))
    }
}
