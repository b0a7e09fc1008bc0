//! What is asked of a decoder, and what it answers.

use super::sampling::{Logprobs, Sampling};
use crate::types::Error;

/// A prompt to continue.
#[derive(Clone, Debug)]
pub struct Request {
    /// At least one token.
    pub prompt: Vec<u32>,
    /// The most tokens to write; at least one.
    pub max_tokens: usize,
    /// How they are drawn.
    pub sampling: Sampling,
    /// The tokens that end the text.
    pub stop_tokens: Vec<u32>,
    /// Asks for each token's log-probability, and for those of so many of the likeliest ones.
    pub logprobs: Option<usize>,
    /// Whether that goes for the prompt too. No prefix of it is then reused.
    pub scores_prompt: bool,
}

impl Request {
    /// So many of the likeliest tokens.
    pub fn new(prompt: Vec<u32>, max_tokens: usize) -> Self {
        let (sampling, stop_tokens) = (Sampling::GREEDY, Vec::new());
        Self { prompt, max_tokens, sampling, stop_tokens, logprobs: None, scores_prompt: false }
    }
}

/// Why a sequence ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// At a stop token.
    Stop,
    /// At `max_tokens`.
    Length,
}

/// A sequence's next token.
#[derive(Clone, Debug)]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// If they were asked for.
    pub logprobs: Option<Logprobs>,
    /// With the first token, if they were asked for: those of the prompt from its second token on.
    pub prompt_logprobs: Vec<Logprobs>,
    /// With the last token.
    pub finish: Option<Finish>,
}

/// What a sequence gets in place of a token if its logits are not finite.
pub fn overflow() -> Error {
    Error::Numerical("the model's output overflows on this prompt; try another".into())
}
