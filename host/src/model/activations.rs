//! What a block computes on the way. It is bf16; the residual stream and all sums are f32.

use super::mixture::Routes;
use super::norm::Trace;
use super::{Site, Spec};
use crate::device::{Arena, View};
use crate::types::{DType, Matrix};

/// Room for one batch of tokens.
#[derive(Clone, Copy)]
pub struct Activations {
    /// The input of each site. Those of a mixture have a row for each expert that a token goes to.
    pub(super) inputs: [Matrix; 4],
    /// The output of the first site of each half.
    pub(super) projected: [Matrix; 2],
    /// Optional: a site's output, while it is not yet in its place.
    pub(super) spare: Matrix,
    pub(super) routes: Option<Routes>,
    /// What only a backward pass needs, of each of a block's norms and of the attention.
    pub(super) traces: [[Trace; 2]; 3],
    pub(super) lse: Matrix,
}

impl Activations {
    /// Plans for batches of up to so many tokens.
    pub fn new(arena: &mut Arena, spec: &Spec, tokens: u64) -> Self {
        let rows = |site: Site| if site.half() == 1 { spec.slots(tokens) } else { tokens };
        let spare = if spec.family.interleaves_heads { spec.shape(Site::AttentionIn).0 } else { spec.width };
        Self {
            inputs: Site::ALL.map(|site| arena.matrix(DType::Bf16, rows(site), spec.shape(site).1)),
            projected: [Site::AttentionIn, Site::MlpIn]
                .map(|site| arena.matrix(DType::Bf16, rows(site), spec.expert_shape(site).0)),
            spare: arena.optional(
                spec.family.interleaves_heads || spec.family.post_norms.is_some(),
                DType::Bf16,
                tokens,
                spare,
            ),
            routes: spec.experts.map(|experts| Routes::new(arena, spec, experts, tokens)),
            traces: [[Trace::NONE; 2]; 3],
            lse: Matrix::ABSENT,
        }
    }

    /// Like [`Self::new`], with all that a backward pass needs.
    pub fn for_backward(arena: &mut Arena, spec: &Spec, tokens: u64, window: u64) -> Self {
        let (family, whole) = (spec.family, [[1, spec.width]; 2]);
        let heads = [spec.heads, spec.key_heads].map(|count| [count, spec.head_dim]);
        let norms = [(true, whole), (family.post_norms.is_some(), whole), (family.head_norms.is_some(), heads)];
        Self {
            traces: norms.map(|(is_there, shapes)| shapes.map(|shape| Trace::new(arena, is_there, tokens, shape))),
            lse: arena.matrix(DType::F32, tokens / window * spec.heads, window),
            ..Self::new(arena, spec, tokens)
        }
    }

    /// The most tokens in a batch.
    pub fn tokens(&self) -> u64 {
        self.inputs[0].rows
    }

    /// Cuts a residual stream into batches.
    pub fn batches(&self, residual: Matrix) -> impl Iterator<Item = Matrix> + use<> {
        let batch = self.tokens();
        (0..residual.rows).step_by(batch as usize).map(move |top| residual.rows_in(top..residual.rows.min(top + batch)))
    }
}

/// A site's input for a batch.
#[derive(Clone)]
pub struct Inputs {
    /// All rows, one expert's after another's.
    pub all: Matrix,
    /// Where each expert's end; empty unless the site is a mixture.
    pub(super) ends: Vec<u64>,
}

impl From<Matrix> for Inputs {
    fn from(all: Matrix) -> Self {
        Self { all, ends: Vec::new() }
    }
}

impl Inputs {
    /// Each expert's rows.
    pub fn shares(&self) -> impl Iterator<Item = std::ops::Range<u64>> {
        let ends = self.ends.iter().copied().chain(self.ends.is_empty().then_some(self.all.rows));
        ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end))
    }
}
