//! Brings the files that a job needs into the cache.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::StatusCode;

use super::client::{Client, Failure, Remote, header};
use super::{Cache, DatasetFile, Repository};
use crate::formats::checkpoint::shard_names;
use crate::formats::{CONFIG, INDEX, SIDE_FILES, WEIGHTS};
use crate::types::{Error, Level, Observer, Progress, Result, human_bytes};

const PICKLES: [&str; 2] = ["pytorch_model.bin", "pytorch_model.bin.index.json"];

/// Gives the model's folder.
pub fn model(repository: &Repository, cache: &Cache, observer: &dyn Observer) -> Result<PathBuf> {
    let download = Download { client: Client::new(repository, observer)?, cache };
    let config = download.require(&repository.revision, CONFIG)?;
    // A branch may move meanwhile.
    let commit = config.commit.clone();
    let (weights, mut files) = (download.weights(&commit)?, vec![config]);
    for name in SIDE_FILES.into_iter().filter(|&name| name != CONFIG) {
        match download.client.look_up(&commit, name)? {
            Some(file) => files.push(file),
            None => cache.note_absent(&commit, name).map_err(download.cannot_store())?,
        }
    }
    // The weights come last, so that a copy that has them is whole.
    files.extend(weights);
    download.all(&commit, &files)
}

/// Gives the file's path.
pub fn dataset_file(file: &DatasetFile, cache: &Cache, observer: &dyn Observer) -> Result<PathBuf> {
    let download = Download { client: Client::new(&file.repository, observer)?, cache };
    let remote = download.require(&file.repository.revision, &file.path)?;
    Ok(download.all(&remote.commit.clone(), &[remote])?.join(&file.path))
}

struct Download<'a> {
    client: Client<'a>,
    cache: &'a Cache,
}

impl Download<'_> {
    fn cannot_store(&self) -> impl Fn(io::Error) -> Error {
        |error| {
            let root = self.cache.root().display();
            Error::Output(format!("cannot write the cache {root}: {error}; make room there, or set HF_HOME"))
        }
    }

    fn require(&self, revision: &str, name: &str) -> Result<Remote> {
        let missing = || self.client.repository.unavailable(format_args!("it has no {name}; check the name"));
        self.client.look_up(revision, name)?.ok_or_else(missing)
    }

    fn weights(&self, commit: &str) -> Result<Vec<Remote>> {
        if let Some(file) = self.client.look_up(commit, WEIGHTS)? {
            return Ok(vec![file]);
        }
        if let Some(index) = self.client.look_up(commit, INDEX)? {
            self.one(commit, &index, &mut Progress::unseen(self.client.observer))?;
            let shards = shard_names(&self.cache.snapshot(commit).join(INDEX))?;
            return shards.iter().map(|shard| self.require(commit, shard)).collect();
        }
        for name in PICKLES {
            if self.client.look_up(commit, name)?.is_some() {
                return Err(self.client.repository.unavailable(
                    "it has only a pickle checkpoint; load it in transformers and call save_pretrained, which writes \
                     safetensors, or name a revision that has them, such as @refs/pr/1",
                ));
            }
        }
        Err(self.client.repository.unavailable(format_args!("it has no {WEIGHTS}; name its safetensors release")))
    }

    /// Gives the commit's folder.
    fn all(&self, commit: &str, files: &[Remote]) -> Result<PathBuf> {
        let (Client { repository, observer, .. }, folder) = (&self.client, self.cache.snapshot(commit));
        let missing = || files.iter().filter(|file| !folder.join(&file.name).is_file());
        let bytes = missing().filter_map(|file| file.bytes).fold(0, u64::saturating_add);
        observer.say(Level::Info, format!("downloading {} of {}", human_bytes(bytes), repository.id));
        let mut progress = Progress::start(*observer, "downloading", bytes);
        missing().try_for_each(|file| self.one(commit, file, &mut progress))?;
        self.cache.note_commit(&repository.revision, commit).map_err(self.cannot_store())?;
        Ok(folder)
    }

    fn one(&self, commit: &str, file: &Remote, progress: &mut Progress) -> Result<()> {
        let lock = self.cache.lock_file(&file.tag).map_err(self.cannot_store())?;
        let is_taken = || matches!(lock.try_lock(), Err(TryLockError::WouldBlock));
        if is_taken() {
            self.client.observer.say(Level::Info, format!("waiting for another download of {}", file.name));
            while is_taken() {
                self.client.pause(Duration::from_millis(200))?;
            }
        }
        let blob = self.cache.blob(&file.tag).map_err(self.cannot_store())?;
        if blob.is_file() {
            progress.advance(file.bytes.unwrap_or(0))?;
        } else {
            let (partial, mut counted) = (blob.with_added_extension("incomplete"), 0);
            // What comes a second time is not counted again.
            let mut count_to = |length: u64| {
                let new = length.saturating_sub(counted);
                counted += new;
                progress.advance(new)
            };
            self.client.persist(&file.name, || self.complete(file, &partial, &mut count_to))?;
            fs::rename(partial, blob).map_err(self.cannot_store())?;
        }
        self.cache.link(&file.tag, commit, &file.name).map_err(self.cannot_store())
    }

    /// Adds to what an earlier attempt, or an earlier job, has stored.
    fn complete(&self, file: &Remote, path: &Path, count_to: &mut dyn FnMut(u64) -> Result<()>) -> Result<(), Failure> {
        let mut partial = File::options().append(true).create(true).open(path).map_err(self.cannot_store())?;
        let stored = partial.metadata().map_err(self.cannot_store())?.len();
        let mut length = if Some(stored) < file.bytes { stored } else { 0 };
        let mut response = self.client.open(file, length)?;
        let goes_on = header(&response, "content-range").is_some_and(|at| at.starts_with(&format!("bytes {length}-")));
        if response.status() != StatusCode::PARTIAL_CONTENT || !goes_on {
            length = 0;
        }
        partial.set_len(length).map_err(self.cannot_store())?;
        let mut buffer = vec![0; 1 << 20];
        while length <= file.bytes.unwrap_or(u64::MAX) {
            match response.read(&mut buffer).map_err(|error| Failure::of_network(&error))? {
                0 => break,
                count => {
                    partial.write_all(&buffer[..count]).map_err(self.cannot_store())?;
                    length += count as u64;
                    count_to(length)?;
                }
            }
        }
        if let Some(bytes) = file.bytes.filter(|&bytes| bytes != length) {
            // A whole answer of another size is not this file, so nothing may be added to it.
            partial.set_len(0).map_err(self.cannot_store())?;
            return Err(Failure::Passing(format!("{length} bytes came in place of {bytes}"), None));
        }
        Ok(partial.sync_all().map_err(self.cannot_store())?)
    }
}
