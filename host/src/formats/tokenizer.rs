//! Turns text into a model's token ids.

pub(super) mod config;
mod stream;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use config::{TokenizerConfig, token_text};
use rayon::prelude::*;
use serde_json::Value;
use stream::{TokenStream, UNSETTLED_TOKENS};
use tokenizers::AddedToken;

use super::corpus::{Corpus, Ending, MAX_TEXT_BYTES, Piece, catch_panic};
use super::{TOKENIZER, read_json_text};
use crate::types::{Error, Result};

/// A long text is tokenized in chunks of about this size.
const CHUNK_BYTES: usize = 1 << 20;

/// A model's tokenizer.json, with the tokens that the files beside it add.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    path: PathBuf,
    vocabulary: u64,
    end_token: Option<u32>,
}

fn fault(path: &Path, why: &str) -> Error {
    Error::Model(format!("{} {why}; transformers' AutoTokenizer writes one with save_pretrained", path.display()))
}

/// Calls the `tokenizers` crate, which panics on some malformed files, while it loads them or later.
fn guarded<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> Result<T, String> {
    catch_panic(|| call().map_err(|error| error.to_string())).flatten()
}

/// The tokens that only the config lists, in the order in which transformers adds them. Those that would get an id
/// beyond the model's vocabulary are left out, and so stay ordinary text.
fn unlisted_tokens(tokenizer: &tokenizers::Tokenizer, config: &TokenizerConfig, vocabulary: u64) -> Vec<AddedToken> {
    let mut known: HashSet<_> = tokenizer.get_added_tokens_decoder().into_values().map(|token| token.content).collect();
    let special: HashSet<_> = config.special_tokens().filter_map(token_text).collect();
    let mut new_ids = tokenizer.get_vocab_size(true) as u64..vocabulary;
    let token = |entry: &Value| {
        let text = token_text(entry).filter(|&text| !text.is_empty() && known.insert(text.into()))?;
        if tokenizer.token_to_id(text).is_none() {
            new_ids.next()?;
        }
        let flag = |name: &str| entry[name] == true;
        let token = AddedToken::from(text, flag("special") || special.contains(text));
        let normalized = entry["normalized"].as_bool().unwrap_or(token.normalized);
        Some(
            token.single_word(flag("single_word")).lstrip(flag("lstrip")).rstrip(flag("rstrip")).normalized(normalized),
        )
    };
    config.added_tokens().chain(config.special_tokens()).filter_map(token).collect()
}

impl Tokenizer {
    /// Fails if a model's folder has no tokenizer.
    pub fn require(folder: &Path) -> Result<()> {
        let path = folder.join(TOKENIZER);
        if path.exists() { Ok(()) } else { Err(fault(&path, "is missing")) }
    }

    /// Opens the tokenizer in a model's folder. `vocabulary` is the number of ids that the model knows.
    pub fn open(folder: &Path, vocabulary: u64) -> Result<Self> {
        Self::require(folder)?;
        let path = folder.join(TOKENIZER);
        let (json, config) = (read_json_text(&path)?, TokenizerConfig::of(folder));
        let inner = guarded(|| {
            let mut inner: tokenizers::Tokenizer = json.parse()?;
            inner.with_padding(None).with_truncation(None)?;
            let unlisted = unlisted_tokens(&inner, &config, vocabulary);
            inner.add_tokens(unlisted)?;
            Ok(inner)
        });
        let inner = inner.map_err(|why| fault(&path, &format!("is damaged ({why})")))?;
        let end_token = token_text(config.get("eos_token")).and_then(|text| inner.token_to_id(text));
        Ok(Self { inner, path, vocabulary, end_token })
    }

    /// The id of the tokenizer's `eos_token`. A chat model's config.json often still names the base model's instead.
    pub fn end_token(&self) -> Option<u32> {
        self.end_token
    }

    /// Its tokenizer.json as the current `tokenizers` writes it, with every added token.
    pub(super) fn to_json(&self) -> Result<Value> {
        serde_json::to_value(&self.inner).map_err(|error| fault(&self.path, &format!("is damaged ({error})")))
    }

    /// The ids of a text. With `opens_document`, the tokenizer adds what it puts around one, such as a start token.
    pub fn encode(&self, text: &str, opens_document: bool) -> Result<Vec<u32>> {
        let fail = |why: String| Error::Model(format!("{} {why}; is it this model's tokenizer?", self.path.display()));
        let encoding = guarded(|| self.inner.encode_fast(text, opens_document))
            .map_err(|error| fail(format!("failed ({error})")))?;
        match encoding.get_ids().iter().find(|&&id| u64::from(id) >= self.vocabulary) {
            Some(id) => Err(fail(format!("gives token {id}, but the model has only {}", self.vocabulary))),
            None => Ok(encoding.get_ids().to_vec()),
        }
    }

    /// A model's start token, if the tokenizer puts it before every text.
    pub fn opening(&self, start: Option<u32>) -> Option<u32> {
        start.filter(|start| self.encode("a", true).is_ok_and(|ids| ids.first() == Some(start)))
    }

    /// The text of some ids, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        guarded(|| self.inner.decode(ids, false))
            .map_err(|error| Error::Model(format!("{} failed ({error})", self.path.display())))
    }

    /// The text of one token inside a text. Alone, it might lose the space that it starts with.
    #[cfg(feature = "serve")]
    pub fn token_text(&self, id: u32) -> Result<String> {
        let (once, twice) = (self.decode(&[id])?, self.decode(&[id, id])?);
        Ok(twice.strip_prefix(&once).filter(|second| second.ends_with(&once)).map_or(once.clone(), String::from))
    }

    /// Ids that stand for text, and that the model knows.
    pub fn ordinary_ids(&self) -> Vec<u32> {
        let added = self.inner.get_added_tokens_decoder();
        (0..self.inner.get_vocab_size(false).min(self.vocabulary as usize) as u32)
            .filter(|id| !added.contains_key(id))
            .collect()
    }

    /// Tokenizes each document on its own, puts `end` after each, until there are `limit` tokens. What it has read
    /// beyond those comes too, so that another call can go on from there.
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
            if let Some(piece) = long {
                let wanted = limit.saturating_sub(tokens.len() as u64);
                let joint = |at| (at == Ending::Cut).then_some("");
                let joined = self.encode_onwards(piece, corpus, joint, opens_document, wanted)?;
                tokens.extend(joined.ids);
                opens_document = joined.ending == Ending::Document;
                tokens.extend(end.filter(|_| opens_document));
            }
        }
        Ok(tokens)
    }

    /// Tokenizes all documents as one text, with two newlines between them, and returns up to `limit` tokens. A blank
    /// text has none.
    pub fn join(&self, corpus: &mut Corpus, limit: u64) -> Result<Vec<u32>> {
        let Some(first) = corpus.next_piece()? else { return Ok(Vec::new()) };
        let joint = |at| Some(if at == Ending::Document { "\n\n" } else { "" });
        let mut joined = self.encode_onwards(first, corpus, joint, true, limit)?;
        joined.ids.truncate(if joined.is_blank { 0 } else { limit as usize });
        Ok(joined.ids)
    }

    /// Tokenizes a piece and those after it as one text, for as long as `joint` gives what goes between two pieces.
    /// It stops early once the first `wanted` tokens are certain.
    fn encode_onwards(
        &self,
        first: Piece,
        corpus: &mut Corpus,
        joint: impl Fn(Ending) -> Option<&'static str>,
        opens_document: bool,
        wanted: u64,
    ) -> Result<Joined> {
        let encode = |text: &str| self.encode(text, opens_document && !first.is_chat);
        let enough = (wanted as usize).saturating_add(UNSETTLED_TOKENS);
        let (mut stream, mut ending, mut is_blank) =
            (TokenStream::default(), first.ending, first.text.trim().is_empty());
        stream.text += &first.text;
        // Few texts have over five bytes a token, so a short job seldom needs a second round.
        let (mut chunk_bytes, mut is_whole) = (enough.saturating_mul(5).min(CHUNK_BYTES), false);
        loop {
            while !is_whole && stream.text.len() < chunk_bytes {
                let next = joint(ending).map(|_| corpus.next_piece()).transpose()?.flatten();
                is_whole = next.is_none();
                if let Some(next) = next {
                    stream.text.extend([joint(ending).unwrap_or_default(), &next.text]);
                    is_blank &= next.text.trim().is_empty();
                    ending = next.ending;
                }
                if stream.text.len() > MAX_TEXT_BYTES {
                    return Err(Error::Text(format!(
                        "{} has over 64 MiB with no break between words; ask for less with --windows or --samples",
                        corpus.name()
                    )));
                }
            }
            let chunk = encode(&stream.text)?;
            if is_whole || stream.count(&chunk) >= enough {
                return Ok(Joined { ids: stream.finish(&chunk), ending, is_blank });
            }
            let missing_bytes = (enough - stream.count(&chunk)).saturating_mul(5);
            if stream.text.len() >= CHUNK_BYTES {
                stream.advance(&chunk, encode)?;
            }
            chunk_bytes = stream.text.len().saturating_add(missing_bytes).min(CHUNK_BYTES).max(2 * stream.text.len());
        }
    }
}

/// The tokens of several pieces that were tokenized as one text.
struct Joined {
    ids: Vec<u32>,
    /// What follows the last piece that was read.
    ending: Ending,
    is_blank: bool,
}

#[cfg(test)]
mod tests;
