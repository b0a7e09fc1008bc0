//! A result is made in a hidden folder beside its name, and takes the name only when it is whole.

use std::cell::Cell;
use std::fs::{self, File};
use std::io;
use std::path::{Component, Path, PathBuf};

use tempfile::TempDir;

use super::cannot_write;
use crate::types::{Error, Result};

/// Where a result may go.
#[derive(Clone)]
pub struct Destination {
    /// Absolute, with links followed.
    path: PathBuf,
    may_replace: bool,
}

/// A result in the making. Dropped, it leaves nothing.
pub struct Staged {
    destination: Destination,
    workplace: TempDir,
    folders: Cell<u32>,
}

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

    /// Opens the hidden folder, on the file system that the result will stay on.
    pub fn stage(self) -> Result<Staged> {
        let open = || {
            let nearest =
                self.path.ancestors().skip(1).find(|folder| folder.exists()).ok_or(io::ErrorKind::NotFound)?;
            TempDir::with_prefix_in(".tb-prune-partial-", nearest)
        };
        Ok(Staged { workplace: open().map_err(cannot_write(&self.path))?, destination: self, folders: Cell::new(0) })
    }
}

impl Staged {
    /// An empty folder to fill.
    pub fn new_folder(&self) -> Result<PathBuf> {
        let folder = self.workplace.path().join(self.folders.replace(self.folders.get() + 1).to_string());
        fs::create_dir(&folder).map_err(cannot_write(&self.destination.path)).map(|()| folder)
    }

    /// Gives one of its folders, or a file in one, the result's name, once it is on disk.
    pub fn commit(mut self, new: &Path) -> Result<()> {
        let (path, old) = (&self.destination.path, self.workplace.path().join("old"));
        let prepare = || {
            let files = if new.is_dir() {
                new.read_dir()?.map(|file| Ok(file?.path())).collect::<io::Result<_>>()?
            } else {
                vec![new.into()]
            };
            files.iter().try_for_each(|file: &PathBuf| File::options().write(true).open(file)?.sync_all())?;
            path.parent().map_or(Ok(()), fs::create_dir_all)
        };
        prepare().map_err(cannot_write(path))?;
        if self.destination.is_taken() && !self.destination.may_replace {
            self.workplace.disable_cleanup(true);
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
            self.workplace.disable_cleanup(replaces && fs::rename(&old, path).is_err());
            cannot_write(path)(error)
        })
    }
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
