//! What the files beside tokenizer.json say about special and added tokens, read as transformers reads them.

use std::path::Path;

use serde_json::{Map, Value};

use crate::formats::read_json;

/// A model's tokenizer_config.json, completed from the older files where it predates `added_tokens_decoder`.
pub struct TokenizerConfig(Map<String, Value>);

impl TokenizerConfig {
    /// A file that is missing or damaged counts as empty, since tokenizer.json alone is enough for most models.
    pub fn of(folder: &Path) -> Self {
        let read = |name: &str| read_json::<Map<String, Value>>(&folder.join(name)).unwrap_or_default();
        let mut config = read("tokenizer_config.json");
        if !config.contains_key("added_tokens_decoder") {
            config.extend(read("special_tokens_map.json"));
            let by_id = read("added_tokens.json").into_iter().map(|(text, id)| (id.to_string(), text));
            config.insert("added_tokens_decoder".into(), by_id.collect());
        }
        Self(config)
    }

    pub fn get(&self, key: &str) -> &Value {
        self.0.get(key).unwrap_or(&Value::Null)
    }

    /// The special tokens that have a name, such as `eos_token`, each with its entry.
    pub fn named_tokens(&self) -> impl Iterator<Item = (&str, &Value)> {
        let extra = self.get("extra_special_tokens").as_object().into_iter().flatten();
        let all = self.0.iter().filter(|(name, _)| name.ends_with("_token")).chain(extra);
        all.filter(|(_, entry)| token_text(entry).is_some()).map(|(name, entry)| (name.as_str(), entry))
    }

    /// The entries of all special tokens, with or without a name.
    pub fn special_tokens(&self) -> impl Iterator<Item = &Value> {
        let lists = ["additional_special_tokens", "extra_special_tokens"].map(|key| self.get(key).as_array());
        self.named_tokens().map(|(_, entry)| entry).chain(lists.into_iter().flatten().flatten())
    }

    /// The entries of the added tokens, in the order of their ids.
    pub fn added_tokens(&self) -> impl Iterator<Item = &Value> {
        let mut entries: Vec<_> = self.get("added_tokens_decoder").as_object().into_iter().flatten().collect();
        entries.sort_by_key(|(id, _)| id.parse::<u64>().ok());
        entries.into_iter().map(|(_, entry)| entry)
    }
}

/// A token's entry is its text, or an object that has the text in `content`.
pub fn token_text(entry: &Value) -> Option<&str> {
    entry.get("content").unwrap_or(entry).as_str()
}
