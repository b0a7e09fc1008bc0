//! Models and text by their Hugging Face names, through the cache that other tools share.

mod cache;
#[cfg(feature = "hub")]
mod client;
#[cfg(feature = "hub")]
mod download;
mod name;

use std::env;
use std::path::{Path, PathBuf};

use cache::Cache;
pub use name::{DatasetFile, Repository};

use super::checkpoint::shard_names;
use super::{CONFIG, INDEX, TOKENIZER, WEIGHTS};
use crate::types::{Error, Observer, Result};

impl Repository {
    /// The folder of a model's files. A whole copy in the cache is used without asking the hub.
    pub fn fetch(&self, observer: &dyn Observer) -> Result<PathBuf> {
        let cache = Cache::of(self)?;
        let commit = cache.commit_of(&self.revision);
        let folder = cache.snapshot(&commit);
        let lacks_nothing = folder.join(TOKENIZER).is_file() || cache.is_known_absent(&commit, TOKENIZER);
        if has_weights(&folder) && (lacks_nothing || is_offline()) {
            return Ok(folder);
        }
        self.require_online()?;
        download::model(self, &cache, observer)
    }

    fn require_online(&self) -> Result<()> {
        match is_offline() {
            true => Err(self.unavailable("it is not in the cache, and HF_HUB_OFFLINE is set; unset that")),
            false => Ok(()),
        }
    }

    fn unavailable(&self, why: impl std::fmt::Display) -> Error {
        match self.is_dataset {
            true => Error::Text(format!("the data set {} cannot be had from the hub: {why}", self.id)),
            false => {
                Error::Model(format!("there is no model at {}, and it cannot be had from the hub: {why}", self.id))
            }
        }
    }
}

impl DatasetFile {
    /// Its path in the cache. A copy that is there is used without asking the hub.
    pub fn fetch(&self, observer: &dyn Observer) -> Result<PathBuf> {
        let cache = Cache::of(&self.repository)?;
        let path = cache.snapshot(&cache.commit_of(&self.repository.revision)).join(&self.path);
        if path.is_file() {
            return Ok(path);
        }
        self.repository.require_online()?;
        download::dataset_file(self, &cache, observer)
    }
}

fn is_offline() -> bool {
    env::var("HF_HUB_OFFLINE").is_ok_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

fn has_weights(folder: &Path) -> bool {
    let has = |file: &str| folder.join(file).is_file();
    has(CONFIG)
        && (has(WEIGHTS) || shard_names(&folder.join(INDEX)).is_ok_and(|all| all.iter().all(|shard| has(shard))))
}

#[cfg(not(feature = "hub"))]
mod download {
    use super::*;

    pub fn model(repository: &Repository, _: &Cache, _: &dyn Observer) -> Result<PathBuf> {
        Err(repository.unavailable("this build lacks the `hub` feature; download it with another tool"))
    }

    pub fn dataset_file(file: &DatasetFile, cache: &Cache, observer: &dyn Observer) -> Result<PathBuf> {
        model(&file.repository, cache, observer)
    }
}
