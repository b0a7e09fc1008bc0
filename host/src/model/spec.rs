//! An architecture, as data.

use std::ops::Range;

use super::rope::Rotary;

/// A place in a block where linear layers share one input. Their weights are stacked into one matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    /// Queries, keys and values.
    AttentionIn,
    /// The attention's output.
    AttentionOut,
    /// The gate and up projections.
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

/// The sizes and choices that make a model.
#[derive(Clone, Debug)]
pub struct Spec {
    /// Blocks.
    pub blocks: u64,
    /// The width of the residual stream.
    pub width: u64,
    /// The inner width of the MLP.
    pub mlp_width: u64,
    /// Query heads.
    pub heads: u64,
    /// Key and value heads.
    pub key_heads: u64,
    /// The width of one head.
    pub head_width: u64,
    /// Token ids.
    pub vocabulary: u64,
    /// The longest window that the model was made for.
    pub context: u64,
    /// Added to the mean square in each norm.
    pub norm_epsilon: f32,
    /// The token that opens a document.
    pub start_token: Option<u32>,
    /// The token that ends a document.
    pub end_token: Option<u32>,
    pub(super) rotary: Rotary,
    /// The name of the embedding table.
    pub embedding: &'static str,
    /// The name of the output matrix.
    pub head: &'static str,
}

impl Spec {
    /// The name of the last norm's gain.
    pub const FINAL_GAIN: &str = "model.norm.weight";

    /// Whether another model's tensors have the shapes of this one's.
    pub fn has_shape_of(&self, other: &Self) -> bool {
        let sizes = |spec: &Self| {
            [spec.blocks, spec.width, spec.mlp_width, spec.heads, spec.key_heads, spec.head_width, spec.vocabulary]
        };
        sizes(self) == sizes(other)
    }

    /// Whether the output matrix is the embedding table.
    pub fn is_tied(&self) -> bool {
        self.embedding == self.head
    }

    /// Whether a tensor is one of the sites' layers.
    pub fn has_layer(&self, name: &str) -> bool {
        let block = name.split('.').find_map(|word| word.parse().ok()).filter(|&block| block < self.blocks);
        block.is_some_and(|block| {
            Site::ALL.iter().flat_map(|&site| self.layers(block, site)).any(|layer| layer.name == name)
        })
    }

    /// The widths of all queries, and of all keys.
    pub fn attention_widths(&self) -> (u64, u64) {
        (self.heads * self.head_width, self.key_heads * self.head_width)
    }

    /// The rows and columns of a site's stacked weights.
    pub fn shape(&self, site: Site) -> (u64, u64) {
        let (queries, keys) = self.attention_widths();
        match site {
            Site::AttentionIn => (queries + 2 * keys, self.width),
            Site::AttentionOut => (self.width, queries),
            Site::MlpIn => (2 * self.mlp_width, self.width),
            Site::MlpOut => (self.width, self.mlp_width),
        }
    }

    /// The layers of a site, from the top of its stack.
    pub fn layers(&self, block: u64, site: Site) -> Vec<Layer> {
        let (queries, keys) = self.attention_widths();
        let parts: &[_] = match site {
            Site::AttentionIn => {
                &[("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)]
            }
            Site::AttentionOut => &[("self_attn.o_proj", self.width)],
            Site::MlpIn => &[("mlp.gate_proj", self.mlp_width), ("mlp.up_proj", self.mlp_width)],
            Site::MlpOut => &[("mlp.down_proj", self.width)],
        };
        let mut top = 0;
        let layer = |&(part, rows): &(&str, u64)| {
            top += rows;
            Layer { name: weight_name(block, part), rows: top - rows..top }
        };
        parts.iter().map(layer).collect()
    }

    /// The name of the norm gain that opens one half of a block.
    pub fn gain_name(&self, block: u64, half: usize) -> String {
        weight_name(block, ["input_layernorm", "post_attention_layernorm"][half])
    }

    /// The name and shape of each tensor that a forward pass reads.
    pub(super) fn tensors(&self) -> impl Iterator<Item = (String, Vec<u64>)> {
        let tables = [self.embedding, self.head].map(|name| (name.into(), vec![self.vocabulary, self.width]));
        let of_block = move |block| {
            let of_site = move |site| {
                let shape =
                    move |layer: Layer| (layer.name, vec![layer.rows.end - layer.rows.start, self.shape(site).1]);
                self.layers(block, site).into_iter().map(shape)
            };
            Site::ALL
                .into_iter()
                .flat_map(of_site)
                .chain([0, 1].map(|half| (self.gain_name(block, half), vec![self.width])))
        };
        (0..self.blocks).flat_map(of_block).chain(tables).chain([(Self::FINAL_GAIN.into(), vec![self.width])])
    }
}

fn weight_name(block: u64, part: &str) -> String {
    format!("model.layers.{block}.{part}.weight")
}
