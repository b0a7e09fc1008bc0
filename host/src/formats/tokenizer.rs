//! From text to a model's token ids.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::corpus::{Corpus, Ending, MAX_TEXT_BYTES, Piece};
use super::{TOKENIZER, read_json_text};
use crate::types::{Error, Result};

/// What follows a text may change its last few tokens, so this many more than are wanted are made.
const UNSETTLED_TOKENS: u64 = 1024;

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
    pub fn pack(&self, corpus: &mut Corpus, end: Option<u32>, limit: u64) -> Result<Vec<u32>> {
        let (mut tokens, mut opens_document, mut has_more) = (Vec::new(), true, true);
        while has_more && (tokens.len() as u64) < limit {
            // Few texts have under three bytes a token, so this seldom reads more than is needed.
            let mut bytes_left = (limit - tokens.len() as u64).saturating_mul(3);
            let (mut pieces, mut long) = (Vec::new(), None);
            while has_more && bytes_left > 0 && long.is_none() {
                match corpus.next_piece()? {
                    None => has_more = false,
                    Some(piece) if piece.ending == Ending::Cut => long = Some(piece),
                    Some(piece) => {
                        bytes_left = bytes_left.saturating_sub(piece.text.len() as u64);
                        let ends_document = piece.ending == Ending::Document;
                        if !piece.text.trim().is_empty() || ends_document && !opens_document {
                            pieces.push((std::mem::replace(&mut opens_document, ends_document), piece));
                        }
                    }
                }
            }
            let encoded: Result<Vec<_>> =
                pieces.par_iter().map(|(opens, piece)| self.encode(&piece.text, *opens && !piece.is_chat)).collect();
            for (ids, (_, piece)) in encoded?.into_iter().zip(&pieces) {
                tokens.extend(ids.into_iter().chain(end.filter(|_| piece.ending == Ending::Document)));
            }
            if let Some(mut piece) = long {
                let (wanted, joint) =
                    (limit.saturating_sub(tokens.len() as u64), |at| (at == Ending::Cut).then_some(""));
                tokens.extend(self.encode_onwards(&mut piece, corpus, joint, opens_document, wanted)?);
                opens_document = piece.ending == Ending::Document;
                tokens.extend(end.filter(|_| opens_document));
            }
        }
        tokens.truncate(limit as usize);
        Ok(tokens)
    }

    /// Up to `limit` tokens of all documents as one text, with two newlines between them. None if it is blank.
    pub fn join(&self, corpus: &mut Corpus, limit: u64) -> Result<Vec<u32>> {
        let Some(mut piece) = corpus.next_piece()? else { return Ok(Vec::new()) };
        let joint = |at| Some(if at == Ending::Document { "\n\n" } else { "" });
        let mut tokens = self.encode_onwards(&mut piece, corpus, joint, true, limit)?;
        tokens.truncate(if piece.text.trim().is_empty() { 0 } else { limit as usize });
        Ok(tokens)
    }

    /// Adds the next pieces to one, for as long as `joint` gives what goes between, and tokenizes them as one text.
    /// It stops early once the first `wanted` tokens are sure.
    fn encode_onwards(
        &self,
        piece: &mut Piece,
        corpus: &mut Corpus,
        joint: impl Fn(Ending) -> Option<&'static str>,
        opens_document: bool,
        wanted: u64,
    ) -> Result<Vec<u32>> {
        let enough = wanted.saturating_add(UNSETTLED_TOKENS);
        let (mut bytes, mut is_whole) = (enough.saturating_mul(5), false);
        loop {
            while !is_whole && (piece.text.len() as u64) < bytes {
                let next = joint(piece.ending).map(|_| corpus.next_piece()).transpose()?.flatten();
                is_whole = next.is_none();
                if let Some(next) = next {
                    piece.text.extend([joint(piece.ending).unwrap_or_default(), &next.text]);
                    piece.ending = next.ending;
                }
                if piece.text.len() > MAX_TEXT_BYTES {
                    return Err(Error::Text(format!(
                        "{} has over 64 MiB of text to tokenize at once; ask for less with --windows or --samples",
                        corpus.name()
                    )));
                }
            }
            let ids = self.encode(&piece.text, opens_document && !piece.is_chat)?;
            if is_whole || ids.len() as u64 >= enough {
                return Ok(ids);
            }
            bytes = 2 * piece.text.len() as u64;
        }
    }
}
