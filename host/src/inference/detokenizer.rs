//! Turns tokens into text as they are generated.

use crate::formats::Tokenizer;
use crate::types::Result;

/// A token's text depends on the tokens before it, and may end in half a character, so text is held back until it is
/// certain.
pub struct Detokenizer {
    /// A few tokens whose text has been given out, as context, and then those whose text has not.
    ids: Vec<u32>,
    given: usize,
}

impl Detokenizer {
    /// Starts on the text that follows a prompt.
    pub fn after(prompt: &[u32]) -> Self {
        Self { ids: prompt.into(), given: prompt.len() }
    }

    /// Adds a token.
    pub fn push(&mut self, token: u32) {
        self.ids.push(token);
    }

    /// The text that has become certain since the last call. If no token will follow, that is all of it.
    pub fn take_text(&mut self, tokenizer: &Tokenizer, is_last: bool) -> Result<Option<String>> {
        let (before, all) = (tokenizer.decode(&self.ids[..self.given])?, tokenizer.decode(&self.ids)?);
        let piece: String = all
            .strip_prefix(&before)
            .map_or_else(|| tokenizer.decode(&self.ids[self.given..]), |piece| Ok(piece.into()))?;
        if piece.is_empty() || (!is_last && piece.ends_with(char::REPLACEMENT_CHARACTER)) {
            return Ok(None);
        }
        self.ids.drain(..self.given);
        self.given = self.ids.len();
        Ok(Some(piece))
    }
}
