//! The kernels, one file an operation.
//!
//! "Any float" is f32, f16 or bf16. Arithmetic is f32, each operation rounded on its own unless written `fma`.

mod activate;
mod activate_backward;
mod add_bias;
mod admm_project;
mod apply_mask;
mod attention;
mod attention_backward;
mod attention_backward_wgmma;
mod attention_decode;
mod attention_decode_block;
mod attention_decode_wide;
mod attention_general;
mod attention_wgmma;
mod block_error;
mod block_obs;
mod causal_conv;
mod cholesky_tile;
mod code_step;
mod col2im;
mod column_dot;
mod column_max;
mod compress;
mod convert;
mod copy_heads;
mod correlation;
mod cross_entropy;
mod decompress;
mod delta_gates;
mod delta_gates_backward;
mod delta_rule;
mod delta_rule_backward;
mod dequantize;
mod dispatch_token;
mod ehap_importance;
mod embed_backward;
mod fill;
mod fisher_accumulate;
mod fisher_diagonal;
mod fp8_linear;
mod gather_columns;
mod gather_rows;
mod gemm;
mod gemm_f32;
mod gemm_mma;
mod gemm_split_k;
mod gemm_wgmma;
mod gptq_sweep;
mod grouped_linear;
mod grouped_linear_wgmma;
mod head_product;
mod im2col;
mod interleaved_rope;
mod kl_divergence;
mod kv_cache_store;
mod linear;
mod linear_gemv;
mod linear_gemv_tma;
mod linear_mma;
mod linear_stream_mma;
mod linear_stream_wgmma;
mod linear_wgmma;
mod mask_step;
mod nm_mask_2_4;
mod nm_mask_generic;
mod nm_mask_paired;
mod norm;
mod norm_backward;
mod norm_pair;
mod optimizer_step;
mod overlap;
mod quantized_linear;
mod rope;
mod rope_and_store;
mod round_to_fp8;
mod route;
mod route_backward;
mod row_dot;
mod sample;
mod scale_and_add;
mod scale_columns;
mod scale_search;
mod scale_step;
mod score_groups;
mod soft_cap;
mod sort_slots;
mod sparsegpt_sweep;
mod split;
mod threshold;
mod transpose_to_fp8;

pub use activate::Activate;
pub use activate_backward::ActivateBackward;
pub use add_bias::AddBias;
pub use admm_project::AdmmProject;
pub use apply_mask::ApplyMask;
pub use attention::{Attention, FlashAttention};
pub use attention_backward::{AttentionBackward, FlashBackward};
pub use attention_backward_wgmma::{BackwardWgmma, FOR_KEYS, FOR_QUERIES, FOR_VALUES};
pub use attention_decode::{AttentionDecode, FlashDecode, QueryGroup};
pub use attention_decode_block::DecodeByBlock;
pub use attention_decode_wide::WideDecode;
pub use attention_general::{GeneralAttention, GeneralBackward};
pub use attention_wgmma::{AttentionPlan, AttentionWgmma};
pub use block_error::BlockError;
pub use block_obs::BlockObs;
pub use causal_conv::CausalConv;
pub use cholesky_tile::CholeskyTile;
pub use code_step::CodeStep;
pub use col2im::Col2im;
pub use column_dot::ColumnDot;
pub use column_max::ColumnMax;
pub use compress::Compress;
pub use convert::Convert;
pub use copy_heads::CopyHeads;
pub use correlation::Correlation;
pub use cross_entropy::CrossEntropy;
pub use decompress::Decompress;
pub use delta_gates::DeltaGates;
pub use delta_gates_backward::DeltaGatesBackward;
pub use delta_rule::{DeltaHeads, DeltaRule, DeltaScan};
pub use delta_rule_backward::{DeltaBackwardScan, DeltaBackwardSums, DeltaRuleBackward};
pub use dequantize::Dequantize;
pub use dispatch_token::DispatchToken;
pub use ehap_importance::EhapImportance;
pub use embed_backward::EmbedBackward;
pub use fill::Fill;
pub use fisher_accumulate::FisherAccumulate;
pub use fisher_diagonal::FisherDiagonal;
pub use fp8_linear::Fp8Linear;
pub use gather_columns::GatherColumns;
pub use gather_rows::GatherRows;
pub use gemm::{Epilogue, Gemm};
pub use gemm_f32::GemmF32;
pub use gemm_mma::{GemmMma, gemm_mma_stage_k};
pub use gemm_split_k::SplitKReduce;
pub use gemm_wgmma::{GatedGemm, GemmPlan, GemmWgmma};
pub use gptq_sweep::GptqSweep;
pub use grouped_linear::{GroupedLinear, GroupedMma};
pub use grouped_linear_wgmma::GroupedWgmma;
pub use head_product::HeadProduct;
pub use im2col::{Axis, Geometry, Im2col};
pub use interleaved_rope::InterleavedRope;
pub use kl_divergence::KlDivergence;
pub use kv_cache_store::KvCacheStore;
pub use linear::{AnyLinear, Linear};
pub use linear_gemv::Gemv;
pub use linear_gemv_tma::GemvTma;
pub use linear_mma::LinearMma;
pub use linear_stream_mma::StreamMma;
pub use linear_stream_wgmma::StreamWgmma;
pub use linear_wgmma::LinearWgmma;
pub use mask_step::MaskStep;
pub use nm_mask_2_4::NmMask24;
pub use nm_mask_generic::NmMaskGeneric;
pub use nm_mask_paired::NmMaskPaired;
pub use norm::{Norm, NormByBlock};
pub use norm_backward::NormBackward;
pub use norm_pair::NormPair;
pub use optimizer_step::OptimizerStep;
pub use overlap::Overlap;
pub use quantized_linear::QuantizedLinear;
pub use rope::Rope;
pub use rope_and_store::RopeAndStore;
pub use round_to_fp8::RoundToFp8;
pub use route::{Route, Router};
pub use route_backward::RouteBackward;
pub use row_dot::RowDot;
pub use sample::Sample;
pub use scale_and_add::ScaleAndAdd;
pub use scale_columns::ScaleColumns;
pub use scale_search::ScaleSearch;
pub use scale_step::ScaleStep;
pub use score_groups::ScoreGroups;
pub use soft_cap::SoftCap;
pub use sort_slots::SortSlots;
pub use sparsegpt_sweep::SparseGptSweep;
pub use split::Split;
pub use threshold::Threshold;
pub use transpose_to_fp8::TransposeToFp8;

/// The table of operations. It calls the macro `$define` with the whole table, and the host generates from that its
/// `Op` enum, its bounds and overlap checks, and the default dispatch of each back end.
///
/// A line is `Arguments(matrices that it only reads => matrices that it writes)`, and must name every matrix of the
/// struct. Its section says how it runs:
///
/// - `per_item` and `per_row` kernels implement [`PerItem`](crate::PerItem) or [`PerRow`](crate::PerRow). A GPU
///   launches them and the CPU loops over them, unless that back end has a faster version.
/// - `cooperative` kernels use shared memory or warp instructions, or are several kernels. Each back end must say how it runs them.
#[macro_export]
macro_rules! with_operations {
    ($define:ident) => {
        $define! {
            per_item {
                Activate(gate, up => out);
                ActivateBackward(gate, up, d_out => d_gate, d_up);
                AddBias(bias => out);
                AdmmProject(dense => state, step, mask);
                ApplyMask(mask => weights);
                CausalConv(input, weights, slots, positions => state, out);
                CodeStep(gradient, scales => codes, momentum, variance, weights);
                Col2im(patches => images);
                ColumnDot(a, b => out);
                ColumnMax(input => out);
                Compress(dense => values, indices);
                Convert(source => out);
                CopyHeads(source => out);
                Correlation(lower, scales => out);
                Decompress(codes, scales => weights);
                DeltaGates(logits, log_rates, bias => gates);
                DeltaGatesBackward(logits, log_rates, bias, d_gates => d_logits);
                Dequantize(codes, scales => weights, bytes);
                EhapImportance(weights, fisher => scores);
                EmbedBackward(d_out, firsts, nexts => d_table);
                Fill(=> out);
                FisherAccumulate(gradients => fisher);
                FisherDiagonal(gradients => fisher);
                Fp8Linear(input, input_scales, codes, indices, scales => out);
                GatherColumns(source, order => out);
                GatherRows(table, picks, weights => out);
                HeadProduct(input, weights => out);
                Im2col(images => patches);
                InterleavedRope(angles, positions => heads);
                KvCacheStore(source, slots => cache);
                MaskStep(gradient => mask, weights, master, momentum, variance);
                NmMask24(scores => mask);
                NmMaskGeneric(scores => mask);
                OptimizerStep(gradient, mask => weights, master, momentum, variance);
                Overlap(scores => out);
                Rope(angles, positions => heads);
                RouteBackward(logits, choices, weights, slots, weighted => d_logits);
                ScaleAndAdd(factor, addend => out);
                ScaleColumns(source, minus, scales => out);
                ScaleSearch(weights, importance => scales, codes);
                ScaleStep(gradient, codes, units => master, momentum, variance, scales);
                ScoreGroups(logits, bias => groups);
                SoftCap(=> logits, gradient);
                Split(source => high, low);
                Threshold(scores, safe => counts, passed);
                TransposeToFp8(input, largest => codes, scales);
            }
            per_row {
                BlockError(target => output, rounded, losses);
                CrossEntropy(logits, targets => losses, gradient);
                KlDivergence(student, teacher => results, gradient);
                Norm(input, gain, bias => out, normalized, scales);
                NormBackward(normalized, scales, gain, d_out => d_input, rounded);
                Route(logits, bias, groups => choices, weights);
                RowDot(a, b => out);
            }
            cooperative {
                Attention(queries, keys, values => out, lse);
                AttentionBackward(queries, keys, values, out, lse, d_out => d_queries, d_keys, d_values, deltas);
                AttentionDecode(queries, keys, values, positions, first_pages, page_table => out);
                BlockObs(fisher, snapshots, quotas => weights);
                CholeskyTile(=> matrix, inverse, failure);
                DeltaRule(queries, keys, values, gates, slots, positions => state, out, errors);
                DeltaRuleBackward(queries, keys, values, gates, errors, d_out
                    => d_updates, d_by_head, d_queries, d_keys, d_values, d_gates);
                Gemm(a, b => out);
                GptqSweep(factor, order, scales, layer => weights, errors);
                GroupedLinear(input, weights, indices, scales, runs => out);
                Linear(input, weights, indices => out);
                QuantizedLinear(input, codes, indices, scales => out);
                RoundToFp8(input => codes, scales);
                Sample(logits, temperatures, streams => tokens, shown);
                SortSlots(choices, weights => slots, tokens, sorted_weights, runs);
                SparseGptSweep(factor => weights, errors, mask);
            }
        }
    };
}
