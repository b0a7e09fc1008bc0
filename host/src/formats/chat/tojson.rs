//! The `tojson` filter of transformers, which is Python's `json.dumps`. Jinja's own filter escapes HTML.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

const MAX_INDENT: usize = 64;

struct Style {
    indent: Option<usize>,
    item_separator: String,
    key_separator: String,
}

pub fn tojson(value: &minijinja::Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let invalid = |why: &str| Error::new(ErrorKind::InvalidOperation, format!("tojson: {why}"));
    let mut value = serde_json::to_value(value).map_err(|error| invalid(&error.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii) == Some(true);
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MAX_INDENT));
    let usual = || vec![if indent.is_some() { "," } else { ", " }.into(), ": ".into()];
    let separators = options.get::<Option<Vec<String>>>("separators")?.unwrap_or_else(usual);
    let [item_separator, key_separator] = separators.try_into().map_err(|_| invalid("it takes two separators"))?;
    options.assert_all_used()?;
    let text = Style { indent, item_separator, key_separator }.write(&value, 0);
    Ok(if ensure_ascii { text.encode_utf16().map(escape).collect() } else { text })
}

fn escape(unit: u16) -> String {
    if unit < 0x7f { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") }
}

impl Style {
    fn write(&self, value: &Value, depth: usize) -> String {
        let member = |(key, value): (&String, _)| {
            format!("{}{}{}", Value::from(key.as_str()), self.key_separator, self.write(value, depth + 1))
        };
        let (open, items, close): (_, Vec<_>, _) = match value {
            Value::Array(list) if !list.is_empty() => {
                ('[', list.iter().map(|item| self.write(item, depth + 1)).collect(), ']')
            }
            Value::Object(fields) if !fields.is_empty() => ('{', fields.iter().map(member).collect(), '}'),
            _ => return value.to_string(),
        };
        let line = |depth: usize| self.indent.map_or(String::new(), |width| format!("\n{}", " ".repeat(width * depth)));
        let items = items.join(&format!("{}{}", self.item_separator, line(depth + 1)));
        format!("{open}{}{items}{}{close}", line(depth + 1), line(depth))
    }
}
