//! From a user's text or messages to a model's tokens, and the tokens that end its answer.

use serde_json::Value;

use crate::formats::{ChatTemplate, Tokenizer, read_json};
use crate::model::Model;
use crate::types::Result;

/// A model's tokenizer and chat template.
pub struct Prompts {
    /// Its tokenizer.
    pub tokenizer: Tokenizer,
    /// Its chat template, if it has one.
    pub template: Option<ChatTemplate>,
    start_token: Option<u32>,
    stop_tokens: Vec<u32>,
}

impl Prompts {
    /// Reads them from a model's folder.
    pub fn of(model: &Model) -> Result<Self> {
        let (folder, spec) = (&model.checkpoint.folder, &model.spec);
        let config: Value = read_json(&folder.join("generation_config.json")).unwrap_or_default();
        let ids = &config["eos_token_id"];
        let more = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice).iter().filter_map(Value::as_u64);
        Ok(Self {
            tokenizer: model.tokenizer()?,
            template: ChatTemplate::of(folder),
            start_token: spec.start_token.or(spec.end_token).filter(|&id| u64::from(id) < spec.vocab_size),
            stop_tokens: more.map(|id| id as u32).chain(spec.stop_tokens.iter().copied()).collect(),
        })
    }

    /// The tokens of a plain text, or of one from the template, which has its own start token. An empty text is the
    /// start token, if there is one.
    pub fn encode(&self, text: &str, is_chat: bool) -> Result<Vec<u32>> {
        let mut ids = self.tokenizer.encode(text, !is_chat)?;
        ids.extend(self.start_token.filter(|_| ids.is_empty()));
        Ok(ids)
    }

    /// The tokens that end a text. A chat model may name the end of a turn only as its tokenizer's end token.
    pub fn stop_tokens(&self, is_chat: bool) -> Vec<u32> {
        self.stop_tokens.iter().copied().chain(self.tokenizer.end_token().filter(|_| is_chat)).collect()
    }
}
