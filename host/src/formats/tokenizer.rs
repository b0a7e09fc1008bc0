//! From text to a model's token ids.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::{Corpus, TOKENIZER, read_json_text};
use crate::types::{Error, Result};

/// A model's tokenizer.json.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    path: PathBuf,
    vocabulary: u64,
}

fn fault(path: &Path, why: &str) -> Error {
    Error::Model(format!("{} {why}; transformers' AutoTokenizer writes one with save_pretrained", path.display()))
}

impl Tokenizer {
    /// Fails if a model's folder has none.
    pub fn require(folder: &Path) -> Result<()> {
        let path = folder.join(TOKENIZER);
        if path.exists() { Ok(()) } else { Err(fault(&path, "is missing")) }
    }

    /// Opens the one in a model's folder. `vocabulary` is the number of ids that the model knows.
    pub fn open(folder: &Path, vocabulary: u64) -> Result<Self> {
        Self::require(folder)?;
        let path = folder.join(TOKENIZER);
        let damaged = |error| fault(&path, &format!("is damaged ({error})"));
        let mut inner: tokenizers::Tokenizer = read_json_text(&path)?.parse().map_err(damaged)?;
        inner.with_padding(None).with_truncation(None).map_err(damaged)?;
        Ok(Self { inner, path, vocabulary })
    }

    /// The ids of a text. With `opens_document`, the tokenizer adds what it puts around one, such as a start token.
    pub fn encode(&self, text: &str, opens_document: bool) -> Result<Vec<u32>> {
        let fail = |why: String| Error::Model(format!("{} {why}; is it this model's tokenizer?", self.path.display()));
        let encoding =
            self.inner.encode_fast(text, opens_document).map_err(|error| fail(format!("failed ({error})")))?;
        match encoding.get_ids().iter().find(|&&id| u64::from(id) >= self.vocabulary) {
            Some(id) => Err(fail(format!("gives token {id}, but the model has only {}", self.vocabulary))),
            None => Ok(encoding.get_ids().to_vec()),
        }
    }

    /// The text of some ids, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(|error| Error::Model(format!("{} failed ({error})", self.path.display())))
    }

    /// Ids that stand for text, and that the model knows.
    pub fn ordinary_ids(&self) -> Vec<u32> {
        let added = self.inner.get_added_tokens_decoder();
        (0..self.inner.get_vocab_size(false).min(self.vocabulary as usize) as u32)
            .filter(|id| !added.contains_key(id))
            .collect()
    }

    /// Up to `limit` tokens of documents one after another, with `end` after each.
    pub fn pack(&self, mut corpus: Corpus, end: Option<u32>, limit: u64) -> Result<Vec<u32>> {
        let (mut tokens, mut opens_document) = (Vec::new(), true);
        while (tokens.len() as u64) < limit {
            // Few texts have under three bytes a token, so this seldom reads more than is needed.
            let (mut pieces, mut bytes_left) = (Vec::new(), (limit - tokens.len() as u64).saturating_mul(3));
            while bytes_left > 0 {
                let Some(piece) = corpus.next().transpose()? else { break };
                bytes_left = bytes_left.saturating_sub(piece.text.len() as u64);
                if !piece.text.trim().is_empty() {
                    pieces.push((std::mem::replace(&mut opens_document, piece.ends_document), piece));
                }
            }
            let encoded: Result<Vec<_>> =
                pieces.par_iter().map(|(opens, piece)| self.encode(&piece.text, *opens)).collect();
            for (ids, (_, piece)) in encoded?.into_iter().zip(&pieces) {
                tokens.extend(ids.into_iter().chain(end.filter(|_| piece.ends_document)));
            }
            if bytes_left > 0 {
                break;
            }
        }
        tokens.truncate(limit as usize);
        Ok(tokens)
    }
}
