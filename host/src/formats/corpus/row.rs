//! Finds the text or the chat in a row, whatever format the row came from.

use serde_json::{Map, Value, json};

use super::{Fault, MAX_TEXT_BYTES};
use crate::formats::chat::Chat;

/// The fields in which a row's text is looked for, in this order, unless the user names one.
const USUAL_FIELDS: [&[&str]; 5] =
    [&["text"], &["messages"], &["conversations"], &["conversation"], &["prompt", "completion"]];
/// The field that lists the functions which a chat may call.
pub const TOOLS: &str = "tools";
/// The most values in a row. Each takes far more memory than its bytes.
pub const MAX_VALUES: usize = 1 << 20;
pub const MAX_DEPTH: usize = 64;
pub const TOO_LONG: &str = "the row is over 64 MiB long; split it";
pub const TOO_MANY_VALUES: &str = "the row has over a million values; keep only its text";

pub enum Row {
    Null,
    Text(String),
    Chat(Chat),
}

/// A file's rows with all their fields.
pub trait Records {
    /// Returns `None` after the last row.
    fn next_record(&mut self) -> Result<Option<Value>, Fault>;

    /// Where the last row or fault is, such as `line 3`.
    fn place(&self) -> String;
}

/// A file's rows as texts and chats.
pub trait Rows: Records {
    /// Returns `None` after the last row.
    fn next_row(&mut self) -> Result<Option<Row>, Fault>;
}

/// Picks the fields that hold a row's text from those that it has. An exact name wins over one in another letter case.
pub fn choose_fields<'a>(named: Option<&str>, present: &[&'a str]) -> Result<Vec<&'a str>, Fault> {
    let choices = if named.is_some() { &[named.as_slice()][..] } else { &USUAL_FIELDS };
    let find = |matches: fn(&str, &str) -> bool| {
        let field = |wanted: &&str| present.iter().copied().find(|name| matches(name, wanted));
        choices.iter().find_map(|choice| choice.iter().map(field).collect::<Option<Vec<_>>>())
    };
    let found = find(|name, wanted| name == wanted);
    found.or_else(|| find(|name, wanted| name.trim().eq_ignore_ascii_case(wanted))).ok_or_else(|| {
        let wanted = named.map_or("\"text\" or \"messages\"".into(), |name| format!("\"{name:.40}\""));
        let others: Vec<_> = present.iter().take(12).map(|name| format!("\"{name:.40}\"")).collect();
        match present {
            [] => format!("the row has no {wanted}; give each row one"),
            _ => format!("the row has no {wanted}, but {}; name the field with --text-field", others.join(", ")),
        }
    })
}

pub fn neither_text_nor_chat(field: &str) -> Fault {
    format!(
        "\"{field}\" is neither a string nor a list of messages with a \"role\" and a \"content\" string; \
         name another field with --text-field"
    )
}

impl Row {
    /// Reads a whole row of JSON, which may be the text itself.
    pub fn of_json(row: Value, named: Option<&str>) -> Result<Self, Fault> {
        match row {
            Value::Object(fields) => Self::of_fields(fields, named),
            Value::String(text) if named.is_none() => Ok(Self::Text(text)),
            Value::Null => Ok(Self::Null),
            _ => Self::of_fields(Map::new(), named),
        }
    }

    /// Reads the row's text from the named field, or else from the usual ones.
    pub fn of_fields(mut fields: Map<String, Value>, named: Option<&str>) -> Result<Self, Fault> {
        // A table with both texts and chats has a null in the field that a row does not use.
        let filled: Vec<_> = fields.iter().filter(|(_, value)| !value.is_null()).map(|(key, _)| key.as_str()).collect();
        let all = || fields.keys().map(String::as_str).collect::<Vec<_>>();
        let chosen = choose_fields(named, &filled).or_else(|_| choose_fields(named, &all()))?;
        let mut row = Self::Null;
        for name in chosen.into_iter().map(String::from).collect::<Vec<_>>() {
            row = row.followed_by(Self::of_value(&name, fields.swap_remove(&name).unwrap_or_default())?)?;
        }
        if let Self::Chat(chat) = &mut row {
            chat.tools = fields.swap_remove(TOOLS).and_then(tool_list);
        }
        Ok(row)
    }

    fn of_value(name: &str, value: Value) -> Result<Self, Fault> {
        match value {
            Value::Null => Ok(Self::Null),
            Value::String(text) => Ok(Self::Text(text)),
            Value::Array(turns) if turns.is_empty() => Ok(Self::Null),
            Value::Array(turns) => {
                let messages = turns.into_iter().map(|turn| message(name, turn)).collect::<Result<_, _>>()?;
                Ok(Self::Chat(Chat { messages, tools: None }))
            }
            _ => Err(neither_text_nor_chat(name)),
        }
    }

    /// Joins a prompt and its completion, with nothing between them.
    fn followed_by(self, next: Self) -> Result<Self, Fault> {
        match (self, next) {
            (Self::Null, only) | (only, Self::Null) => Ok(only),
            (Self::Text(prompt), Self::Text(completion)) => Ok(Self::Text(prompt + &completion)),
            (Self::Chat(mut prompt), Self::Chat(completion)) => {
                prompt.messages.extend(completion.messages);
                Ok(Self::Chat(prompt))
            }
            _ => Err("one of \"prompt\" and \"completion\" is a string and the other a chat; \
                      make them alike, or name one with --text-field"
                .into()),
        }
    }
}

/// Tables often store the list as a string of JSON, because its items have no common schema.
fn tool_list(tools: Value) -> Option<Vec<Value>> {
    let list = match tools {
        Value::Array(list) => list,
        Value::String(text) => serde_json::from_str(&text).ok()?,
        _ => return None,
    };
    (!list.is_empty()).then_some(list)
}

/// Brings one turn of a chat into the form that chat templates take: a `role` and a `content` string.
fn message(field: &str, mut turn: Value) -> Result<Value, Fault> {
    if let (None, Some(speaker)) = (turn["role"].as_str(), turn["from"].as_str()) {
        turn = json!({ "role": sharegpt_role(speaker), "content": turn["value"] });
    }
    if let Some(parts) = turn["content"].as_array() {
        let text = parts.iter().map(|part| part.as_str().or(part["text"].as_str())).collect::<Option<String>>();
        let not_text = || format!("a message in \"{field}\" has a part that is not text; remove images and sounds");
        turn["content"] = text.ok_or_else(not_text)?.into();
    }
    // A turn that only calls a tool has no content.
    match turn["role"].is_string() && (turn["content"].is_string() || turn["tool_calls"].is_array()) {
        true => Ok(turn),
        false => Err(neither_text_nor_chat(field)),
    }
}

fn sharegpt_role(speaker: &str) -> &str {
    match speaker {
        "human" => "user",
        "gpt" | "chatgpt" | "bard" | "bing" | "function_call" => "assistant",
        "observation" => "tool",
        role => role,
    }
}

/// Counts what a row of a columnar file holds while it is built, since few bytes of such a file can make a huge row.
#[derive(Default)]
pub struct Budget {
    values: usize,
    bytes: usize,
}

impl Budget {
    pub fn count_value(&mut self) -> Result<(), Fault> {
        self.values += 1;
        if self.values > MAX_VALUES { Err(TOO_MANY_VALUES.into()) } else { Ok(()) }
    }

    /// Copies a string if the row has room for it.
    pub fn string(&mut self, text: &str) -> Result<Value, Fault> {
        self.bytes += text.len();
        if self.bytes > MAX_TEXT_BYTES { Err(TOO_LONG.into()) } else { Ok(text.into()) }
    }
}

/// A columnar file gives every message all the keys that any message has, with null for those that it lacks. Templates
/// ask whether a key is there, so these are removed. A null `content` stays, as it does in JSON.
pub fn drop_absent_keys(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_absent_keys),
        Value::Object(fields) => {
            fields.retain(|key, value| !value.is_null() || key == "content");
            fields.values_mut().for_each(drop_absent_keys);
        }
        _ => {}
    }
}
