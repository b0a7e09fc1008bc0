//! Finds the file of weights or the shard index that a model's folder is read from.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::config::read_small_text;
use super::shard::PICKLE_REMEDY;
use super::{BUNDLE, INDEX, WEIGHTS, has_extension, packed};
use crate::types::{Error, Result};

/// The weights of a PEFT adapter.
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";

/// A shard index.
#[derive(Deserialize)]
pub struct Index {
    pub weight_map: BTreeMap<String, String>,
}

impl Index {
    pub fn read(path: &Path) -> Result<Self> {
        serde_json::from_str(&read_small_text(path)?)
            .map_err(|error| Error::Model(format!("{} is damaged: {error}; fetch or write it again", path.display())))
    }

    /// The files that it names. `path` is its own, for an error.
    pub fn shard_names(&self, path: &Path) -> Result<Vec<String>> {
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

/// Saving a model into a folder again can leave an index of shards that are gone, or one file beside newer shards.
/// Like transformers, this takes `model.safetensors` first, unless the index counts that file as one shard of several.
pub fn find_weights(folder: &Path) -> Result<PathBuf> {
    let files: Vec<PathBuf> = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    let with_ending = |endings: &[&str]| -> Vec<&PathBuf> {
        files.iter().filter(|file| endings.iter().any(|ending| has_extension(file, ending))).collect()
    };
    let mut candidates = with_ending(&["safetensors"]);
    if candidates.len() > 1 {
        candidates.retain(|file| !file.ends_with(ADAPTER_WEIGHTS));
    }
    let (single, index) = (folder.join(WEIGHTS), folder.join(INDEX));
    let shards = Index::read(&index).and_then(|own| own.shard_names(&index)).unwrap_or_default();
    if shards.len() > 1 && shards.iter().any(|name| name == WEIGHTS) {
        return Ok(index);
    }
    let is_stale = !shards.is_empty() && !shards.iter().any(|name| folder.join(name).exists());
    let usual = [single, index, folder.join(packed::INDEX), folder.join(BUNDLE)].into_iter().find(|path| path.exists());
    let why = match (&candidates[..], usual) {
        ([only], usual) if is_stale || usual.is_none() => return Ok(only.to_path_buf()),
        (_, Some(usual)) => return Ok(usual),
        ([], _) if !with_ending(&["bin", "pt", "pth"]).is_empty() => {
            format!("holds only a pickle checkpoint; {PICKLE_REMEDY}")
        }
        ([], _) => format!("holds no {WEIGHTS} and no {INDEX}; name the folder of a model"),
        _ => format!("holds shards but no {INDEX}; fetch that file too"),
    };
    Err(Error::Model(format!("{} {why}", folder.display())))
}
