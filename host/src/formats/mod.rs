//! Files in and out: checkpoints, text, the hub, and the folder that a result appears in.

mod builtin;
mod chat;
mod checkpoint;
pub mod compressed_tensors;
pub mod config;
mod contents;
mod copy;
mod corpus;
mod destination;
pub mod gguf;
mod hf_writer;
mod hub;
mod mock;
pub mod packed;
mod quantized;
mod scaled_fp8;
mod shard;
mod side_files;
mod source;
mod staging;
pub mod tb;
mod tb_writer;
mod tbm;
mod tensor;
mod tokenizer;
pub mod values;
mod weight_files;
mod write_behind;

use std::path::Path;

pub use builtin::{BUILT_IN, BUILT_IN_TEXT};
pub use chat::{ChatTemplate, chat_opening};
pub use checkpoint::Checkpoint;
pub use contents::StoredCodes;
pub use corpus::{Corpus, RecordFile, exercise_text_readers, local_text_files};
pub use destination::{Destination, Replace, is_tb_file};
pub use hf_writer::HfWriter;
pub use mock::mock_tensor;
pub use quantized::Quantized;
pub use source::Source;
pub use staging::{Staged, flush, replace_file};
pub use tb::TbFile;
pub use tb_writer::TbWriter;
pub use tbm::exercise_readers;
pub use tensor::{EXPERT_STACKS, StoredWeight, Tensor};
pub use tokenizer::Tokenizer;
pub use write_behind::WriteBehind;

use crate::types::{Error, Result};

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";
/// All tensors of a tensorbit folder.
pub const BUNDLE: &str = "model.tbm";
const INDEX: &str = "model.safetensors.index.json";
/// The weights, or their index, of a checkpoint in PyTorch's own format.
const PICKLES: [&str; 2] = ["pytorch_model.bin", "pytorch_model.bin.index.json"];

/// The files beside the weights that travel with a model under fixed names. They may name further ones.
pub const SIDE_FILES: [&str; 29] = [
    CONFIG,
    TOKENIZER,
    "generation_config.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    "qwen.tiktoken",
    "tekken.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "NOTICE.txt",
    "LICENSE",
    "LICENSE.txt",
    "LICENSE.md",
    "NOTICE",
    "USE_POLICY.md",
];

/// Well above any real config, index or tokenizer.
const MAX_JSON_BYTES: u64 = 256 << 20;

/// The text of one of a model's JSON files, without a byte-order mark.
fn read_json_text(path: &Path) -> Result<String> {
    let fail = |cause: &dyn std::fmt::Display| Error::Model(format!("cannot read {}: {cause}", path.display()));
    match path.metadata().map_err(|error| fail(&error))? {
        about if !about.is_file() => Err(fail(&"it is not a file")),
        about if about.len() > MAX_JSON_BYTES => Err(fail(&"it is over 256 MiB, so it is not what its name says")),
        _ => Ok(std::fs::read_to_string(path).map_err(|error| fail(&error))?.trim_start_matches('\u{feff}').into()),
    }
}

/// One of a model's JSON files.
pub fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_json_text(path)?)
        .map_err(|error| Error::Model(format!("{} is damaged: {error}; fetch or write it again", path.display())))
}

/// Words a failure to write.
pub fn cannot_write(path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |error| {
        Error::Output(format!("cannot write {}: {error}; make room there, or choose another --output", path.display()))
    }
}

/// Whether a file's name ends so, in any letter case.
pub fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}
