//! Writes tensorbit's folder, with a model.tbm that tensorbit-run can load, and reads it all back.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use super::tbm::{self, Listing};
use super::{BUNDLE, Checkpoint, Tensor, cannot_write, copy, tb, values};
use crate::types::{Error, IndexOverrides, Pattern, Precision, Result};

// tensorbit-run refuses a file that passes either of these two limits.
const MOST_TENSORS: usize = 512;
const LONGEST_NAME: usize = 127;
const PROJECTIONS: [&str; 7] = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];

/// The checkpoint to write in tensorbit's format, and the settings to write it with.
pub struct TbWriter<'a> {
    pub source: &'a Checkpoint,
    pub precision: Precision,
    pub overrides: &'a IndexOverrides,
    /// Whether each tensor also gets a file of its own.
    pub tensor_files: bool,
}

/// One tensor as it is stored.
struct Stored<'a> {
    weights: Cow<'a, [u8]>,
    label: [u32; 2],
    mask: Cow<'a, [u8]>,
}

impl TbWriter<'_> {
    /// Fills a folder. `pattern_of` tells which tensors are N:M, and `warn` is told what the format cannot hold.
    pub fn write(
        &self,
        folder: &Path,
        pattern_of: impl Fn(&Tensor) -> Option<Pattern>,
        mut warn: impl FnMut(&str, String),
    ) -> Result<()> {
        let (mut index, assumed) = tbm::describe(self.source, self.overrides);
        if !assumed.is_empty() {
            warn(
                BUNDLE,
                format!("no config.json or flag gives {}; tensorbit-core's defaults stand in", assumed.join(", ")),
            );
        }
        let mut bundle = CheckedFile::create(&folder.join(BUNDLE))?;
        let mut file_names = HashSet::new();
        for tensor in self.source.tensors() {
            let Some(mut stored) = self.store(tensor, pattern_of(tensor))? else {
                warn(
                    &tensor.name,
                    format!("left out: a .tb holds only floats, not {:?}; --format hf keeps it", tensor.stored),
                );
                continue;
            };
            if self.tensor_files {
                CheckedFile::create(&folder.join(file_name(&tensor.name, &mut file_names)))?
                    .append_entry(self.precision, &stored)?;
            }
            // tensorbit-run reads a mask byte for every four weights of a projection, whatever its label says.
            let is_projection = PROJECTIONS.iter().any(|part| tensor.name.ends_with(&format!("{part}.weight")));
            let is_relabelled = is_projection && stored.label[1] != 4 && tensor.width().is_multiple_of(4);
            if is_relabelled {
                (stored.label, stored.mask) = ([4, 4], vec![0x0f; tensor.count() as usize / 4].into());
            }
            // tensorbit-run reads weights in place, so they must be aligned.
            let alignment = self.precision.bytes().max(4) as u64;
            bundle.append(&vec![0; (bundle.length.next_multiple_of(alignment) - bundle.length) as usize])?;
            let rows = tensor.shape.first().copied().unwrap_or(1);
            let shape = match tensor.is_transposed {
                true => vec![tensor.count() / tensor.width().max(1), tensor.width()],
                false => vec![rows, tensor.shape.iter().skip(1).product()],
            };
            index.tensors.push(Listing {
                name: tensor.name.clone(),
                offset: bundle.length,
                full_shape: (tbm::implied_shape(&shape) != tensor.shape).then(|| tensor.shape.clone()),
                shape,
                nm_n: stored.label[0],
                nm_m: stored.label[1],
                dtype: tbm::dtype_name(self.precision),
                num_weights: tensor.count(),
                num_mask_bytes: stored.mask.len() as u64,
                transposed: tensor.is_transposed,
                pattern: pattern_of(tensor).filter(|_| is_relabelled),
            });
            bundle.append_entry(self.precision, &stored)?;
        }
        let json = serde_json::to_vec(&index).map_err(|error| Error::Internal(error.to_string()))?;
        bundle.append(&json)?;
        bundle.append(&(json.len() as u32).to_le_bytes())?;
        let limits = [
            (self.precision != Precision::F32, "weights that are not f32"),
            (index.tensors.len() > MOST_TENSORS, "more than 512 tensors"),
            (index.tensors.iter().any(|listing| listing.name.len() > LONGEST_NAME), "a name of more than 127 bytes"),
        ];
        for (_, limit) in limits.iter().filter(|(is_passed, _)| *is_passed) {
            warn(BUNDLE, format!("it is valid, but tensorbit-run cannot use {limit}"));
        }
        super::side_files::copy_side_files(&self.source.folder, folder)
    }

    fn store(&self, tensor: &Tensor, pattern: Option<Pattern>) -> Result<Option<Stored<'_>>> {
        if tensor.precision().is_none() {
            return Ok(None);
        }
        let bytes = self.source.bytes(tensor);
        let own_mask = self.source.mask(tensor).filter(|_| tensor.pattern == pattern).map(Cow::from);
        let mask =
            own_mask.or_else(|| Some(values::mask_of(tensor.stored, &bytes, pattern?)?.into())).unwrap_or_default();
        let label = pattern.map_or([0, 0], |pattern| [pattern.kept(), pattern.group()]);
        let converted = (tensor.precision() != Some(self.precision))
            .then(|| copy::convert(tensor, &bytes, Some(self.precision)).map(Cow::into_owned));
        Ok(Some(Stored { weights: converted.transpose()?.map_or(bytes, Cow::from), label, mask }))
    }
}

/// A name for a tensor's file that stays in its folder, and differs from all others even where case is ignored.
fn file_name(tensor: &str, taken: &mut HashSet<String>) -> String {
    let safe = tensor.replace(|letter: char| letter.is_control() || "/\\:*?\"<>|".contains(letter), "_");
    let stem: String = safe.char_indices().take_while(|(at, _)| *at < 200).map(|(_, letter)| letter).collect();
    let mut names =
        (1..).map(|number: u64| if number == 1 { format!("{stem}.tb") } else { format!("{stem}~{number}.tb") });
    names.find(|name| taken.insert(name.to_lowercase())).unwrap_or_default()
}

/// A file of which every byte is read back and compared as it is written.
struct CheckedFile {
    path: std::path::PathBuf,
    writer: File,
    reader: File,
    length: u64,
}

impl CheckedFile {
    fn create(path: &Path) -> Result<Self> {
        let open = || Ok(Self { path: path.into(), writer: File::create(path)?, reader: File::open(path)?, length: 0 });
        open().map_err(cannot_write(path))
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let mut echo = vec![0; bytes.len().min(1 << 20)];
        for piece in bytes.chunks(1 << 20) {
            let echo = &mut echo[..piece.len()];
            self.writer
                .write_all(piece)
                .and_then(|()| self.reader.read_exact(echo))
                .map_err(cannot_write(&self.path))?;
            if echo != piece {
                return Err(tb::differs(&self.path));
            }
        }
        self.length += bytes.len() as u64;
        Ok(())
    }

    fn append_entry(&mut self, precision: Precision, Stored { weights, label, mask }: &Stored) -> Result<()> {
        [&tb::header(precision, label[0], label[1], weights, mask)[..], weights, mask]
            .into_iter()
            .try_for_each(|part| self.append(part))
    }
}
