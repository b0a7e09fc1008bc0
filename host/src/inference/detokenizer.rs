//! Turns tokens into text as they are generated.

use super::request::Finish;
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

    /// Adds a token, and gives the text that has become certain. With the last, that is all of it. A stop token has none.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32, finish: Option<Finish>) -> Result<String> {
        self.ids.extend((finish != Some(Finish::Stop)).then_some(token));
        let (before, all) = (tokenizer.decode(&self.ids[..self.given])?, tokenizer.decode(&self.ids)?);
        let piece: String = all
            .strip_prefix(&before)
            .map_or_else(|| tokenizer.decode(&self.ids[self.given..]), |piece| Ok(piece.into()))?;
        if piece.is_empty() || (finish.is_none() && piece.ends_with(char::REPLACEMENT_CHARACTER)) {
            return Ok(String::new());
        }
        self.ids.drain(..self.given);
        self.given = self.ids.len();
        Ok(piece)
    }
}
