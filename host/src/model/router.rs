//! Top-k routing on the device, by a softmax or by sigmoids, and its gradient.
//!
//! A slot is one token in one of its experts. Slots are sorted by expert, for a grouped GEMM. A shared expert counts as the
//! last one, which every token chooses.

use tb_kernels::ops::{GatherRows, Route, RouteBackward, Router, ScoreGroups, SortSlots};

use super::spec::MoeSpec;
use crate::device::{Arena, Engine, View};
use crate::types::{DType, Matrix, Result};

/// Where the tokens of a batch go.
pub(super) struct Routing {
    /// The router's output, which is filled first.
    pub logits: Matrix,
    /// Optional: the scores of the groups of experts, if not all of them count.
    groups: Matrix,
    top_groups: u32,
    router: Router,
    /// The router's weights. Unless experts have factors of their own, they are those that are sorted.
    weights: Matrix,
    /// The choices by token and by slot, and the runs.
    pub sorted: SortSlots,
}

impl Routing {
    pub fn new(arena: &mut Arena, spec: &MoeSpec, tokens: u64) -> Self {
        let (per_token, routed) = (spec.slots_per_token(), spec.experts.down.experts);
        let (slots, experts) = (tokens * per_token, routed + u64::from(spec.shared.is_some()));
        let (groups, top_groups, scale) =
            spec.sigmoid.as_ref().map_or((1, 1, 1.0), |own| (own.groups, own.top_groups, own.scale));
        let (is_sigmoid, normalizes) = (spec.sigmoid.is_some(), spec.normalizes_top_k);
        let weights = arena.matrix(DType::F32, tokens, per_token);
        Self {
            weights,
            logits: arena.matrix(DType::F32, tokens, spec.router_rows()),
            groups: arena.optional(top_groups < groups, DType::F32, tokens, groups),
            top_groups: top_groups as u32,
            router: Router { experts: routed as u32, top_k: spec.top_k as u32, is_sigmoid, normalizes, scale },
            sorted: SortSlots {
                choices: arena.matrix(DType::U32, tokens, per_token),
                weights: if spec.expert_scales.is_some() {
                    arena.matrix(DType::F32, tokens, per_token)
                } else {
                    weights
                },
                slots: arena.matrix(DType::U32, tokens, per_token),
                tokens: arena.matrix(DType::U32, slots, 1),
                sorted_weights: arena.matrix(DType::F32, slots, 1),
                runs: arena.matrix(DType::U32, slots.min(experts), 2),
                experts: experts as u32,
            },
        }
    }

    /// Routes the tokens by their logits. Only a sigmoid router has a `bias`. `scales` is an optional row of the experts' factors.
    pub fn forward(&self, engine: &Engine, bias: Matrix, scales: Matrix) -> Result<()> {
        let Self { logits, groups, top_groups, router, weights, sorted: sorted @ SortSlots { choices, .. } } = *self;
        if groups.is_present() {
            engine.run(ScoreGroups { logits: logits.cols_in(0..bias.cols), bias, groups })?;
        }
        engine.run(Route { logits, bias, groups, choices, weights, router, top_groups })?;
        if scales.is_present() {
            let column = |all: Matrix| all.reused(all.dtype, all.rows * all.cols, 1);
            let [table, picks, weights, out] = [scales, choices, weights, sorted.weights].map(column);
            engine.run(GatherRows { table, picks, weights, out, scale: 1.0, accumulate: false })?;
        }
        engine.run(sorted)
    }

    /// `weighted` has, for each slot, its weight times that weight's gradient.
    pub fn backward(&self, engine: &Engine, weighted: Matrix, d_logits: Matrix) -> Result<()> {
        let Self { logits, router, weights, sorted: SortSlots { choices, slots, .. }, .. } = *self;
        engine.run(RouteBackward { logits, choices, weights, slots, weighted, d_logits, router })
    }
}
