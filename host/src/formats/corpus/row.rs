//! What a row holds, in whatever format.

use serde_json::Value;

use super::Fault;

/// Where a row's text is looked for, in this order, unless a field is named.
const USUAL_FIELDS: [&str; 2] = ["text", "messages"];
/// The most values in a row. Each takes far more memory than its bytes.
pub const MAX_VALUES: usize = 1 << 20;
pub const TOO_LONG: &str = "the row is over 64 MiB long; split it";
pub const TOO_MANY_VALUES: &str = "the row has over a million values; keep only its text";

pub enum Row {
    Null,
    Text(String),
    /// Objects that each have a `role` and a `content`.
    Chat(Vec<Value>),
}

pub trait Rows {
    /// `None` after the last.
    fn next_row(&mut self) -> Result<Option<Row>, Fault>;

    /// Where the last row or fault is, such as `line 3`.
    fn place(&self) -> String;
}

/// Which of the fields that a row has holds its text.
pub fn choose_field<'a>(named: Option<&'a str>, present: &[&str]) -> Result<&'a str, Fault> {
    let wanted = named.map_or(USUAL_FIELDS.into(), |name| vec![name]);
    wanted.iter().copied().find(|name| present.contains(name)).ok_or_else(|| {
        let quoted = |names: &[&str]| names.iter().take(12).map(|name| format!("\"{name:.40}\"")).collect::<Vec<_>>();
        let missing = format!("the row has no {}", quoted(&wanted).join(" or "));
        match present {
            [] => format!("{missing}; give each row one"),
            _ => format!("{missing}, but {}; name the field with --text-field", quoted(present).join(", ")),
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
    /// From a whole row of JSON, which may be the text itself.
    pub fn of_json(row: Value, named: Option<&str>) -> Result<Self, Fault> {
        let mut fields = match row {
            Value::Object(fields) => fields,
            Value::String(text) if named.is_none() => return Ok(Self::Text(text)),
            Value::Null => return Ok(Self::Null),
            _ => Default::default(),
        };
        // A table with both kinds of rows has a null in the field that a row does not use.
        let filled: Vec<_> = fields.iter().filter(|(_, value)| !value.is_null()).map(|(key, _)| key.as_str()).collect();
        let all = || fields.keys().map(String::as_str).collect::<Vec<_>>();
        let field = choose_field(named, &filled).or_else(|_| choose_field(named, &all()))?;
        Self::of_field(field, fields.swap_remove(field).unwrap_or_default())
    }

    pub fn of_field(name: &str, value: Value) -> Result<Self, Fault> {
        // A turn that only calls a tool has no content.
        let is_message = |message: &Value| {
            message["role"].is_string() && (message["content"].is_string() || message["tool_calls"].is_array())
        };
        match value {
            Value::Null => Ok(Self::Null),
            Value::String(text) => Ok(Self::Text(text)),
            Value::Array(messages) if messages.is_empty() => Ok(Self::Null),
            Value::Array(messages) if messages.iter().all(is_message) => Ok(Self::Chat(messages)),
            _ => Err(neither_text_nor_chat(name)),
        }
    }
}
