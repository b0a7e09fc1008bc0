//! A result is made in a hidden folder, and takes its name only when it is whole.

use std::cell::Cell;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use super::cannot_write;
use super::destination::{Destination, MOVING, Replace};
use crate::types::{Error, Result};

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

/// What the result replaces, until the result has its name.
const OLD: &str = "old";

impl Destination {
    /// Opens an empty hidden folder. An unfinished job's is emptied only if the output may be replaced.
    pub fn stage(self) -> Result<Staged> {
        let staged = self.stage_as_it_is()?;
        if staged.is_resumable() && staged.destination.replace == Replace::Nothing {
            return Err(Error::Output(format!(
                "{} holds an unfinished job for this output; go on with --resume, or start again with --force",
                staged.workplace.display()
            )));
        }
        staged.empty().map(|()| staged)
    }

    /// Opens and locks the hidden folder, with whatever an earlier job left in it.
    pub fn stage_as_it_is(self) -> Result<Staged> {
        let workplace = self.workplace();
        let open = || {
            fs::create_dir_all(&workplace)?;
            if workplace.is_symlink() {
                return Err(io::Error::other(format!("{} is a link", workplace.display())));
            }
            File::options().append(true).create(true).open(workplace.join(LOCK))
        };
        let lock = open().map_err(cannot_write(&self.path))?;
        // A job that has just ended takes its folder along. Some file systems have no locks, and must do without.
        if matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) || !workplace.join(LOCK).exists() {
            return Err(Error::Output(format!(
                "another job is writing {}; wait for it, choose another --output, or give the ranks of one job --distributed",
                self.path.display()
            )));
        }
        let staged = Staged { destination: self, workplace, _lock: lock, folders: Cell::new(0), holds_data: false };
        // A job was killed while it moved its finished result into place.
        if staged.workplace.join(MOVING).exists() {
            staged.move_files_in().map_err(cannot_write(&staged.destination.path))?;
            staged.empty()?;
        }
        Ok(staged)
    }
}

impl Staged {
    /// The file that says how far a job has come.
    pub const RESUME_STATE: &str = "resume.json";

    /// The hidden folder.
    pub fn workplace(&self) -> &Path {
        &self.workplace
    }

    /// Where the result goes.
    pub fn destination(&self) -> &Path {
        &self.destination.path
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
        let path = &self.destination.path.clone();
        flush(new)?;
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(cannot_write(path))?;
        let is_inside = self.workplace == self.destination.workplace_inside();
        if self.destination.check_free().is_err() || (is_inside && !new.is_dir()) {
            self.holds_data = true;
            let why = if is_inside && !new.is_dir() { "is a folder that must stay" } else { "appeared meanwhile" };
            return Err(Error::Output(format!("{} {why}; the result is in {}", path.display(), new.display())));
        }
        remove(&self.workplace.join(OLD)).map_err(cannot_write(path))?;
        if is_inside {
            fs::rename(new, self.workplace.join(MOVING)).and_then(|()| self.move_files_in())
        } else {
            self.rename_into_place(new)
        }
        .map_err(cannot_write(path))?;
        self.empty()
    }

    fn rename_into_place(&mut self, new: &Path) -> io::Result<()> {
        let (path, old) = (&self.destination.path, self.workplace.join(OLD));
        let replaces = path.symlink_metadata().is_ok();
        if replaces {
            fs::rename(path, &old)?;
        }
        fs::rename(new, path).inspect_err(|_| self.holds_data = replaces && fs::rename(&old, path).is_err())
    }

    /// Fills an output folder that cannot itself be replaced. It may be cut short anywhere and run again.
    fn move_files_in(&self) -> io::Result<()> {
        let move_into =
            |folder: &Path, file: &Path| fs::rename(file, folder.join(file.file_name().unwrap_or_default()));
        let old = self.workplace.join(OLD);
        if !old.exists() {
            let gathered = old.with_extension("part");
            fs::create_dir_all(&gathered)?;
            self.destination.entries()?.iter().try_for_each(|file| move_into(&gathered, file))?;
            fs::rename(gathered, old)?;
        }
        let result = self.workplace.join(MOVING);
        let files = result.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        files.iter().try_for_each(|file| move_into(&self.destination.path, file))
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if !self.holds_data && !self.is_resumable() && !self.workplace.join(MOVING).exists() {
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
    let mut files = walkdir::WalkDir::new(path)
        .into_iter()
        .filter(|entry| !entry.as_ref().is_ok_and(|own| own.file_type().is_dir()));
    files.try_for_each(|file| File::options().write(true).open(file?.path())?.sync_all()).map_err(cannot_write(path))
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
