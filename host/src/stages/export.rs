//! The end of a job and all of `convert`: writes a checkpoint in the format that was asked for.

use std::path::Path;

use crate::formats::{Checkpoint, HfWriter, TbWriter, Tensor, packed, values};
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
