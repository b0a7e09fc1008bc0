//! Reading a config's values, with an error that names the key.

use serde_json::{Map, Value};

use super::family::{Family, Has};
use crate::formats::config;

pub type Parsed<T> = Result<T, Refusal>;

/// Why a config gives no spec.
pub struct Refusal {
    pub message: String,
    /// Whether the config is sound, and asks for something that is not implemented.
    pub is_unsupported: bool,
}

impl<T: Into<String>> From<T> for Refusal {
    fn from(message: T) -> Self {
        Self { message: message.into(), is_unsupported: false }
    }
}

/// A JSON object in which `null` means none, over the defaults of a family.
#[derive(Default)]
pub struct Fields {
    values: Map<String, Value>,
    defaults: Map<String, Value>,
    keys: &'static [(&'static str, &'static str)],
}

impl Fields {
    pub fn new(values: Map<String, Value>, family: &Family) -> Parsed<Self> {
        let defaults = serde_json::from_str(&format!("{{{}}}", family.defaults)).map_err(|error| error.to_string())?;
        Ok(Self { values, defaults, keys: family.keys })
    }

    /// The family's own spelling of a key.
    pub fn name<'a>(&self, key: &'a str) -> &'a str {
        self.keys.iter().find(|(usual, _)| *usual == key).map_or(key, |(_, own)| own)
    }

    /// Whether the family has a default for a key, and so reads it.
    pub fn knows(&self, key: &str) -> bool {
        self.defaults.contains_key(self.name(key))
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.values.get(self.name(key)).or(self.defaults.get(self.name(key))).filter(|value| !value.is_null())
    }

    /// The object under a key. It has no defaults.
    pub fn inner(&self, key: &str) -> Parsed<Self> {
        let values = self.typed(key, Some(Map::new()), "an object", |value| value.as_object().cloned())?;
        Ok(Self { values, ..Self::default() })
    }

    pub fn typed<T>(
        &self,
        key: &str,
        default: Option<T>,
        kind: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Parsed<T> {
        match self.get(key) {
            None => {
                default.ok_or_else(|| format!("{} is missing; restore the model's own config", self.name(key)).into())
            }
            Some(value) => convert(value)
                .ok_or_else(|| format!("{} is {}, but must be {kind}", self.name(key), brief(value)).into()),
        }
    }

    pub fn size(&self, key: &str, default: Option<u64>) -> Parsed<u64> {
        self.size_up_to(key, default, 1 << 24)
    }

    pub fn size_up_to(&self, key: &str, default: Option<u64>, most: u64) -> Parsed<u64> {
        self.typed(key, default, &format!("a positive whole number up to {most}"), |value| {
            value.as_u64().filter(|size| (1..=most).contains(size))
        })
    }

    pub fn count(&self, key: &str) -> Parsed<u64> {
        self.typed(key, None, "a whole number", Value::as_u64)
    }

    /// A factor that only some families have, or else 1.
    pub fn multiplier(&self, key: &str) -> Parsed<f32> {
        let within = |value: &Value| value.as_f64().filter(|number| (1e-6..=1e6).contains(number));
        if self.knows(key) { Ok(self.typed(key, None, "from 1e-6 to 1e6", within)? as f32) } else { Ok(1.0) }
    }

    /// A number for which 0 and none are the same.
    pub fn number_or_zero(&self, key: &str) -> Parsed<f64> {
        self.typed(key, Some(0.0), "a number from 0 up", |value| value.as_f64().filter(|own| (0.0..1e30).contains(own)))
    }

    pub fn number(&self, key: &str, default: Option<f64>) -> Parsed<f64> {
        self.typed(key, default, "a positive number", |value| {
            value.as_f64().filter(|number| (1e-30..1e30).contains(number))
        })
    }

    pub fn flag(&self, key: &str, default: bool) -> Parsed<bool> {
        self.typed(key, Some(default), "true or false", Value::as_bool)
    }

    pub fn has(&self, rule: Has) -> Parsed<bool> {
        match rule {
            Has::Never => Ok(false),
            Has::Always => Ok(true),
            Has::If(key) => self.flag(key, false),
        }
    }

    /// The bound of a tanh soft cap, or 0 if the model has none.
    pub fn soft_cap(&self, key: &str) -> Parsed<f32> {
        if self.knows(key) { self.number(key, Some(0.0)).map(|bound| bound as f32) } else { Ok(0.0) }
    }

    /// Refuses any value but the usual one.
    pub fn only(&self, key: &str, usual: impl Into<Value>) -> Parsed<()> {
        let usual = usual.into();
        match self.get(key).filter(|&value| *value != usual && !(value.is_number() && value.as_f64() == usual.as_f64()))
        {
            Some(value) => Err(unsupported(self.name(key), value, &format!("only {usual} is"))),
            None => Ok(()),
        }
    }
}

/// The first of some spellings that a checkpoint has, or else the first of all.
pub fn first_or_usual(names: &[&'static str], is_there: impl Fn(&str) -> bool) -> &'static str {
    names.iter().find(|name| is_there(name)).unwrap_or(&names[0])
}

pub fn unsupported(key: &str, value: &Value, supported: &str) -> Refusal {
    let message = format!(
        "{key} is {}, which is not supported; {supported}. --method magnitude prunes a model without running it",
        brief(value)
    );
    Refusal { message, is_unsupported: true }
}

fn brief(value: &Value) -> String {
    config::to_text(value, false).chars().take(80).collect()
}
