//! Cases of the operations of gated DeltaNet and latent attention.

use tb_kernels::ops::*;

use super::builder::Builder;
use super::image::encode;
use crate::device::Op;
use crate::types::DType::{Bf16, F32, U32};
use crate::types::Matrix;

/// Builds the case of the operation `name`, if it is one of these.
pub fn build(b: &mut Builder, name: &str, [rows, cols, depth]: [u64; 3]) -> Option<Op> {
    let (count, window, sequences) =
        (1 + depth as u32 % 4, b.pick(&[1, 2, 1 + rows as u32 % 40]), rows.min(1 + depth % 3));
    let (tokens, span) =
        (sequences * u64::from(window), |pitch: u32, width: u32| u64::from((count - 1) * pitch + width));
    Some(match name {
        "CopyHeads" => {
            let width = cols as u32 % 40;
            let pitches = [(); 2].map(|()| b.pick(&[0, width, width + 8, 2 * width + 3]));
            let [source, out] = pitches.map(|pitch| b.any_input(tokens, span(pitch, width)));
            CopyHeads { source, out, heads: count, width, pitches }.into()
        }
        "HeadProduct" => {
            let (widths @ [inputs, outputs], is_k_major) =
                ([cols, depth].map(|size| 8 + size as u32 % 9 * 8), b.rng.bool());
            let [down, across] = if is_k_major { [outputs, inputs] } else { [inputs, outputs] };
            let pitches = [inputs, down, outputs].map(|least| least + b.pick(&[0, 8, 3]));
            let (input, out) = (
                b.input(Bf16, sequences, span(pitches[0], inputs)),
                b.output(Bf16, sequences, span(pitches[2], outputs)),
            );
            let weights = b.input(Bf16, span(pitches[1], down), across.into());
            HeadProduct { input, weights, out, heads: count, widths, pitches, is_k_major }.into()
        }
        "CausalConv" => {
            let (channels, taps) = (cols / 8 * 8, CausalConv::TAPS as u64);
            let ([slots, positions, state], reverse) =
                (state(b, sequences, tokens, (taps - 1) * channels), b.rng.bool());
            let (input, weights, out) =
                (b.input(Bf16, tokens, channels), b.input(F32, channels, taps), b.output(Bf16, tokens, channels));
            CausalConv { input, weights, slots, positions, state, out, window, reverse }.into()
        }
        "DeltaGates" | "DeltaGatesBackward" => {
            let heads = u64::from(count) * (1 + cols % 5);
            let ([logits, d_gates], [log_rates, bias]) =
                ([(); 2].map(|()| b.input(F32, tokens, 2 * heads)), [(); 2].map(|()| b.input(F32, 1, heads)));
            match name {
                "DeltaGates" => {
                    DeltaGates { logits, log_rates, bias, gates: b.output(F32, tokens, 2 * heads), group: count }.into()
                }
                _ => DeltaGatesBackward {
                    logits,
                    log_rates,
                    bias,
                    d_gates,
                    d_logits: b.output(Bf16, tokens, 2 * heads),
                    group: count,
                    window,
                }
                .into(),
            }
        }
        "DeltaRule" => delta_rule(b, sequences, window).into(),
        "DeltaRuleBackward" => {
            let DeltaRule { queries, keys, values, gates, heads, .. } = delta_rule(b, sequences, window);
            let [d_queries, d_keys, d_values] = [queries, keys, values].map(|own| b.output(Bf16, tokens, own.cols));
            DeltaRuleBackward {
                queries,
                keys,
                values,
                gates,
                errors: b.input(F32, tokens, values.cols),
                d_out: b.input(Bf16, tokens, values.cols),
                d_updates: b.output(F32, tokens, values.cols),
                d_by_head: b.output(F32, tokens, gates.cols * u64::from(heads.key_dim)),
                d_queries,
                d_keys,
                d_values,
                d_gates: b.output(F32, tokens, gates.cols),
                heads,
                window,
            }
            .into()
        }
        _ => return None,
    })
}

/// Optional slots, positions and a state. The slots differ, and one may lie beyond the state.
fn state(b: &mut Builder, sequences: u64, tokens: u64, width: u64) -> [Matrix; 3] {
    let mut order = Vec::from_iter(0..sequences as u32 + 2);
    b.rng.shuffle(&mut order);
    let slots = b.matrix(U32, sequences, 1, |_, (row, _)| order[row as usize]);
    let all = [slots, b.tokens(tokens, 2), b.input(F32, sequences + 1, width)];
    b.pick(&[all, all, [Matrix::ABSENT; 3]])
}

/// Its keys are short and its gates lie below 1, so that the state stays finite on ordinary values.
fn delta_rule(b: &mut Builder, sequences: u64, window: u32) -> DeltaRule {
    b.aligned = true;
    let (key_heads, [key_dim, value_dim]) = (b.rng.u32(1..=2), [(); 2].map(|()| b.pick(&[8, 16, 72, 128])));
    let heads = DeltaHeads { key_heads, value_heads: key_heads * b.rng.u32(1..=3), key_dim, value_dim };
    let (tokens, width) = (sequences * u64::from(window), heads.value_width());
    let [slots, positions, state] = state(b, sequences, tokens, width * u64::from(key_dim));
    DeltaRule {
        queries: b.input(Bf16, tokens, heads.key_width()),
        keys: b.matrix(Bf16, tokens, heads.key_width(), |b, _| encode(Bf16, b.scalar() / 32.0)),
        values: b.input(Bf16, tokens, width),
        gates: b.matrix(F32, tokens, 2 * u64::from(heads.value_heads), |b, _| b.rng.f32().to_bits()),
        slots,
        positions,
        state,
        out: b.output(Bf16, tokens, width),
        errors: b.maybe(|b| b.output(F32, tokens, width)),
        heads,
        window,
    }
}
