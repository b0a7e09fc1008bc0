//! The tiny trained Llama inside the program.

use tempfile::TempDir;

use crate::types::{Error, Result};

/// The built-in model's name in plans and reports.
pub const BUILT_IN: &str = "built-in";
/// A file in the built-in model's folder, with text like its training data.
pub const BUILT_IN_TEXT: &str = "stories.jsonl";

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_bytes!(concat!("../../assets/tiny-llama/", $name)))),*] };
}

const FILES: [(&str, &[u8]); 5] =
    files!("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "stories.jsonl");

/// Writes the built-in model to a temporary folder, so that it can be loaded like any other model.
pub fn unpack() -> Result<TempDir> {
    let write = || {
        let folder = TempDir::with_prefix("tb-prune-")?;
        FILES.iter().try_for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes))?;
        std::io::Result::Ok(folder)
    };
    write().map_err(|error| {
        Error::Output(format!("cannot unpack the built-in model: {error}; set TMPDIR to a writable folder"))
    })
}
