//! The format of compressed-tensors, in which transformers and vLLM load a quantized model.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use safetensors::Dtype;
use serde_json::{Map, Value, json};

use super::copy::{exact_scales, plain_bytes, write_index, write_side_files};
use super::quantized::{BitStream, QuantizedParts};
use super::shard::{Part, Shard, write_shard};
use super::tensor::Encoding;
use super::{Checkpoint, INDEX, Tensor};
use crate::types::{Error, Grid, Precision, Result, WeightType};

/// In config.json.
pub(super) const KEY: &str = "quantization_config";
/// What follows a weight's name in those of its parts.
const ENDINGS: [&str; 3] = ["_packed", "_scale", "_shape"];

/// One type and group size for all quantized layers. fp8 has no group size.
#[derive(Clone, Copy, PartialEq)]
struct Scheme(WeightType, Option<u64>);

impl Scheme {
    fn of(grid: Grid) -> Self {
        Self(grid.weights, (grid.weights != WeightType::Fp8).then_some(grid.group_size))
    }

    /// The format's name, and the settings of the weights and of the activations.
    fn settings(self) -> (&'static str, Value, Value) {
        match self {
            Self(weights, Some(size)) => (
                "pack-quantized",
                json!({"num_bits": weights.bits(), "type": "int", "symmetric": true, "strategy": "group", "group_size": size}),
                Value::Null,
            ),
            Self(_, None) => (
                "float-quantized",
                json!({"num_bits": 8, "type": "float", "symmetric": true, "strategy": "channel"}),
                json!({"num_bits": 8, "type": "float", "symmetric": true, "strategy": "token", "dynamic": true}),
            ),
        }
    }

    fn to_config(self, ignored: Vec<String>) -> Value {
        let (format, weights, activations) = self.settings();
        json!({
            "quant_method": "compressed-tensors",
            "format": format,
            "quantization_status": "compressed",
            "ignore": ignored,
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": activations}},
        })
    }

    /// The scheme of a config, if it is one that could have been written here.
    fn from_config(config: &Value) -> Option<Self> {
        let groups = config["config_groups"].as_object().filter(|groups| groups.len() == 1)?;
        let group = groups.values().next()?;
        let agrees = |wanted: &Value, found: &Value| match wanted.as_object() {
            Some(keys) => keys.iter().all(|(key, value)| found[key] == *value),
            None => found.is_null(),
        };
        let is_plain =
            has_no_extras(config) && group["output_activations"].is_null() && group["weights"]["actorder"] != "group";
        let size = group["weights"]["group_size"].as_u64().filter(|&size| size > 0);
        let integers = [WeightType::Int3, WeightType::Int4, WeightType::Int8].map(|weights| Self(weights, size));
        integers.into_iter().filter(|_| size.is_some()).chain([Self(WeightType::Fp8, None)]).find(|scheme| {
            let (format, weights, activations) = scheme.settings();
            is_plain
                && is_unused(&config["kv_cache_scheme"])
                && config["format"] == format
                && agrees(&weights, &group["weights"])
                && agrees(&activations, &group["input_activations"])
        })
    }

    fn stream(self, width: u64) -> BitStream {
        BitStream::new(self.0, width as usize, if self.1.is_some() { 4 } else { 1 })
    }

    /// A layer's tensors in the file: its codes, its scales, and for integers its shape.
    fn parts(self, tensor: &Tensor) -> Vec<Part> {
        let ([packed, scale, shape], rows) = (ENDINGS.map(|end| format!("{}{end}", tensor.name)), tensor.rows());
        let scales = (scale, tensor.stored, vec![rows, self.1.map_or(1, |size| tensor.width() / size)]);
        match self.1 {
            None => vec![(tensor.name.clone(), Dtype::F8_E4M3, tensor.shape.clone()), scales],
            Some(_) => {
                let words = self.stream(tensor.width()).row_bytes as u64 / 4;
                vec![(packed, Dtype::I32, vec![rows, words]), scales, (shape, Dtype::I64, vec![2])]
            }
        }
    }
}

fn is_unused(value: &Value) -> bool {
    value.is_null() || value.as_object().is_some_and(Map::is_empty)
}

/// Whether a config is of this format, and its layers are stored with no transform and no mask.
fn has_no_extras(config: &Value) -> bool {
    config["quant_method"] == "compressed-tensors"
        && ["transform_config", "sparsity_config"].iter().all(|key| is_unused(&config[key]))
}

/// Whether every quantized weight of a config is an fp8 number times a scale.
pub(super) fn has_only_weights_in_fp8(config: &Value) -> bool {
    let is_fp8 =
        |weights: &Value| weights["type"] == "float" && weights["num_bits"] == 8 && weights["symmetric"] != false;
    let groups = config["config_groups"].as_object();
    has_no_extras(config) && groups.is_some_and(|groups| groups.values().all(|group| is_fp8(&group["weights"])))
}

/// The name of the weight that a tensor would be a part of.
pub(super) fn owner(name: &str) -> Option<&str> {
    ENDINGS.iter().find_map(|end| name.strip_suffix(end)).filter(|name| name.ends_with(".weight"))
}

/// A checkpoint's tensors with the parts of each quantized layer joined, if its config has a scheme that is known here
/// and every layer fits that.
pub(super) fn read(source: &Checkpoint) -> Option<Vec<Tensor>> {
    let (scheme, stored) = (Scheme::from_config(source.config.as_ref()?.get(KEY)?)?, source.tensors());
    let mut by_name: HashMap<_, _> = stored.iter().map(|tensor| (tensor.name.clone(), tensor.clone())).collect();
    for name in BTreeSet::from_iter(stored.iter().filter_map(|tensor| owner(&tensor.name))) {
        let tensor = join(name, scheme, &mut by_name, &source.shards)?;
        by_name.insert(name.into(), tensor);
    }
    let mut tensors: Vec<_> = by_name.into_values().collect();
    tensors.sort_by(|a, b| (a.shard, a.range.start, &a.name).cmp(&(b.shard, b.range.start, &b.name)));
    Some(tensors)
}

fn join(name: &str, scheme: Scheme, parts: &mut HashMap<String, Tensor>, shards: &[Shard]) -> Option<Tensor> {
    let mut take = |end: &str| parts.remove(&format!("{name}{end}"));
    let (codes, scales) = (take(if scheme.1.is_some() { ENDINGS[0] } else { "" })?, take(ENDINGS[1])?);
    let sides = if scheme.1.is_some() { Some(take(ENDINGS[2])?) } else { None };
    let decode = |sides: &Tensor| {
        shards[sides.shard].map[sides.range.clone()]
            .as_chunks()
            .0
            .iter()
            .map(|&side| u64::from_le_bytes(side))
            .collect()
    };
    let shape: Vec<u64> = sides.as_ref().map_or(codes.shape.clone(), decode);
    let &[1..0x100_0000, width @ 1..0x100_0000] = &shape[..] else { return None };
    let grid = Grid::new(scheme.0, scheme.1.unwrap_or(width));
    let rest = QuantizedParts {
        grid,
        scales: scales.range.clone(),
        scale_shard: Some(scales.shard),
        scale_type: scales.precision()?,
        indices: None,
    };
    let encoding = Encoding::Quantized(rest);
    let tensor = Tensor { name: name.into(), shape, stored: scales.stored, encoding, ..codes.clone() };
    let found = [Some(codes), Some(scales), sides].into_iter().flatten().map(|own| (own.name, own.stored, own.shape));
    (grid.fits(width) && found.eq(scheme.parts(&tensor))).then_some(tensor)
}

/// Why the format cannot hold a tensor on this grid, if it cannot.
pub fn objection(tensor: &Tensor, grid: Grid) -> Option<&'static str> {
    if grid.weights == WeightType::Iq4 {
        Some("has no uneven levels")
    } else if tensor.is_transposed || tensor.is_stack_of_experts() || !tensor.name.ends_with(".weight") {
        Some("holds only linear layers, and neither GPT-2's Conv1D nor stacked experts")
    } else {
        None
    }
}

/// Fills a folder with the shards of a quantized checkpoint. Quantized tensors outside the blocks are expanded.
pub fn write(source: &Checkpoint, folder: &Path) -> Result<()> {
    let scheme_of = |tensor: &Tensor| tensor.grid().filter(|_| tensor.is_block_linear()).map(Scheme::of);
    let scheme = source.tensors().iter().find_map(scheme_of);
    if source.tensors().iter().filter_map(scheme_of).any(|own| Some(own) != scheme) {
        return Err(Error::Model("its layers have different grids; choose --format packed".into()));
    }
    let parts_of = |tensor: &Tensor| match scheme_of(tensor) {
        Some(scheme) => scheme.parts(tensor),
        None => vec![(tensor.name.clone(), tensor.stored, tensor.shape.clone())],
    };
    let mut total_bytes = 0;
    for (number, shard) in source.shards.iter().enumerate() {
        let tensors = || source.tensors().iter().filter(|tensor| tensor.shard == number);
        let parts: Vec<_> = tensors().flat_map(parts_of).collect();
        total_bytes += write_shard(&folder.join(&shard.name), &shard.metadata, &parts, |put| {
            tensors().try_for_each(|tensor| {
                let Some(scheme) = scheme_of(tensor) else { return put(&plain_bytes(source, tensor, None)?) };
                let (stream, precision) = (scheme.stream(tensor.width()), tensor.precision().unwrap_or(Precision::F32));
                let stored = source
                    .stored_codes(tensor)
                    .filter(|own| own.bytes.len() == tensor.rows() as usize * stream.row_bytes);
                match stored.as_ref().and_then(|own| Some((own.bytes, own.scales_as(precision)?))) {
                    Some((codes, scales)) => put(codes).and_then(|()| put(&scales))?,
                    None => {
                        let (mut codes, mut scales) = (Vec::new(), Vec::new());
                        for run in source.quantized_runs(tensor) {
                            codes.extend(stream.pack(&run.codes));
                            scales.extend(exact_scales(tensor, &run, precision)?);
                        }
                        put(&codes).and_then(|()| put(&scales))?;
                    }
                }
                scheme.1.map_or(Ok(()), |_| put(bytemuck::cast_slice(&tensor.shape)))
            })
        })?;
    }
    let keys = |tensor: &Tensor| parts_of(tensor).into_iter().map(|(name, ..)| name).collect();
    write_index(source, &folder.join(INDEX), total_bytes, |shard| shard.name.clone(), keys)?;
    let unquantized = source.tensors().iter().filter(|tensor| scheme_of(tensor).is_none());
    write_side_files(source, folder, None, scheme.map(|scheme| scheme.to_config(ignored(unquantized))))
}

/// The modules that a loader must leave as they are. It would otherwise look for their codes, routers' included.
fn ignored<'a>(unquantized: impl Iterator<Item = &'a Tensor>) -> Vec<String> {
    let modules =
        unquantized.filter(|tensor| tensor.shape.len() == 2).filter_map(|own| own.name.strip_suffix(".weight"));
    // A tied head has no tensor of its own.
    let mut names: BTreeSet<String> = ["lm_head".into()].into();
    for module in modules {
        // Loaders put prefixes of their own before the parts of a model that also sees images.
        let is_for_images =
            |word: &&str| word.starts_with("vision_") || ["visual", "multi_modal_projector"].contains(word);
        match module.split('.').find(is_for_images) {
            Some(tower) => names.insert(format!("re:.*{tower}\\..*")),
            None => names.insert(module.into()),
        };
    }
    names.into_iter().collect()
}
