//! One repository's part of the Hugging Face cache, laid out as `huggingface_hub` does it.

use std::fs;
use std::path::PathBuf;

use super::{Repository, environment};
use crate::types::Result;

pub struct Cache {
    root: PathBuf,
    /// The repository's folder in the cache, such as `models--owner--name`.
    name: String,
}

impl Cache {
    pub fn of(repository: &Repository) -> Result<Self> {
        let root = environment::path("HF_HUB_CACHE")
            .or_else(|| environment::path("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(environment::home()?.join("hub")));
        let kind = if repository.is_dataset { "datasets" } else { "models" };
        Ok(Self {
            root: root.ok_or_else(|| repository.unavailable("there is no home folder for its cache; set HF_HOME"))?,
            name: format!("{kind}--{}", repository.id.replace('/', "--")),
        })
    }

    fn part(&self, name: &str) -> PathBuf {
        self.root.join(&self.name).join(name)
    }

    /// The commit that a branch or tag last pointed to. Any other revision is taken to be a commit.
    pub fn commit_of(&self, revision: &str) -> String {
        fs::read_to_string(self.part("refs").join(revision)).map_or(revision.into(), |commit| commit.trim().into())
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.part("snapshots").join(commit)
    }

    fn absence_mark(&self, commit: &str, file: &str) -> PathBuf {
        self.part(".no_exist").join(commit).join(file)
    }

    pub fn is_known_absent(&self, commit: &str, file: &str) -> bool {
        self.absence_mark(commit, file).exists()
    }
}

#[cfg(feature = "hub")]
mod writing {
    use std::fs::{self, File};
    use std::io::{ErrorKind, Result};
    use std::path::{Path, PathBuf};

    use super::Cache;

    fn with_folder(path: PathBuf) -> Result<PathBuf> {
        path.parent().map_or(Ok(()), fs::create_dir_all).map(|()| path)
    }

    impl Cache {
        pub fn root(&self) -> &Path {
            &self.root
        }

        /// The path of the blob with this ETag, which all commits share.
        pub fn blob(&self, tag: &str) -> Result<PathBuf> {
            with_folder(self.part("blobs").join(tag))
        }

        /// Opens the file that a process locks while it writes a blob.
        pub fn lock_file(&self, tag: &str) -> Result<File> {
            let path = with_folder(self.root.join(".locks").join(&self.name).join(format!("{tag}.lock")))?;
            File::options().append(true).create(true).open(path)
        }

        /// Links a blob into a commit's snapshot under the file's name.
        pub fn link(&self, tag: &str, commit: &str, file: &str) -> Result<()> {
            let name = with_folder(self.snapshot(commit).join(file))?;
            #[cfg(unix)]
            let linked = std::os::unix::fs::symlink("../".repeat(file.split('/').count() + 1) + "blobs/" + tag, &name);
            #[cfg(not(unix))]
            let linked = fs::hard_link(self.blob(tag)?, &name);
            match linked {
                // Some file systems have no links.
                Err(error) if error.kind() != ErrorKind::AlreadyExists => fs::rename(self.blob(tag)?, name),
                _ => Ok(()),
            }
        }

        pub fn note_absent(&self, commit: &str, file: &str) -> Result<()> {
            fs::write(with_folder(self.absence_mark(commit, file))?, "")
        }

        pub fn note_commit(&self, revision: &str, commit: &str) -> Result<()> {
            if revision == commit { Ok(()) } else { fs::write(with_folder(self.part("refs").join(revision))?, commit) }
        }
    }
}
