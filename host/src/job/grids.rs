//! How a job quantizes: its defaults, and the grid of each tensor. What cannot be done is refused here, before any work.

use super::inputs::Inputs;
use super::settings::Job;
use crate::formats::{Checkpoint, Tensor};
use crate::journal::Journal;
use crate::model::Model;
use crate::stages::Selection;
use crate::types::{Embeddings, Error, Format, Grid, Method, Quantization, Result, WeightType, require};

/// Gives the chosen tensors, and the embeddings if they are quantized, their grids in `selection`.
pub fn choose_grids<'a>(
    job: &Job,
    inputs: &'a Inputs,
    model: Option<&Model>,
    method: Method,
    selection: &mut Selection<'a>,
    journal: &mut Journal,
) -> Result<Option<Quantization>> {
    let format = inputs.output.format;
    let Some(weights) = job.weight_type(format) else { return Ok(None) };
    let sparse = selection.chosen.iter().find(|own| selection.pattern_of(&own.name).is_some());
    if let Some(Tensor { name, .. }) = sparse.filter(|_| weights == WeightType::Iq4) {
        return Err(Error::Usage(format!("iq4 has no zero, so {name} would not stay N:M; choose --weights int4")));
    }
    let group_size =
        (weights != WeightType::Fp8).then(|| group_size(job, weights, format, &selection.chosen)).transpose()?;
    // Super-blocks save bytes only in GGUF, and a job that names a group size gets just that.
    let smaller = Grid::in_super_blocks(weights).filter(|_| format == Format::Gguf && job.group_size.is_none());
    for tensor in selection.chosen.clone() {
        let free = Grid::new(weights, group_size.unwrap_or(tensor.width()));
        let grid = smaller.filter(|grid| takes_super_blocks(tensor, *grid)).unwrap_or(free);
        match objection(tensor, grid) {
            None => selection.set_grid(tensor, grid),
            Some(why) => journal.fall_back(&tensor.name, format!("is not quantized: {why}")),
        }
    }
    selection.require_quantized()?;

    let stores_tables = matches!(format, Format::Packed | Format::Gguf) && model.is_some();
    let embeddings = job.embeddings.unwrap_or(if stores_tables { Embeddings::Int8 } else { Embeddings::Keep });
    if embeddings == Embeddings::Int8 {
        let is_expanded = format == Format::Hf && job.storage.dtype.is_none();
        require(&[(
            !is_expanded,
            "the format hf holds no int8 embeddings; choose --embeddings keep, or --format packed or gguf",
        )])?;
        let why = "--embeddings int8 needs a model of a known family, whose tables can be told from its other tensors";
        let spec = &model.ok_or_else(|| Error::Usage(why.into()))?.spec;
        let checkpoint = &inputs.checkpoint;
        let [table, head] = [checkpoint.require(&spec.embedding.name)?, checkpoint.require(&spec.head.name)?];
        // A tied table that is stored twice must stay the same in both places.
        let is_table =
            |own: &&Tensor| own.name == head.name || (!own.is_block_linear() && checkpoint.are_copies(own, table));
        for tensor in checkpoint.tensors().iter().filter(is_table) {
            match objection(tensor, Grid::EMBEDDINGS) {
                _ if selection.grid(&tensor.name).is_some() => {}
                None => selection.set_grid(tensor, Grid::EMBEDDINGS),
                Some(why) => journal.fall_back(&tensor.name, format!("is not quantized: {why}")),
            }
        }
    }
    let positive_scales = job.positive_scales || weights == WeightType::Fp8;
    let super_blocks = selection.quantized().any(|(_, grid)| grid.super_blocks);
    Ok(Some(Quantization { weights, group_size, super_blocks, embeddings, positive_scales, method, size: None }))
}

/// Whether a layer can have this grid of super-blocks. llama.cpp reorders the heads that a DeltaNet's last layer reads, which
/// are narrower than one.
pub fn takes_super_blocks(tensor: &Tensor, grid: Grid) -> bool {
    grid.fits(tensor.width()) && !tensor.name.ends_with("linear_attn.out_proj.weight")
}

/// A mix of types is named for the one that most weights have.
pub fn describe_mix(usual: Quantization, size: u64, selection: &Selection) -> Quantization {
    let layers = || selection.quantized().filter(|(tensor, _)| selection.contains(&tensor.name));
    let count = |grid: &Grid| layers().filter(|(_, own)| own == grid).map(|(tensor, _)| tensor.count()).sum::<u64>();
    let mut grids = Vec::new();
    layers().for_each(|(_, grid)| grids.extend((!grids.contains(&grid)).then_some(grid)));
    let commonest = grids.iter().copied().max_by_key(count);
    Quantization {
        weights: commonest.map_or(usual.weights, |grid| grid.weights),
        group_size: commonest.map(|grid| grid.group_size),
        super_blocks: grids.iter().any(|grid| grid.super_blocks),
        size: Some(size),
        ..usual
    }
}

/// How a model's chosen layers are quantized already, if they are, going by the first of them.
pub fn found_quantization(checkpoint: &Checkpoint, selection: &Selection) -> Option<Quantization> {
    let Grid { weights, group_size, .. } = selection.chosen.iter().find_map(|tensor| tensor.grid())?;
    let has_tables = selection.quantized().any(|(tensor, _)| !tensor.is_block_linear());
    let mut layers = selection.quantized().filter(|(tensor, _)| tensor.is_block_linear());
    Some(Quantization {
        weights,
        group_size: (weights != WeightType::Fp8).then_some(group_size),
        super_blocks: selection.quantized().any(|(_, grid)| grid.super_blocks),
        embeddings: if has_tables { Embeddings::Int8 } else { Embeddings::Keep },
        positive_scales: layers.all(|(tensor, _)| checkpoint.all_scales(tensor, |scale| scale >= 0.0)),
        method: Method::Recover,
        size: None,
    })
}

fn objection(tensor: &Tensor, grid: Grid) -> Option<String> {
    match tensor.width() {
        _ if tensor.dtype().is_none() => Some(format!("it is stored as {:?}", tensor.stored)),
        width if !grid.fits(width) => Some(format!("its width, {width}, is not whole groups of {}", grid.group_size)),
        _ => None,
    }
}

/// A size that is named must divide every layer that any size divides.
fn group_size(job: &Job, weights: WeightType, format: Format, layers: &[&Tensor]) -> Result<u64> {
    let smallest = Grid::GROUP_SIZES[0];
    let misfit =
        |size: u64| layers.iter().find(|own| own.width().is_multiple_of(smallest) && !own.width().is_multiple_of(size));
    let nearest = |size: u64| {
        Grid::GROUP_SIZES.into_iter().rfind(|&own| own <= size && misfit(own).is_none()).unwrap_or(smallest)
    };
    match job.group_size.map(|size| (size, misfit(size))) {
        // GGUF stores a scale for every 32 weights, so larger groups would save nothing.
        None if format == Format::Gguf || weights == WeightType::Iq4 => Ok(smallest),
        None => Ok(nearest(Grid::USUAL_GROUP_SIZE)),
        Some((size, None)) => Ok(size),
        Some((size, Some(layer))) => Err(Error::Usage(format!(
            "--group-size {size} does not divide the {} inputs of {}; choose --group-size {}, or --exclude such layers",
            layer.width(),
            layer.name,
            nearest(size)
        ))),
    }
}
