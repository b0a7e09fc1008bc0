//! How the blocks of a model differ: which have RoPE, a recurrence, a sliding window or experts.

use std::collections::HashSet;

use serde_json::Value;

use super::family::{Family, LocalBlocks, OtherMixer};
use super::fields::{Fields, Parsed};

#[derive(Clone, Copy)]
pub struct BlockKind {
    pub has_rope: bool,
    /// The tokens that a query sees, if not all.
    pub sliding_window: Option<u32>,
    /// Whether a family's mixture of experts takes the place of the MLP.
    pub has_experts: bool,
    /// Whether a gated DeltaNet takes the place of attention.
    pub is_recurrent: bool,
}

pub fn block_kinds(fields: &Fields, family: &Family, blocks: u64) -> Parsed<Vec<BlockKind>> {
    let ropes = rope_blocks(fields, blocks)?;
    let windows = sliding_windows(fields, family, &ropes)?;
    let (experts, recurrent) = (expert_blocks(fields, blocks)?, recurrent_blocks(fields, family, blocks)?);
    let kind = |at: usize| BlockKind {
        has_rope: ropes[at],
        sliding_window: windows[at],
        has_experts: experts[at],
        is_recurrent: recurrent[at],
    };
    Ok((0..blocks as usize).map(kind).collect())
}

fn recurrent_blocks(fields: &Fields, family: &Family, blocks: u64) -> Parsed<Vec<bool>> {
    if !matches!(family.other_mixer, Some(OtherMixer::DeltaNet { .. })) {
        return Ok(vec![false; blocks as usize]);
    }
    listed_blocks(fields, "linear_attention", all_but_every(fields.size("full_attention_interval", Some(4))?, blocks))
}

/// The blocks that `layer_types` gives this type and not full attention, or else the usual ones.
fn listed_blocks(fields: &Fields, kind: &str, usual: Vec<bool>) -> Parsed<Vec<bool>> {
    let blocks = usual.len();
    fields.typed("layer_types", Some(usual), &format!("full_attention or {kind} for each block"), |types| {
        let is_listed = |name: &Value| ["full_attention", kind].iter().position(|own| name == own).map(|at| at == 1);
        types.as_array().filter(|types| types.len() == blocks)?.iter().map(is_listed).collect()
    })
}

fn all_but_every(period: u64, blocks: u64) -> Vec<bool> {
    (1..=blocks).map(|number| number % period != 0).collect()
}

fn rope_blocks(fields: &Fields, blocks: u64) -> Parsed<Vec<bool>> {
    if !fields.knows("no_rope_layer_interval") {
        return Ok(vec![true; blocks as usize]);
    }
    let usual = all_but_every(fields.size("no_rope_layer_interval", None)?, blocks);
    // Despite the key's name, 1 marks a block with RoPE.
    fields.typed("no_rope_layers", Some(usual), "0 or 1 for each block", |list| {
        list.as_array()?.get(..blocks as usize)?.iter().map(|own| Some(own.as_u64()? != 0)).collect()
    })
}

fn expert_blocks(fields: &Fields, blocks: u64) -> Parsed<Vec<bool>> {
    if fields.knows("enable_moe_block") {
        return Ok(vec![fields.flag("enable_moe_block", false)?; blocks as usize]);
    }
    let step = fields.size("decoder_sparse_step", Some(1))?;
    let first = if fields.knows("first_k_dense_replace") { fields.count("first_k_dense_replace")? } else { 0 };
    let dense = fields.typed("mlp_only_layers", Some(HashSet::new()), "a list of blocks", |list| {
        list.as_array()?.iter().map(Value::as_u64).collect()
    })?;
    Ok((0..blocks).map(|index| index >= first && !dense.contains(&index) && (index + 1).is_multiple_of(step)).collect())
}

fn sliding_windows(fields: &Fields, family: &Family, ropes: &[bool]) -> Parsed<Vec<Option<u32>>> {
    if !fields.has(family.has_sliding_window)? || fields.get("sliding_window").is_none() {
        return Ok(vec![None; ropes.len()]);
    }
    let window = fields.size_up_to("sliding_window", None, u64::MAX)?.min(u32::MAX.into()) as u32;
    let local = local_blocks(fields, family.local_blocks, ropes)?;
    Ok(local.into_iter().map(|is_local| is_local.then_some(window)).collect())
}

fn local_blocks(fields: &Fields, rule: LocalBlocks, ropes: &[bool]) -> Parsed<Vec<bool>> {
    let (blocks, all) = (ropes.len() as u64, vec![true; ropes.len()]);
    let by_bound = |is_local: fn(u64, u64) -> bool| {
        fields.count("max_window_layers").map(|bound| (0..blocks).map(|index| is_local(index, bound)).collect())
    };
    let usual = match rule {
        LocalBlocks::AlwaysAll => {
            return fields.only("layer_types", vec!["sliding_attention"; all.len()]).map(|()| all);
        }
        LocalBlocks::All => all,
        LocalBlocks::Periodic => all_but_every(fields.size("sliding_window_pattern", None)?, blocks),
        LocalBlocks::Later => by_bound(|index, bound| index >= bound)?,
        LocalBlocks::EarlierEven => by_bound(|index, bound| index < bound && index % 2 == 0)?,
        LocalBlocks::WithoutRope => ropes.iter().map(|has_rope| !has_rope).collect(),
    };
    listed_blocks(fields, "sliding_attention", usual)
}
