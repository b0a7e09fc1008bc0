//! The layers' errors, in a grid of kinds by blocks.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::figures::figure;
use crate::journal::LayerReport;

const WORST_SHOWN: usize = 5;
/// With more blocks, a cell has no room for its figure.
const MOST_BLOCKS_WITH_FIGURES: usize = 12;

/// A layer's block and its kind. The first number in its name is the block, and any other counts experts.
fn locate(name: &str) -> Option<(u64, String)> {
    let mut words = name.strip_suffix(".weight").unwrap_or(name).split('.');
    let block = words.find_map(|word| word.parse().ok())?;
    Some((block, words.filter(|word| word.parse::<u64>().is_err()).collect::<Vec<_>>().join(".")))
}

fn mean(errors: &[f64]) -> f64 {
    errors.iter().sum::<f64>() / errors.len() as f64
}

/// What the page's template draws; `None` if no layer of a block has an error.
pub fn error_map(layers: &[LayerReport]) -> Option<Value> {
    let mut measured: Vec<_> = layers.iter().filter_map(|layer| Some((&layer.name, layer.relative_error?))).collect();
    measured.retain(|(_, error)| error.is_finite());
    let (mut grid, mut blocks) = (BTreeMap::<String, BTreeMap<u64, Vec<f64>>>::new(), BTreeSet::new());
    for ((block, kind), error) in measured.iter().filter_map(|&(name, error)| Some((locate(name)?, error))) {
        grid.entry(kind).or_default().entry(block).or_default().push(error);
        blocks.insert(block);
    }
    let mut means = Vec::from_iter(grid.values().flat_map(BTreeMap::values).map(|errors| mean(errors)));
    means.sort_by(f64::total_cmp);
    let (&least, &most, median) = (means.first()?, means.last()?, means[means.len() / 2]);
    // From -1 to 1 by rank, because on any scale of values a few outliers leave all other layers one colour.
    let heat_of = |error: f64| {
        let (below, above) =
            (means.partition_point(|&own| own < error), means.len() - means.partition_point(|&own| own <= error));
        (below as f64 - above as f64) / (means.len() - 1).max(1) as f64
    };
    let cell = |kind: &str, block: u64, errors: &Vec<f64>| {
        let (error, worst) = (mean(errors), figure(errors.iter().copied().reduce(f64::max)));
        let experts = (errors.len() > 1).then(|| format!(" (mean of {}; worst {worst})", errors.len()));
        let heat = heat_of(error);
        let side = if heat < 0.0 { "low" } else { "high" };
        let title = format!("block {block}, {kind}: {}{}", figure(error), experts.unwrap_or_default());
        json!({ "side": side, "heat": (100.0 * heat.abs()) as u32, "figure": format!("{error:.4}"), "title": title })
    };
    let rows = grid.iter().map(|(kind, row)| {
        let cells = blocks.iter().map(|block| Some(cell(kind, *block, row.get(block)?)));
        json!({ "kind": kind, "cells": Vec::from_iter(cells) })
    });
    let (blocks_in_order, step) = (Vec::from_iter(&blocks), blocks.len().div_ceil(MOST_BLOCKS_WITH_FIGURES));
    let heads = blocks_in_order.chunks(step).map(|run| json!({ "block": run[0], "span": run.len() }));
    measured.sort_by(|a, b| b.1.total_cmp(&a.1));
    let worst = measured
        .iter()
        .take(WORST_SHOWN)
        .map(|&(name, error)| json!({ "name": name.trim_end_matches(".weight"), "error": figure(error) }));
    Some(json!({
        "heads": Vec::from_iter(heads),
        "rows": Vec::from_iter(rows),
        "blocks": blocks.len(),
        "has_figures": step == 1,
        "median": figure(median),
        "least": figure(least),
        "most": figure(most),
        "worst": Vec::from_iter(worst),
    }))
}
