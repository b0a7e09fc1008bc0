//! A model's config.json, which Python may have written with `NaN` or `Infinity` in it.

use std::path::Path;

use jiter::JsonValue;
use serde_json::{Map, Value};

use super::shard::MOST_JSON_BYTES;
use super::{cannot_write, read_json_text};
use crate::types::{Error, Result};

/// A `Value` cannot hold such a number, so it becomes a string of this character and the number's Python name.
const NON_FINITE: char = '\u{fdd0}';

/// The text of a config or an index, which has a lower limit than other JSON files.
pub(super) fn read_small_text(path: &Path) -> Result<String> {
    if path.metadata().is_ok_and(|about| about.len() > MOST_JSON_BYTES) {
        return Err(Error::Model(format!(
            "{} is over 32 MiB, so it is not what its name says; fetch it again",
            path.display()
        )));
    }
    read_json_text(path)
}

pub(super) fn read(path: &Path) -> Result<Map<String, Value>> {
    let text = read_small_text(path)?;
    let damaged = |why: String| Error::Model(format!("{} is damaged: {why}; fetch or write it again", path.display()));
    match JsonValue::parse(text.as_bytes(), true).as_ref().map(convert) {
        Ok(Value::Object(config)) => Ok(config),
        Ok(_) => Err(damaged("it is not a JSON object".into())),
        Err(error) => Err(damaged(error.description(text.as_bytes()))),
    }
}

fn convert(value: &JsonValue) -> Value {
    match value {
        JsonValue::Null => Value::Null,
        JsonValue::Bool(flag) => (*flag).into(),
        JsonValue::Int(number) => (*number).into(),
        JsonValue::BigInt(number) => number.to_string().parse().unwrap_or_default(),
        JsonValue::Float(number) if number.is_nan() => format!("{NON_FINITE}NaN").into(),
        JsonValue::Float(number) if number.is_infinite() => {
            format!("{NON_FINITE}{}Infinity", if *number < 0.0 { "-" } else { "" }).into()
        }
        JsonValue::Float(number) => (*number).into(),
        JsonValue::Str(text) => text.as_ref().into(),
        JsonValue::Array(items) => items.iter().map(convert).collect(),
        JsonValue::Object(fields) => fields.iter().map(|(key, value)| (key.as_ref(), convert(value))).collect(),
    }
}

/// A config or a part of one as Python writes it, on one line or `indented`.
pub fn to_text(value: &Value, indented: bool) -> String {
    let text = if indented { format!("{value:#}") } else { value.to_string() };
    ["NaN", "Infinity", "-Infinity"]
        .iter()
        .fold(text, |text, name| text.replace(&format!("\"{NON_FINITE}{name}\""), name))
}

pub(super) fn write(path: &Path, config: Map<String, Value>) -> Result<()> {
    std::fs::write(path, to_text(&config.into(), true) + "\n").map_err(cannot_write(path))
}
