//! The cases of a mixture of experts, on Qwen3-30B-A3B's shapes.

use tb_kernels::Levels;
use tb_kernels::ops::*;
use tb_prune_host::Result;
use tb_prune_host::internals::DType::{Bf16, F32, U16, U32};
use tb_prune_host::internals::{Arena, Engine, Matrix, View};

use crate::cases::{Cases, Work};

const TOP_K: u64 = 8;

impl Cases {
    pub fn experts(&mut self, tokens: u64, experts: u64) {
        for [features, k] in [[1536, 2048], [2048, 768]] {
            for (name, bits, is_sparse) in [("dense", 16, false), ("2:4", 16, true), ("int4", 4, false)] {
                for tokens in [1, tokens / 4, tokens] {
                    self.grouped(name, (bits, is_sparse), [tokens * TOP_K, experts, features, k]);
                }
            }
        }
        let router =
            Router { experts: experts as u32, top_k: TOP_K as u32, is_sigmoid: false, normalizes: true, scale: 1.0 };
        for tokens in [1, tokens] {
            let (label, slots) = (format!("{tokens} x {experts}, top {TOP_K}"), tokens * TOP_K);
            let (logits, chosen) = (
                |a: &mut Arena, dtype| a.matrix(dtype, tokens, experts),
                |a: &mut Arena, dtype| a.matrix(dtype, tokens, TOP_K),
            );
            self.add(label.clone(), Work::Bytes(4 * tokens * experts + 8 * slots), |a| {
                let ([bias, groups], choices, weights) = ([Matrix::ABSENT; 2], chosen(a, U32), chosen(a, F32));
                Route { logits: logits(a, F32), bias, groups, choices, weights, router, top_groups: 1 }
            });
            self.add(label.clone(), Work::Bytes(4 * tokens * experts), |a| ScoreGroups {
                logits: logits(a, F32),
                bias: a.matrix(F32, 1, experts),
                groups: a.matrix(F32, tokens, 8),
            });
            self.add(label.clone(), Work::Bytes(6 * tokens * experts + 16 * slots), |a| {
                let ([choices, by_token], weights, weighted) =
                    ([U32; 2].map(|own| chosen(a, own)), chosen(a, F32), a.matrix(F32, slots, 1));
                RouteBackward {
                    logits: logits(a, F32),
                    choices,
                    weights,
                    slots: by_token,
                    weighted,
                    d_logits: logits(a, Bf16),
                    router,
                }
            });
            self.add(label, Work::Bytes(20 * slots), |a| SortSlots {
                choices: chosen(a, U32),
                weights: chosen(a, F32),
                slots: chosen(a, U32),
                tokens: a.matrix(U32, slots, 1),
                sorted_weights: a.matrix(F32, slots, 1),
                runs: a.matrix(U32, slots.min(experts), 2),
                experts: experts as u32,
            });
        }
    }

    /// For one token the work is the bytes of its experts, which stay in L2 here. For more, it is the dense FLOPs.
    fn grouped(&mut self, name: &str, (bits, is_sparse): (u64, bool), [slots, experts, features, k]: [u64; 4]) {
        let (rows, fields) = (experts * features, k >> u32::from(is_sparse));
        let work = match slots {
            TOP_K => Work::Bytes(slots * features * fields * bits / 8),
            _ => Work::Flops(2 * slots * features * k),
        };
        self.add(format!("{name} {slots} x {features} x {k}, {experts} experts"), work, |a| GroupedLinear {
            input: a.matrix(Bf16, slots, k),
            weights: if bits == 16 { a.matrix(Bf16, rows, fields) } else { a.matrix(U32, rows, fields * bits / 32) },
            indices: a.optional(is_sparse, U16, rows, k / 16),
            scales: if bits == 16 {
                Matrix::ABSENT
            } else {
                a.matrix(Bf16, rows, (k / 64).next_multiple_of(8)).cols_in(0..k / 64)
            },
            runs: a.matrix(U32, slots.min(experts), 2),
            out: a.matrix(Bf16, slots, features),
            levels: Levels::Int4,
            small_batch: true,
            allow_int16: false,
        });
    }
}

/// Gives the experts uneven shares of the tokens, up to a half from their mean. pytorch_baselines.py deals the same.
pub fn deal_runs(engine: &Engine, op: GroupedLinear) -> Result<()> {
    let mean = op.usual_run() as u32;
    let run = |expert: u32| {
        let shift = expert / 2 * 37 % 64 * mean / 128;
        [expert, if expert.is_multiple_of(2) { mean + shift } else { mean - shift }]
    };
    engine.upload(op.runs, &Vec::from_iter((0..op.runs.rows as u32).map(run)))
}

/// Spreads the choices over all experts.
pub fn deal_choices(engine: &Engine, op: SortSlots) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(0);
    engine.upload(op.choices, &Vec::from_iter((0..op.tokens.rows).map(|_| rng.u32(..op.experts))))
}
