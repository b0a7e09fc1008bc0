//! A result is made in a hidden folder beside its name, and takes the name only when it is whole.

use std::cell::Cell;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter};
use std::path::{Component, Path, PathBuf};

use super::cannot_write;
use crate::types::{Error, Result};

/// Where a result may go.
#[derive(Clone)]
pub struct Destination {
    /// Absolute, with links followed.
    path: PathBuf,
    may_replace: bool,
}

/// A result in the making, which no other job can have at the same time. Dropped, it leaves nothing unless it holds a
/// [`Self::RESUME_STATE`].
pub struct Staged {
    destination: Destination,
    workplace: PathBuf,
    /// The system frees it however the process ends.
    _lock: File,
    folders: Cell<u32>,
    holds_data: bool,
}

const LOCK: &str = "lock";

impl Destination {
    /// Refuses a path that is taken, unless `may_replace`, and always one whose replacement would remove an input.
    pub fn check(path: &Path, may_replace: bool, inputs: &[PathBuf]) -> Result<Self> {
        let refuse = |why: String| Err(Error::Output(format!("the output {} {why}", path.display())));
        let destination = Self { path: resolve(path).map_err(cannot_write(path))?, may_replace };
        let surroundings = [std::env::current_dir().ok(), std::env::home_dir()];
        for kept in inputs.iter().cloned().chain(surroundings.into_iter().flatten()) {
            // An input may be a link into the output, or a link in it to somewhere else.
            let link = kept
                .parent()
                .zip(kept.file_name())
                .and_then(|(folder, name)| Some(resolve(&folder.join(".")).ok()?.join(name)));
            if resolve(&kept).into_iter().chain(link).any(|place| place.starts_with(&destination.path)) {
                return refuse(format!("would replace {}; choose another --output", kept.display()));
            }
        }
        if destination.is_taken() && !may_replace {
            return refuse("exists; choose another --output, or replace it with --force".into());
        }
        Ok(destination)
    }

    /// An empty folder has nothing to lose.
    fn is_taken(&self) -> bool {
        self.path.symlink_metadata().is_ok() && !self.path.read_dir().is_ok_and(|mut entries| entries.next().is_none())
    }

    /// Opens an empty hidden folder. An unfinished job's is emptied only if the output may be replaced.
    pub fn stage(self) -> Result<Staged> {
        let staged = self.stage_as_it_is()?;
        if staged.is_resumable() && !staged.destination.may_replace {
            return Err(Error::Output(format!(
                "{} holds an unfinished job for this output; go on with --resume, or start again with --force",
                staged.workplace.display()
            )));
        }
        staged.empty().map(|()| staged)
    }

    /// Opens and locks the hidden folder, on the file system that the result will stay on.
    pub fn stage_as_it_is(self) -> Result<Staged> {
        let open = || {
            let nearest =
                self.path.ancestors().skip(1).find(|folder| folder.exists()).ok_or(io::ErrorKind::NotFound)?;
            let rest = self.path.strip_prefix(nearest).unwrap_or(&self.path).as_os_str().as_encoded_bytes();
            let workplace = nearest.join(format!(".tb-prune-partial-{:016x}", xxhash_rust::xxh3::xxh3_64(rest)));
            fs::create_dir_all(&workplace)?;
            if workplace.is_symlink() {
                return Err(io::Error::other(format!("{} is a link", workplace.display())));
            }
            File::options().append(true).create(true).open(workplace.join(LOCK)).map(|lock| (workplace, lock))
        };
        let (workplace, lock) = open().map_err(cannot_write(&self.path))?;
        // A job that has just ended takes its folder along. Some file systems have no locks, and must do without.
        if matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) || !workplace.join(LOCK).exists() {
            return Err(Error::Output(format!(
                "another job is writing {}; wait for it, or choose another --output",
                self.path.display()
            )));
        }
        Ok(Staged { destination: self, workplace, _lock: lock, folders: Cell::new(0), holds_data: false })
    }
}

impl Staged {
    /// The file that says how far a job has come.
    pub const RESUME_STATE: &str = "resume.json";

    /// The hidden folder.
    pub fn workplace(&self) -> &Path {
        &self.workplace
    }

    pub fn is_resumable(&self) -> bool {
        self.workplace.join(Self::RESUME_STATE).exists()
    }

    /// Removes all that is in it, the resume state first.
    pub fn empty(&self) -> Result<()> {
        let remove_all = || {
            remove(&self.workplace.join(Self::RESUME_STATE))?;
            for entry in self.workplace.read_dir()? {
                let path = entry?.path();
                if !path.ends_with(LOCK) {
                    remove(&path)?;
                }
            }
            Ok(())
        };
        remove_all().map_err(cannot_write(&self.workplace))
    }

    /// An empty folder to fill.
    pub fn new_folder(&self) -> Result<PathBuf> {
        let folder = self.workplace.join(self.folders.replace(self.folders.get() + 1).to_string());
        remove(&folder)
            .and_then(|()| fs::create_dir(&folder))
            .map_err(cannot_write(&self.destination.path))
            .map(|()| folder)
    }

    /// Gives one of its folders, or a file in one, the result's name, once it is on disk.
    pub fn commit(&mut self, new: &Path) -> Result<()> {
        let (path, old) = (&self.destination.path, self.workplace.join("old"));
        flush(new)?;
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(cannot_write(path))?;
        if self.destination.is_taken() && !self.destination.may_replace {
            self.holds_data = true;
            return Err(Error::Output(format!(
                "{} appeared meanwhile; the result is in {}",
                path.display(),
                new.display()
            )));
        }
        let replaces = path.symlink_metadata().is_ok();
        if replaces {
            fs::rename(path, &old).map_err(cannot_write(path))?;
        }
        fs::rename(new, path).map_err(|error| {
            self.holds_data = replaces && fs::rename(&old, path).is_err();
            cannot_write(path)(error)
        })?;
        self.empty()
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if !self.holds_data && !self.is_resumable() {
            fs::remove_dir_all(&self.workplace).ok();
        }
    }
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(about) if about.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

/// Waits until a file, or each of a folder's, is on disk.
pub fn flush(path: &Path) -> Result<()> {
    let one = |file: &Path| File::options().write(true).open(file)?.sync_all();
    let all = || path.read_dir()?.try_for_each(|file| one(&file?.path()));
    if path.is_dir() { all() } else { one(path) }.map_err(cannot_write(path))
}

/// Writes a file so that whenever the machine stops, it is there either as it was or whole.
pub fn replace_file(path: &Path, fill: impl FnOnce(&mut BufWriter<File>) -> Result<()>) -> Result<()> {
    let new = path.with_extension("new");
    let mut file = BufWriter::new(File::create(&new).map_err(cannot_write(path))?);
    fill(&mut file)?;
    file.into_inner()
        .map_err(io::Error::from)
        .and_then(|file| file.sync_all())
        .and_then(|()| fs::rename(new, path))
        .map_err(cannot_write(path))
}

/// An absolute path with links followed as far as it exists.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    let mut resolved = PathBuf::new();
    for component in std::path::absolute(path)?.components() {
        match component {
            Component::ParentDir => drop(resolved.pop()),
            other => resolved.push(other),
        }
        resolved = resolved.canonicalize().unwrap_or(resolved);
    }
    Ok(resolved)
}
