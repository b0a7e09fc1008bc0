//! The end of a job and all of `convert`: writes a checkpoint in the format that was asked for.

use std::path::{Path, PathBuf};

use crate::formats::{Checkpoint, HfWriter, TbWriter, Tensor, compressed_tensors, gguf, has_extension, packed, values};
use crate::journal::Journal;
use crate::model::Model;
use crate::types::{Error, Format, Grid, IndexOverrides, Pattern, Precision, Result, WeightType};

/// How a result is stored, beside its format.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Storage {
    /// The type of all floats. By default each keeps its own, but becomes f32 in `tb`. In `hf` it also expands
    /// quantized layers to plain weights.
    pub dtype: Option<Precision>,
    /// For `tb`: leaves out the tensors' own files, which hold the same again.
    pub tbm_only: bool,
    /// For `tb`.
    pub index: IndexOverrides,
}

/// Records what a copy of a checkpoint in this format leaves out.
pub fn note_losses(source: &Checkpoint, format: Format, journal: &mut Journal) {
    if let Some(message) = source.ignored_adapter() {
        journal.fall_back("adapter", message);
    }
    if source.is_scaled_fp8() {
        journal.fall_back("model", "its fp8 layers are expanded to floats, and any loss is measured from those");
    }
    let has_config = matches!(format, Format::Hf | Format::Packed);
    if has_config && source.config.as_ref().is_some_and(|config| config.contains_key("sparsity_config")) {
        journal.fall_back("config.json", "its sparsity_config is left out, because serving stacks refuse that key");
    }
}

/// The format that was asked for, or else the one that an output's name implies. It refuses a name that promises one
/// file of another format, and a GGUF file whose name would not tell what it is.
pub fn format_of_output(path: &Path, format: Option<Format>) -> Result<Option<Format>> {
    let is_named_as_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/");
    let endings = ["gguf", "ggml", "safetensors", "onnx", "bin", "pt", "pth"];
    let why = match (endings.into_iter().find(|end| has_extension(path, end) && !is_named_as_folder), format) {
        (Some("gguf"), None | Some(Format::Gguf)) => return Ok(Some(Format::Gguf)),
        (_, Some(Format::Gguf)) => "will be one GGUF file; end its name in .gguf".into(),
        (Some(end), _) => {
            format!(
                "is named as a .{end} file, but the result is a folder in the format hf, packed or tb; name a folder"
            )
        }
        (None, _) => return Ok(format),
    };
    Err(Error::Usage(format!("the output {} {why}", path.display())))
}

impl Storage {
    /// Whether the format stores the codes of quantized tensors, and does not expand them.
    fn keeps_codes(&self, format: Format) -> bool {
        format != Format::Tb && (format != Format::Hf || self.dtype.is_none())
    }

    /// Refuses a model that the format cannot hold with its tensors on these grids, and names the nearest that can.
    pub(crate) fn check(
        &self,
        format: Format,
        source: &Checkpoint,
        grid_of: impl Fn(&Tensor) -> Option<Grid>,
    ) -> Result<()> {
        let quantized = || source.tensors().iter().filter_map(|tensor| Some((tensor, grid_of(tensor)?)));
        let is_stacked = |projection_experts| format == Format::Hf || projection_experts > 1;
        match format {
            Format::Hf if self.keeps_codes(format) && quantized().next().is_some() => {
                let mut layers = quantized().filter(|(tensor, _)| tensor.is_block_linear());
                if let Some(why) = layers.find_map(|(tensor, grid)| compressed_tensors::objection(tensor, grid)) {
                    return Err(Error::Usage(format!(
                        "the format hf, which is compressed-tensors, {why}; choose --format gguf or packed, or expand \
                         the weights with --dtype bf16"
                    )));
                }
                if source.config.is_none() {
                    return Err(Error::Usage(
                        "a quantized model in the format hf needs a config.json; choose --format packed".into(),
                    ));
                }
            }
            Format::Gguf => {
                if quantized().any(|(_, grid)| grid.weights == WeightType::Fp8) {
                    return Err(Error::Usage("GGUF has no fp8; choose --weights int8, or --format hf".into()));
                }
                if self.dtype == Some(Precision::F64) {
                    return Err(Error::Usage("llama.cpp runs no GGUF file in f64; choose --dtype f32".into()));
                }
                Model::new(source)?.describe_as_gguf()?;
            }
            _ => return Ok(()),
        }
        // vLLM joins the layers that share an input, and llama.cpp the experts of a layer.
        let spec = Model::spec_of(source).ok();
        for projection in spec.iter().flat_map(|spec| spec.projections()).filter(|own| is_stacked(own.experts)) {
            let (layers, grid) = (projection.layers(), |name: &str| source.get(name).and_then(&grid_of));
            if let Some(other) = layers.iter().find(|other| grid(&other.name) != grid(&layers[0].name)) {
                return Err(Error::Usage(format!(
                    "only one of {} and {} is quantized, but loaders of the format {format} join them; --exclude both \
                     or neither, or choose --format packed",
                    layers[0].name, other.name
                )));
            }
            if format == Format::Hf && projection.experts > 1 && layers.len() > 1 && grid(&layers[0].name).is_none() {
                return Err(Error::Usage(format!(
                    "{} is not quantized, and in a quantized folder transformers would give such experts random \
                     weights; choose --format gguf or packed, or expand the weights with --dtype bf16",
                    layers[0].name
                )));
            }
        }
        Ok(())
    }

    /// Writes a checkpoint into a folder, opens the result, and compares the two. Gives the folder, or the file in it.
    pub(crate) fn export(
        &self,
        format: Format,
        source: &Checkpoint,
        pattern_of: impl Fn(&Tensor) -> Option<Pattern>,
        folder: &Path,
        journal: &mut Journal,
    ) -> Result<PathBuf> {
        let path = if format == Format::Gguf { folder.join("model.gguf") } else { folder.into() };
        match format {
            Format::Hf if source.is_quantized() && self.keeps_codes(format) => {
                for table in source.tensors().iter().filter(|own| own.grid().is_some() && !own.is_block_linear()) {
                    journal.fall_back(&table.name, "is expanded, because only the blocks' layers stay quantized in hf");
                }
                compressed_tensors::write(source, folder)?;
            }
            Format::Hf => HfWriter::create(source, folder, self.dtype)?.finish()?.flushed()?,
            Format::Packed if packed::write(source, folder, self.dtype, &pattern_of)? == 0 => {
                journal.fall_back(
                    "format",
                    "no layer is N:M with enough zeros to repay its indices, so the result is no smaller",
                );
            }
            Format::Packed => {}
            Format::Tb => {
                let precision = self.dtype.unwrap_or(Precision::F32);
                let writer = TbWriter { source, precision, overrides: &self.index, tensor_files: !self.tbm_only };
                writer.write(folder, pattern_of, |subject, message| journal.fall_back(subject, message))?;
            }
            Format::Gguf => {
                let (description, warnings) = Model::new(source)?.describe_as_gguf()?;
                warnings.into_iter().for_each(|message| journal.fall_back("format", message));
                gguf::write(source, &description, self.dtype, &path)?;
            }
        }
        journal.count_repeats();
        let written = Checkpoint::open(&path)?;
        let is_written = |tensor: &&Tensor| match format {
            Format::Tb => tensor.precision().is_some(),
            Format::Gguf => written.get(&tensor.name).is_some(),
            _ => true,
        };
        for tensor in source.tensors().iter().filter(is_written) {
            if !reads_back(source, tensor, &written, written.require(&tensor.name)?) {
                return Err(Error::Output(format!(
                    "{} does not read back as it was written; check the disk",
                    tensor.name
                )));
            }
            journal.observer.stop_if_cancelled()?;
        }
        journal.lap("write");
        Ok(path)
    }
}

fn reads_back(source: &Checkpoint, tensor: &Tensor, written: &Checkpoint, copy: &Tensor) -> bool {
    match copy.grid() {
        _ if copy.shape != tensor.shape => return false,
        Some(_) if source.is_gguf() || written.is_gguf() => return written.quantized(copy) == source.quantized(tensor),
        Some(_) if written.stored_codes(copy).zip(source.stored_codes(tensor)).is_some_and(|(a, b)| a.equals(&b)) => {
            return true;
        }
        Some(_) => return written.quantized_runs(copy).eq(source.quantized_runs(tensor)),
        None => {}
    }
    let (bytes, found) = (source.bytes(tensor), written.bytes(copy));
    let Some((from, to)) = tensor.precision().zip(copy.precision()) else { return bytes == found };
    let wanted = values::convert(from, &bytes, to);
    // GGUF stores some gains with 1 added, and an f32 then has no room for the last bits of a small one.
    let is_near = |(a, b): (f64, f64)| (a - b).abs() <= f64::from(f32::EPSILON) * (1.0 + a.abs());
    let is_gain = written.is_gguf() && tensor.shape.len() == 1;
    values::are_equal(to, &wanted, &found)
        || (is_gain && values::decode(to, &wanted).into_iter().zip(values::decode(to, &found)).all(is_near))
}
