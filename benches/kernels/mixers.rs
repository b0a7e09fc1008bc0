//! The cases of gated DeltaNet and latent attention, on the shapes of Qwen3-Next and DeepSeek-V3.

use tb_kernels::ops::*;
use tb_prune_host::internals::DType::{Bf16, F32, U32};
use tb_prune_host::internals::{Arena, Matrix};

use crate::cases::{Cases, Work};

const HEADS: DeltaHeads = DeltaHeads { key_heads: 16, value_heads: 32, key_dim: 128, value_dim: 128 };

impl Cases {
    pub fn delta_net(&mut self, tokens: u64) {
        let (label, window, [keys, values, gates]) =
            (format!("{tokens} tokens, 32 heads of 128"), 2048, [2048, 4096, 64]);
        let ([slots, positions, state], channels) = ([Matrix::ABSENT; 3], 2 * keys + values);
        let rows = |a: &mut Arena, dtype, cols| a.matrix(dtype, tokens, cols);
        self.add(format!("{tokens} x {channels}"), Work::Bytes(4 * tokens * channels), |a| {
            let ([input, out], weights) = ([(); 2].map(|()| rows(a, Bf16, channels)), a.matrix(F32, channels, 4));
            CausalConv { input, weights, slots, positions, state, out, window, reverse: false }
        });
        self.add(label.clone(), Work::Bytes(8 * tokens * gates), |a| {
            let [log_rates, bias] = [(); 2].map(|()| a.matrix(F32, 1, gates / 2));
            DeltaGates { logits: rows(a, F32, gates), log_rates, bias, gates: rows(a, F32, gates), group: 2 }
        });
        self.add(label.clone(), Work::Bytes(10 * tokens * gates), |a| {
            let ([log_rates, bias], [logits, d_gates]) =
                ([(); 2].map(|()| a.matrix(F32, 1, gates / 2)), [(); 2].map(|()| rows(a, F32, gates)));
            DeltaGatesBackward { logits, log_rates, bias, d_gates, d_logits: rows(a, Bf16, gates), group: 2, window }
        });
        self.add(label.clone(), Work::Flops(7 * 128 * tokens * values), |a| {
            let ([queries, keys, values, out], gates) =
                ([keys, keys, values, values].map(|cols| rows(a, Bf16, cols)), rows(a, F32, gates));
            DeltaRule {
                queries,
                keys,
                values,
                gates,
                slots,
                positions,
                state,
                out,
                errors: Matrix::ABSENT,
                heads: HEADS,
                window,
            }
        });
        self.add(label, Work::Flops(21 * 128 * tokens * values), |a| {
            let [errors, d_updates, d_by_head, gates, d_gates] =
                [values, values, 2 * values, gates, gates].map(|cols| rows(a, F32, cols));
            let ([queries, keys, d_queries, d_keys], [values, d_out, d_values]) =
                ([keys; 4].map(|cols| rows(a, Bf16, cols)), [values; 3].map(|cols| rows(a, Bf16, cols)));
            let heads = HEADS;
            DeltaRuleBackward {
                queries,
                keys,
                values,
                gates,
                errors,
                d_out,
                d_updates,
                d_by_head,
                d_queries,
                d_keys,
                d_values,
                d_gates,
                heads,
                window,
            }
        });
    }

    pub fn latent_attention(&mut self, tokens: u64) {
        let (heads, head_dim) = (128, AttentionDecode::MAX_HEAD_DIM);
        self.add(format!("{tokens} x {heads} parts of 128"), Work::Bytes(4 * tokens * 128 * 128), |a| CopyHeads {
            source: a.matrix(Bf16, tokens, 127 * 256 + 128),
            out: a.matrix(Bf16, tokens, 127 * 192 + 128),
            heads,
            width: 128,
            pitches: [256, 192],
        });
        for sequences in [1, tokens / 256] {
            self.add(
                format!("{sequences} x {heads} heads of 128 x 512"),
                Work::Flops(2 * sequences * 128 * 128 * 512),
                |a| HeadProduct {
                    input: a.matrix(Bf16, sequences, 128 * 128),
                    weights: a.matrix(Bf16, 128 * 128, 512),
                    out: a.matrix(Bf16, sequences, 128 * 512),
                    heads,
                    widths: [128, 512],
                    pitches: [128, 128, 512],
                    is_k_major: false,
                },
            );
            let (context, width) = (2048, u64::from(head_dim));
            self.add(
                format!("{sequences} x {context}, {heads} heads on a latent of {width}"),
                Work::Flops(4 * sequences * context * 128 * width),
                |a| {
                    let ([queries, out], keys) = (
                        [(); 2].map(|()| a.matrix(Bf16, sequences, 128 * width)),
                        a.matrix(Bf16, sequences * context, width),
                    );
                    let ([positions, first_pages], page_table) =
                        ([(); 2].map(|()| a.matrix(U32, sequences, 1)), a.matrix(U32, keys.rows / 64, 1));
                    let (capacity, sliding_window) = (context as u32, u32::MAX);
                    AttentionDecode {
                        queries,
                        keys,
                        values: keys,
                        positions,
                        first_pages,
                        page_table,
                        out,
                        capacity,
                        head_dim,
                        scale: 0.1,
                        sliding_window,
                        cap: 0.0,
                        small_batch: false,
                    }
                },
            );
        }
    }
}
