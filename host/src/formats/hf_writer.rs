//! Writes a Hugging Face folder with the layout of its source, a tensor at a time and in any order.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{CONFIG, Checkpoint, INDEX, SIDE_FILES, Tensor, cannot_write};
use crate::types::{Error, Result};

/// A copy of a checkpoint in the making.
pub struct HfWriter<'a> {
    source: &'a Checkpoint,
    folder: PathBuf,
    shards: Vec<File>,
    written: HashSet<String>,
}

impl<'a> HfWriter<'a> {
    /// Starts the copy in an existing folder.
    pub fn create(source: &'a Checkpoint, folder: &Path) -> Result<Self> {
        let shards = source.shards.iter().map(|shard| {
            let path = folder.join(&shard.name);
            let start = || {
                File::create(&path).and_then(|mut file| file.write_all(&shard.map[..shard.header_bytes]).map(|()| file))
            };
            start().map_err(cannot_write(&path))
        });
        Ok(Self { source, folder: folder.into(), shards: shards.collect::<Result<_>>()?, written: HashSet::new() })
    }

    /// Gives a tensor of the source new bytes.
    pub fn write(&mut self, tensor: &Tensor, bytes: &[u8]) -> Result<()> {
        if bytes.len() != tensor.range.len() {
            return Err(Error::Internal(format!("{} bytes do not fit {tensor:?}", bytes.len())));
        }
        self.written.insert(tensor.name.clone());
        let file = &mut self.shards[tensor.shard];
        let written = file.seek(SeekFrom::Start(tensor.range.start as u64)).and_then(|_| file.write_all(bytes));
        written.map_err(cannot_write(&self.folder.join(&self.source.shards[tensor.shard].name)))
    }

    /// Copies the other tensors, the configs and the tokenizer.
    pub fn finish(mut self) -> Result<()> {
        for tensor in self.source.tensors() {
            if !self.written.contains(&tensor.name) {
                self.write(tensor, self.source.bytes(tensor))?;
            }
        }
        if let Some(index) = &self.source.index {
            self.copy(index, INDEX)?;
        }
        // Without a config, the folder is not known to be the model's own.
        let Some(config) = &self.source.config else { return Ok(()) };
        for name in SIDE_FILES.into_iter().filter(|name| self.source.folder.join(name).is_file()) {
            self.copy(&self.source.folder.join(name), name)?;
        }
        // Serving stacks refuse a model that has this key.
        let mut config = config.clone();
        if config.shift_remove("sparsity_config").is_some() {
            let path = self.folder.join(CONFIG);
            fs::write(&path, format!("{:#}\n", Value::Object(config))).map_err(cannot_write(&path))?;
        }
        Ok(())
    }

    /// Unlike `fs::copy`, it does not pass on a cache's read-only permissions.
    fn copy(&self, from: &Path, name: &str) -> Result<()> {
        let bytes = fs::read(from).map_err(|error| Error::Model(format!("cannot read {}: {error}", from.display())))?;
        fs::write(self.folder.join(name), bytes).map_err(cannot_write(&self.folder.join(name)))
    }
}
