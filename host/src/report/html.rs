//! Renders a page: one file, with no script and nothing from outside.

use minijinja::Environment;
use serde_json::Value;

use crate::types::{Error, Result};

/// Renders a template that extends `base.html`.
pub fn render(template: &str, context: &Value) -> Result<String> {
    let mut environment = Environment::new();
    // These names make the engine escape every value.
    environment
        .add_template("base.html", include_str!("base.html"))
        .and_then(|()| environment.add_template("parts.html", include_str!("parts.html")))
        .and_then(|()| environment.render_named_str("page.html", template, minijinja::value::Serde(context)))
        .map_err(|error| Error::Internal(format!("a page's template: {error}")))
}
