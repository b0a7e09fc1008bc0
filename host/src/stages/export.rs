//! The end of a job and all of `convert`: writes a checkpoint in the format that was asked for.

use std::path::Path;

use crate::formats::{Checkpoint, HfWriter, TbWriter, Tensor, has_extension, packed, values};
use crate::journal::Journal;
use crate::types::{Error, Format, IndexOverrides, Pattern, Precision, Result};

/// How a result is stored, beside its format.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Storage {
    /// The type of all floats. By default each keeps its own in `hf`, and becomes f32 in `tb`.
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
    if format != Format::Tb && source.config.as_ref().is_some_and(|config| config.contains_key("sparsity_config")) {
        journal.fall_back("config.json", "its sparsity_config is left out, because serving stacks refuse that key");
    }
}

/// Refuses an output whose name promises one file of a format that is not written, and would get a folder.
pub fn check_output_name(path: &Path) -> Result<()> {
    let is_named_as_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/");
    match ["gguf", "ggml", "safetensors", "onnx", "bin", "pt", "pth"].into_iter().find(|end| has_extension(path, end)) {
        Some(end) if !is_named_as_folder => Err(Error::Usage(format!(
            "the output {} is named as a .{end} file, but the result is a folder in the format hf, packed or tb; \
             name a folder{}",
            path.display(),
            if end == "gguf" { ", and give an hf one to llama.cpp's convert_hf_to_gguf.py" } else { "" }
        ))),
        _ => Ok(()),
    }
}

impl Storage {
    /// Fills a folder from a checkpoint, opens the result, and compares the two.
    pub(crate) fn export(
        &self,
        format: Format,
        source: &Checkpoint,
        pattern_of: impl Fn(&Tensor) -> Option<Pattern>,
        folder: &Path,
        journal: &mut Journal,
    ) -> Result<()> {
        match format {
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
        }
        journal.count_repeats();
        let written = Checkpoint::open(folder)?;
        for tensor in source.tensors().iter().filter(|tensor| format != Format::Tb || tensor.precision().is_some()) {
            let (copy, bytes) = (written.require(&tensor.name)?, source.bytes(tensor));
            let (wanted, found) = (tensor.precision().zip(copy.precision()), written.bytes(copy));
            let is_same = wanted.map_or_else(
                || bytes == found,
                |(from, to)| values::are_equal(to, &values::convert(from, &bytes, to), &found),
            );
            if copy.shape != tensor.shape || !is_same {
                return Err(Error::Output(format!(
                    "{} does not read back as it was written; check the disk",
                    tensor.name
                )));
            }
            journal.observer.stop_if_cancelled()?;
        }
        journal.lap("write");
        Ok(())
    }
}
