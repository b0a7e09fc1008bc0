//! Turns one sequence's tokens into pieces of an answer.

use std::sync::{Arc, Weak};

use super::stop_strings::StopStrings;
use crate::formats::Tokenizer;
use crate::inference::{Detokenizer, Finish, Logprobs, Token};
use crate::types::Result;

/// A token with its log-probabilities. The first of a prompt has none.
pub struct Scored {
    pub id: u32,
    /// The characters of the prompt and the answer before it.
    pub offset: usize,
    pub logprobs: Option<Logprobs>,
}

/// A part of a choice's answer, or all of it.
#[derive(Default)]
pub struct Piece {
    pub text: String,
    pub scored: Vec<Scored>,
    pub finish: Option<Finish>,
}

impl Piece {
    pub fn extend(&mut self, next: Self) {
        self.text += &next.text;
        self.scored.extend(next.scored);
        self.finish = next.finish;
    }
}

/// One sequence's answer so far.
pub struct Choice {
    /// Until the first token.
    prompt: Vec<u32>,
    /// Whether the answer starts with the prompt, and whether any token follows that.
    echoes: bool,
    writes: bool,
    detokenizer: Detokenizer,
    stops: StopStrings,
    /// What is held back until there is text.
    next: Piece,
    characters: usize,
    /// The sequence is cancelled when this goes.
    interest: Option<Arc<()>>,
    /// Its tokens, up to the one that ended it.
    pub written: usize,
}

impl Choice {
    pub fn new(prompt: &[u32], echo: Option<String>, writes: bool, stops: Vec<String>) -> (Self, Weak<()>) {
        let interest = Arc::new(());
        let watch = Arc::downgrade(&interest);
        let choice = Self {
            prompt: prompt.into(),
            echoes: echo.is_some(),
            writes,
            detokenizer: Detokenizer::after(prompt),
            stops: StopStrings::new(stops),
            next: Piece { text: echo.unwrap_or_default(), ..Piece::default() },
            characters: 0,
            interest: Some(interest),
            written: 0,
        };
        (choice, watch)
    }

    pub fn is_finished(&self) -> bool {
        self.interest.is_none()
    }

    /// Takes a token, and gives what can be sent now.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: Token) -> Result<Option<Piece>> {
        let Token { id, logprobs, prompt_logprobs, finish } = token;
        if logprobs.is_some() && !self.prompt.is_empty() {
            self.score_prompt(tokenizer, prompt_logprobs)?;
        }
        self.next.finish = Some(Finish::Length);
        if self.writes {
            self.written += 1;
            self.next.scored.extend(logprobs.map(|own| Scored { id, offset: self.characters, logprobs: Some(own) }));
            let text = self.detokenizer.push(tokenizer, id, finish)?;
            let (certain, has_stopped) = self.stops.push(&text, finish.is_some());
            self.characters += text.chars().count();
            self.next.text += &certain;
            self.next.finish = has_stopped.then_some(Finish::Stop).or(finish);
        }
        self.interest.take_if(|_| self.next.finish.is_some());
        Ok((self.is_finished() || !self.next.text.is_empty()).then(|| std::mem::take(&mut self.next)))
    }

    /// Finds the offsets of the prompt's tokens.
    fn score_prompt(&mut self, tokenizer: &Tokenizer, logprobs: Vec<Logprobs>) -> Result<()> {
        let prompt = std::mem::take(&mut self.prompt);
        if !self.echoes {
            self.characters += tokenizer.decode(&prompt)?.chars().count();
            return Ok(());
        }
        let mut detokenizer = Detokenizer::after(&[]);
        for (id, logprobs) in prompt.into_iter().zip([None].into_iter().chain(logprobs.into_iter().map(Some))) {
            self.next.scored.push(Scored { id, offset: self.characters, logprobs });
            self.characters += detokenizer.push(tokenizer, id, None)?.chars().count();
        }
        Ok(())
    }
}
