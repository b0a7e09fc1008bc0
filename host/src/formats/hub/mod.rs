//! Models and text by their Hugging Face names, through the cache that other tools share.

mod cache;
#[cfg(feature = "hub")]
mod checksum;
#[cfg(feature = "hub")]
mod client;
#[cfg(feature = "hub")]
mod download;
mod environment;
mod name;
#[cfg(feature = "hub")]
mod retry;

use std::path::{Path, PathBuf};

use cache::Cache;
pub use name::{DatasetFile, Repository};

use super::checkpoint::shard_names;
use super::side_files::wanted_side_files;
use super::{CONFIG, INDEX, TOKENIZER, WEIGHTS};
use crate::types::{Error, Level, Observer, Result};

/// The side files without which a model behaves differently.
const ESSENTIAL_FILES: [&str; 4] =
    [TOKENIZER, "tokenizer_config.json", "chat_template.jinja", "generation_config.json"];

impl Repository {
    /// Returns the folder of a model's files. A whole copy in the cache is used without asking the hub.
    pub fn fetch(&self, observer: &dyn Observer) -> Result<PathBuf> {
        let cache = Cache::of(self)?;
        if !self.is_cached()? {
            self.require_online()?;
            download::model(self, &cache, observer)?;
        }
        let commit = cache.commit_of(&self.revision);
        let folder = cache.snapshot(&commit);
        // Other tools fetch only the files that they need, so the weights say nothing about the rest. A side file that
        // arrives may name further ones.
        let is_unknown = |name: &&str| !folder.join(name).is_file() && !cache.is_known_absent(&commit, name);
        let mut asked = Vec::new();
        let why: String = loop {
            let wanted = wanted_side_files(&folder);
            let unknown: Vec<_> =
                wanted.iter().filter(|name| !asked.contains(*name)).map(String::as_str).filter(is_unknown).collect();
            match environment::offline_variable() {
                _ if unknown.is_empty() => return Ok(folder),
                Some(variable) => break format!("{variable} is set"),
                None => match download::side_files(self, &cache, &commit, &unknown, observer) {
                    Ok(()) => asked = wanted,
                    Err(error) if matches!(error, Error::Cancelled) || is_unknown(&TOKENIZER) => return Err(error),
                    Err(error) => break error.to_string().rsplit("from the hub: ").next().unwrap_or_default().into(),
                },
            }
        };
        let code = wanted_side_files(&folder).into_iter().filter(|name| name.ends_with(".py")).collect::<Vec<_>>();
        let essential = ESSENTIAL_FILES
            .into_iter()
            .chain(code.iter().map(String::as_str))
            .filter(is_unknown)
            .collect::<Vec<_>>()
            .join(", ");
        if !essential.is_empty() {
            let id = &self.id;
            observer.say(Level::Warn, format!("the cache has no {essential} for {id}, and the hub may have: {why}"));
        }
        Ok(folder)
    }

    /// Whether the cache has all of the model's weights.
    pub fn is_cached(&self) -> Result<bool> {
        let cache = Cache::of(self)?;
        Ok(has_weights(&cache.snapshot(&cache.commit_of(&self.revision))))
    }

    /// Fills a folder with the model's files, except that its weights are not downloaded and read as zeros.
    pub fn fetch_outline(&self, folder: &Path, observer: &dyn Observer) -> Result<()> {
        self.require_online()?;
        download::outline(self, &Cache::of(self)?, folder, observer)
    }

    fn require_online(&self) -> Result<()> {
        match environment::offline_variable() {
            Some(name) => Err(self.unavailable(format_args!("it is not in the cache, and {name} is set; unset that"))),
            None => Ok(()),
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
    /// Returns the file's path in the cache. A copy that is there is used without asking the hub.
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

    pub fn outline(repository: &Repository, cache: &Cache, _: &Path, observer: &dyn Observer) -> Result<()> {
        model(repository, cache, observer).map(drop)
    }

    pub fn side_files(
        repository: &Repository,
        cache: &Cache,
        _: &str,
        _: &[&str],
        observer: &dyn Observer,
    ) -> Result<()> {
        model(repository, cache, observer).map(drop)
    }

    pub fn dataset_file(file: &DatasetFile, cache: &Cache, observer: &dyn Observer) -> Result<PathBuf> {
        model(&file.repository, cache, observer)
    }
}
