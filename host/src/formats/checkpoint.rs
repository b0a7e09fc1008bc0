//! A model's tensors, mapped from one safetensors file, from shards, or from a `.tb` or `.tbm`.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use rayon::prelude::*;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde::Deserialize;
use serde_json::{Map, Value};
use xxhash_rust::xxh3::xxh3_64;

use super::{BUNDLE, CONFIG, INDEX, SIDE_FILES, WEIGHTS, has_extension, read_json, tb, tbm};
use crate::types::{DType, Error, Pattern, Precision, Result};

/// One stored tensor.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// Its name.
    pub name: String,
    /// Its element type as stored.
    pub stored: Dtype,
    /// Its dimensions.
    pub shape: Vec<u64>,
    /// The pattern that its file claims for it.
    pub pattern: Option<Pattern>,
    pub(super) shard: usize,
    pub(super) range: Range<usize>,
    /// The mask of that pattern, if it is stored.
    pub(super) mask: Option<Range<usize>>,
}

impl Tensor {
    /// Its type, if devices compute with it.
    pub fn dtype(&self) -> Option<DType> {
        match self.stored {
            Dtype::F32 => Some(DType::F32),
            Dtype::F16 => Some(DType::F16),
            Dtype::BF16 => Some(DType::Bf16),
            _ => None,
        }
    }

    /// Its type, if it is a float that can be converted.
    pub fn precision(&self) -> Option<Precision> {
        [Precision::F32, Precision::F16, Precision::Bf16, Precision::F64]
            .into_iter()
            .find(|precision| precision.stored() == self.stored)
    }

    /// The number of its values.
    pub fn count(&self) -> u64 {
        self.shape.iter().product()
    }

    /// The length of its last dimension, along which groups run.
    pub fn width(&self) -> u64 {
        self.shape.last().copied().unwrap_or(1)
    }
}

pub(super) struct Shard {
    /// In a copy.
    pub name: String,
    pub path: PathBuf,
    pub map: Mmap,
    pub metadata: BTreeMap<String, String>,
}

/// A model's files, checked for length and mapped.
pub struct Checkpoint {
    /// Where its config and tokenizer would be.
    pub folder: PathBuf,
    /// The contents of config.json, if there is one.
    pub config: Option<Map<String, Value>>,
    pub(super) index: Option<PathBuf>,
    pub(super) shards: Vec<Shard>,
    tensors: Vec<Tensor>,
    by_name: HashMap<String, usize>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Index {
    fn shard_names(&self, path: &Path) -> Result<Vec<String>> {
        let names: BTreeSet<_> = self.weight_map.values().cloned().collect();
        match names.iter().find(|name| name.contains(['/', '\\', ':']) || !name.ends_with(".safetensors")) {
            Some(name) => Err(Error::Model(format!(
                "{} names {name:?}, which is no .safetensors file of its folder",
                path.display()
            ))),
            None => Ok(names.into_iter().collect()),
        }
    }
}

/// The files that an index names.
pub(super) fn shard_names(index: &Path) -> Result<Vec<String>> {
    read_json::<Index>(index)?.shard_names(index)
}

impl Checkpoint {
    /// Opens a folder, a shard index, or a `.safetensors`, `.tb` or `.tbm` file.
    pub fn open(path: &Path) -> Result<Self> {
        let entry = if path.is_dir() { find_weights(path)? } else { path.into() };
        let folder = entry.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        let config = folder.join(CONFIG);
        let mut checkpoint = Self {
            folder: folder.into(),
            config: config.exists().then(|| read_json(&config)).transpose()?,
            index: None,
            shards: Vec::new(),
            tensors: Vec::new(),
            by_name: HashMap::new(),
        };
        if has_extension(&entry, "tbm") || has_extension(&entry, "tb") {
            checkpoint.add_tensorbit_file(&entry)?;
        } else if has_extension(&entry, "json") {
            let index: Index = read_json(&entry)?;
            for name in index.shard_names(&entry)? {
                checkpoint.add_shard(&folder.join(&name), name)?;
            }
            if let Some((tensor, shard)) = index.weight_map.iter().find(|(tensor, _)| checkpoint.get(tensor).is_none())
            {
                return Err(Error::Model(format!(
                    "{} puts {tensor} in {shard}, which lacks it; fetch the model again",
                    entry.display()
                )));
            }
            checkpoint.index = Some(entry);
        } else {
            checkpoint.add_shard(&entry, WEIGHTS.into())?;
        }
        if checkpoint.tensors.is_empty() {
            return Err(Error::Model(format!("{} holds no tensors", path.display())));
        }
        Ok(checkpoint)
    }

    fn add_shard(&mut self, path: &Path, name: String) -> Result<()> {
        let map = map_file(path)?;
        let (length, header) = SafeTensors::read_metadata(&map).map_err(|error| explain(path, &map, &error))?;
        let header_bytes = size_of::<u64>() + length;
        let mut entries: Vec<_> = header.tensors().into_iter().collect();
        entries.sort_by(|a, b| (a.1.data_offsets, &a.0).cmp(&(b.1.data_offsets, &b.0)));
        for (name, info) in entries {
            let tensor = Tensor {
                name,
                stored: info.dtype,
                shape: info.shape.iter().map(|&length| length as u64).collect(),
                pattern: None,
                shard: self.shards.len(),
                range: header_bytes + info.data_offsets.0..header_bytes + info.data_offsets.1,
                mask: None,
            };
            self.add_tensor(path, tensor)?;
        }
        let metadata = header.metadata().iter().flatten().map(|(key, value)| (key.clone(), value.clone())).collect();
        self.shards.push(Shard { name, path: path.into(), map, metadata });
        Ok(())
    }

    fn add_tensorbit_file(&mut self, path: &Path) -> Result<()> {
        let map = map_file(path)?;
        let damaged =
            |why: String| Error::Model(format!("{} is truncated or damaged: {why}; write it again", path.display()));
        let tensors = if has_extension(path, "tb") {
            let name = path.file_stem().unwrap_or_default().to_string_lossy().into();
            let entry = tb::parse_file(&map).map_err(damaged)?;
            vec![entry.to_tensor(name, vec![entry.count], 0)]
        } else {
            let (tensors, config) = tbm::parse(&map).map_err(damaged)?;
            self.config = self.config.take().or(config);
            tensors
        };
        tensors.into_iter().try_for_each(|tensor| self.add_tensor(path, tensor))?;
        self.shards.push(Shard {
            name: WEIGHTS.into(),
            path: path.into(),
            map,
            metadata: [("format".into(), "pt".into())].into(),
        });
        Ok(())
    }

    fn add_tensor(&mut self, path: &Path, tensor: Tensor) -> Result<()> {
        if self.by_name.insert(tensor.name.clone(), self.tensors.len()).is_some() {
            return Err(Error::Model(format!("{} holds a second {}; keep one of them", path.display(), tensor.name)));
        }
        self.tensors.push(tensor);
        Ok(())
    }

    /// Whether it was read from a `.tb` or a `.tbm`.
    pub fn is_tensorbit(&self) -> bool {
        self.shards.iter().any(|shard| has_extension(&shard.path, "tb") || has_extension(&shard.path, "tbm"))
    }

    /// Every file that it is read from, or that a copy of it takes along.
    pub fn files(&self) -> Vec<PathBuf> {
        let side_files = SIDE_FILES.iter().map(|name| self.folder.join(name)).filter(|path| path.exists());
        self.shards.iter().map(|shard| shard.path.clone()).chain(self.index.clone()).chain(side_files).collect()
    }

    /// A hash of its tensors, its config and its tokenizer.
    pub fn digest(&self) -> String {
        let pieces = self.shards.par_iter().flat_map(|shard| shard.map.par_chunks(4 << 20)).map(xxh3_64);
        let mut hashes: Vec<u64> = pieces.collect();
        hashes.extend(
            [CONFIG, super::TOKENIZER, "tokenizer_config.json", "chat_template.jinja"]
                .map(|name| xxh3_64(&std::fs::read(self.folder.join(name)).unwrap_or_default())),
        );
        format!("{:016x}", xxh3_64(bytemuck::cast_slice(&hashes)))
    }

    /// All tensors, in the order of their bytes.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// A tensor by its name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.by_name.get(name).map(|&index| &self.tensors[index])
    }

    /// A tensor that must be there.
    pub fn require(&self, name: &str) -> Result<&Tensor> {
        let folder = self.folder.display();
        self.get(name)
            .ok_or_else(|| Error::Model(format!("the model in {folder} has no tensor {name}; is a shard missing?")))
    }

    /// The bytes of one of its tensors.
    pub fn bytes(&self, tensor: &Tensor) -> &[u8] {
        &self.shards[tensor.shard].map[tensor.range.clone()]
    }

    /// The mask that is stored with one of its tensors.
    pub fn mask(&self, tensor: &Tensor) -> Option<&[u8]> {
        Some(&self.shards[tensor.shard].map[tensor.mask.clone()?])
    }
}

fn map_file(path: &Path) -> Result<Mmap> {
    let fail = |cause: &dyn std::fmt::Display| {
        Error::Model(format!("cannot read {}: {cause}; is the model whole?", path.display()))
    };
    if !path.metadata().map_err(|error| fail(&error))?.is_file() {
        return Err(fail(&"it is not a file"));
    }
    // SAFETY: nothing here writes to an input. That no other program does is a documented limit.
    File::open(path).and_then(|file| unsafe { Mmap::map(&file) }).map_err(|error| fail(&error))
}

const PICKLE_REMEDY: &str = "load it in transformers and call save_pretrained, which writes safetensors";

fn find_weights(folder: &Path) -> Result<PathBuf> {
    if let Some(usual) = [WEIGHTS, INDEX, BUNDLE].map(|name| folder.join(name)).into_iter().find(|path| path.exists()) {
        return Ok(usual);
    }
    let files: Vec<PathBuf> = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    let ending = |wanted: &'static [&str]| {
        files
            .iter()
            .filter(move |file| file.extension().is_some_and(|found| wanted.iter().any(|wanted| found == *wanted)))
    };
    let why = match ending(&["safetensors"]).collect::<Vec<_>>()[..] {
        [only] => return Ok(only.clone()),
        [] if ending(&["bin", "pt", "pth"]).count() > 0 => format!("holds only a pickle checkpoint; {PICKLE_REMEDY}"),
        [] => format!("holds no {WEIGHTS} and no {INDEX}; name the folder of a model"),
        _ => format!("holds shards but no {INDEX}; fetch that file too"),
    };
    Err(Error::Model(format!("{} {why}", folder.display())))
}

fn explain(path: &Path, bytes: &[u8], error: &SafeTensorError) -> Error {
    use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
    let why = match error {
        _ if bytes.starts_with(b"version https://git-lfs") => "is a Git LFS pointer; run `git lfs pull`".into(),
        _ if bytes.starts_with(b"PK\x03\x04") => format!("is a pickle checkpoint; {PICKLE_REMEDY}"),
        _ if bytes.starts_with(b"GGUF") => "is a GGUF file; use the model's safetensors release".into(),
        HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer => {
            format!("is truncated or damaged: its {} bytes are not what its header says; fetch it again", bytes.len())
        }
        _ => format!("is not a valid safetensors file ({error}); fetch it again"),
    };
    Error::Model(format!("{} {why}", path.display()))
}
