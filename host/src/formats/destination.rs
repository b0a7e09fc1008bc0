//! The path of a result: whether it can be written, and what may be lost by writing it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use super::{BUNDLE, CONFIG, INDEX, PICKLES, cannot_write, has_extension, packed, tb};
use crate::types::{Error, Result};

const WORKPLACE_PREFIX: &str = ".tb-prune-partial-";
/// In a workplace inside the output: the finished result, while its files are being moved out to the output.
pub(super) const MOVING: &str = "result";

/// What a result may replace. An empty folder has nothing to lose, so it never counts as being there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Replace {
    Nothing,
    /// A model's folder or a file of weights, but not through a link.
    Model,
    /// Any one file.
    File,
}

impl Replace {
    /// The rule for a model's output, with or without `--force`.
    pub fn model_if(is_forced: bool) -> Self {
        if is_forced { Self::Model } else { Self::Nothing }
    }
}

/// Where a result may go.
#[derive(Clone)]
pub struct Destination {
    /// As the user wrote it.
    given: PathBuf,
    /// Absolute, with links followed.
    pub(super) path: PathBuf,
    pub(super) replace: Replace,
}

impl Destination {
    /// Refuses a path that is taken by more than may be replaced, and what [`Self::check_path`] refuses.
    pub fn check(path: &Path, replace: Replace, inputs: &[PathBuf]) -> Result<Self> {
        let destination = Self::check_path(path, replace, inputs)?;
        destination.check_free().map(|()| destination)
    }

    /// Refuses a path that cannot be written, or whose replacement would remove an input, the working folder or the
    /// home folder.
    pub fn check_path(path: &Path, replace: Replace, inputs: &[PathBuf]) -> Result<Self> {
        let destination = Self { given: path.into(), path: resolve(path).map_err(cannot_write(path))?, replace };
        let surroundings = [std::env::current_dir().ok(), std::env::home_dir()];
        for kept in inputs.iter().cloned().chain(surroundings.into_iter().flatten()) {
            // An input may be a link into the output, or a link in it to somewhere else.
            let link = kept
                .parent()
                .zip(kept.file_name())
                .and_then(|(folder, name)| Some(resolve(&folder.join(".")).ok()?.join(name)));
            if resolve(&kept).into_iter().chain(link).any(|place| place.starts_with(&destination.path)) {
                return destination.refuse(&format!("would replace {}; choose another --output", kept.display()));
            }
        }
        destination.workplace().parent().map_or(Ok(()), can_write_in).map_err(cannot_write(path))?;
        Ok(destination)
    }

    /// Refuses a path that is taken by more than may be replaced.
    pub fn check_free(&self) -> Result<()> {
        if !self.is_taken() {
            return Ok(());
        }
        // The components leave out a last slash, through which the link would be followed.
        let is_link = self.given.components().collect::<PathBuf>().is_symlink();
        match self.replace {
            Replace::Nothing => self.refuse("exists; choose another --output, or replace it with --force"),
            Replace::File if self.path.is_dir() => self.refuse("is a folder; name a file"),
            Replace::Model if is_link => self.refuse(&format!(
                "is a link to {}, and nothing is replaced through a link; name that path itself, or remove the link",
                self.path.display()
            )),
            Replace::Model if !self.holds_model() => self.refuse(
                "is not a model, and --force replaces nothing else; remove it yourself, or choose another --output",
            ),
            Replace::File | Replace::Model => Ok(()),
        }
    }

    /// The path, made absolute.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn refuse<T>(&self, why: &str) -> Result<T> {
        Err(Error::Output(format!("the output {} {why}", self.given.display())))
    }

    /// Whether there is anything at the path that writing it would lose.
    pub fn is_taken(&self) -> bool {
        match self.entries() {
            // The files of a result that a killed job had begun to move in are ours.
            Ok(entries) => !entries.is_empty() && !self.workplace_inside().join(MOVING).exists(),
            Err(_) => self.path.symlink_metadata().is_ok(),
        }
    }

    /// What the folder at the path holds, apart from a job's own hidden folder.
    pub(super) fn entries(&self) -> io::Result<Vec<PathBuf>> {
        let (workplace, all) = (self.workplace_inside(), self.path.read_dir()?);
        all.map(|entry| Ok(entry?.path())).filter(|entry| entry.as_ref().ok() != Some(&workplace)).collect()
    }

    /// A folder counts if it has an index or a `.tbm`, or weights beside a config or a report, or weights alone. One
    /// stray file of weights does not make a folder of other work a model.
    fn holds_model(&self) -> bool {
        let Ok(entries) = self.entries() else {
            return is_tb_file(&self.path) || ["safetensors", "gguf"].iter().any(|end| has_extension(&self.path, end));
        };
        let has = |name: &str| self.path.join(name).is_file();
        let has_weights = entries.iter().any(|file| has_extension(file, "safetensors")) || PICKLES.into_iter().any(has);
        [INDEX, packed::INDEX, BUNDLE].into_iter().any(has)
            || (has_weights && (has(CONFIG) || has("report.json")))
            || entries.iter().all(|file| has_extension(file, "safetensors"))
    }

    /// The hidden folder in which the result is made. It is on the file system that the result will stay on.
    pub fn workplace(&self) -> PathBuf {
        let in_folder = |folder: &Path| {
            let rest = self.path.strip_prefix(folder).unwrap_or(&self.path).as_os_str().as_encoded_bytes();
            folder.join(format!("{WORKPLACE_PREFIX}{:016x}", xxhash_rust::xxh3::xxh3_64(rest)))
        };
        // A rename can replace neither a mount point nor a folder whose parent is read-only.
        let has_fixed_parent = || self.path.parent().is_some_and(|parent| can_write_in(parent).is_err());
        if self.path.is_dir() && (is_mount_point(&self.path) || has_fixed_parent()) {
            return self.workplace_inside();
        }
        // A job that began before the output's parent existed has its folder further up.
        let begun = self.path.ancestors().map(in_folder).find(|workplace| workplace.exists());
        begun.unwrap_or_else(|| in_folder(self.path.ancestors().skip(1).find(|own| own.exists()).unwrap_or(&self.path)))
    }

    /// The hidden folder of a job that has to fill the output folder in place.
    pub(super) fn workplace_inside(&self) -> PathBuf {
        self.path.join(format!("{WORKPLACE_PREFIX}{:016x}", xxhash_rust::xxh3::xxh3_64(b"")))
    }
}

/// Whether a path is a `.tb` or a `.tbm` file, by its first bytes.
pub fn is_tb_file(path: &Path) -> bool {
    let mut magic = [0; 4];
    path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *tb::MAGIC
}

/// Permissions do not tell of read-only mounts, so this makes a file, which has no name and leaves no trace.
fn can_write_in(folder: &Path) -> io::Result<()> {
    if !folder.is_dir() {
        return Err(io::Error::other(format!("{} is not a folder", folder.display())));
    }
    tempfile::tempfile_in(folder).map(drop)
}

/// Device numbers miss a bind mount within one file system. But the kernel refuses a rename across any mount before it
/// looks for the file, so renaming one that does not exist tells without changing anything.
fn is_mount_point(folder: &Path) -> bool {
    let missing = format!("{WORKPLACE_PREFIX}probe");
    let renamed = fs::rename(folder.join(&missing), folder.with_file_name(&missing));
    renamed.is_err_and(|error| error.kind() == io::ErrorKind::CrossesDevices)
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
