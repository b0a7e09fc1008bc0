//! Models by their Hugging Face name, through the cache that other tools share.

use std::env;
use std::path::{Path, PathBuf};

use super::checkpoint::shard_names;
use super::{CONFIG, INDEX, TOKENIZER, WEIGHTS};
use crate::types::{Error, Observer, Result};

/// `owner/name[@revision]`.
pub struct Repository {
    owner: String,
    pub name: String,
    revision: String,
}

impl Repository {
    /// `None` for what can only be a path.
    pub fn parse(text: &str) -> Option<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, "main"));
        let (owner, name) = id.split_once('/')?;
        let is_word = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        let is_file = [".safetensors", ".json", ".tb", ".tbm"].iter().any(|extension| name.ends_with(extension));
        (is_word(owner) && is_word(name) && revision.split('/').all(is_word) && !is_file).then(|| Self {
            owner: owner.into(),
            name: name.into(),
            revision: revision.into(),
        })
    }

    /// The folder of its files. A whole copy in the cache is used without asking the hub.
    pub fn fetch(&self, observer: &dyn Observer) -> Result<PathBuf> {
        if let Some(folder) = self.cached().filter(|folder| is_whole(folder)) {
            return Ok(folder);
        }
        let offline = env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()));
        if offline {
            return Err(
                self.unavailable("it is not in the cache, and HF_HUB_OFFLINE is set; unset that, or name a folder")
            );
        }
        self.download(observer)
    }

    fn cached(&self) -> Option<PathBuf> {
        let variable = |name| env::var_os(name).map(PathBuf::from);
        let user_cache = variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = variable("HF_HOME").or_else(|| Some(user_cache?.join("huggingface")));
        let cache = variable("HF_HUB_CACHE")
            .or_else(|| variable("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(home?.join("hub")))?;
        let folder = cache.join(format!("models--{}--{}", self.owner, self.name));
        let commit = std::fs::read_to_string(folder.join("refs").join(&self.revision)).unwrap_or(self.revision.clone());
        Some(folder.join("snapshots").join(commit.trim()))
    }

    fn unavailable(&self, why: &str) -> Error {
        Error::Model(format!("{}/{} is no folder here, and cannot be had from the hub: {why}", self.owner, self.name))
    }

    #[cfg(not(feature = "hub"))]
    fn download(&self, _: &dyn Observer) -> Result<PathBuf> {
        Err(self.unavailable("this build lacks the `hub` feature; download it with another tool"))
    }

    #[cfg(feature = "hub")]
    fn download(&self, observer: &dyn Observer) -> Result<PathBuf> {
        use hf_hub::{HFClient, HFError};

        use crate::types::{Level, Progress};

        let explain = |error: HFError| {
            self.unavailable(&match error {
                HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
                    "it does not exist, or is gated or private; check the name, accept its terms and set HF_TOKEN"
                        .into()
                }
                HFError::RevisionNotFound { .. } => format!("it has no revision {}", self.revision),
                other => format!("{other}; check the network, or name a folder"),
            })
        };
        let repository = HFClient::builder().build_sync().map_err(explain)?.model(&self.owner, &self.name);
        let get = |file: &str| match repository.download_file().filename(file).revision(&self.revision).send() {
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            result => result.map(Some).map_err(explain),
        };
        let need =
            |file: &str| get(file)?.ok_or_else(|| self.unavailable(&format!("it has no {file}; check the name")));

        let config = need(CONFIG)?;
        observer.say(Level::Info, format!("downloading {}/{}", self.owner, self.name));
        // The weights come last, so that a copy that has them is whole.
        for file in &super::SIDE_FILES[1..] {
            get(file)?;
            observer.stop_if_cancelled()?;
        }
        let shards = get(INDEX)?.map_or(Ok(vec![WEIGHTS.into()]), |index| shard_names(&index))?;
        let mut progress = Progress::start(observer, "downloading", shards.len() as u64);
        for shard in shards {
            need(&shard)?;
            progress.advance(1)?;
        }
        Ok(config.with_file_name(""))
    }
}

fn is_whole(folder: &Path) -> bool {
    let shards = shard_names(&folder.join(INDEX)).unwrap_or(vec![WEIGHTS.into()]);
    shards.iter().map(String::as_str).chain([CONFIG, TOKENIZER]).all(|file| folder.join(file).is_file())
}

#[cfg(test)]
mod tests {
    use super::Repository;

    #[test]
    fn paths_are_not_hub_names() {
        let parsed = Repository::parse("Org-1/model_2.5@refs/pr/7").unwrap();
        assert_eq!([parsed.owner, parsed.name, parsed.revision], ["Org-1", "model_2.5", "refs/pr/7"]);
        for path in ["model", "./model", "../model", "/a/b", "a/b/c", "a/", "a/b.safetensors", "a/b@../c", "a b/c"] {
            assert!(Repository::parse(path).is_none(), "{path}");
        }
    }
}
