//! Brings the files that a job needs into the cache.

use std::cell::Cell;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::StatusCode;
use reqwest::blocking::Response;

use super::client::{Client, Failure, Remote, header};
use super::retry::{self, Background};
use super::{Cache, DatasetFile, Repository, checksum};
use crate::formats::checkpoint::shard_names;
use crate::formats::shard::MOST_JSON_BYTES;
use crate::formats::{CONFIG, INDEX, PICKLES, SIDE_FILES, WEIGHTS};
use crate::types::{Error, Level, Observer, Progress, Result, human_bytes};

/// Downloads a model, and returns its folder.
pub fn model(repository: &Repository, cache: &Cache, observer: &dyn Observer) -> Result<PathBuf> {
    let download = Download { client: Client::new(repository, observer)?, cache };
    let ModelFiles { commit, mut small, weights } = download.list_model()?;
    // The weights come last, so that a copy that has them is whole.
    small.extend(weights);
    download.all(&commit, &small)
}

/// Fills a folder with a model whose weight files have their real headers and sizes, but only holes for values.
pub fn outline(repository: &Repository, cache: &Cache, folder: &Path, observer: &dyn Observer) -> Result<()> {
    let download = Download { client: Client::new(repository, observer)?, cache };
    let ModelFiles { commit, small, weights } = download.list_model()?;
    let snapshot = download.all(&commit, &small)?;
    let cannot_write = |error| Error::Output(format!("cannot write {}: {error}; set TMPDIR", folder.display()));
    let index = weights.iter().all(|file| file.name != WEIGHTS).then_some(INDEX);
    for name in small.iter().map(|file| file.name.as_str()).chain(index) {
        fs::copy(snapshot.join(name), folder.join(name)).map_err(cannot_write)?;
    }
    for file in &weights {
        let header = download.client.retry(&file.name, &Cell::new(0), || download.safetensors_header(file))?;
        let no_size =
            || repository.unavailable(format_args!("the server gives no size for {}; leave out --dry-run", file.name));
        let (bytes, mut copy) =
            (file.bytes.ok_or_else(no_size)?, File::create(folder.join(&file.name)).map_err(cannot_write)?);
        copy.write_all(&header).and_then(|()| copy.set_len(bytes)).map_err(cannot_write)?;
    }
    Ok(())
}

/// Adds the named files to a commit whose weights are cached, or notes that it has none of that name. A job can run
/// without them, so a hub that cannot be reached is tried only once.
pub fn side_files(
    repository: &Repository,
    cache: &Cache,
    commit: &str,
    names: &[&str],
    observer: &dyn Observer,
) -> Result<()> {
    let mut download = Download { client: Client::new(repository, observer)?, cache };
    let usual_attempts = std::mem::replace(&mut download.client.attempts, 1);
    let files = download.existing(commit, names.iter().copied())?;
    download.client.attempts = usual_attempts;
    if files.is_empty() { Ok(()) } else { download.all(commit, &files).map(drop) }
}

/// Downloads a file of a data set, and returns its path.
pub fn dataset_file(file: &DatasetFile, cache: &Cache, observer: &dyn Observer) -> Result<PathBuf> {
    let download = Download { client: Client::new(&file.repository, observer)?, cache };
    let remote = download.require(&file.repository.revision, &file.path)?;
    Ok(download.all(&remote.commit.clone(), &[remote])?.join(&file.path))
}

/// The files of one commit that a job needs.
struct ModelFiles {
    commit: String,
    /// The config, the tokenizer and the like.
    small: Vec<Remote>,
    weights: Vec<Remote>,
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

    fn list_model(&self) -> Result<ModelFiles> {
        let config = self.require(&self.client.repository.revision, CONFIG)?;
        // All further requests name the commit, because a branch may move meanwhile.
        let commit = config.commit.clone();
        let (weights, mut small) = (self.weights(&commit)?, vec![config]);
        small.extend(self.existing(&commit, SIDE_FILES.into_iter().filter(|&name| name != CONFIG))?);
        Ok(ModelFiles { commit, small, weights })
    }

    /// Looks up files that a commit may lack, and notes in the cache those that it does lack.
    fn existing<'n>(&self, commit: &str, names: impl Iterator<Item = &'n str>) -> Result<Vec<Remote>> {
        let mut files = Vec::new();
        for name in names {
            match self.client.look_up(commit, name)? {
                Some(file) => files.push(file),
                None => self.cache.note_absent(commit, name).map_err(self.cannot_store())?,
            }
        }
        Ok(files)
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

    /// Downloads the files that the cache lacks, and returns the commit's folder.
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
                retry::pause(Duration::from_millis(200), self.client.observer)?;
            }
        }
        let blob = self.cache.blob(&file.tag).map_err(self.cannot_store())?;
        if blob.is_file() && self.is_intact(&blob, file)? {
            progress.advance(file.bytes.unwrap_or(0))?;
        } else {
            let partial = blob.with_added_extension("incomplete");
            self.fetch_intact(file, &partial, progress)?;
            fs::rename(partial, blob).map_err(self.cannot_store())?;
        }
        self.cache.link(&file.tag, commit, &file.name).map_err(self.cannot_store())
    }

    fn is_intact(&self, path: &Path, file: &Remote) -> Result<bool> {
        checksum::matches(path, &file.tag, self.client.observer)?.map_err(self.cannot_store())
    }

    /// Downloads a file, and once more if it fails its checksum, since an earlier job may have left a bad start.
    fn fetch_intact(&self, file: &Remote, path: &Path, progress: &mut Progress) -> Result<()> {
        for _ in 0..2 {
            let received = Cell::new(0);
            // Bytes that come a second time are not counted again.
            let mut count_to =
                |length: u64| progress.advance(length.saturating_sub(received.replace(length.max(received.get()))));
            self.client.retry(&file.name, &received, || self.complete(file, path, &mut count_to))?;
            if self.is_intact(path, file)? {
                return Ok(());
            }
            fs::remove_file(path).map_err(self.cannot_store())?;
            self.client
                .observer
                .say(Level::Warn, format!("{} does not match its checksum, and was discarded", file.name));
        }
        Err(self.client.repository.unavailable(format_args!(
            "{} failed its checksum twice; check any proxy and HF_ENDPOINT, and run this again",
            file.name
        )))
    }

    /// Adds to what an earlier attempt, or an earlier job, has stored.
    fn complete(&self, file: &Remote, path: &Path, count_to: &mut dyn FnMut(u64) -> Result<()>) -> Result<(), Failure> {
        let mut partial = File::options().append(true).create(true).open(path).map_err(self.cannot_store())?;
        let stored = partial.metadata().map_err(self.cannot_store())?.len();
        let mut length = if Some(stored) < file.bytes { stored } else { 0 };
        let response = self.client.open(file, (length > 0).then(|| format!("{length}-")).as_deref())?;
        let goes_on = header(&response, "content-range").is_some_and(|at| at.starts_with(&format!("bytes {length}-")));
        if response.status() != StatusCode::PARTIAL_CONTENT || !goes_on {
            length = 0;
        }
        partial.set_len(length).map_err(self.cannot_store())?;
        // One byte too many is enough to tell that the size is wrong.
        let most = file.bytes.map_or(u64::MAX, |bytes| (bytes - length).saturating_add(1));
        self.receive(response, most, |chunk| {
            partial.write_all(chunk).map_err(self.cannot_store())?;
            length += chunk.len() as u64;
            count_to(length)
        })?;
        if let Some(bytes) = file.bytes.filter(|&bytes| bytes != length) {
            // A whole answer of another size is not this file, so nothing may be added to it.
            partial.set_len(0).map_err(self.cannot_store())?;
            return Err(Failure::transient(format!("{length} bytes came in place of {bytes}")));
        }
        Ok(partial.sync_all().map_err(self.cannot_store())?)
    }

    /// Hands a response's body to `store` in chunks, up to `most` bytes of it.
    fn receive(
        &self,
        response: Response,
        most: u64,
        mut store: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<(), Failure> {
        let (mut body, mut buffer) = (response.take(most), vec![0; 1 << 20]);
        let chunks = Background::start(std::iter::from_fn(move || match body.read(&mut buffer) {
            Ok(0) => None,
            outcome => Some(outcome.map(|count| buffer[..count].to_vec())),
        }));
        while let Some(chunk) = chunks.next(self.client.observer)? {
            store(&chunk.map_err(|error| Failure::of_network(&error))?)?;
        }
        Ok(())
    }

    /// Fetches the start of a safetensors file: the length of its header in 8 bytes, and then the header.
    fn safetensors_header(&self, file: &Remote) -> Result<Vec<u8>, Failure> {
        // Both ranges start at 0, so they work with a server that ignores them too.
        let first_bytes = |count: u64| {
            let (response, mut bytes) = (self.client.open(file, Some(&format!("0-{}", count - 1)))?, Vec::new());
            self.receive(response, count, |chunk| {
                bytes.extend(chunk);
                Ok(())
            })?;
            Ok::<_, Failure>(bytes)
        };
        let start = first_bytes(8)?;
        // A length that is out of bounds is left for the reader of shards to explain.
        let length = start.first_chunk().map(|&bytes| u64::from_le_bytes(bytes));
        length.filter(|&length| length <= MOST_JSON_BYTES).map_or(Ok(start), |length| first_bytes(8 + length))
    }
}
