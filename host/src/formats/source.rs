//! Resolves a model's name to files on disk.

use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::hub::Repository;
use super::{BUILT_IN, builtin};
use crate::types::{Error, Observer, Result};

/// A model that is on disk.
pub struct Source {
    /// The model's name as the user gave it.
    pub label: String,
    /// The last part of the name, after which the output is named.
    pub stem: String,
    /// A folder, a file of weights or a shard index.
    pub path: PathBuf,
    /// The model's name on the hub, without a revision.
    pub hub_name: Option<String>,
    contents: Contents,
}

/// What the files of a source are. A temporary folder is removed when the source is dropped.
enum Contents {
    Whole,
    BuiltIn { _folder: TempDir },
    Outline { _folder: TempDir },
}

impl Source {
    /// Finds a path or a hub name, downloading it if need be. A path that exists wins.
    pub fn find(name: &Path, observer: &dyn Observer) -> Result<Self> {
        let label = name.display().to_string();
        if name.exists() {
            let whole = std::path::absolute(name).unwrap_or_else(|_| name.into());
            let whole = if whole.file_name().is_some() { whole } else { whole.canonicalize().unwrap_or(whole) };
            let folder = if whole.is_dir() { &whole } else { whole.parent().unwrap_or(&whole) };
            let stem = folder.file_name().map_or("model".into(), |stem| stem.to_string_lossy().into());
            return Ok(Self { label, stem, path: name.into(), hub_name: None, contents: Contents::Whole });
        }
        let repository = Repository::parse(&label).ok_or_else(|| {
            Error::Model(format!(
                "there is no model at {label}: name a folder, a .safetensors file or a hub model (org/name)"
            ))
        })?;
        let (path, stem) = (repository.fetch(observer)?, repository.name().into());
        Ok(Self { label, stem, path, hub_name: Some(repository.id), contents: Contents::Whole })
    }

    /// Finds a model as [`find`](Self::find) does, but downloads no weights. Where they are not on disk, the tensors
    /// have their real names, shapes and types, and [`has_values`](Self::has_values) is false.
    pub fn find_for_planning(name: &Path, observer: &dyn Observer) -> Result<Self> {
        let label = name.display().to_string();
        let repository = match Repository::parse(&label) {
            Some(repository) if !name.exists() && !repository.is_cached()? => repository,
            _ => return Self::find(name, observer),
        };
        let folder = TempDir::with_prefix("tb-prune-")
            .map_err(|error| Error::Output(format!("cannot make a temporary folder: {error}; set TMPDIR")))?;
        repository.fetch_outline(folder.path(), observer)?;
        let (path, stem) = (folder.path().into(), repository.name().into());
        Ok(Self { label, stem, path, hub_name: Some(repository.id), contents: Contents::Outline { _folder: folder } })
    }

    /// The built-in model.
    pub fn built_in() -> Result<Self> {
        let folder = builtin::unpack()?;
        Ok(Self {
            label: BUILT_IN.into(),
            stem: "tiny-llama".into(),
            path: folder.path().into(),
            hub_name: None,
            contents: Contents::BuiltIn { _folder: folder },
        })
    }

    /// Whether this is the built-in model.
    pub fn is_built_in(&self) -> bool {
        matches!(self.contents, Contents::BuiltIn { .. })
    }

    /// Whether the tensors hold their real values. Otherwise they read as zeros, and should not be read at all.
    pub fn has_values(&self) -> bool {
        !matches!(self.contents, Contents::Outline { .. })
    }
}
