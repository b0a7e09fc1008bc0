//! A model's tensors, mapped from one safetensors file, from shards, packed or not, or from a `.tb`, `.tbm` or GGUF file.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rayon::prelude::*;
use serde_json::{Map, Value};
use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_64;

use super::shard::{Shard, map_file};
use super::side_files::side_files;
use super::tensor::{Encoding, mark_transposed};
use super::weight_files::{ADAPTER_WEIGHTS, Index, find_weights};
use super::{CONFIG, Tensor, WEIGHTS, compressed_tensors, config, gguf, has_extension, packed, scaled_fp8, tb, tbm};
use crate::types::{Error, Result};

const MOST_TENSORS: usize = 500_000;
const ADAPTER_CONFIG: &str = "adapter_config.json";
const MERGE_REMEDY: &str = "with PEFT's merge_and_unload and save_pretrained";

/// A model's files, checked for length and mapped.
pub struct Checkpoint {
    /// Where its config and tokenizer would be.
    pub folder: PathBuf,
    /// The contents of config.json, if there is one.
    pub config: Option<Map<String, Value>>,
    /// Whether only its headers were downloaded, for a dry run. Its values then read as zeros, and tell nothing.
    pub(crate) is_outline: bool,
    pub(super) index: Option<PathBuf>,
    pub(super) shards: Vec<Shard>,
    tensors: Vec<Tensor>,
    by_name: HashMap<String, usize>,
    /// The folder into which a GGUF file's config and tokenizer were unpacked.
    unpacked: Option<TempDir>,
    digest: OnceLock<String>,
}

/// The files that an index names.
pub(super) fn shard_names(index: &Path) -> Result<Vec<String>> {
    Index::read(index)?.shard_names(index)
}

impl Checkpoint {
    /// Opens a folder, a shard index, or a `.safetensors`, `.tb`, `.tbm` or `.gguf` file.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, |own| compressed_tensors::read(own).or_else(|| scaled_fp8::read(own)))
    }

    /// The same, but fp8 layers of compressed-tensors read as floats even where a grid describes them.
    pub(crate) fn open_as_original(path: &Path) -> Result<Self> {
        Self::open_with(path, |own| scaled_fp8::read(own).or_else(|| compressed_tensors::read(own)))
    }

    /// `join` gives the tensors of a checkpoint that stores some in several parts.
    fn open_with(path: &Path, join: impl Fn(&Self) -> Option<Vec<Tensor>>) -> Result<Self> {
        let entry = if path.is_dir() { find_weights(path)? } else { path.into() };
        let gguf = has_extension(&entry, "gguf").then(|| gguf::read(&entry)).transpose()?;
        let beside = entry.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        let folder = &gguf.as_ref().map_or(beside, |file| file.side_files.path()).to_owned();
        let config = folder.join(CONFIG);
        let mut checkpoint = Self {
            folder: folder.into(),
            config: config.exists().then(|| config::read(&config)).transpose()?,
            is_outline: false,
            index: None,
            shards: Vec::new(),
            tensors: Vec::new(),
            by_name: HashMap::new(),
            unpacked: None,
            digest: OnceLock::new(),
        };
        if let Some(gguf::Contents { map, tensors, side_files }) = gguf {
            checkpoint.add_one_file(&entry, map, tensors)?;
            checkpoint.unpacked = Some(side_files);
        } else if has_extension(&entry, "tbm") || has_extension(&entry, "tb") {
            checkpoint.add_tensorbit_file(&entry)?;
        } else if has_extension(&entry, "json") {
            let index = Index::read(&entry)?;
            for name in index.shard_names(&entry)? {
                if !folder.join(&name).exists() {
                    let remedy = "fetch that shard, or remove the index if it is left from an earlier save";
                    let index = entry.display();
                    return Err(Error::Model(format!("the index {index} names {name}, which is not there; {remedy}")));
                }
                checkpoint.add_shard(&folder.join(&name), name)?;
            }
            if let Some((tensor, shard)) = index.weight_map.iter().find(|(name, _)| checkpoint.get(name).is_none()) {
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
        if let Some(joined) = join(&checkpoint) {
            checkpoint.by_name = joined.iter().enumerate().map(|(index, own)| (own.name.clone(), index)).collect();
            checkpoint.tensors = joined;
        }
        if checkpoint.is_quantized() || checkpoint.is_scaled_fp8() {
            // Its tensors now tell how they are quantized, and a copy may store them in another way.
            checkpoint.config.iter_mut().for_each(|config| drop(config.shift_remove(compressed_tensors::KEY)));
        }
        mark_transposed(&mut checkpoint.tensors);
        Ok(checkpoint)
    }

    fn add_shard(&mut self, path: &Path, name: String) -> Result<()> {
        let (mut shard, tensors) = Shard::open(path, name, self.shards.len())?;
        packed::read(&mut shard, tensors)?.into_iter().try_for_each(|tensor| self.add_tensor(path, tensor))?;
        self.shards.push(shard);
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
        self.add_one_file(path, map, tensors)
    }

    /// Adds a file that is not safetensors, and that a copy turns into one shard.
    fn add_one_file(&mut self, path: &Path, map: memmap2::Mmap, tensors: Vec<Tensor>) -> Result<()> {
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
        if self.tensors.len() == MOST_TENSORS {
            return Err(Error::Model(format!(
                "{} brings the model over {MOST_TENSORS} tensors; is it a model?",
                path.display()
            )));
        }
        self.tensors.push(tensor);
        Ok(())
    }

    /// Whether it was read from a `.tb` or a `.tbm`.
    pub fn is_tensorbit(&self) -> bool {
        self.shards.iter().any(|shard| has_extension(&shard.path, "tb") || has_extension(&shard.path, "tbm"))
    }

    /// Whether it has packed tensors.
    pub fn is_packed(&self) -> bool {
        self.tensors.iter().any(|tensor| matches!(tensor.encoding, Encoding::Packed(_)))
    }

    /// Whether it was read from the packed format, whose tensors may also be quantized or plain.
    pub fn has_packed_files(&self) -> bool {
        self.shards.iter().any(|shard| shard.path.to_string_lossy().ends_with(packed::ENDINGS[1]))
    }

    /// Whether it was read from a GGUF file.
    pub fn is_gguf(&self) -> bool {
        self.unpacked.is_some()
    }

    /// Its folder, or its GGUF file, whose [`folder`](Self::folder) is a temporary one.
    pub fn location(&self) -> &Path {
        self.shards.first().filter(|_| self.is_gguf()).map_or(&self.folder, |file| &file.path)
    }

    /// Whether it has quantized tensors.
    pub fn is_quantized(&self) -> bool {
        self.tensors.iter().any(|tensor| tensor.grid().is_some())
    }

    /// Whether it was published in fp8, and reads as floats.
    pub fn is_scaled_fp8(&self) -> bool {
        self.tensors.iter().any(|tensor| matches!(tensor.encoding, Encoding::ScaledFp8(_)))
    }

    /// Fails unless its tensors are a model's own weights. An adapter's factors are not, and neither are the codes of
    /// a quantized format that is not read here.
    pub fn require_plain_weights(&self) -> Result<()> {
        let is_factor = |tensor: &Tensor| tensor.name.contains(".lora_");
        if self.shards.iter().all(|shard| shard.path.ends_with(ADAPTER_WEIGHTS)) || self.tensors.iter().all(is_factor) {
            let adapter = config::read(&self.folder.join(ADAPTER_CONFIG)).unwrap_or_default();
            let base = adapter.get("base_model_name_or_path").and_then(Value::as_str).unwrap_or("its base model");
            return Err(Error::Model(format!(
                "{} holds an adapter, and no model; merge it into {base} {MERGE_REMEDY}",
                self.folder.display()
            )));
        }
        let key = ["quantization_config", "quantization"]
            .into_iter()
            .find(|&key| self.config.as_ref().and_then(|config| config.get(key)).is_some_and(|value| !value.is_null()));
        let is_scale = |name: &&str| {
            [".qweight", ".weight_scale", ".weight_scale_inv", ".weight_packed", ".absmax", ".SCB"]
                .iter()
                .any(|end| name.ends_with(end))
        };
        match key.or_else(|| self.tensors.iter().map(|tensor| tensor.name.as_str()).find(is_scale)) {
            Some(sign) => Err(Error::Model(format!(
                "{sign} marks {} as quantized in a way that tb-prune does not read; give its 16-bit original",
                self.folder.display()
            ))),
            None => Ok(()),
        }
    }

    /// A warning, if its folder also holds an adapter. transformers would apply that, and nothing here does.
    pub fn ignored_adapter(&self) -> Option<String> {
        let folder = self.folder.display();
        (self.folder.join(ADAPTER_CONFIG).exists() && self.require_plain_weights().is_ok())
            .then(|| format!("the adapter in {folder} is left out; to include it, merge it first {MERGE_REMEDY}"))
    }

    /// Whether the model's own forward pass leaves a tensor of a block out. It is then in a block for multi-token prediction,
    /// which drafts for speculative decoding, or it is for the keys and values of a block that reads another's.
    pub fn is_unused(&self, tensor: &Tensor) -> bool {
        let config = self.config.as_ref().map(|all| all.get("text_config").and_then(Value::as_object).unwrap_or(all));
        let count = |key| config.and_then(|config| config.get(key)?.as_u64()).unwrap_or(0);
        let is_from = |first| tensor.block_index().is_some_and(|own| own >= first);
        let (blocks, sharing) = (count("num_hidden_layers"), count("num_kv_shared_layers"));
        let makes_kv = [".k_proj.", ".v_proj."].iter().any(|layer| tensor.name.contains(layer));
        tensor.name.starts_with("mtp.")
            || count("num_nextn_predict_layers") > 0 && is_from(blocks)
            || sharing > 0 && makes_kv && is_from(blocks.saturating_sub(sharing))
    }

    /// Every file that it is read from, or that a copy of it takes along.
    pub fn files(&self) -> Vec<PathBuf> {
        let side_files = side_files(&self.folder).into_iter().map(|name| self.folder.join(name));
        self.shards.iter().map(|shard| shard.path.clone()).chain(self.index.clone()).chain(side_files).collect()
    }

    /// A hash of its tensors, its config and its tokenizer. Only the first call reads them.
    pub fn digest(&self) -> String {
        self.digest.get_or_init(|| self.hash_files()).clone()
    }

    fn hash_files(&self) -> String {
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

    /// The tensor that a name in its index stands for, or is a part of.
    pub(super) fn owner(&self, name: &str) -> Option<&Tensor> {
        self.get(name).or_else(|| self.get(compressed_tensors::owner(name)?).filter(|own| own.grid().is_some()))
    }

    /// A tensor that must be there.
    pub fn require(&self, name: &str) -> Result<&Tensor> {
        let folder = self.folder.display();
        self.get(name)
            .ok_or_else(|| Error::Model(format!("the model in {folder} has no tensor {name}; is a shard missing?")))
    }
}
