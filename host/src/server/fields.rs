//! Takes a JSON object apart, so that no field of a request goes unread.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::error::{ApiError, ApiResult};

/// The fields that have not been taken. One that is null counts as absent.
pub struct Fields {
    /// What goes before a field's name in a message.
    path: String,
    rest: Map<String, Value>,
}

impl Fields {
    pub fn new(path: String, mut rest: Map<String, Value>) -> Self {
        rest.retain(|_, value| !value.is_null());
        Self { path, rest }
    }

    pub fn invalid(&self, name: &str, why: impl Display) -> ApiError {
        ApiError::invalid(&format!("{}{name}", self.path), why)
    }

    /// A field of some type, which `wanted` describes.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str, wanted: &str) -> ApiResult<Option<T>> {
        let found = self.rest.swap_remove(name).map(serde_json::from_value).transpose();
        found.map_err(|_| self.invalid(name, format_args!("must be {wanted}")))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str, wanted: &str) -> ApiResult<T> {
        self.take(name, wanted)?.ok_or_else(|| self.invalid(name, format_args!("is missing; it must be {wanted}")))
    }

    pub fn flag(&mut self, name: &str) -> ApiResult<bool> {
        Ok(self.take(name, "true or false")?.unwrap_or(false))
    }

    pub fn number(&mut self, name: &str, range: RangeInclusive<f64>) -> ApiResult<Option<f64>> {
        self.within(name, "a number", range)
    }

    pub fn whole_number<T>(&mut self, name: &str, range: RangeInclusive<T>) -> ApiResult<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        self.within(name, "a whole number", range)
    }

    fn within<T>(&mut self, name: &str, kind: &str, range: RangeInclusive<T>) -> ApiResult<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        let wanted = format!("{kind} from {} to {}", range.start(), range.end());
        match self.take(name, &wanted)? {
            Some(found) if !range.contains(&found) => Err(self.invalid(name, format_args!("must be {wanted}"))),
            found => Ok(found),
        }
    }

    /// Accepts a field that is not supported, if it has a value that asks for nothing.
    pub fn allow(&mut self, name: &str, neutral: &[Value]) {
        if self.rest.get(name).is_some_and(|value| neutral.contains(value)) {
            self.rest.swap_remove(name);
        }
    }

    /// Drops a field that cannot change the answer.
    pub fn ignore(&mut self, name: &str) {
        self.rest.swap_remove(name);
    }

    /// Fails if a field is left.
    pub fn finish(self) -> ApiResult<()> {
        let refuse =
            |name: &String| self.invalid(name, "is not supported; leave it out").with_code("unsupported_parameter");
        self.rest.keys().next().map(refuse).map_or(Ok(()), Err)
    }
}
