//! GGUF, the one file that llama.cpp and Ollama load.
//!
//! A file that is written here also says where each of the source's tensors went, and holds its config and tokenizer.
//! So it reads back as the checkpoint that it was made from, and nothing here needs to know a family of models.

mod blocks;
mod container;
mod placement;
mod reader;
mod super_blocks;
mod vocabulary;
mod writer;

pub use container::Entry;
pub use placement::{Placement, RowOrder};
pub(super) use reader::{Contents, GgufParts, read};
pub use vocabulary::Vocabulary;
pub use writer::{Description, file_bytes, tensor_bytes, write};

/// The version of our own keys. Those of llama.cpp follow GGUF's version 3.
const VERSION: u32 = 1;
const VERSION_KEY: &str = "tb_prune.version";
/// A JSON list of every tensor's [`placement::Placed`].
const TENSORS_KEY: &str = "tb_prune.tensors";
/// Before the name of a side file, whose gzipped bytes the key holds.
const FILE_PREFIX: &str = "tb_prune.file.";
