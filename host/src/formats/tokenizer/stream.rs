//! Tokenizes a long text a chunk at a time, with the ids that tokenizing it whole would give.
//!
//! The `tokenizers` crate needs over 100 bytes of memory for each byte of text, and a text cannot be cut just anywhere,
//! because tokens near a cut change. Chunks therefore overlap, and are spliced only where both give the same tokens.

use crate::types::Result;

/// What follows a text may change its last few tokens, so this many at its end are not trusted.
pub const UNSETTLED_TOKENS: usize = 1024;
/// Each chunk starts with the last sixteenth of the chunk before it.
const OVERLAP_DIVISOR: usize = 16;

/// The ids of a text that arrives in pieces.
#[derive(Default)]
pub struct TokenStream {
    /// The current chunk.
    pub text: String,
    /// The ids that are final.
    ids: Vec<u32>,
    /// The number of tokens at the start of the current chunk that earlier chunks have accounted for.
    repeated: usize,
}

impl TokenStream {
    /// The number of ids so far, given those of the current chunk.
    pub fn count(&self, chunk: &[u32]) -> usize {
        self.ids.len() + chunk.len().saturating_sub(self.repeated)
    }

    /// Returns all ids, given those of the last chunk.
    pub fn finish(mut self, chunk: &[u32]) -> Vec<u32> {
        self.ids.extend(chunk.iter().skip(self.repeated));
        self.ids
    }

    /// Settles most of the current chunk, whose ids are given, and starts the next with its end. Nothing changes if
    /// that end alone is tokenized differently, as within a very long word or number.
    pub fn advance(&mut self, chunk: &[u32], encode: impl Fn(&str) -> Result<Vec<u32>>) -> Result<()> {
        let cut = self.text.floor_char_boundary(self.text.len() - self.text.len() / OVERLAP_DIVISOR);
        let overlap = encode(&self.text[cut..])?;
        let own = chunk.get(self.repeated..).unwrap_or_default();
        let agreed = own.iter().rev().zip(overlap.iter().rev()).take_while(|(a, b)| a == b).count();
        if agreed >= 2 * UNSETTLED_TOKENS {
            self.ids.extend(&own[..own.len() - UNSETTLED_TOKENS]);
            self.repeated = overlap.len() - UNSETTLED_TOKENS;
            self.text.drain(..cut);
        }
        Ok(())
    }
}
